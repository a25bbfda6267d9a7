"""The Plan: everything needed to build and serve one head on one target."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sgl_eagle3.checkpoint.families import IdRule

SWITCHES = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "qk_norm")

Supplier = Literal["head", "target"]
TokenMap = Literal["none", "d2t", "t2d"]


@dataclass(frozen=True)
class Tree:
    """The shape of one round of drafts. `topk` 1 is a chain."""

    steps: int
    topk: int
    draft_tokens: int

    @classmethod
    def chain(cls, steps: int) -> "Tree":
        return cls(steps, 1, steps + 1)

    def __str__(self) -> str:
        return f"{self.steps}/{self.topk}/{self.draft_tokens}"


@dataclass(frozen=True)
class Memory:
    """An estimate of what the draft adds to each rank, in bytes."""

    weights: int
    kv_per_token: int
    graph_buffers: int


@dataclass(frozen=True)
class Mla:
    """The sizes of multi-head latent attention, under their names in DeepSeek's config."""

    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool = True

    @property
    def cached_width(self) -> int:
        """One vector for each token stands for all its keys and values."""
        return self.kv_lora_rank + self.qk_rope_head_dim


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The only source of widths, taps and backends. Only sizes and taps have no default."""

    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    # With it, `kv_heads` is 1 and `head_dim` is a query's.
    mla: Mla | None = None
    layers: int = 1
    vocab_size: int  # rows of the embedding
    draft_vocab_size: int  # rows of the lm_head

    target_hidden_size: int
    target_layers: int
    target_mla: bool = False
    # Inputs of target layers, ascending; `target_layers` itself is the last layer's output.
    # Empty for a head that takes the target's final, normed state: it stores no `fc` and no
    # `layers.0.hidden_norm`, and that norm has weight one.
    taps: tuple[int, ...]
    taps_from: Literal["config", "default"] = "config"
    # How the target's class reads a config's layer ids.
    id_rule: IdRule = "outputs"

    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    # As in transformers: `rope_type` and its parameters, without `rope_theta`.
    rope_scaling: dict[str, Any] | None = field(default=None, hash=False)
    sliding_window: int | None = None  # keys in view, the token's own included
    # From the head's config: a window that helps after long prompts, and that a launch may lack.
    recommended_window: int | None = None
    # To serve in place of `sliding_window`: the flag's, else that one if the backend can apply it.
    draft_window: int | None = None
    max_positions: int  # covers the served context
    switches: tuple[str, ...] = ()  # those of SWITCHES that are on
    fc_bias: bool = False
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False

    embedding: Supplier = "target"
    lm_head: Supplier = "head"
    # "none": draft ids are target ids. "d2t": draft id i is target id i + d2t[i].
    # "t2d": draft id i is the i-th set bit of t2d, and a stored d2t is wrong.
    token_map: TokenMap = "none"
    # Stored names of the tensors that a loader must skip.
    unused_tensors: tuple[str, ...] = ()

    dtype: str = "bfloat16"
    quantization: str | None = None
    quantization_config: dict[str, Any] | None = field(default=None, hash=False)

    algorithm: str = "EAGLE3"
    dialect: str = "sgl-eagle3"
    blank: bool = False  # as `init` wrote it, so that its weights mean nothing
    # From the head's config: for a draft of fixed size, and the largest that a governor may draft.
    recommended: Tree | None = None
    recommended_largest: Tree | None = None
    tree: Tree | None = None  # to serve: the flags, else one of those, else SGLang's default

    # What will serve. None where only SGLang or the platform can say.
    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    draft_attention_backend: str | None = None
    # Those of the four that a finding has changed. A server sets these and no others, so that
    # SGLang's own defaults and gates decide the rest.
    changed_backends: tuple[str, ...] = ()

    memory: Memory | None = None

    def __post_init__(self) -> None:
        if unknown := set(self.switches) - set(SWITCHES):
            raise ValueError(f"unknown switches {sorted(unknown)}; valid: {', '.join(SWITCHES)}")
        if list(self.taps) != sorted(set(self.taps)):
            raise ValueError(f"taps must be distinct and ascending, not {list(self.taps)}")
        object.__setattr__(self, "switches", tuple(sorted(self.switches)))
        object.__setattr__(self, "taps", tuple(self.taps))

    @property
    def fc_in(self) -> int:
        """Inputs of `fc`; 0 for a head without taps."""
        return len(self.taps) * self.target_hidden_size

    @property
    def input_width(self) -> int:
        """Width of what the target hands the head for each token."""
        return self.fc_in or self.target_hidden_size

    @property
    def window(self) -> int | None:
        """The keys that a draft sees, its own included."""
        return self.draft_window or self.sliding_window

    @property
    def involves_mla(self) -> bool:
        """Then the attention backends are SGLang's to choose: our table describes none for MLA."""
        return self.mla is not None or self.target_mla

    def to_json(self) -> dict[str, Any]:
        values = {"fc_in": self.fc_in} | asdict(self)
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}
