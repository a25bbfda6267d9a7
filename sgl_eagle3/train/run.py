"""One run from start to end: the target answers, the head learns, and the head is written."""

import hashlib
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from sgl_eagle3.checkpoint import Plan, local_folder
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts import Conversation, read_prompts
from sgl_eagle3.train import corpus
from sgl_eagle3.train.design import plan_head
from sgl_eagle3.train.fit import Progress, fit
from sgl_eagle3.train.samples import Sample
from sgl_eagle3.train.student import Student
from sgl_eagle3.train.teacher import Teacher

_ANSWERING_SHARE = 0.4  # of --minutes
_MAX_HELD_OUT = 96


@dataclass(frozen=True)
class Settings:
    target: str
    prompt_files: Sequence[Path]
    out: Path
    minutes: float | None
    answer_tokens: int
    max_prompt_tokens: int
    max_new_tokens: int
    draft_vocab_size: int
    epochs: int


def train(settings: Settings, say: Callable[[str], None]) -> None:
    started = time.monotonic()
    seconds = settings.minutes * 60 if settings.minutes else math.inf
    conversations = corpus.mix([read_prompts(path) for path in settings.prompt_files], seed=0)
    folder = local_folder(settings.target)
    plan = plan_head(folder, settings.draft_vocab_size)
    prompts = _tokenized(folder, conversations, settings.max_prompt_tokens)
    work = _work_folder(settings, plan, conversations)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # tiny probabilities otherwise slow a CPU down many times
    teacher = Teacher(
        folder, plan.taps, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    )

    samples = _answers(teacher, prompts, settings, work, started + _ANSWERING_SHARE * seconds, say)
    random.Random(0).shuffle(samples)
    split = min(_MAX_HELD_OUT, math.ceil(len(samples) / 10))
    held_out, samples = samples[:split], samples[split:]
    student = Student(plan, teacher.embedding, teacher.lm_head, samples)
    student.to(teacher.lm_head.device)
    del teacher

    def report(progress: Progress) -> None:
        rates = " ".join(f"{rate:.3f}" for rate in progress.acceptance)
        say(f"{progress.done:4.0%}  loss {progress.loss:.3f}  held-out acceptance {rates}")

    say(f"learning from {len(samples)} answers; {len(held_out)} are held out")
    fit(
        student,
        samples,
        held_out,
        epochs=settings.epochs,
        seconds=max(1, started + seconds - time.monotonic()),
        checkpoint=work / f"fit-{_digest(plan.draft_vocab_size, len(samples), settings.epochs)}.pt",
        report=report,
    )
    write_head(plan, student.export(), settings.out)
    say(f"the head is in {shown(settings.out)}; {shown(work.parent)} only serves to resume")


def _tokenized(folder: Path, conversations: list[Conversation], limit: int) -> Iterator[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise UserError(
            "the target has no chat template", "train for its instruction-tuned version"
        )
    template = {"add_generation_prompt": True, "return_dict": False}
    prompts = (tokenizer.apply_chat_template(turns, **template) for turns in conversations)
    return (prompt for prompt in prompts if len(prompt) <= limit)


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def _work_folder(settings: Settings, plan: Plan, conversations: list[Conversation]) -> Path:
    """Named by all that shapes the answers, so that a run resumes only its own."""
    limits = (settings.max_prompt_tokens, settings.max_new_tokens, _batch_tokens(settings))
    work = settings.out / "work" / _digest(settings.target, plan.taps, limits, conversations)
    if (settings.out / "config.json").exists() and not work.parent.is_dir():
        raise UserError(
            f"{shown(settings.out)} already holds a model, which training would overwrite",
            "choose a new folder for --out",
        )
    try:
        work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write to {shown(settings.out)}: {error.strerror}",
            "choose a folder that you may write to",
        ) from error
    return work


def _batch_tokens(settings: Settings) -> int:
    """A batch is not interrupted, so a short run takes small ones."""
    return int(min(corpus.BATCH_TOKENS, 2000 * (settings.minutes or math.inf)))


def _answers(
    teacher: Teacher,
    prompts: Iterator[list[int]],
    settings: Settings,
    work: Path,
    deadline: float,
    say: Callable[[str], None],
) -> list[Sample]:
    samples: list[Sample] = []
    limits = (settings.max_new_tokens, _batch_tokens(settings))
    for batch in corpus.answer_batches(teacher, prompts, *limits, work):
        samples += (sample for sample in batch if len(sample.answer) > 1)
        tokens = sum(len(sample.answer) for sample in samples)
        say(f"the target has written {len(samples)} answers, {tokens} tokens")
        if tokens >= settings.answer_tokens or (time.monotonic() > deadline and len(samples) > 1):
            break
    if len(samples) < 2:
        raise UserError(
            f"the prompts gave {len(samples)} usable answers, and training needs at least 2",
            f"add prompts, or raise --max-prompt-tokens from {settings.max_prompt_tokens}",
        )
    return samples
