"""What a head's config claims, whichever trainer wrote it. Dialects end here."""

from dataclasses import dataclass
from typing import Literal

from sgl_eagle3.checkpoint.config import Config, Rope, read_rope
from sgl_eagle3.checkpoint.export import IDS, MLA_ARCHITECTURE, PRODUCER, STOCK_ARCHITECTURE
from sgl_eagle3.checkpoint.plan import Tree
from sgl_eagle3.checkpoint.target import declared_dtype

_DIALECT_OF_ARCHITECTURE = {
    STOCK_ARCHITECTURE: "specforge",
    MLA_ARCHITECTURE: "specforge",
    "LlamaForCausalLMEagle4": "specforge",
    "LlamaForCausalLM": "safeailab",
    "Eagle3LlamaForCausalLM": "angelslim",
    "Qwen3Eagle3Model": "deepspec",
}
_MLA_SIZES = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_MODELOPT_KEYS = ("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm")
# The norms of each that SGLang builds. (key, the value that departs from them)
_OTHER_NORMS = tuple(zip(_MODELOPT_KEYS, (False, False, True), strict=True))


@dataclass(frozen=True)
class TapIds:
    key: str
    ids: tuple[int, ...]
    name: Literal["outputs", "inputs"]
    read_by_stock: bool


@dataclass(frozen=True, kw_only=True)
class Claims:
    """None, or empty, where the config is silent."""

    dialect: str
    architecture: str | None
    stock_architecture: str  # the class of SGLang's that has this head's tensors
    sizes: dict[str, int]  # by their transformers names
    tap_ids: tuple[TapIds, ...]  # the most authoritative first
    uses_taps: bool
    switches: dict[str, bool]
    biases: bool
    tied: bool
    relies_on_embedding: bool
    rms_norm_eps: float
    rope: Rope
    rope_interleave: bool  # of an MLA head
    sliding_window: int | None
    ignored_window: int | None  # stated, but not clearly meant for this head
    recommended_window: int | None
    dtype: str | None
    recommended: Tree | None
    recommended_largest: Tree | None
    blank: bool
    target_name: str | None
    target_layers: int | None
    unmodelled: tuple[str, ...]  # settings that a Plan cannot express

    @property
    def stock_builds_it(self) -> bool:
        """Whether stock SGLang takes this config for an EAGLE3 head at all."""
        return self.architecture == self.stock_architecture and self.dialect != "speculators"


def read_claims(config: Config, is_mla: bool = False) -> Claims:
    dialect = _dialect(config)
    eagle = config.section("eagle_config")
    layer = config.section("transformer_layer_config") if dialect == "speculators" else config
    places = (eagle, config, config.section("spec_config"))
    window, meant = _window(layer)
    verifier = config.section("speculators_config").section("verifier")
    return Claims(
        dialect=dialect,
        architecture=next(iter(config.texts("architectures")), None),
        stock_architecture=MLA_ARCHITECTURE if is_mla else STOCK_ARCHITECTURE,
        sizes=_sizes(config, layer, is_mla),
        tap_ids=_tap_ids(config, dialect),
        uses_taps=eagle.flag("use_aux_hidden_state") is not False,
        switches=_switches(places),
        biases=any(layer.flag(key) for key in ("bias", "attention_bias")),
        tied=bool(config.flag("tie_word_embeddings")),
        relies_on_embedding=dialect == "speculators" or eagle.text("embedding") == "head",
        rms_norm_eps=layer.number("rms_norm_eps") or 1e-6,
        rope=read_rope(layer),
        # SGLang takes a null for false, and only an absent key for true.
        rope_interleave=bool(layer.values.get("rope_interleave", True)),
        sliding_window=window if meant else None,
        ignored_window=None if meant else window,
        recommended_window=_recommended_window(eagle),
        dtype=declared_dtype(config) or declared_dtype(layer),
        recommended=_recommended(config),
        recommended_largest=_tree(eagle.section("recommended_largest")),
        blank=is_blank(eagle.values.get("provenance")),
        target_name=verifier.text("name_or_path") or config.text("target_model_name_or_path"),
        target_layers=eagle.count("target_layers") or config.count("num_target_layers"),
        unmodelled=_unmodelled(layer, eagle),
    )


def is_blank(provenance: object) -> bool:
    """Whether `init` wrote the head, so that its weights mean nothing."""
    return isinstance(provenance, dict) and provenance.get("blank") is True


def _dialect(config: Config) -> str:
    eagle = config.section("eagle_config")
    if "transformer_layer_config" in config:
        return "speculators"
    if eagle.text("producer") == PRODUCER:
        return PRODUCER
    if any(key in eagle.values for key in _MODELOPT_KEYS):
        return "modelopt"
    architecture = next(iter(config.texts("architectures")), "")
    return _DIALECT_OF_ARCHITECTURE.get(architecture, "unknown")


def _sizes(config: Config, layer: Config, is_mla: bool) -> dict[str, int]:
    layer_keys = (
        *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"),
        *("num_attention_heads", "num_key_value_heads", "head_dim"),
        *(_MLA_SIZES if is_mla else ()),
    )
    sizes = {key: layer.count(key) for key in layer_keys}
    for key in ("draft_vocab_size", "target_hidden_size", "num_aux_hidden_states"):
        sizes[key] = config.count(key)
    return {key: size for key, size in sizes.items() if size is not None}


def _tap_ids(config: Config, dialect: str) -> tuple[TapIds, ...]:
    eagle, spec = config.section("eagle_config"), config.section("spec_config")
    outputs, angelslim = "target_layer_ids", "aux_hidden_states_layer_ids"
    lists = [
        TapIds(f"eagle_config.{IDS}", eagle.integers(IDS), "outputs", read_by_stock=True),
        TapIds(IDS, config.integers(IDS), "inputs", read_by_stock=False),
        TapIds(outputs, config.integers(outputs), "outputs", read_by_stock=False),
        TapIds(f"spec_config.{outputs}", spec.integers(outputs), "outputs", read_by_stock=False),
        TapIds(angelslim, config.integers(angelslim), "outputs", read_by_stock=False),
    ]
    if dialect == "speculators":
        lists.insert(0, lists.pop(1))
    return tuple(ids for ids in lists if ids.ids)


def _switches(places: tuple[Config, ...]) -> dict[str, bool]:
    spellings = {
        "fc_norm": ("fc_norm", "use_aux_norm"),
        "norm_before_fc": ("norm_before_fc",),
        "norm_before_residual": ("norm_before_residual",),
        "norm_output": ("norm_output",),
    }
    stated = {
        switch: [place.flag(key) for place in places for key in keys if key in place]
        for switch, keys in spellings.items()
    }
    return {switch: any(values) for switch, values in stated.items() if values}


def _window(layer: Config) -> tuple[int | None, bool]:
    """The stated window, and whether it is meant: trainers copy the key from the target."""
    used = layer.flag("use_sliding_window")
    kinds = layer.texts("layer_types")
    if used is False or (kinds and "sliding_attention" not in kinds):
        return None, False
    if layer.values.get("sliding_window") in (0, -1):
        return None, False
    window = layer.count("sliding_window")
    if kinds:
        return window, set(kinds) == {"sliding_attention"}
    windowed_by_design = (
        "efficient_lm_head_config" in layer or layer.text("model_type") == "mistral"
    )
    return window, bool(used) or windowed_by_design


def _recommended_window(eagle: Config) -> int | None:
    window = eagle.count("recommended_window")
    if window == 1:  # SGLang's backends disagree on what no earlier key means
        raise eagle.invalid("recommended_window", "a whole number above one")
    return window


def _tree(sizes: Config) -> Tree | None:
    if steps := sizes.count("steps"):
        return Tree(steps, sizes.count("topk") or 1, sizes.count("draft_tokens") or steps + 1)
    return None


def _recommended(config: Config) -> Tree | None:
    if own := _tree(config.section("eagle_config").section("recommended")):
        return own
    match config.section("speculators_config").values.get("proposal_methods"):
        case [{"speculative_tokens": int(depth)}, *_] if 0 < depth < 64:
            return Tree.chain(depth)
    return None


def _unmodelled(layer: Config, eagle: Config) -> tuple[str, ...]:
    settings = [key for key, value in _OTHER_NORMS if eagle.flag(key) is value]
    if layer.text("hidden_act") not in (None, "silu"):
        settings.append("hidden_act")
    if layer.number("partial_rotary_factor") not in (None, 1):
        settings.append("partial_rotary_factor")
    if layer.flag("rope_is_neox_style") is False:
        settings.append("rope_is_neox_style")
    if (layer.text("model_type") or "").startswith(("gemma", "llama4")):
        settings.append("model_type")
    return tuple(settings)
