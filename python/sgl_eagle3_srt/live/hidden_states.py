"""Lets `learn` use the served target as its teacher: the routes, and each rank's part."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import safetensors.torch
import torch
from fastapi import Response
from pydantic import BaseModel, Field
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import get_disagg
from torch import Tensor

from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import refusal
from sgl_eagle3.servers.connection import BUSY_HEADER, MOST_TEXTS, MOST_TOKENS
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.scope import new_request_id
from sgl_eagle3_srt.base.status import Status
from sgl_eagle3_srt.compat.protocols import Batch, Request, Scheduler
from sgl_eagle3_srt.live.ranks import Ranks
from sgl_eagle3_srt.models.aux_hidden_states import logits_processors, states_among

# Decoding waits while states are serialised, so they leave in portions.
_PORTION_BYTES, _PIECE_TOKENS = 8 << 20, 64
_ANOTHER_SERVER = "run `learn` against a server that both prefills and decodes"


class TeacherRequest(BaseModel):
    input_ids: list[Annotated[list[int], Field(min_length=1)]] = Field(
        min_length=1, max_length=MOST_TEXTS
    )
    max_new_tokens: int = Field(1, ge=1, le=MOST_TOKENS)


class TeacherRoutes:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    async def answer(self, texts: TeacherRequest) -> dict[str, Any]:
        """Greedy answers that are neither counted nor recorded."""
        replies = await self._generate(texts, [new_request_id() for _ in texts.input_ids])
        return {"success": True, "output_ids": [reply["output_ids"] for reply in replies]}

    async def hidden_states(self, texts: TeacherRequest) -> Response:
        """The target's states at every token, as safetensors named 0, 1 and so on."""
        requests = [new_request_id() for _ in texts.input_ids]
        await self._ranks.ask("capture_states", requests=requests)
        try:
            await self._generate(TeacherRequest(input_ids=texts.input_ids), requests)
        finally:
            portions = await self._collect(requests)
        stored = await asyncio.to_thread(_in_order, portions, requests, texts.input_ids)
        is_busy = any(portion["is_busy"] for portion in portions)
        return Response(stored, headers={BUSY_HEADER: str(int(is_busy))})

    async def _collect(self, requests: list[str]) -> list[dict[str, Any]]:
        portions: list[dict[str, Any]] = []
        while True:
            portions += (latest := await self._ranks.ask("collect_states", requests=requests))
            if not any(portion["has_more"] for portion in latest):
                return portions

    async def _generate(self, texts: TeacherRequest, requests: list[str]) -> Any:
        manager = self._ranks.manager
        if get_disagg().disaggregation_mode != "null":
            raise refusal("a disaggregated server cannot read texts alone", _ANOTHER_SERVER)
        if sum(map(len, texts.input_ids)) > MOST_TOKENS:
            raise refusal(f"these texts hold more than {MOST_TOKENS} tokens", "send fewer at once")
        vocabulary = range(manager.model_config.vocab_size)
        if not all(token in vocabulary for text in texts.input_ids for token in text):
            raise refusal("a token is not in the target's vocabulary", "use its own tokenizer")
        request = GenerateReqInput(
            input_ids=texts.input_ids,
            rid=requests,
            cache_salt=requests,  # a cached prefix would not be computed
            sampling_params={"temperature": 0, "max_new_tokens": texts.max_new_tokens},
        )
        try:
            return await anext(manager.generate_request(request))
        except ValueError as error:
            raise refusal(sanitized(error), "send shorter texts") from None


def _in_order(portions: list[dict[str, Any]], requests: list[str], texts: list[list[int]]) -> bytes:
    chunks: dict[str, dict[int, list[Tensor]]] = {}
    for portion in portions:
        for name, piece in sorted(safetensors.torch.load(portion["pieces"]).items()):
            request, start, _ = name.split()
            chunks.setdefault(request, {}).setdefault(int(start), []).append(piece.bfloat16())
    found = {
        request: torch.cat([torch.cat(parts, -1) for _, parts in sorted(by_start.items())])
        for request, by_start in chunks.items()
    }
    if [len(found.get(request, ())) for request in requests] != list(map(len, texts)):
        remedy = "use `sgl-eagle3 train --from HEAD`; --log-level debug may show the cause"
        raise refusal("the server's prefill did not give all the hidden states", remedy)
    stored: bytes = safetensors.torch.save({str(i): found[r] for i, r in enumerate(requests)})
    return stored


class StateCapture:
    """Takes the states from a prefill of the server that is serving."""

    def __init__(self, scheduler: Scheduler, status: Status) -> None:
        self._scheduler, self._status = scheduler, status
        # For each request that is being read: the taps and final states of its pieces, by start.
        self.wanted: dict[str, dict[int, tuple[Tensor, ...]]] = {}

    def capture_states(self, requests: list[str]) -> None:
        if not self._status.is_target_on_disk:
            raise refusal(
                "the target's weights were updated in memory, so its files hold a stale lm_head",
                "save the target, and load it with /update_weights_from_disk or a restart",
            )
        self.wanted.update({request: {} for request in requests})

    def collect_states(self, requests: list[str]) -> dict[str, Any]:
        """The next portion. The HTTP process asks until none is left, and joins the pieces."""
        portion: dict[str, Tensor] = {}
        room = _PORTION_BYTES
        for request in filter(self.wanted.__contains__, requests):
            while self.wanted[request] and room > 0:
                start, parts = self.wanted[request].popitem()
                portion |= {f"{request} {start} {i}": part.clone() for i, part in enumerate(parts)}
                room -= sum(part.nbytes for part in parts)
            if not self.wanted[request]:
                del self.wanted[request]
        return {
            "pieces": safetensors.torch.save(portion),
            "has_more": any(request in self.wanted for request in requests),
            "is_busy": not self._scheduler.is_fully_idle(),
        }

    @contextlib.contextmanager
    def reading(self, batch: Batch) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            ours = [each for each in batch.reqs if each.rid in self.wanted]
            if ours and batch.forward_mode.is_extend():
                for request in ours:
                    request.skip_radix_cache_insert = True  # it would push users' prefixes out
                chunks = list(zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True))
                # Prefill graphs leave the logits to Python, so this hook runs under them too.
                for part in self._logits_processors():
                    hook = part.register_forward_pre_hook(lambda _, x: self._keep(chunks, x))
                    hooks.enter_context(hook)
            yield

    def _logits_processors(self) -> list[Any]:
        """Of a replica's first rank only, since every rank has the whole states."""
        if not self._scheduler.metrics_collector_context.is_stats_logging_rank:
            return []
        return logits_processors(self._scheduler.tp_worker.model_runner.model)

    def _keep(self, chunks: list[tuple[Request, int, int]], inputs: tuple[Any, ...]) -> None:
        try:
            parts, row = states_among(inputs), 0
            for request, start, length in chunks:
                if request.rid in self.wanted:
                    copies = (_to_host(part[row : row + length]) for part in parts)
                    pieces = zip(*(each.split(_PIECE_TOKENS) for each in copies), strict=True)
                    starts = itertools.count(start, _PIECE_TOKENS)
                    self.wanted[request.rid].update(zip(starts, pieces, strict=False))
                row += length
        except Exception:  # users' requests share this batch, and the route will find nothing
            logger.debug("cannot read the hidden states", exc_info=True)


def _to_host(states: Tensor) -> Tensor:
    """A copy on a CPU too, where the next step may reuse the buffer."""
    return states.contiguous().to("cpu", non_blocking=True, copy=True)
