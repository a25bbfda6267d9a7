"""A swap under load, `learn` beside the server, and the speed of `train`."""

import contextlib
import functools
import itertools
import json
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from machine import DEVICE, in_new_process
from random_head import write_random_head

from gpu_kit import judge
from gpu_kit.ledger import Facts, Stage, problems
from gpu_kit.rig import Rig
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.cli.main import parse_arguments
from sgl_eagle3.cli.train import settings_from
from sgl_eagle3.samples import answer_tokens
from sgl_eagle3.servers.client import Client, TokenIds
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.server import wait_until_ready
from sgl_eagle3.train.corpus import hold_out, read_usable
from sgl_eagle3.train.run import train
from support.eagle import ADMIN, GOVERNOR, LOOKUP

_SWAPS, _TOKENS = 5, 32


def stages(rig: Rig) -> list[Stage]:
    jobs = {
        "swap": ("swaps and rollbacks under load", swap),
        "learn": ("`learn` on the server's device, while it serves", learn),
        "train": ("`train` in tokens a second", time_training),
    }
    return [
        Stage.of(name, purpose, {name: functools.partial(job, rig)})
        for name, (purpose, job) in jobs.items()
    ]


@contextlib.contextmanager
def _load(server: Client, prompts: list[TokenIds]) -> Iterator[list[tuple[TokenIds, TokenIds]]]:
    """Keeps a request for each prompt in flight, and collects the prompts with their answers."""
    answered, is_over = [], threading.Event()

    def keep_asking(prompt: TokenIds) -> None:
        while not is_over.is_set():
            answered.append((prompt, server.complete([prompt], _TOKENS)[0].token_ids))

    pool = ThreadPoolExecutor(len(prompts))
    clients = [pool.submit(keep_asking, prompt) for prompt in prompts]
    try:
        yield answered
    finally:
        is_over.set()
        pool.shutdown(wait=False)  # the stage's limit must not wait for a server that hangs
    for client in clients:
        client.result()


def _judged(server: Client, answered: list[tuple[TokenIds, TokenIds]]) -> Facts:
    different = {(tuple(prompt), tuple(answer)) for prompt, answer in answered}
    prompts, answers = ([list(each) for each in side] for side in zip(*different, strict=True))
    gap = judge.widest_gap(server, prompts, answers)
    wrong = {f"a token is {gap:.3g} behind the prefill's choice": gap > judge.TIE}
    return {"replies": len(answered), "widest_gap": gap} | problems(wrong)


def swap(rig: Rig) -> Facts:
    pair = rig.pair("large")
    with rig.started(*pair.eagle3, *LOOKUP, *GOVERNOR) as server:
        other = write_random_head(rig.new_folder(), Path(pair.head))
        wait_until_ready(server)
        admin, pauses = AdminClient(server.url, ADMIN[1]), []
        with _load(server, rig.texts.chat(server)[:8]) as answered:
            for _ in range(_SWAPS):
                for action, body in (("swap", {"head": str(other)}), ("rollback", {})):
                    pauses.append(1000 * admin.act(action, **body)["pause_seconds"])
                    time.sleep(0.1)  # so that each head drafts
        pause = {"median": statistics.median(pauses), "longest": max(pauses)}
        return {"pause_ms": pause} | _judged(server, answered)


def learn(rig: Rig) -> Facts:
    count, characters, tokens, calm = (130, 24, 16, 1) if rig.rehearses else (400, 400, 128, 10)
    recording = ("--eagle3-record", rig.new_folder())
    with rig.started(*rig.pair("large").eagle3, *recording, in_flight=32, tokens=16384) as server:
        wait_until_ready(server)
        prompts = [server.tokenize(row) for row in rig.texts.many(count, characters)]
        server.complete(prompts, tokens)
        chat = rig.texts.chat(server)[:8]
        before = accept_length(server.complete(chat, tokens))
        command = ["learn", server.url, "--api-key", ADMIN[1], "--out", rig.new_folder()]
        command += ["--device", DEVICE, "--minutes", 1 if rig.rehearses else 2, "--json"]
        with _load(server, chat[:1]) as answered:
            time.sleep(calm)
            alone, start = len(answered), time.monotonic()
            output = rig.succeeding("-m", "sgl_eagle3", *command)
            seconds, beside = time.monotonic() - start, len(answered) - alone
        lines = itertools.dropwhile(lambda line: line != "{", output.splitlines())
        report, _ = json.JSONDecoder().raw_decode("\n".join(lines))
        return {
            "learned": {key: report[key] for key in ("result", "prompts", "traffic", "general")},
            "learn_seconds": seconds,
            "replies_per_second": {"alone": alone / calm, "beside_learn": beside / seconds},
            "chat_accept_length": [before, accept_length(server.complete(chat, tokens))],
        } | _judged(server, answered)


def time_training(rig: Rig) -> Facts:
    count, characters, tokens = (40, 24, 12) if rig.rehearses else (300, 400, 128)
    folder = rig.new_folder()
    rows = (json.dumps({"messages": row}) for row in rig.texts.many(count, characters))
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    files = [rig.pair("large").target, "--prompts", folder / "prompts.jsonl", "--out", folder / "h"]
    return in_new_process(_train, ["train", *map(str, files), f"--max-new-tokens={tokens}"])


def _train(words: list[str]) -> Facts:
    """The command's own run, timed by the lines that it says."""
    settings, said, start = settings_from(parse_arguments(words)), {}, time.monotonic()
    train(settings, lambda line: said.setdefault(line, time.monotonic()))
    answered_at = next(when for line, when in said.items() if line.startswith("learning from"))
    marks = [
        (line.partition("%  loss")[0], when) for line, when in said.items() if "%  loss" in line
    ]
    (percent, began), (_, ended) = marks[0], marks[-1]  # which leaves out building the head
    to_learn, held_out = hold_out(read_usable(sorted(settings.out.glob("work/*/features-*"))))
    answered = answer_tokens(to_learn + held_out)
    learned = settings.epochs * answer_tokens(to_learn) * (1 - int(percent) / 100)
    return {
        "answer_tokens": answered,
        "answered_per_second": answered / (answered_at - start),  # with loading the target
        "learned_per_second": learned / (ended - began),
    }
