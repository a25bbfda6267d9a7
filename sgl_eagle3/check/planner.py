"""Run every rule, and gather their answers into a Plan."""

from dataclasses import asdict, replace

from sgl_eagle3.check.backends import Backends, choose_backends
from sgl_eagle3.check.default_tree import with_chain_if_better
from sgl_eagle3.check.draft_backend import with_draft_backend
from sgl_eagle3.check.draft_window import with_draft_window
from sgl_eagle3.check.drafts import check_verification, choose_tree
from sgl_eagle3.check.exactness import with_exact_masks, with_exact_shape
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.geometry import check_geometry, check_sharding
from sgl_eagle3.check.identity import check_identity
from sgl_eagle3.check.images import check_images
from sgl_eagle3.check.inventory import check_inventory
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.check.memory import estimate_memory
from sgl_eagle3.check.positions import check_positions
from sgl_eagle3.check.precision import check_fc_format, check_precision
from sgl_eagle3.check.steering import steers
from sgl_eagle3.check.switches import check_architecture, check_biases, check_switches
from sgl_eagle3.check.taps import check_taps
from sgl_eagle3.check.vocabulary import check_vocabulary
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import TargetSpec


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
    is_governed = steers("governor", replace(launch, speculative_algorithm="EAGLE3"))
    largest = claims.recommended_largest if is_governed else None
    tree = choose_tree(largest or claims.recommended, target, launch, found)
    backends = _backends(tree, head, target, launch, found)
    if target.has_window:
        tree = with_exact_shape(tree, backends, launch, found)
        tree = with_exact_masks(tree, backends, launch, found)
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
