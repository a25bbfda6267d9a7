"""The requests that --eagle3-record has kept, each as a chat that is only its tokens."""

import logging
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.prompts.formats import MAX_BYTES
from sgl_eagle3.prompts.messages import Conversation, Message, Tokens, UnusableRow, first_question
from sgl_eagle3.traffic.segments import FORMAT, segments_in, target_label

logger = logging.getLogger(__name__)


def segment_files(folder: Path) -> list[Path]:
    try:
        paths = [path for _, path in segments_in(folder)]
        size = sum(path.stat().st_size for path in paths if path.exists())
    except OSError as error:
        cause = f"cannot read the recording in {sanitized(folder)}: {error.strerror}"
        raise UserError(cause, "run this as the server's user") from None
    if size > MAX_BYTES:
        cause = f"{sanitized(folder)} holds over {MAX_BYTES >> 20} MiB, the limit for a recording"
        raise UserError(cause, "copy its newest files to another folder")
    return paths


def recorded_target(row: Any, path: str | Path) -> str | None:
    """None unless the row is a recording's header."""
    if not isinstance(row, dict) or row.get("format") != FORMAT["format"]:
        return None
    if (version := row.get("version")) != FORMAT["version"]:
        cause = f"{sanitized(path)} has version {sanitized(version)} of its format"
        raise UserError(cause, "upgrade sgl-eagle3")
    return str(row.get("target"))


def as_chat(prompt: Any, answer: Any = (), target: str | None = None) -> Conversation:
    try:  # lists would take eight times the memory
        tokens = Tokens(array("I", prompt), array("I", answer), target)
    except (TypeError, OverflowError):
        raise UnusableRow("its tokens are not lists of token ids") from None
    if not tokens.prompt:
        raise UnusableRow("its prompt has no tokens")
    return [Message(role="user", content=f"a prompt of {len(prompt):,} tokens", tokens=tokens)]


def tokens_of(conversation: Conversation) -> Tokens | None:
    return first_question(conversation).get("tokens")


def of_target(
    chats: Sequence[Conversation], layers: int, width: int, vocab: int
) -> list[Conversation]:
    """Without the tokens that another model wrote. A folder may have served several in turn."""
    name, kept, cause = target_label(layers, width, vocab), [], ""
    for chat in chats:
        tokens = tokens_of(chat)
        if tokens and tokens.target not in (name, None):
            cause = f"recorded from another target ({sanitized(tokens.target)}; this is {name})"
        elif tokens and max(tokens.prompt + tokens.answer) >= vocab:
            cause = f"written in tokens beyond the target's {vocab}"
        else:
            kept.append(chat)
    if not kept:
        raise UserError(f"the requests were {cause}", "give the target that served them")
    if cause:
        logger.warning("skipped %d requests, such as those %s", len(chats) - len(kept), cause)
    return kept
