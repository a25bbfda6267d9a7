"""The throughput that --enable-metrics and --eagle3-record cost. Writes monitoring_cost.json.

The governor is off, so that both servers take the same steps. They take turns at each request.
"""

import json
import statistics
import tempfile
import time

from machine import save

from sgl_eagle3.bench.contenders import Contender, Lineup, started
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready

ROUNDS, PROMPTS, NEW_TOKENS = 7, 8, 64


def seconds_by_round(servers, batches):
    seconds = {server.name: [0.0] * ROUNDS for server in servers}
    for number in range(ROUNDS):
        for index, batch in enumerate(batches):
            for server in servers[:: (-1) ** (number + index)]:
                start = time.perf_counter()
                server.complete(batch, NEW_TOKENS)
                seconds[server.name][number] += time.perf_counter() - start
    return seconds


def main():
    flags = Lineup.of(TARGET, str(HEAD), ("--eagle3-governor", "off")).ours.flags
    results = {}
    with tempfile.TemporaryDirectory() as folder, quickest_spawn() as spawn:
        watched = Contender("on", (*flags, "--enable-metrics", "--eagle3-record", folder))
        with started([Contender("off", flags), watched], spawn) as servers:
            wait_until_ready(*servers)
            prompts = list(map(servers[0].tokenize, builtin_prompts()[:PROMPTS]))
            for name, batches in (("1", [[each] for each in prompts]), ("8", [prompts])):
                seconds = seconds_by_round(servers, batches)
                costs = [1 - off / on for off, on in zip(*seconds.values(), strict=True)]
                results[name] = {"cost": statistics.median(costs), "cost_by_round": costs}
    save("monitoring_cost", {"by_requests_in_flight": results})
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
