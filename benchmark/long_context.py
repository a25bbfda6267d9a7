"""The bundled head's accept length after long chats, by window. Writes results/long-context-*.json.

The target answers the same questions at the start of a chat, and after earlier turns that are made
of the file's other prompts. The head then drafts those answers offline, alone and in chains.
"""

import argparse
import functools
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from machine import DEVICE, save
from shared_history import SharedHistory

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.model.acceptance import accept_length, rounds
from sgl_eagle3.model.drafter import TargetWeights, load_drafter
from sgl_eagle3.probe.subject import Subject
from sgl_eagle3.prompts import Conversation, read_prompts
from sgl_eagle3.samples import Sample, TokenIds, states_of
from sgl_eagle3.teacher.chat import Chat

WINDOWS = (None, 128, 256, 512, 1024, 2048)
STEPS, NEW_TOKENS, BATCH, EARLIER_TURNS = 3, 96, 32, 96

Answer = Callable[[str, TokenIds, list[TokenIds]], list[Sample]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+", help="files of chat prompts")
    parser.add_argument("--name", required=True, help="of the result")
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--contexts", type=int, nargs="+", default=[0, 1000, 4000, 7000])
    parser.add_argument("--states", type=Path, help="keeps the target's work for the same command")
    args = parser.parse_args()
    subject = Subject.read(local_folder(TARGET), HEAD)
    chat, weights = Chat(subject.folder), TargetWeights.load(subject.folder)
    target = SharedHistory(subject.folder, subject.plan.taps, chat.stops)
    files = [random.Random(0).sample(rows, len(rows)) for rows in map(read_prompts, args.prompts)]
    mixed = list(itertools.chain(*zip(*files, strict=False)))
    questions, others = mixed[: args.questions], mixed[args.questions :][:EARLIER_TURNS]

    with tempfile.TemporaryDirectory() as scratch:
        answer = functools.partial(answered, target, (args.states or Path(scratch)) / args.name)
        turns = list(earlier_turns(chat, others, answer))
        table = {}
        for context in args.contexts:
            history = first_turns(turns, context)
            ask = chat.follow_up if history else chat.prompt
            samples = answer(str(context), history, list(map(ask, questions)))
            lengths = {}
            for window in WINDOWS:
                plan = replace(subject.plan, draft_window=window)
                drafter = load_drafter(plan, subject.head, weights).to(DEVICE)
                seen = [in_view(sample, window) for sample in samples]
                drafted = rounds(drafter, seen, STEPS)
                lengths[str(window or "none")] = round(accept_length(drafted), 3)
            table[context] = {"earlier_tokens": len(history), "accept_length_by_window": lengths}
            print(context, table[context], flush=True)
    setup = {"questions": len(questions), "new_tokens": NEW_TOKENS, "steps": STEPS}
    names = [Path(name).name for name in args.prompts]
    save(f"long-context-{args.name}", {"prompts": names, **setup, "contexts": table})


def answered(
    target: SharedHistory, folder: Path, name: str, history: TokenIds, prompts: list[TokenIds]
) -> list[Sample]:
    folder.mkdir(parents=True, exist_ok=True)
    samples = []
    for start in range(0, len(prompts), BATCH):
        path = folder / f"{name}-{start}.pt"
        if not path.exists():
            batch = target.answer(history, prompts[start : start + BATCH], NEW_TOKENS)
            torch.save(list(map(vars, batch)), path)
        samples += [Sample(**fields) for fields in torch.load(path, mmap=True)]
    return [sample for sample in samples if len(sample.answer) > 1]


def in_view(sample: Sample, window: int | None) -> Sample:
    """With one layer and relative positions, the head drafts the same from this end of the text."""
    cut = max(0, sample.prompt_length - window) if window else 0
    return Sample(sample.tokens[cut:], states_of(sample)[cut:], sample.prompt_length - cut)


def earlier_turns(chat: Chat, prompts: list[Conversation], answer: Answer) -> Iterator[TokenIds]:
    asked = {tuple(chat.prompt(each)): each for each in prompts}
    for at, sample in enumerate(answer("earlier", [], list(map(list, asked)))):
        question = chat.follow_up(asked[tuple(sample.prompt)]) if at else sample.prompt
        yield question + [token for token in sample.answer.tolist() if token not in chat.stops]


def first_turns(turns: list[TokenIds], tokens: int) -> TokenIds:
    history: TokenIds = []
    for turn in turns:
        if len(history) < tokens:
            history += turn
    if len(history) < tokens:
        raise SystemExit(f"these prompts make a chat of {len(history)} tokens, not {tokens}")
    return history


if __name__ == "__main__":
    main()
