"""What the check needs to know about a target. Its config.json tells all of it."""

from dataclasses import dataclass, replace
from typing import Any

from sgl_eagle3.checkpoint.config import Config, read_rope
from sgl_eagle3.checkpoint.families import FAMILIES, UNTAPPED, USUAL, Family, served_as
from sgl_eagle3.checkpoint.faults import CheckpointError, NotUnderstood
from sgl_eagle3.checkpoint.source import CONFIG, Source, read_json
from sgl_eagle3.errors import sanitized

# Each in SGLang's order of preference.
_TEXT_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config")
_CONTEXT_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length")
_WINDOW_KEYS = ("sliding_window", "sliding_window_size", "attention_chunk_size")


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    name: str
    hidden_size: int
    vocab_size: int
    family: Family = USUAL
    architecture: str | None = None
    layers: int = 0
    context_length: int = 0
    dtype: str | None = None
    quantization: str | None = None
    tied: bool = False
    vision: bool = False
    has_window: bool = False
    head_dim: int | None = None  # None where the config leaves it to a default

    @property
    def has_sinks(self) -> bool:
        """GPT-OSS: attention sinks, and a sliding window on every other layer."""
        return self.family.attention == "sinks"

    @property
    def mla(self) -> bool:
        return self.family.attention == "mla"

    @property
    def shares_float32(self) -> bool:
        """Whether it is float32, and `--dtype auto` would round a float32 head as it does this."""
        return self.dtype == "float32" and self.family.float32_as == USUAL.float32_as

    @property
    def default_taps(self) -> tuple[int, ...]:
        return self.family.default_taps(self.layers)


@dataclass(frozen=True)
class Outline:
    """The little that can be read of a target for which no Plan can be made."""

    name: str
    untapped: str | None = None  # its architecture, if SGLang captures nothing from that
    hidden_size: int | None = None
    tap_widths: tuple[int, ...] = ()  # those that a tap may have
    vocab_size: int | None = None
    has_window: bool = False


class UnplannedTarget(NotUnderstood):
    def __init__(self, message: str, outline: Outline) -> None:
        super().__init__(message)
        self.args = (message, outline)  # what pickling passes back to __init__
        self.outline = outline


def read_target(source: Source, overrides: dict[str, Any] | None = None) -> TargetSpec:
    if not source.has(CONFIG) and any(
        file == "params.json" or file.endswith(".gguf") for file in source.files()
    ):
        message = f"the target {sanitized(source.name)} is not in the transformers format"
        raise UnplannedTarget(message, Outline(source.name))
    config = read_json(source, CONFIG).overridden(overrides or {})
    if "draft_vocab_size" in config.values or "speculators_model_type" in config:
        raise CheckpointError(
            "target-is-a-head",
            f"the target {sanitized(source.name)} is itself a draft head",
            "give the full model as the target, and this as the head",
        )
    architecture, text = _architecture(config), text_config(config)
    family = FAMILIES.get(architecture or "")
    outline = replace(_outline(source.name, architecture, text), has_window=has_window(config))
    if family is None or (reason := _beyond_a_plan(family, outline, text)):
        raise UnplannedTarget(reason if family else _unknown(architecture, config), outline)
    hidden, heads = _size(text, "hidden_size"), text.count("num_attention_heads")
    return TargetSpec(
        name=source.name,
        family=family,
        architecture=architecture,
        hidden_size=hidden,
        layers=_depth(text),
        vocab_size=_size(text, "vocab_size"),
        context_length=_context_length(text, family),
        dtype=declared_dtype(text) or declared_dtype(config),
        quantization=config.section("quantization_config").text("quant_method"),
        tied=bool(text.flag("tie_word_embeddings") or config.flag("tie_word_embeddings")),
        has_window=outline.has_window,
        vision="vision_config" in config,
        head_dim=_size(text, "head_dim") or (hidden // heads if heads else None),
    )


def text_config(config: Config) -> Config:
    """The part of a target's config that sizes its text model, with the family's defaults."""
    text = next((config.section(key) for key in _TEXT_SECTIONS if key in config), config)
    if "thinker_config" in config and "text_config" in text:
        text = text.section("text_config")
    defaults = FAMILIES.get(_architecture(config) or "", USUAL).defaults
    return text.updated({key: value for key, value in defaults.items() if key not in text})


def has_window(config: Config) -> bool:
    """Whether a layer of this target attends within a window or a chunk, or has sinks."""
    family, text = FAMILIES.get(_architecture(config) or ""), text_config(config)
    if family and (family.windowed or family.attention != "special"):
        # Whatever the config says: SGLang ignores Mistral's window, for one.
        return family.windowed or family.attention == "sinks"
    is_on = text.values.get("use_sliding_window") is not False
    return any(text.values.get(key) for key in _WINDOW_KEYS) and is_on


def declared_dtype(config: Config) -> str | None:
    dtype = config.text("dtype") or config.text("torch_dtype")
    return dtype and dtype.removeprefix("torch.")


def _architecture(config: Config) -> str | None:
    names = served_as(config.texts("architectures"), config.text("model_type"))
    native = (name for name in names if name in FAMILIES or name in UNTAPPED)
    return next(native, next(iter(names), None))


def _outline(name: str, architecture: str | None, text: Config) -> Outline:
    hidden, streams = _size(text, "hidden_size"), _size(text, "hc_mult") or 1
    family = FAMILIES.get(architecture or "")
    if family and (family.streams == "one" or (family.streams == "mhc" and not text.flag("mhc"))):
        counts = [1]
    elif family and family.streams == "mhc":
        counts = [streams]
    else:  # whether they are merged before the tap depends on the class and the version
        counts = sorted({1, streams})
    return Outline(
        name,
        untapped=architecture if architecture in UNTAPPED else None,
        hidden_size=hidden or None,
        tap_widths=tuple(count * hidden for count in counts if hidden),
        vocab_size=_size(text, "vocab_size") or None,
    )


def _unknown(architecture: str | None, config: Config) -> str:
    if architecture in UNTAPPED:
        return f"SGLang captures no hidden states from {architecture}"
    name = architecture or config.text("model_type") or "of no stated type"
    return f"the target is {sanitized(name)}, a family that the check does not know"


def _beyond_a_plan(family: Family, outline: Outline, text: Config) -> str:
    sizes = {
        "hidden_size": outline.hidden_size,
        "num_hidden_layers": _depth(text),
        "vocab_size": outline.vocab_size,
    }
    for key, size in sizes.items():
        if not size:
            text.count(key)  # raises if it is stated, but is no size
            return f"the target's config leaves {key} to a default that the check cannot see"
    if family.streams == "always" or outline.tap_widths != (outline.hidden_size,):
        return "the target carries several residual streams, which a Plan cannot describe"
    return ""


def _context_length(text: Config, family: Family) -> int:
    stated = next(filter(None, (_size(text, key) for key in _CONTEXT_KEYS)), None)
    rope = read_rope(text.updated({"max_position_embeddings": stated}) if stated else text)
    # transformers files the scaling under a kind of layer, where SGLang sees no factor.
    return rope.positions if family.windowed else rope.context


def _depth(text: Config) -> int:
    return _size(text, "num_hidden_layers") or _size(text, "num_layers")


def _size(config: Config, key: str) -> int:
    """0 unless it is a plain size: other families put lists and zeros under the same keys."""
    try:
        return config.count(key) or 0
    except CheckpointError:
        return 0
