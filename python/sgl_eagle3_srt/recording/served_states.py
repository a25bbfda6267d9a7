"""Gives `learn` the target's hidden states, from a prefill of the server that is serving."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import safetensors.torch
from sglang.srt.layers.aux_hidden_states import pack_aux_hidden_states
from sglang.srt.layers.logits_processor import LogitsProcessor
from torch import Tensor

from sgl_eagle3.check.findings import refusal
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.control.actions import offer

# Decoding waits while states are serialised, so they leave in portions.
_PORTION_BYTES, _PIECE_TOKENS = 8 << 20, 64

# For each request that is being read: by where they start, the taps and final states of its pieces.
_wanted: dict[str, dict[int, tuple[Tensor, ...]]] = {}


def capture(original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kw: Any) -> Any:
    ours = [each for each in batch.reqs if each.rid in _wanted] if _wanted else []
    if not (ours and batch.forward_mode.is_extend()):
        return original(scheduler, batch, *args, **kw)
    for request in ours:
        request.skip_radix_cache_insert = True  # it would push users' prefixes out
    chunks = list(zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True))
    if not scheduler.metrics_collector_context.is_stats_logging_rank:  # all have whole states
        return original(scheduler, batch, *args, **kw)
    with contextlib.ExitStack() as hooks:
        # Prefill graphs leave the logits to Python, so this hook runs under them too.
        for part in scheduler.tp_worker.model_runner.model.modules():
            if isinstance(part, LogitsProcessor):
                hooks.enter_context(part.register_forward_pre_hook(lambda _, x: _keep(chunks, x)))
        return original(scheduler, batch, *args, **kw)


def _keep(chunks: list[tuple[Any, int, int]], inputs: tuple[Any, ...]) -> None:
    try:
        _, final, _, _, *aux = inputs
        has_taps = aux and aux[0] is not None
        parts, row = [pack_aux_hidden_states(aux[0]), final] if has_taps else [final], 0
        for request, start, length in chunks:
            if request.rid in _wanted:
                copies = (_to_host(part[row : row + length]) for part in parts)
                pieces = zip(*(each.split(_PIECE_TOKENS) for each in copies), strict=True)
                _wanted[request.rid].update(zip(itertools.count(start, _PIECE_TOKENS), pieces))
            row += length
    except Exception:  # users' requests share this batch, and the route will find nothing
        logger.debug("cannot read the hidden states", exc_info=True)


def _to_host(states: Tensor) -> Tensor:
    """A copy on a CPU too, where the next step may reuse the buffer."""
    return states.contiguous().to("cpu", non_blocking=True, copy=True)


def offer_actions(original: Callable[[Any], None], scheduler: Any) -> None:
    original(scheduler)
    if (status := status_of(scheduler.server_args)) is None:
        return

    def capture_states(requests: list[str]) -> None:
        if not status.is_target_on_disk:
            raise refusal(
                "the target's weights were updated in memory, so its files hold a stale lm_head",
                "save the target, and load it with /update_weights_from_disk or a restart",
            )
        _wanted.update({request: {} for request in requests})

    def collect_states(requests: list[str]) -> dict[str, Any]:
        """The next portion. The HTTP process asks until none is left, and joins the pieces."""
        portion: dict[str, Tensor] = {}
        room = _PORTION_BYTES
        for request in filter(_wanted.__contains__, requests):
            while _wanted[request] and room > 0:
                start, parts = _wanted[request].popitem()
                portion |= {f"{request} {start} {i}": part.clone() for i, part in enumerate(parts)}
                room -= sum(part.nbytes for part in parts)
            if not _wanted[request]:
                del _wanted[request]
        return {
            "pieces": safetensors.torch.save(portion),
            "has_more": any(request in _wanted for request in requests),
            "is_busy": not scheduler.is_fully_idle(),
        }

    offer("capture_states", capture_states)
    offer("collect_states", collect_states)
