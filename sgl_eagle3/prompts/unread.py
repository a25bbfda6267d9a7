"""Tells what a model would have seen from what only surrounds it: metadata, and logs' lines."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from sgl_eagle3.errors import sanitized
from sgl_eagle3.prompts.messages import Json

_MEDIA_NAME = re.compile(r"(?<![a-z])(image|img|picture|photo|audio|video|media|attachment)")
_MEDIA_VALUE = re.compile(
    r"data:\w+/|[^\n]{1,300}\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|webm|mov|pdf)\Z",
    re.IGNORECASE,
)
_CONTENT_NAME = re.compile(
    r"(?<![a-z])(tool|function|reasoning|thinking|thought|cot(?![a-z]))"
    r"|^(input|context|history|documents|choices|options|instructions|system|refusal)$"
    r"|^(passage|article|document|solution|chosen)$"
)
_CONSTRAINT_NAME = re.compile(
    r"response_format|json_schema|regex|ebnf|guided_\w+|structur\w+_(tag|outputs)|stop|logit_bias"
    r"|sampling_params"
)
_SAMPLING_NAME = re.compile(
    r"temperature|(top|min)_[pk]|\w+_penalty|(max|min)_\w*tokens|stop_(regex|token_ids)"
)

_LEVEL = r"TRACE|DEBUG|INFO|WARN(ING)?|ERROR|CRITICAL|FATAL"
# A time or a level, perhaps behind colours, an address, or the name of a process or container.
_LOG_LINE = re.compile(
    r"(\x1b\[[\d;]*m|\s|\([^()]{1,40}\)|\[[a-z][^\[\]]{0,80}\]|[\w.-]{1,60} +\| |[\d.]+ - \S+ )*+"
    rf"(\[?({_LEVEL})[]:\s\x1b]|(time|ts|level)=|[IWE]\d{{4}} \d\d:"
    r"|\[?(\d[\w/.-]{3,10}[T :]|[A-Z][a-z]{2} +\d\d? )?\d\d:\d\d:\d\d)"
)
_LOG_NAME = re.compile(r".*\.log(\.\d+)?", re.IGNORECASE)


def may_hold_content(name: str) -> bool:
    return bool(_MEDIA_NAME.search(name) or _CONTENT_NAME.search(name)) or is_setting(name)


def is_setting(name: str) -> bool:
    """A row that has one is a request, and not from a data set."""
    return bool(_CONSTRAINT_NAME.fullmatch(name) or _SAMPLING_NAME.fullmatch(name))


def unread_fields(fields: Json, read: Collection[str] = ()) -> Iterator[str]:
    for name, value in fields.items():
        if name in read or isinstance(value, int | float):
            continue
        if _MEDIA_NAME.search(name) or _names_media(value):
            yield f"the media under '{sanitized(name)}', since only text is read"
        elif _CONSTRAINT_NAME.fullmatch(name) or (name == "text" and isinstance(value, dict)):
            yield f"the request's '{sanitized(name)}', so new answers are not held to it"
        elif _CONTENT_NAME.search(name):
            yield f"the field '{sanitized(name)}', which has no place in this kind of row"


def _names_media(value: Any) -> bool:
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, str) and bool(_MEDIA_VALUE.match(first))


def is_log(path: Path, lines: list[str]) -> bool:
    """Tracebacks and progress bars leave many lines of a log unstamped."""
    stamped = sum(bool(_LOG_LINE.match(line)) for line in lines)
    return bool(_LOG_NAME.fullmatch(path.name)) or stamped > len(lines) / 4


def is_log_record(fields: Json) -> bool:
    """As structured loggers write them."""
    level = fields.get("level") or fields.get("levelname") or fields.get("severity")
    is_record = "record" in fields and _LOG_LINE.match(str(fields.get("text")))
    return bool(is_record or re.fullmatch(_LEVEL, str(level), re.IGNORECASE))
