"""Rules on what the draft is: EAGLE3, something that another flag serves, or neither."""

from sgl_eagle3.check.findings import USE_ANOTHER_HEAD, Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.check.mla import unmodelled_in_mla
from sgl_eagle3.check.token_map import same_vocabulary
from sgl_eagle3.checkpoint.faults import NotUnderstood
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import sanitized

_ALGORITHMS = {
    Kind.EAGLE: "EAGLE",
    Kind.DFLASH: "DFLASH",
    Kind.DSPARK: "DSPARK",
    Kind.LANGUAGE_MODEL: "STANDALONE",
}
_FUSED = ("qkv_proj", "gate_up_proj", "fused_qkv_a_proj")


def check_kind(head: HeadSpec, target: TargetSpec, launch: Launch, found: Findings) -> bool:
    """Whether this is an EAGLE3 head to make a Plan for."""
    if head.kind in (Kind.EAGLE3, Kind.EAGLE3_MLA):
        _require_modelled(head, launch)
        if launch.algorithm != "EAGLE3":
            found.repaired(
                "algorithm",
                f"this is an EAGLE3 head, launched as {launch.algorithm}; serving it as EAGLE3",
                "it would be handed one hidden state instead of its taps, and guess nothing right",
                remedy="launch with --speculative-algorithm EAGLE3",
            )
        return True
    if head.kind is Kind.EAGLE and (misfit := _eagle_misfit(head, target, launch)):
        headline = f"this is {head.kind.value}, and for another target"
        found.error("head-kind", headline, misfit, remedy=USE_ANOTHER_HEAD)
    elif launch.algorithm == "EAGLE3":
        _refuse(head, found)
    return False


def _eagle_misfit(head: HeadSpec, target: TargetSpec, launch: Launch) -> str | None:
    fc, tokens = head.matrix("fc"), head.claims.sizes.get("vocab_size")
    if fc and fc[0] != target.hidden_size:
        return f"it is {fc[0]} wide; the target is {target.hidden_size} wide"
    # Only a claim, so not enough to stop a launch as EAGLE; but enough not to suggest one.
    if launch.algorithm == "EAGLE3" and tokens and not same_vocabulary(tokens, target.vocab_size):
        return f"it knows {tokens} tokens; the target has {target.vocab_size}"
    return None


def _refuse(head: HeadSpec, found: Findings) -> None:
    if head.kind is Kind.MTP:
        raise NotUnderstood(f"the draft is {head.kind.value}")
    if head.kind is Kind.UNKNOWN:
        if head.claims.dialect == "unknown" and "eagle3" in str(head.claims.architecture).lower():
            raise NotUnderstood(f"the head's architecture is {sanitized(head.claims.architecture)}")
        names = ", ".join(sanitized(tensor.name) for tensor in list(head.tensors.values())[:3])
        found.error(
            "head-kind",
            f"the draft is {head.kind.value}",
            f"a head stores fc.weight and a decoder layer; this stores {names or 'nothing'}",
            remedy=USE_ANOTHER_HEAD,
        )
    elif algorithm := _ALGORITHMS.get(head.kind):
        found.error(
            "head-kind",
            f"the draft is {head.kind.value}, not an EAGLE3 head",
            remedy=f"launch with --speculative-algorithm {algorithm}",
        )
    else:
        found.error(
            "head-kind",
            f"the draft is {head.kind.value}, which no SGLang algorithm serves",
            "it drafts all its tokens in one pass, from a mask token",
            remedy=USE_ANOTHER_HEAD,
        )


def _require_modelled(head: HeadSpec, launch: Launch) -> None:
    features = [f"its own {setting}" for setting in head.claims.unmodelled]
    if any(part in name for name in head.tensors for part in _FUSED):
        features.append("fused projections")
    if not head.claims.stock_builds_it and any(".experts." in name for name in head.tensors):
        features.append("experts")
    if not head.claims.uses_taps and "layers.0.hidden_norm.weight" in head.tensors:
        features.append("a hidden_norm although use_aux_hidden_state is false")
    is_mla = head.kind is Kind.EAGLE3_MLA
    if is_mla:
        features += unmodelled_in_mla(head)
    if features:
        layer = "MLA" if is_mla else "Llama"
        message = f"the head is not a plain {layer} layer: it has {', '.join(features)}"
        if launch.algorithm != "EAGLE3":
            raise NotUnderstood(
                message, "launch this EAGLE3 head with --speculative-algorithm EAGLE3"
            )
        raise NotUnderstood(message)
