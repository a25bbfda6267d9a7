"""Grows a head from `init` on one server, with `learn` after each stage of a file of prompts.

Then measures each head on the file's last rows, beside what `train` makes of the first stage.
Writes results/growing-NAME.json. What WORK holds already is not done again.
"""

import argparse
import json
import shutil
import statistics
from pathlib import Path

from learners import HEAD_ALONE, KEY, NEW_TOKENS, ROUNDS, command, learn, send
from machine import save

from sgl_eagle3.bench.contenders import Contender, Lineup, started
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.checkpoint import Tree, local_folder
from sgl_eagle3.cli.demo import TARGET
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready

SIZES = (Tree(3, 1, 4), Tree(3, 4, 8))


def grow(args, questions, spawn):
    """With no restart."""
    work, rounds = args.work, {}
    work.mkdir(parents=True)
    command("init", args.target, "--out", work / "blank")
    flags = (*args.flags, "--eagle3-record", str(work / "record"), "--admin-api-key", KEY)
    with started([Lineup.of(args.target, str(work / "blank"), flags).ours], spawn) as [server]:
        wait_until_ready(server)
        for start, stop in zip([0, *args.stages], args.stages, strict=False):
            send([server], map(server.tokenize, questions[start:stop]))
            rounds[stop] = learn([server], work / "heads", args.minutes)
            print(json.dumps(rounds[stop]), flush=True)
            if not start:
                shutil.copytree(work / "record", work / "first-stage")
    return rounds


def train(args):
    out, prompts = args.work / "trained", args.work / "first-stage"
    command("train", args.target, "--prompts", prompts, "--out", out, "--minutes", args.minutes)
    return str(out)


def head_alone(args, head, questions, spawn):
    """Its accept length, for each of the two sizes that it recommends."""
    ours = Lineup.of(args.target, head, (*args.flags, *HEAD_ALONE)).ours
    with started([ours.with_shape(size) for size in SIZES], spawn) as servers:
        wait_until_ready(*servers)
        prompts = list(map(servers[0].tokenize, questions))
        lengths = (accept_length(send([server], prompts)) for server in servers)
        return dict(zip(map(str, SIZES), lengths, strict=True))


def speeds(args, heads, questions, spawn):
    """With default flags. The servers take turns at each prompt, one request at a time."""
    lineups = {name: Lineup.of(args.target, head, args.flags) for name, head in heads.items()}
    contenders = [Contender(name, lineup.ours.flags) for name, lineup in lineups.items()]
    with started([lineups["blank"].plain, *contenders], spawn) as servers:
        wait_until_ready(*servers)
        warm_up, *prompts = map(servers[0].tokenize, questions)
        answers = {server.name: [] for server in servers}
        for number, prompt in enumerate([warm_up, *prompts]):
            for server in servers[:: (-1) ** number]:
                answers[server.name].append(server.answer(prompt, NEW_TOKENS, cache_salt="timed"))
    rates = {
        name: [speed(found[1 + number :: ROUNDS]) for number in range(ROUNDS)]
        for name, found in answers.items()
    }
    ratios = {n: [a / b for a, b in zip(rates[n], rates["plain"], strict=True)] for n in heads}
    speedups = {name: statistics.median(each) for name, each in ratios.items()}
    return {"tokens_per_second": rates, "speedup_per_round": ratios, "speedup": speedups}


def speed(answers):
    return sum(len(each.token_ids) for each in answers) / sum(each.seconds for each in answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument(
        "work", type=Path, help="a new folder, or that of a run that has grown its head"
    )
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--name", default="135m")
    parser.add_argument("--stages", type=int, nargs="+", default=[500, 900, 1300])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--measured", type=int, default=100, help="rows for the accept length")
    parser.add_argument("--timed", type=int, default=20, help="rows for the speed; 0 for none")
    parser.add_argument("--no-train", action="store_true", help="leave out the head of `train`")
    args, flags = parser.parse_known_args()
    args.flags, model, args.target = flags, args.target, str(local_folder(args.target))
    questions, stored = read_prompts(args.prompts), args.work / "done.json"
    unseen = questions[args.stages[-1] :][-args.measured :]
    done = json.loads(stored.read_text()) if stored.exists() else {}

    def once(name, measure):
        if name not in done:
            done[name] = measure()
            stored.write_text(json.dumps(done))
        return done[name]

    with quickest_spawn() as spawn:
        rounds = once("rounds", lambda: grow(args, questions, spawn))
        grown = {str(stop): found["head"]["path"] for stop, found in rounds.items()}
        trained = {} if args.no_train else {"train": once("trained", lambda: train(args))}
        lengths = {
            name: once(name, lambda head=head: head_alone(args, head, unseen, spawn))
            for name, head in (grown | trained).items()
        }
        print(json.dumps(lengths), flush=True)
        heads = {"blank": str(args.work / "blank"), **grown}
        timed = args.timed and speeds(args, heads, unseen[: args.timed + 1], spawn)
    kept = ("result", "seconds", "learning_seconds", "traffic", "general", "data")
    results = {"target": model, "prompts": Path(args.prompts).name, "launch_flags": flags}
    results["learn"] = {stop: {key: each[key] for key in kept} for stop, each in rounds.items()}
    save(f"growing-{args.name}", results | {"accept_length": lengths, "speed": timed})


if __name__ == "__main__":
    main()
