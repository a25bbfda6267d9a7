"""Makes the target hand over exactly the Plan's aux hidden states, and stop when the draft is gone.

A tap is the input of a layer, so tap k is what SGLang calls layer id k - 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.aux_hidden_states import AuxHiddenStateList, pack_aux_hidden_states
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.runtime_context import get_server_args
from torch import Tensor

from sgl_eagle3.checkpoint.families import FAMILIES, USUAL
from sgl_eagle3_srt.base.status import plan_of
from sgl_eagle3_srt.compat.hooks import Around

_PARTS = "srt.model_executor.model_runner_components"


class _FinalTap:
    """Takes the input of a decoder's final norm, and returns it as the last of its taps."""

    def __init__(self, decoder: Any) -> None:
        self.taken = AuxHiddenStateList()
        self._decoder, self._forward = decoder, decoder.forward

        @functools.wraps(self._forward)
        def forward(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
            output = self._forward(*args, **kwargs)
            hidden, taps = output if isinstance(output, tuple) else (output, AuxHiddenStateList())
            # An idle rank of DP attention skips the norm, and nobody reads its states.
            last = self.taken.pop() if self.taken else hidden
            if isinstance(taps, Tensor):  # already packed side by side
                return hidden, torch.cat([taps, last], -1)
            taps.append(last)
            return hidden, taps

        # Not a module hook: prefill graphs capture `forward` itself, and replace it to replay.
        decoder.forward = forward
        decoder.norm.final_tap = self

    def remove(self) -> None:
        self._decoder.forward = self._forward


@Around(
    f"{_PARTS}.attention_backend_setup.configure_aux_hidden_state_capture",
    "model eagle_use_aux_hidden_state eagle_aux_hidden_state_layer_ids",
)
def follow_the_plan(original: Callable[..., None], *, model: Any, **choice: Any) -> None:
    plan = plan_of(get_server_args())
    if plan and choice["eagle_use_aux_hidden_state"]:
        enable_aux_hidden_states(original, model, plan.taps, choice)
    else:
        original(model=model, **choice)


def enable_aux_hidden_states(
    configure: Callable[..., None], model: Any, taps: tuple[int, ...], choice: dict[str, Any]
) -> None:
    """`choice` holds the arguments that SGLang had for its own `configure`."""
    family = FAMILIES.get(type(model).__name__, USUAL)
    decoders = [part for part in model.modules() if hasattr(part, "layers_to_capture")]
    native = list(taps)
    for decoder in decoders:
        if len(decoder.layers) in native and not family.final_tap:
            _FinalTap(decoder)
            native.pop()
    ids = [tap - 1 for tap in native]
    ours = {"eagle_use_aux_hidden_state": bool(taps), "eagle_aux_hidden_state_layer_ids": ids}
    configure(model=model, **choice | ours)
    if family.ids == "first-is-1":  # such a class guesses what the ids mean
        decoders[0].layers_to_capture = native


@Around("srt.layers.layer_boundary.residual.batch.final_norm", "layernorm capture")
def final_norm(
    original: Callable[..., Tensor], hidden: Tensor, batch: Any, norm: Any, *args: Any, **kw: Any
) -> Tensor:
    if tap := getattr(norm, "final_tap", None):
        kw["capture"] = tap.taken.capture
    return original(hidden, batch, norm, *args, **kw)


def disable_aux_hidden_states(model: torch.nn.Module) -> None:
    part: Any
    for part in model.modules():
        if tap := vars(part).pop("final_tap", None):
            tap.remove()
        for name in ("capture_aux_hidden_states", "_is_layer_to_capture"):
            if hasattr(part, name):
                setattr(part, name, False)
        if hasattr(part, "layers_to_capture"):
            part.layers_to_capture = []


def logits_processors(model: torch.nn.Module) -> list[LogitsProcessor]:
    """Their inputs hold every token's states. A vision model may use its text model's."""
    return [part for part in model.modules() if isinstance(part, LogitsProcessor)]


def states_among(inputs: tuple[Any, ...]) -> list[Tensor]:
    """Of a logits processor: the taps side by side, if there are any, and the final states."""
    _, final, _, _, *aux = inputs
    return [pack_aux_hidden_states(aux[0]), final] if aux and aux[0] is not None else [final]
