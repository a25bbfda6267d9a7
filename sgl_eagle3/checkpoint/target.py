"""What the check needs to know about a target. Its config.json tells all of it."""

from dataclasses import dataclass
from typing import Any

from sgl_eagle3.checkpoint.config import Config
from sgl_eagle3.checkpoint.faults import CheckpointError, NotUnderstood
from sgl_eagle3.checkpoint.rope import read_rope
from sgl_eagle3.checkpoint.source import CONFIG, Source, read_json
from sgl_eagle3.errors import shown

# The model types whose hidden states SGLang captures as `Plan.taps` describes.
FAMILIES = (
    *("llama", "mistral", "phi3", "gpt_oss"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
)


@dataclass(frozen=True)
class TargetSpec:
    name: str
    family: str
    architecture: str | None
    hidden_size: int
    layers: int
    vocab_size: int
    context_length: int
    dtype: str | None
    quantization: str | None
    tied: bool
    vision: bool
    head_dim: int | None = None  # None where the config leaves it to a default

    @property
    def has_sinks(self) -> bool:
        """GPT-OSS: attention sinks, and a sliding window on every other layer."""
        return self.family == "gpt_oss"


def read_target(source: Source, overrides: dict[str, Any] | None = None) -> TargetSpec:
    if not source.has(CONFIG) and any(
        file == "params.json" or file.endswith(".gguf") for file in source.files()
    ):
        raise NotUnderstood(f"the target {shown(source.name)} is not in the transformers format")
    config = read_json(source, CONFIG).updated(overrides or {})
    if "draft_vocab_size" in config.values or "speculators_model_type" in config:
        raise CheckpointError(
            "target-is-a-head",
            f"the target {shown(source.name)} is itself a draft head",
            "give the full model as the target, and this as the head",
        )
    family = config.text("model_type")
    if family is None or family not in FAMILIES:
        raise NotUnderstood(
            f"the target is of type {shown(family)}\nthe check knows {', '.join(FAMILIES)}"
        )
    text = config.section("text_config") if "text_config" in config else config
    return TargetSpec(
        name=source.name,
        family=family,
        architecture=next(iter(config.texts("architectures")), None),
        hidden_size=_size(text, "hidden_size"),
        layers=_size(text, "num_hidden_layers"),
        vocab_size=_size(text, "vocab_size"),
        context_length=read_rope(text).context,
        dtype=declared_dtype(text) or declared_dtype(config),
        quantization=config.section("quantization_config").text("quant_method"),
        tied=bool(text.flag("tie_word_embeddings") or config.flag("tie_word_embeddings")),
        vision="vision_config" in config,
        head_dim=_head_dim(text),
    )


def declared_dtype(config: Config) -> str | None:
    dtype = config.text("dtype") or config.text("torch_dtype")
    return dtype and dtype.removeprefix("torch.")


def _head_dim(config: Config) -> int | None:
    heads = config.count("num_attention_heads")
    return config.count("head_dim") or (_size(config, "hidden_size") // heads if heads else None)


def _size(config: Config, key: str) -> int:
    if size := config.count(key):
        return size
    raise NotUnderstood(f"the target's config leaves {key} to a default that the check cannot see")
