"""Rules on what the draft is, such as EAGLE3 or another algorithm's, and what target it is for."""

import re

from sgl_eagle3.check.taps import Taps
from sgl_eagle3.check.vocabulary import same_vocabulary
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.export import PRODUCER
from sgl_eagle3.checkpoint.faults import NotUnderstood
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import MEASURE, USE_ANOTHER_HEAD, Findings
from sgl_eagle3.launch.settings import Launch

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
        features += _unmodelled_in_mla(head)
    if features:
        layer = "MLA" if is_mla else "Llama"
        message = f"the head is not a plain {layer} layer: it has {', '.join(features)}"
        if launch.algorithm != "EAGLE3":
            raise NotUnderstood(
                message, "launch this EAGLE3 head with --speculative-algorithm EAGLE3"
            )
        raise NotUnderstood(message)


def _unmodelled_in_mla(head: HeadSpec) -> list[str]:
    """What a Plan can state for a Llama head, and not for this one."""
    fc, names = head.matrix("fc"), head.tensors
    features = {
        "quantized weights": head.quantized_tensor is not None,
        "norm_before_fc": "input_norm.weight" in names,
        "biases in its layer": any(n.startswith("layers.") and n.endswith(".bias") for n in names),
        "an fc that is as wide as its input": fc is not None and fc[0] == fc[1],
    }
    return [feature for feature, present in features.items() if present]


def check_identity(head: HeadSpec, target: TargetSpec, taps: Taps | None, found: Findings) -> None:
    """Hints that a head of the right widths was still trained for another target."""
    hints = []
    named = head.claims.target_name
    if named and _letters(named.rstrip("/").rpartition("/")[2]) not in _letters(target.name):
        hints.append(f"its config names {sanitized(named)}; the target is {sanitized(target.name)}")
    depths = [head.claims.target_layers] if head.claims.target_layers else _depths_implied(taps)
    if depths and target.layers not in depths:
        depth = " or ".join(map(str, depths))
        hints.append(f"its taps suit a target of {depth} layers; this one has {target.layers}")
    if hints:
        found.warning("other-target", "this head may be for another target", *hints, remedy=MEASURE)
    is_foreign = head.claims.dialect != PRODUCER
    if target.family.tap_holds == "mlp" and head.claims.uses_taps and is_foreign:
        found.warning(
            "tap-content",
            "SGLang taps this target's MLP outputs, without the residual stream",
            "a head that was trained on transformers' hidden states has never seen such inputs",
            remedy="measure it with `sgl-eagle3 probe`; adapt it with `sgl-eagle3 train --from`",
        )
    if target.vision:
        found.warning(
            "vision-target",
            "the check covers only the text part of this target",
            "a head that was trained on text alone guesses badly after an image",
            remedy="compare accept lengths on requests with and without images",
        )


def _depths_implied(taps: Taps | None) -> list[int]:
    """Trainers tap layer 2, the middle, and two or three before the end."""
    if taps is None or len(taps.layers) != 3 or taps.layers[0] != 2:
        return []
    _, middle, late = taps.layers
    return [depth for depth in (late + 2, late + 3) if depth // 2 == middle]


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def check_images(plan: Plan, target: TargetSpec, found: Findings) -> None:
    """In prefill, SGLang hands the head a vision target's embeddings of a prompt with an image."""
    if target.vision and plan.hidden_size != target.hidden_size:
        found.repaired(
            "image-embeddings",
            "giving the head its own embeddings of a prompt, with a placeholder for each image",
            f"its own are {plan.hidden_size} wide, and the target's {target.hidden_size}",
            "SGLang alone serves text with this head, and stops at the first image",
            remedy="none needed; the head still sees the image in the target's hidden states",
        )
