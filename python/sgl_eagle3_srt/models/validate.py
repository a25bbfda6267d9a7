"""Validates what was really loaded and allocated against the real target."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3.check import Plan
from sgl_eagle3.checkpoint.export import MLA_ARCHITECTURE, STOCK_ARCHITECTURE

_DEFAULT_TAP_COUNT = 3
BORROWABLE = ("embed_tokens.weight", "lm_head.weight")


class HeadMismatch(Exception):
    """Each message gives both values."""


@dataclass(frozen=True)
class Widths:
    taps: int  # of what the target hands over
    hidden: int  # of the head's own state
    logits: int


def is_known_head(head: Any) -> bool:
    """One of SGLang's two EAGLE3 classes. By name, which spares Llama launches DeepSeek's code."""
    return any(cls.__name__ in (STOCK_ARCHITECTURE, MLA_ARCHITECTURE) for cls in type(head).__mro__)


def validate_head(draft_runner: Any, target_runner: Any, plan: Plan | None) -> Widths | None:
    """None for a head whose layout only SGLang knows."""
    if not target_runner.spec_algorithm.is_eagle3():
        return None  # an MTP layer, of which only SGLang knows what it borrows from the target
    head = draft_runner.model
    if error := getattr(head, "load_error", None):
        raise error
    validate_values(head, plan)
    captures = target_runner.spec_aux_config
    has_taps = captures.eagle_use_aux_hidden_state
    if plan is None and not (is_known_head(head) and has_taps):
        return None

    target_hidden = target_runner.model_config.hidden_size
    ids = captures.eagle_aux_hidden_state_layer_ids
    tap_count = (len(ids) if ids else _DEFAULT_TAP_COUNT) if has_taps else 1
    given = tap_count * target_hidden
    hidden, taken = _fc_shape(head.model.fc) if has_taps else (head.config.hidden_size,) * 2
    if plan is None and hasattr(target_runner.model_config.hf_text_config, "hc_mult"):
        given = taken  # such a target's layers pass on several streams
    if taken != given:
        raise HeadMismatch(
            f"fc.weight takes {taken} inputs, and the target gives {given} "
            f"({tap_count} layers x {target_hidden})"
        )
    if draft_runner.dtype != target_runner.dtype:
        raise HeadMismatch(
            f"the head is {draft_runner.dtype}, and the target {target_runner.dtype}"
        )
    loaded = Widths(taken, hidden, head.config.draft_vocab_size)
    planned = Widths(plan.input_width, plan.hidden_size, plan.draft_vocab_size) if plan else loaded
    if loaded != planned:
        raise HeadMismatch(f"the loaded head has {loaded}, and the Plan {planned}")
    return planned


def _fc_shape(fc: Any) -> tuple[int, int]:
    """An MLA head's is one of SGLang's layers, whose weight may be a shard, or packed."""
    is_whole = isinstance(fc, torch.nn.Linear)
    return (fc.out_features, fc.in_features) if is_whole else (fc.output_size, fc.input_size)


def validate_values(head: torch.nn.Module, plan: Plan | None) -> None:
    suppliers = (plan.embedding, plan.lm_head) if plan else ("target", "target")
    unloaded = tuple(name for name, by in zip(BORROWABLE, suppliers, strict=True) if by == "target")
    for name, weight in head.named_parameters():
        is_plain = weight.is_floating_point() and weight.element_size() > 1 and weight.numel() > 0
        is_loaded = name.endswith(("weight", "bias")) and not name.endswith(unloaded)
        # The extremes carry any NaN or infinity, and need no copy of the tensor.
        if is_plain and is_loaded and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise HeadMismatch(f"{name} holds NaN or infinity in {weight.dtype}")


def validate_buffer(name: str, buffer: Tensor, width: int, dtype: torch.dtype) -> None:
    if (buffer.shape[-1], buffer.dtype) != (width, dtype):
        raise HeadMismatch(
            f"the {name} buffer is {buffer.shape[-1]} wide in {buffer.dtype}, "
            f"and the head's weights need {width} in {dtype}"
        )
