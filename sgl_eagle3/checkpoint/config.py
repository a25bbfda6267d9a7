"""JSON configs, as editors really save them, with typed access to their values."""

import json
import math
from dataclasses import dataclass
from typing import IO, Any

from sgl_eagle3.checkpoint.faults import CheckpointError, too_large
from sgl_eagle3.errors import shown

# A quantized target's config can list every expert, and its index lists every tensor.
MAX_CONFIG_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_COUNT = 2**31
_PIECE_BYTES = 1 << 20
ROPE_KEYS = ("rope_parameters", "rope_scaling")  # to transformers 5, two names of one section


@dataclass(frozen=True)
class Config:
    """One JSON object. A null counts as absent; a value of the wrong type is an error."""

    values: dict[str, Any]
    file: str
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def section(self, key: str) -> "Config":
        value = self._typed(key, dict, "an object")
        return Config(value or {}, self.file, f"{self.prefix}{key}.")

    def text(self, key: str) -> str | None:
        value: str | None = self._typed(key, str, "a string")
        return value

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        if value not in (None, True, False):
            raise self.invalid(key, "true or false")
        return None if value is None else bool(value)

    def count(self, key: str) -> int | None:
        value = self.values.get(key)
        if value is not None and not (_is_whole(value) and value > 0):
            raise self.invalid(key, "a whole number above zero")
        return None if value is None else int(value)

    def number(self, key: str) -> float | None:
        value = self.values.get(key)
        if value is not None and not (type(value) in (int, float) and 0 < value < 1e30):
            raise self.invalid(key, "a number above zero")
        return None if value is None else float(value)

    def integers(self, key: str) -> tuple[int, ...]:
        values = self._typed(key, list, "a list of whole numbers") or []
        if not all(_is_whole(value) for value in values):
            raise self.invalid(key, "a list of whole numbers")
        return tuple(int(value) for value in values)

    def texts(self, key: str) -> tuple[str, ...]:
        values = self._typed(key, list, "a list of strings") or []
        if not all(isinstance(value, str) for value in values):
            raise self.invalid(key, "a list of strings")
        return tuple(values)

    def updated(self, values: dict[str, Any]) -> "Config":
        return Config(self.values | values, self.file, self.prefix)

    def overridden(self, overrides: dict[str, Any]) -> "Config":
        """As by --json-model-override-args, which merges into text_config and RoPE's section."""
        config = self
        for key, value in overrides.items():
            change = {key: value}
            if key == "text_config" and isinstance(value, dict):
                change = {key: config.section(key).values | value}
            elif key in ROPE_KEYS and isinstance(value, dict):
                new, old = (config.section(name).values for name in ROPE_KEYS)
                change = {"rope_parameters": new | old | value, "rope_scaling": None}
            config = config.updated(change)
        return config

    def invalid(self, key: str, expected: str) -> CheckpointError:
        found = shown(json.dumps(self.values.get(key)))
        return CheckpointError(
            "config-invalid",
            f"{self.file} has a value that makes no sense\n{self.prefix}{key} is {found}",
            f"set {self.prefix}{key} to {expected}",
        )

    def _typed(self, key: str, kind: type, expected: str) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.invalid(key, expected)
        return value


def read_config(stream: IO[bytes], file: str) -> Config:
    """`file` is how messages name it."""
    data = bytearray()
    while piece := stream.read(_PIECE_BYTES):  # one read would reserve all that it may return
        data += piece
        if len(data) > MAX_CONFIG_BYTES:
            raise too_large(file, "bytes", MAX_CONFIG_BYTES)
    return parse_config(_decode(bytes(data)), file)


def parse_config(text: str, file: str) -> Config:
    try:
        values = json.loads(text, parse_constant=_no_value, parse_float=_finite)
    except json.JSONDecodeError as error:
        raise _not_json(file, f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise _not_json(file, "it holds an endless number or nesting") from None
    if not isinstance(values, dict):
        raise _not_json(file, "its top level is not an object")
    if _is_too_deep(values):
        raise too_large(file, "levels of nesting", MAX_DEPTH)
    return Config(values, file)


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # A Windows code page. The keys and values that matter are ASCII in all of them.
        return data.decode("latin-1")


def _no_value(_: str) -> None:
    """Python writes NaN and Infinity into configs, but a report that held one would not be JSON."""
    return None


def _finite(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= MAX_COUNT and value == int(value)


def _is_too_deep(values: dict[str, Any]) -> bool:
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def _not_json(file: str, cause: str) -> CheckpointError:
    return CheckpointError(
        "config-invalid",
        f"{file} is not a JSON object\n{cause}",
        "correct it (JSON allows no comments or trailing commas), or download it again",
    )
