"""From a path to conversations, with an account of the rows that were left out."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgl_eagle3.errors import UserError, first_few
from sgl_eagle3.prompts.conversations import PROMPT_FIELDS, to_conversation
from sgl_eagle3.prompts.formats import BadRow, read_rows
from sgl_eagle3.prompts.hub_dataset import dataset_files, names_a_dataset
from sgl_eagle3.prompts.messages import Conversation, UnusableRow
from sgl_eagle3.prompts.recorded import as_chat, recorded_target, segment_files

logger = logging.getLogger(__name__)

_BAD_ROWS_NAMED = 10

RowReader = Callable[[Any, bool, list[str]], Conversation]


@dataclass(frozen=True)
class PromptFile:
    conversations: list[Conversation]
    bad_rows: list[BadRow]
    left_out: list[BadRow] = field(default_factory=list)  # of rows that were read


def read_prompts(
    source: str | Path, whole: bool = False, read_row: RowReader = to_conversation
) -> list[Conversation]:
    """The prompts of a file, a recording or a Hub dataset, in order; with `whole`, answers too.

    Bad rows are logged, and a file with no prompt is an error.
    """
    if os.path.isdir(source):
        return _read_recording(Path(source))
    files = dataset_files(source) if names_a_dataset(source) else [source]
    return [conversation for file in files for conversation in _read_file(file, whole, read_row)]


def _read_recording(folder: Path) -> list[Conversation]:
    """Its server may be writing: a file can go, or have no whole request yet."""
    found: list[Conversation] = []
    for path in segment_files(folder):
        try:
            found += _reported(path, scan_prompts(path))
        except UserError:
            if path.exists():
                raise
    if not found:
        raise UserError(
            f"{folder} is a folder, and holds no recorded request",
            "give a file of prompts, or the folder of a server's --eagle3-record",
        )
    return found


def _read_file(path: str | Path, whole: bool, read_row: RowReader) -> list[Conversation]:
    found = scan_prompts(path, whole, read_row)
    if not found.conversations:
        raise UserError(
            f"{path} holds no usable prompt{_listing(found.bad_rows)}",
            f"give each row one of these fields: {', '.join(PROMPT_FIELDS)}",
        )
    return _reported(path, found)


def _reported(path: str | Path, found: PromptFile) -> list[Conversation]:
    if skipped := len(found.bad_rows):
        total = skipped + len(found.conversations)
        logger.warning(
            "%s: skipped %d of %d rows%s", path, skipped, total, _listing(found.bad_rows)
        )
    if found.left_out:
        logger.warning("%s: left out of the rows that were read:%s", path, _tally(found.left_out))
    return found.conversations


def scan_prompts(
    path: str | Path, whole: bool = False, read_row: RowReader = to_conversation
) -> PromptFile:
    """Every row of the file, as a conversation or as the reason why it is none."""
    found, target = PromptFile([], []), None
    for row in read_rows(Path(path)):
        if isinstance(row, BadRow):
            found.bad_rows.append(row)
            continue
        if named := recorded_target(row.value, path):
            target = named
            continue
        left_out: list[str] = []
        try:
            if target and isinstance(row.value, dict):
                chat = as_chat(row.value.get("prompt"), row.value.get("answer"), target)
            else:
                chat = read_row(row.value, whole, left_out)
            found.conversations.append(chat)
            found.left_out.extend(BadRow(row.line, what) for what in dict.fromkeys(left_out))
        except UnusableRow as reason:
            found.bad_rows.append(BadRow(row.line, str(reason)))
    return found


def builtin_prompts() -> list[Conversation]:
    """A small mix of writing, explanation, code and arithmetic."""
    return read_prompts(Path(__file__).with_name("builtin.txt"))


def _listing(bad_rows: list[BadRow]) -> str:
    return _indented([f"line {row.line}: {row.reason}" for row in bad_rows], "more")


def _tally(left_out: list[BadRow]) -> str:
    lines = defaultdict(list)
    for each in left_out:
        lines[each.reason].append(each.line)
    kinds = [
        f"in {len(found):,}, first on line {found[0]}: {what}" for what, found in lines.items()
    ]
    return _indented(kinds, "more kinds")


def _indented(lines: list[str], more: str) -> str:
    return "".join(f"\n  {line}" for line in first_few(lines, _BAD_ROWS_NAMED, more))
