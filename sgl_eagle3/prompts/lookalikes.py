"""Text that only looks like a user's words: a log's lines, and a chat stored as a string."""

import ast
import contextlib
import json
import re
from pathlib import Path
from typing import Any

from sgl_eagle3.prompts.messages import Json, UnusableRow
from sgl_eagle3.prompts.turns import is_turn, role_of

_LEVEL = r"TRACE|DEBUG|INFO|WARN(ING)?|ERROR|CRITICAL|FATAL"
# A time or a level, perhaps behind colours, an address, or the name of a process or container.
_LOG_LINE = re.compile(
    r"(\x1b\[[\d;]*m|\s|\([^()]{1,40}\)|\[[a-z][^\[\]]{0,80}\]|[\w.-]{1,60} +\| |[\d.]+ - \S+ )*+"
    rf"(\[?({_LEVEL})[]:\s\x1b]|(time|ts|level)=|[IWE]\d{{4}} \d\d:"
    r"|\[?(\d[\w/.-]{3,10}[T :]|[A-Z][a-z]{2} +\d\d? )?\d\d:\d\d:\d\d)"
)
_LOG_NAME = re.compile(r".*\.log(\.\d+)?", re.IGNORECASE)
_OPENS_A_CHAT = re.compile(
    r"""[\s\["'\\]*\{.{0,2000}?(?<=["'])(role|from)[\\"']+:[\s\\"']+(system|user|human|assistant)""",
    re.DOTALL,
)
_CHAT_ROLES = ("system", "developer", "user", "assistant")


def is_log(path: Path, lines: list[str]) -> bool:
    """Tracebacks and progress bars leave many lines of a log unstamped."""
    stamped = sum(bool(_LOG_LINE.match(line)) for line in lines)
    return bool(_LOG_NAME.fullmatch(path.name)) or stamped > len(lines) / 4


def is_log_record(fields: Json) -> bool:
    """As structured loggers write them."""
    level = fields.get("level") or fields.get("levelname") or fields.get("severity")
    is_record = "record" in fields and _LOG_LINE.match(str(fields.get("text")))
    return bool(is_record or re.fullmatch(_LEVEL, str(level), re.IGNORECASE))


def stored_chat(value: Any) -> Any:
    """The messages, request or reply that a string spells out. Any other value is left as it is."""
    if isinstance(value, list):
        return [stored_chat(each) if isinstance(each, str) else each for each in value]
    if not isinstance(value, str) or not re.match(r'\s*("?[\[{])', value):
        return value
    try:
        parsed, end = json.JSONDecoder(strict=False).raw_decode(text := value.strip())
    except (ValueError, RecursionError):
        if not _OPENS_A_CHAT.match(value):
            return value
        try:  # pandas writes a list into a table as Python does
            parsed, end = ast.literal_eval(text), len(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise UnusableRow("a chat is stored as text, and is not valid JSON") from None
    if isinstance(parsed, str | list):  # it may be encoded twice
        parsed = stored_chat(parsed)
    return parsed if end == len(text) and _holds_turns(parsed) else value


def _holds_turns(value: Any, depth: int = 6) -> bool:
    with contextlib.suppress(UnusableRow):
        if is_turn(value) and role_of(value) in _CHAT_ROLES:
            return True
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and any(_holds_turns(part, depth - 1) for part in parts)
