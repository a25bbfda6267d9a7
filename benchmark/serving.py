"""Times transformers' `generate`, the plain server and the EAGLE3 server in one alternating run.

Batch 1, greedy, 128 new tokens, default launch flags. Writes results/serving.json.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import platform
import threading
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from machine import GIB, RESULTS, hardware
from rich.console import Console
from transformers import AutoModelForCausalLM

from sgl_eagle3.bench import figures
from sgl_eagle3.bench.client import Completion, TokenIds
from sgl_eagle3.bench.display import wait_visibly
from sgl_eagle3.bench.pair import Pair, start_pair
from sgl_eagle3.bench.rounds import (
    MAX_NEW_TOKENS,
    WARM_UP_TOKENS,
    Complete,
    Turn,
    alternate,
    batched,
    take_turn,
)
from sgl_eagle3.bench.server import Server
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.cli.numbers import positive
from sgl_eagle3.prompts import read_prompts

# Reading PSS walks the page tables, which takes CPU time from the servers.
MEMORY_SAMPLE_SECONDS = 2


@contextlib.contextmanager
def peak_memory(server: Server) -> Iterator[dict[str, float]]:
    """Peaks over the server's process tree, in GiB.

    PSS splits a shared library among all its users, the other server included, so it is a little
    less than the server would need alone. RSS counts it once per process, and is an upper bound.
    """
    peaks = {"pss": 0.0, "rss": 0.0}
    done = threading.Event()

    def sample() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            leader = psutil.Process(server.process.pid)
            tree = [each.memory_full_info() for each in [leader, *leader.children(recursive=True)]]
            for kind in peaks:
                peaks[kind] = max(peaks[kind], sum(getattr(each, kind) for each in tree) / GIB)

    def watch() -> None:
        while not done.wait(MEMORY_SAMPLE_SECONDS):
            sample()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
        sample()


def load_transformers(folder: str) -> Complete:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def complete(prompts: list[TokenIds], max_new_tokens: int) -> list[Completion]:
        inputs = torch.tensor(prompts)
        outputs = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            do_sample=False,
        )
        return [Completion(ids, verify_steps=0) for ids in outputs[:, inputs.shape[1] :].tolist()]

    return complete


def measure(
    pair: Pair, reference: Complete, prompts: list[TokenIds], args: argparse.Namespace
) -> dict[str, Any]:
    console = Console(stderr=True)
    batches = batched(prompts, 1)
    reference(batches[0], WARM_UP_TOKENS)
    rounds, shared, reference_turns = [], [], []
    for each in alternate(pair, batches, MAX_NEW_TOKENS, args.repeats):
        rounds.append(each)
        if each.batch % args.transformers_every == 0:
            shared.append(each)
            reference_turns.append(take_turn(reference, batches[each.batch], MAX_NEW_TOKENS))
        console.print(f"round {len(rounds)} of {len(batches) * args.repeats}")
    return {
        "eagle3_against_plain": dataclasses.asdict(figures.summarize(rounds)),
        "plain_against_transformers": against_transformers(
            reference_turns, [each.plain for each in shared], [each.batch for each in shared]
        ),
    }


def against_transformers(
    reference: list[Turn], plain: list[Turn], batches: list[int]
) -> dict[str, Any]:
    return {
        "transformers_tokens_per_second": figures.tokens_per_second(reference),
        "plain_tokens_per_second": figures.tokens_per_second(plain),
        "speedup": figures.speedup(reference, plain),
        "speedup_interval": figures.speedup_interval(reference, plain, batches),
        "outputs": len(reference),
        "equal_outputs": figures.count_equal(reference, plain),
    }


def public_name(name_or_path: str) -> str:
    """A Hugging Face id as it is; a folder without the path to it."""
    return Path(name_or_path).resolve().name if Path(name_or_path).exists() else name_or_path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a prompt file")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--head", default=str(HEAD))
    parser.add_argument("--limit", type=positive, metavar="N", help="use the first N prompts only")
    parser.add_argument("--repeats", type=positive, default=1, metavar="N")
    parser.add_argument(
        "--transformers-every",
        type=positive,
        default=4,
        metavar="N",
        help="transformers is slow, and answers every Nth prompt only (default: %(default)s)",
    )
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads(), metavar="N")
    parser.add_argument("--out", type=Path, default=RESULTS / "serving.json")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    conversations = read_prompts(args.prompts)[: args.limit]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # for the servers
    target = str(local_folder(args.target))
    with (
        start_pair(target, str(local_folder(args.head))) as pair,
        peak_memory(pair.plain) as plain_memory,
        peak_memory(pair.eagle3) as eagle3_memory,
    ):
        reference = load_transformers(target)
        wait_visibly(pair)
        prompts = [pair.plain.tokenize(conversation) for conversation in conversations]
        measured = measure(pair, reference, prompts, args)
        speculation = pair.speculation()
    packages = ("sgl-eagle3", "sglang", "torch", "transformers")
    result = {
        "version": 1,
        "hardware": hardware(),
        "versions": {"python": platform.python_version()} | {n: version(n) for n in packages},
        "target": public_name(args.target),
        "head": public_name(args.head),
        "prompts": {
            "file": args.prompts.name,
            "sha256": hashlib.sha256(args.prompts.read_bytes()).hexdigest(),
            "used": len(prompts),
        },
        "max_new_tokens": MAX_NEW_TOKENS,
        "repeats": args.repeats,
        "mode": speculation["mode"],
        # Codes only, since a finding's text may hold a path.
        "findings": [finding["code"] for finding in speculation["findings"]],
        **measured,
        "peak_memory_gib": {"plain": plain_memory, "eagle3": eagle3_memory},
    }
    text = json.dumps(result, indent=2)
    args.out.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
