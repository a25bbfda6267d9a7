"""Runs the target: for the texts that all candidates are scored on, and then for a long chat."""

import contextlib
import gc
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from sgl_eagle3.errors import UserError
from sgl_eagle3.launch.flags import parse_launch_flags
from sgl_eagle3.probe.search import SHORTEST_CHAT
from sgl_eagle3.probe.subject import Subject
from sgl_eagle3.probe.texts import (
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
    LongChat,
    NoLongChat,
    Text,
    read_long_chat,
    record,
    usable_prompts,
)
from sgl_eagle3.prompts import Conversation
from sgl_eagle3.prompts.recorded import of_target
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.servers.server import ServerFailed, Spawn, signals_unwind, spawn_sglang
from sgl_eagle3.teacher.chat import Chat, TemplateRefusal
from sgl_eagle3.teacher.engines import Engine, TeacherSpec, open_teacher

MOST_PROMPTS, _FEWEST_PROMPTS = 24, 6
_FREE_POSITIONS = 8  # SGLang refuses a prompt that ends closer to the limit


@contextlib.contextmanager
def recorded_texts(
    subject: Subject,
    conversations: Sequence[Conversation],
    engine: Engine,
    launch_flags: Sequence[str],
    device: torch.device,
    seed: int,
    on_text: Callable[[], None] = lambda: None,
    spawn: Spawn = spawn_sglang,
) -> Iterator[list[Text]]:
    """The target has left its devices by the time that they are handed over."""
    target, chat = subject.target, Chat(subject.folder, launch_flags)
    context = parse_launch_flags(launch_flags).context_length or target.context_length
    longest = min(MAX_PROMPT_TOKENS, context - MAX_NEW_TOKENS - 2)
    own = of_target(conversations, target.layers, target.hidden_size, target.vocab_size)
    shuffled = random.Random(seed).sample(own, len(own))
    prompts = usable_prompts(chat, shuffled, longest, MOST_PROMPTS)
    _require_enough(len(prompts), f"have up to {longest:,} tokens and suit the chat template")
    boundaries = tuple(range(target.layers + 1))
    tokens = sum(len(prompt) + MAX_NEW_TOKENS for prompt in prompts)
    size = 2 * tokens * (len(boundaries) + 1) * target.hidden_size
    with signals_unwind(), _scratch(size) as folder:
        log = folder / "target.log"
        spec = TeacherSpec(subject.folder, boundaries, chat.stops, engine, launch_flags, log, spawn)
        texts = []
        with open_teacher(spec, TrainGroup(device=device)) as teacher:
            for text in record(teacher, prompts, len(boundaries), target.hidden_size, folder):
                texts.append(text)
                on_text()
        del teacher
        gc.collect()
        _require_enough(len(texts), "got an answer of two tokens or more")
        yield texts


def long_chat(
    subject: Subject,
    conversations: Sequence[Conversation],
    texts: Sequence[Text],
    taps: tuple[int, ...],
    tokens: int,
    engine: Engine,
    launch_flags: Sequence[str],
    device: torch.device,
    spawn: Spawn = spawn_sglang,
) -> LongChat:
    """The target loads a second time, since its states at every layer would be too many."""
    context = parse_launch_flags(launch_flags).context_length or subject.target.context_length
    if context < SHORTEST_CHAT:
        raise NoLongChat(f"the target's context is only {context:,} tokens")
    chat, length = Chat(subject.folder, launch_flags), min(tokens, context - _FREE_POSITIONS)
    try:
        with _scratch(0) as folder:
            log = folder / "target.log"
            spec = TeacherSpec(subject.folder, taps, chat.stops, engine, launch_flags, log, spawn)
            with open_teacher(spec, TrainGroup(device=device)) as teacher:
                found = read_long_chat(teacher, chat, conversations, texts, length)
        del teacher
        gc.collect()
    except torch.OutOfMemoryError:
        raise NoLongChat(f"{length:,} tokens do not fit in memory; lower --long-context") from None
    except TemplateRefusal as refusal:
        raise NoLongChat(f"the chat template refuses it: {refusal}") from None
    except UserError as error:  # of a server, whose cache may be too small
        raise NoLongChat(error.message) from None
    return found


def _require_enough(count: int, what: str) -> None:
    if count < _FEWEST_PROMPTS:
        raise UserError(
            f"{count} different prompts {what}, and {_FEWEST_PROMPTS} are needed",
            "give more with --prompts, or leave it out for the built-in ones",
        )


@contextlib.contextmanager
def _scratch(size: int) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="sgl-eagle3-probe-"))
    try:
        if shutil.disk_usage(folder).free < size:
            raise UserError(
                f"the hidden states need {size / 2**30:.1f} GiB in {folder.parent}",
                "set TMPDIR to a folder with that much room, or give shorter --prompts",
            )
        yield folder
    except ServerFailed:  # its message points to the log
        for path in folder.glob("*.pt"):
            path.unlink()
        raise
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
