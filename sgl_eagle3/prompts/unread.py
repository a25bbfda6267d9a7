"""Tells the fields that a model would have seen from those that only describe a row."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from sgl_eagle3.errors import shown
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


def may_hold_content(name: str) -> bool:
    return bool(
        _MEDIA_NAME.search(name) or _CONTENT_NAME.search(name) or _CONSTRAINT_NAME.fullmatch(name)
    )


def unread_fields(fields: Json, read: Collection[str] = ()) -> Iterator[str]:
    for name, value in fields.items():
        if name in read or isinstance(value, int | float):
            continue
        if _MEDIA_NAME.search(name) or _names_media(value):
            yield f"the media under '{shown(name)}', since only text is read"
        elif _CONSTRAINT_NAME.fullmatch(name) or (name == "text" and isinstance(value, dict)):
            yield f"the request's '{shown(name)}', so new answers are not held to it"
        elif _CONTENT_NAME.search(name):
            yield f"the field '{shown(name)}', which has no place in this kind of row"


def _names_media(value: Any) -> bool:
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, str) and bool(_MEDIA_VALUE.match(first))
