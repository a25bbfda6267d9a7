"""Makes the target a teacher for `learn`, `train` and `probe`: the routes, and each rank's part."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, Field, NonNegativeInt
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import get_disagg
from torch import Tensor

from sgl_eagle3.checkpoint.tensors import TensorBytes, safetensors_chunks
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import refusal
from sgl_eagle3.servers.connection import BUSY_HEADER, MOST_TEXTS, MOST_TOKENS
from sgl_eagle3.teacher.trainer import Trainer
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.scope import is_a_users, new_request_id
from sgl_eagle3_srt.base.status import Status
from sgl_eagle3_srt.compat.protocols import Batch, Request, Scheduler
from sgl_eagle3_srt.live.ranks import Ranks
from sgl_eagle3_srt.models.aux_hidden_states import logits_processors, states_among

# Decoding waits while states are serialised, so they leave in portions.
_PORTION_BYTES, _PIECE_TOKENS = 8 << 20, 64
_ANOTHER_SERVER = "run `learn` against a server that both prefills and decodes"


class Texts(BaseModel):
    input_ids: list[Annotated[list[int], Field(min_length=1)]] = Field(
        min_length=1, max_length=MOST_TEXTS
    )


class AnswerRequest(Texts):
    max_new_tokens: int = Field(1, ge=1, le=MOST_TOKENS)


class StatesRequest(Texts):
    starts: list[NonNegativeInt] | None = None
    # A trainer's file in memory. It gets the bare rows, at a fraction of the cost of a reply.
    into: str | None = Field(None, pattern=r"^/proc/\d+/fd/\d+$")


class TeacherRoutes:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    async def answer(self, asked: AnswerRequest) -> dict[str, Any]:
        """Greedy answers that are neither counted nor recorded."""
        if sum(map(len, asked.input_ids)) > MOST_TOKENS:
            raise refusal(f"these texts hold more than {MOST_TOKENS} tokens", "send fewer at once")
        requests = [new_request_id() for _ in asked.input_ids]
        replies = await self._generate(requests, asked.input_ids, asked.max_new_tokens)
        return {"success": True, "output_ids": [reply["output_ids"] for reply in replies]}

    async def hidden_states(self, asked: StatesRequest) -> Response:
        """The target's states from each text's start on, as safetensors named 0, 1 and so on."""
        texts = asked.input_ids
        starts = [0] * len(texts) if asked.starts is None else asked.starts
        rows = [len(text) - start for text, start in zip(texts, starts, strict=False)]
        if len(starts) != len(texts) or min(rows) < 1:
            raise refusal("`starts` does not fit the texts", "give each a position within it")
        if asked.into and not Trainer.of_this_server():
            raise refusal("only a trainer's own server writes to a file", "leave `into` out")
        if sum(rows) > MOST_TOKENS and not asked.into:
            raise refusal(f"that is over {MOST_TOKENS} states", "ask for fewer at once")
        requests = [new_request_id() for _ in texts]
        await self._ranks.ask("capture_states", starts=dict(zip(requests, starts, strict=True)))
        try:
            await self._generate(requests, texts, 1)
        finally:
            portions = await self._collect(requests=requests, into=asked.into)
        pieces = [piece for portion in portions for piece in portion["pieces"]]
        tensors = {str(i): _joined(pieces, request, rows[i]) for i, request in enumerate(requests)}
        if asked.into:
            return Response()
        parts = list(safetensors_chunks(tensors))
        is_busy = any(portion["is_busy"] for portion in portions)
        headers = {BUSY_HEADER: str(int(is_busy)), "content-length": str(sum(map(len, parts)))}
        return StreamingResponse((memoryview(part) for part in parts), headers=headers)

    async def _collect(self, **which: Any) -> list[dict[str, Any]]:
        portions: list[dict[str, Any]] = []
        while True:
            portions += (latest := await self._ranks.ask("collect_states", **which))
            if not any(portion["has_more"] for portion in latest):
                return portions

    async def _generate(self, requests: list[str], texts: list[list[int]], new_tokens: int) -> Any:
        manager = self._ranks.manager
        if get_disagg().disaggregation_mode != "null":
            raise refusal("a disaggregated server cannot read texts alone", _ANOTHER_SERVER)
        if min(map(min, texts)) < 0 or max(map(max, texts)) >= manager.model_config.vocab_size:
            raise refusal("a token is not in the target's vocabulary", "use its own tokenizer")
        settings = {"temperature": 0, "max_new_tokens": new_tokens}
        request = GenerateReqInput(input_ids=texts, rid=requests, sampling_params=settings)
        try:
            return await anext(manager.generate_request(request))
        except ValueError as error:
            raise refusal(sanitized(error), "send shorter texts") from None


def _joined(pieces: list[dict[str, Any]], request: str, rows: int) -> TensorBytes:
    """With no copy: the pieces go out as they came."""
    own = [piece for piece in pieces if piece["request"] == request]
    if sum(piece["rows"] for piece in own) != rows:
        remedy = "use `train --engine transformers`; --log-level debug may show the cause"
        raise refusal("the server's prefill did not give all the hidden states", remedy)
    return TensorBytes("BF16", (rows, own[0]["width"]), lambda: (piece["data"] for piece in own))


@dataclass
class _Reading:
    start: int
    # The taps and the final states of a few tokens each, in the text's order.
    pieces: deque[tuple[Tensor, ...]] = field(default_factory=deque)


class StateCapture:
    """Takes the states from a prefill of the server that is serving."""

    def __init__(self, scheduler: Scheduler, status: Status) -> None:
        self._scheduler, self._status = scheduler, status
        self._readings: dict[str, _Reading] = {}

    def capture_states(self, starts: dict[str, int]) -> None:
        if not self._status.is_target_on_disk:
            raise refusal(
                "the target's weights were updated in memory, so its files hold a stale lm_head",
                "save the target, and load it with /update_weights_from_disk or a restart",
            )
        self._readings |= {request: _Reading(start) for request, start in starts.items()}

    def collect_states(self, requests: list[str], into: str | None) -> dict[str, Any]:
        """The next portion. The HTTP process asks until none is left."""
        portion, room = [], _PORTION_BYTES
        for request in filter(self._readings.__contains__, requests):
            pieces = self._readings[request].pieces
            while pieces and room > 0:
                portion.append(piece := _side_by_side(request, pieces.popleft()))
                if into:
                    with open(into, "ab") as file:
                        file.write(piece.pop("data"))
                else:
                    room -= len(piece["data"])
            if not pieces:
                del self._readings[request]
        return {
            "pieces": portion,
            "has_more": any(request in self._readings for request in requests),
            "is_busy": not self._scheduler.is_fully_idle(),
        }

    def longest_cached_prefix(self, request: Request, usual: int) -> int:
        """What the cache serves is not computed, and so has no states."""
        reading = self._readings.get(request.rid)
        return min(usual, reading.start) if reading else usual

    @contextlib.contextmanager
    def prefilling(self, batch: Batch) -> Iterator[None]:
        for request in batch.reqs:
            if not is_a_users(request):
                request.skip_radix_cache_insert = True  # it would push users' prefixes out
        with contextlib.ExitStack() as hooks:
            if any(request.rid in self._readings for request in batch.reqs):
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
            for request, done, length in chunks:
                reading = self._readings.get(request.rid)
                # A mixed chunk may also hold a step past the text's end.
                if reading and reading.start - length < done < len(request.origin_input_ids):
                    if done <= reading.start:  # a retracted request starts over
                        reading.pieces.clear()
                    rows = slice(row + max(0, reading.start - done), row + length)
                    copies = (_to_host(part[rows]).split(_PIECE_TOKENS) for part in parts)
                    reading.pieces.extend(zip(*copies, strict=True))
                row += length
        except Exception:  # users' requests share this batch, and the route will find nothing
            logger.debug("cannot read the hidden states", exc_info=True)


def _to_host(states: Tensor) -> Tensor:
    """A copy on a CPU too, where the next step may reuse the buffer."""
    return states.contiguous().to("cpu", non_blocking=True, copy=True)


def _side_by_side(request: str, parts: tuple[Tensor, ...]) -> dict[str, Any]:
    rows, width = len(parts[0]), sum(part.shape[1] for part in parts)
    data = bytearray(rows * width * torch.bfloat16.itemsize)
    torch.cat(parts, -1, out=torch.frombuffer(data, dtype=torch.bfloat16).view(rows, width))
    return {"request": request, "rows": rows, "width": width, "data": data}
