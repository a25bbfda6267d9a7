"""An estimate of what the draft adds to each rank."""

import math

from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint import Memory, Plan, required_tensors

DEFAULT_REQUESTS = 48  # SGLang's cap when it speculates
_SHARDED = ("q_proj", "_b_proj", "o_proj.weight", "mlp.", "embed_tokens", "lm_head")
_SHARDED_BY_KV_HEAD = ("k_proj", "v_proj")
_FOUR_BITS = ("awq", "gptq", "fp4")
_LOGIT_BYTES = 4


def estimate_memory(plan: Plan, launch: Launch) -> Memory:
    item = 4 if plan.dtype == "float32" else 2
    ranks = launch.draft_tp_size
    kv_ranks = min(ranks, plan.kv_heads)
    sharded = (*_SHARDED, "fc.") if plan.mla else _SHARDED
    weights = 0.0
    for name, shape in required_tensors(plan).items():
        parts = ranks if any(part in name for part in sharded) else 1
        parts = kv_ranks if any(part in name for part in _SHARDED_BY_KV_HEAD) else parts
        weights += math.prod(shape) * _item_bytes(name, plan, item) / parts
    kv_item = 1 if launch.kv_cache_dtype.startswith("fp8") else item
    cached = plan.mla.cached_width if plan.mla else 2 * (plan.kv_heads // kv_ranks) * plan.head_dim
    kv_per_token = plan.layers * cached * kv_item
    requests = launch.max_running_requests or DEFAULT_REQUESTS
    tokens = requests * (plan.tree.draft_tokens if plan.tree else 8)
    per_token = plan.input_width * item + plan.draft_vocab_size * _LOGIT_BYTES
    return Memory(
        int(weights), kv_per_token, requests * plan.hidden_size * item + tokens * per_token
    )


def _item_bytes(name: str, plan: Plan, item: int) -> float:
    if name == "d2t":
        return 8
    if plan.quantization and name.endswith("_proj.weight"):
        return 0.5 if any(method in plan.quantization for method in _FOUR_BITS) else 1
    return item
