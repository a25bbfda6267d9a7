"""Run every rule, and gather their answers into a Plan."""

import math
from dataclasses import asdict, replace

from sgl_eagle3.check.backends import Backends, choose_backends
from sgl_eagle3.check.draft_attention import with_draft_backend, with_draft_window
from sgl_eagle3.check.exactness import with_exact_window
from sgl_eagle3.check.features import check_blank_head, steers
from sgl_eagle3.check.geometry import check_geometry, check_sharding
from sgl_eagle3.check.head_config import (
    check_architecture,
    check_biases,
    check_positions,
    check_switches,
)
from sgl_eagle3.check.kind import check_identity, check_images
from sgl_eagle3.check.taps import check_taps
from sgl_eagle3.check.tensors import check_fc_format, check_inventory, check_precision
from sgl_eagle3.check.tree import check_verification, choose_tree, with_chain_if_better
from sgl_eagle3.check.vocabulary import check_vocabulary
from sgl_eagle3.checkpoint import Memory, Plan, Tree, required_tensors
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.settings import Launch

DEFAULT_REQUESTS = 48  # SGLang's cap when it speculates
_SHARDED = ("q_proj", "_b_proj", "o_proj.weight", "mlp.", "embed_tokens", "lm_head")
_SHARDED_BY_KV_HEAD = ("k_proj", "v_proj")
_FOUR_BITS = ("awq", "gptq", "fp4")
_LOGIT_BYTES = 4


def make_plan(head: HeadSpec, target: TargetSpec, launch: Launch, found: Findings) -> Plan | None:
    claims = head.claims
    check_architecture(head, found)
    taps = check_taps(head, target, found) if check_fc_format(head, found) else None
    geometry = check_geometry(head, found)
    if geometry:
        check_sharding(geometry, launch, found)
    vocabulary = check_vocabulary(head, target, launch, found)
    check_identity(head, target, taps, found)
    switches = check_switches(head, found)
    biases = check_biases(head, found)
    positions = check_positions(head, target, launch, found)
    precision = check_precision(head, target, launch, found)
    as_served = replace(launch, speculative_algorithm="EAGLE3")
    is_governed = steers("governor", as_served, is_blank=claims.blank)
    if claims.blank and not is_governed:
        check_blank_head(as_served, found)
    largest = claims.recommended_largest if is_governed else None
    tree = choose_tree(largest or claims.recommended, target, launch, found)
    backends = _backends(tree, head, target, launch, found)
    if target.has_window:
        tree = with_exact_window(tree, backends, launch, found)
    if not (taps and geometry and vocabulary):
        return None
    plan = Plan(
        **vars(geometry),
        **asdict(vocabulary),
        **asdict(positions),
        **asdict(precision),
        **asdict(backends),
        **biases,
        target_hidden_size=target.hidden_size,
        target_layers=target.layers,
        target_mla=target.mla,
        taps=taps.layers,
        taps_from=taps.origin,
        id_rule=target.family.ids,
        rms_norm_eps=claims.rms_norm_eps,
        switches=switches,
        dialect=claims.dialect,
        blank=claims.blank,
        recommended=claims.recommended,
        recommended_largest=claims.recommended_largest,
        tree=tree,
    )
    if not plan.involves_mla:
        plan = with_draft_backend(plan, launch, found)
    plan = with_chain_if_better(plan, launch, is_governed, found)
    plan = with_draft_window(plan, launch, found)
    if target.vision and not plan.changed_backends:
        # SGLang tunes these per phase, in ways that the table does not follow.
        plan = replace(plan, **asdict(Backends()), draft_attention_backend=None)
    unused = check_inventory(head, plan, found)
    check_images(plan, target, found)
    check_verification(plan, launch, found)
    if found.fatal:
        return None
    return replace(plan, unused_tensors=unused, memory=estimate_memory(plan, launch))


def _backends(
    tree: Tree | None, head: HeadSpec, target: TargetSpec, launch: Launch, found: Findings
) -> Backends:
    if not target.family.has_usual_backends or head.kind is Kind.EAGLE3_MLA:
        return Backends()
    topk = tree.topk if tree else 1
    if launch.speculative_eagle_topk:  # SGLang chooses by the one that we put in its place
        launch = replace(launch, speculative_eagle_topk=topk)
    return choose_backends(
        launch,
        sinks=target.has_sinks,
        window=target.has_window,
        head_dim=target.head_dim,
        topk=topk,
        found=found,
    )


def estimate_memory(plan: Plan, launch: Launch) -> Memory:
    """What the draft adds to each rank."""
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
