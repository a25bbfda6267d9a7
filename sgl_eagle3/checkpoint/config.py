"""JSON configs as editors really save them: typed access to their values, and their RoPE."""

import json
import math
from dataclasses import dataclass, replace
from typing import IO, Any

from sgl_eagle3.checkpoint.faults import CheckpointError, too_large
from sgl_eagle3.errors import sanitized

# A quantized target's config can list every expert, and its index lists every tensor.
MAX_CONFIG_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_COUNT = 2**31
_PIECE_BYTES = 1 << 20
ROPE_KEYS = ("rope_parameters", "rope_scaling")  # to transformers 5, two names of one section

DEFAULT_THETA = 10000.0
DEFAULT_POSITIONS = 2048
_ROPE_SECTIONS = ("mrope", "partial_rotary_factor")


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
        found = sanitized(json.dumps(self.values.get(key)))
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
        values = json.loads(text, parse_constant=_finite, parse_float=_finite)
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


def _finite(text: str) -> float | None:
    """Python writes NaN and Infinity into configs, but a report that held one would not be JSON."""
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


@dataclass(frozen=True)
class Rope:
    theta: float
    overruled_theta: float | None  # a top-level value that the nested one hides
    scaling: dict[str, Any] | None
    positions: int  # max_position_embeddings
    context: int  # the length that SGLang derives from it


def read_rope(config: Config) -> Rope:
    """In the spellings of transformers 4 and 5."""
    nested = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    outer_theta = config.number("rope_theta")
    theta = (
        nested.number("rope_theta")
        or config.section("rope_parameters").number("rope_theta")
        or outer_theta
        or DEFAULT_THETA
    )
    positions = config.count("max_position_embeddings") or DEFAULT_POSITIONS
    kind = nested.text("rope_type") or nested.text("type") or "default"
    scaling = {key: value for key, value in nested.values.items() if value is not None}
    for key in ("rope_theta", "rope_type", "type"):
        scaling.pop(key, None)
    original = "original_max_position_embeddings"
    stretched = original not in scaling and kind != "llama3"
    context = int(positions * (nested.number("factor") or 1)) if stretched else positions
    if kind == "yarn":
        # Otherwise it defaults to max_position_embeddings, which a Plan may raise.
        scaling.setdefault(original, config.count(original) or positions)
    if kind == "mrope":
        kind = "default"
    plain = kind == "default" and "mrope_section" not in scaling
    return Rope(
        theta=theta,
        overruled_theta=outer_theta if outer_theta != theta else None,
        scaling=None if plain else {"rope_type": kind} | scaling,
        positions=positions,
        context=context,
    )


def rope_for_a_head(text: Config) -> Rope:
    """A target's settings, as far as a head's plain rotation over whole heads can share them."""
    by_kind = text.section("rope_parameters").values.get("full_attention")
    rope = read_rope(text.updated({"rope_parameters": by_kind}) if by_kind else text)
    return replace(rope, scaling=without_sections(rope.scaling))


def without_sections(scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    """What is left once every channel turns, and by the position in the text alone."""
    kept = {
        key: value for key, value in (scaling or {}).items() if not key.startswith(_ROPE_SECTIONS)
    }
    return None if kept.get("rope_type") in (None, "default", "proportional") else kept
