"""The few calls to an SGLang server that a measurement needs."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts import Conversation

TokenIds = list[int]

_REQUEST_TIMEOUT_SECONDS = 1800
_PROBE_TIMEOUT_SECONDS = 5
# A server is still busy for a moment after its last answer, and would refuse the flush.
_FLUSH_WAIT_SECONDS = 30


@dataclass(frozen=True)
class Completion:
    token_ids: TokenIds
    verify_steps: int  # 0 without speculation, and until a streamed answer is complete

    @classmethod
    def from_reply(cls, reply: dict[str, Any]) -> "Completion":
        return cls(reply["output_ids"], reply["meta_info"].get("spec_verify_ct", 0))


class Client:
    def __init__(self, name: str, port: int) -> None:
        self.name, self.port = name, port
        self.url = f"http://127.0.0.1:{port}"
        self._http = httpx.Client(
            base_url=self.url,
            timeout=_REQUEST_TIMEOUT_SECONDS,
            trust_env=False,  # a proxy from the environment cannot reach our loopback
            # A kept connection can expire while the other server has its turn.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._http.close()

    def is_ready(self) -> bool:
        try:
            return self._http.get("/ready", timeout=_PROBE_TIMEOUT_SECONDS).is_success
        except httpx.TransportError:
            return False

    def info(self) -> dict[str, Any]:
        return self._request("GET", "/server_info").json()

    def generate(self, **body: Any) -> Any:
        return self._request("POST", "/generate", json=body).json()

    def flush_cache(self) -> None:
        self._request("POST", "/flush_cache", params={"timeout": _FLUSH_WAIT_SECONDS})

    def tokenize(self, conversation: Conversation) -> TokenIds:
        """The conversation in the server's own chat template, ready to be answered."""
        return self._request("POST", "/tokenize", json={"messages": conversation}).json()["tokens"]

    def detokenize(self, sequences: list[TokenIds]) -> list[str]:
        return self._request("POST", "/detokenize", json={"tokens": sequences}).json()["text"]

    def complete(
        self, prompts: list[TokenIds], max_new_tokens: int, **more: Any
    ) -> list[Completion]:
        """Greedy answers to prompts that are all in flight at once."""
        replies = self.generate(input_ids=prompts, sampling_params=_greedy(max_new_tokens), **more)
        for reply in replies:
            self._refuse_if_aborted(reply)
        return [Completion.from_reply(reply) for reply in replies]

    def stream(self, prompt: TokenIds, max_new_tokens: int) -> Iterator[Completion]:
        """The greedy answer so far, each time that it grows."""
        body = {"input_ids": prompt, "sampling_params": _greedy(max_new_tokens), "stream": True}
        with self._open("POST", "/generate", json=body) as response:
            # Not iter_lines: it also breaks at U+2028, which may stand unescaped in the text.
            pending = b""
            for received in response.iter_bytes():
                *events, pending = (pending + received).split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {"):
                        reply = json.loads(event.removeprefix(b"data: "))
                        self._refuse_if_aborted(reply)
                        yield Completion.from_reply(reply)

    def explain_silence(self, error: httpx.TransportError) -> UserError:
        return UserError(f"the {self.name} server stopped answering ({error})", "see its log")

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._open(method, path, **options) as response:
            response.read()
            return response

    @contextlib.contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._refusal(path, response.read().decode(errors="replace"))
                yield response
        except httpx.TransportError as error:
            raise self.explain_silence(error) from None

    def _refuse_if_aborted(self, reply: dict[str, Any]) -> None:
        """Some failures come with status 200, and must not be counted as short answers."""
        if "error" in reply:
            raise self._refusal("/generate", reply["error"])
        finish = reply["meta_info"].get("finish_reason") or {}
        if finish.get("type") == "abort":
            raise self._refusal("/generate", finish.get("message"))

    def _refusal(self, path: str, reason: object) -> UserError:
        remedy = {
            "/tokenize": "use a target with a chat template, or pass --chat-template",
            "/generate": "if a prompt is too long, shorten it or lower --max-new-tokens",
        }.get(path, "check that the launch flags leave this endpoint open")
        return UserError(f"the {self.name} server refused {path}: {shown(reason)}", remedy)


def _greedy(max_new_tokens: int) -> dict[str, int]:
    return {"temperature": 0, "max_new_tokens": max_new_tokens}
