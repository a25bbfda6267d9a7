"""The throughput that --enable-metrics and --eagle3-record cost. Writes monitoring_cost.json.

The governor is off, so that both servers take the same steps. A round is one short call to each.
One process can be a little faster than its twin, so the pair is launched several times.
"""

import json
import statistics
import tempfile
import time

from machine import save

from sgl_eagle3.bench.contenders import Contender, Lineup, started
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready

LAUNCHES, PROMPTS, NEW_TOKENS = 3, 8, 48
ROUNDS = {1: 40, 8: 10}  # for each launch, by requests in flight


def costs_by_round(servers, prompts, in_flight):
    for number in range(ROUNDS[in_flight]):
        batch, seconds = (2 * prompts)[number % PROMPTS :][:in_flight], {}
        for server in servers[:: (-1) ** (number + number // PROMPTS)]:
            start = time.perf_counter()
            server.complete(batch, NEW_TOKENS)
            seconds[server.name] = time.perf_counter() - start
        yield 1 - seconds["off"] / seconds["on"]


def summary(costs):
    """The median, with its 95% interval from the order of the rounds."""
    costs, reach = sorted(costs), round(0.98 * len(costs) ** 0.5)
    interval = [costs[len(costs) // 2 - reach - 1], costs[len(costs) // 2 + reach]]
    return {"rounds": len(costs), "cost": statistics.median(costs), "interval": interval}


def main():
    target = str(local_folder(TARGET))
    flags = Lineup.of(target, str(HEAD), ("--eagle3-governor", "off")).ours.flags
    costs = {in_flight: [] for in_flight in ROUNDS}
    with tempfile.TemporaryDirectory() as folder, quickest_spawn() as spawn:
        watched = Contender("on", (*flags, "--enable-metrics", "--eagle3-record", folder))
        for _ in range(LAUNCHES):
            with started([Contender("off", flags), watched], spawn) as servers:
                wait_until_ready(*servers)
                prompts = list(map(servers[0].tokenize, builtin_prompts()[:PROMPTS]))
                for server in servers:
                    server.complete(prompts, NEW_TOKENS)
                for in_flight, found in costs.items():
                    found += costs_by_round(servers, prompts, in_flight)
    results = {in_flight: summary(found) for in_flight, found in costs.items()}
    save("monitoring_cost", {"by_requests_in_flight": results})
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
