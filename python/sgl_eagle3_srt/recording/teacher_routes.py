"""The routes through which `learn` uses the served target as its teacher."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import safetensors.torch
import torch
from fastapi import Response
from pydantic import BaseModel, Field
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import get_disagg
from torch import Tensor

from sgl_eagle3.check.findings import refusal
from sgl_eagle3.errors import shown
from sgl_eagle3.servers.admin import BUSY_HEADER, MOST_TEXTS, MOST_TOKENS
from sgl_eagle3_srt.base.requests import new_request_id
from sgl_eagle3_srt.control.routes import Control, control_of
from sgl_eagle3_srt.recording import traffic

_ANOTHER_SERVER = "run `learn` against a server that both prefills and decodes"


class Texts(BaseModel):
    input_ids: list[Annotated[list[int], Field(min_length=1)]] = Field(
        min_length=1, max_length=MOST_TEXTS
    )
    max_new_tokens: int = Field(1, ge=1, le=MOST_TOKENS)


class TeacherRoutes:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def answer(self, texts: Texts) -> dict[str, Any]:
        """Greedy answers that are neither counted nor recorded."""
        replies = await self._generate(texts, [new_request_id() for _ in texts.input_ids])
        return {"success": True, "output_ids": [reply["output_ids"] for reply in replies]}

    async def hidden_states(self, texts: Texts) -> Response:
        """The target's states at every token, as safetensors named 0, 1 and so on."""
        requests = [new_request_id() for _ in texts.input_ids]
        await self._control.ask("capture_states", requests=requests)
        try:
            await self._generate(Texts(input_ids=texts.input_ids), requests)
        finally:
            portions = await self._collect(requests)
        stored = await asyncio.to_thread(_in_order, portions, requests, texts.input_ids)
        is_busy = any(portion["is_busy"] for portion in portions)
        return Response(stored, headers={BUSY_HEADER: str(int(is_busy))})

    async def _collect(self, requests: list[str]) -> list[dict[str, Any]]:
        portions: list[dict[str, Any]] = []
        while True:
            portions += (latest := await self._control.ask("collect_states", requests=requests))
            if not any(portion["has_more"] for portion in latest):
                return portions

    async def _generate(self, texts: Texts, requests: list[str]) -> Any:
        manager = self._control.manager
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
            raise refusal(shown(error), "send shorter texts") from None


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


def add_routes(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    if (control := control_of(manager)) and traffic.is_asked_for(manager.server_args):
        routes = TeacherRoutes(control)
        control.route("POST", "answer", routes.answer)
        control.route("POST", "hidden_states", routes.hidden_states)
