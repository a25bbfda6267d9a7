"""The few calls to an SGLang server that a measurement needs."""

import contextlib
import functools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts import Conversation, as_request
from sgl_eagle3.prompts.messages import first_question
from sgl_eagle3.prompts.templated import Separators, TemplateRefusal
from sgl_eagle3.servers.sampling import GREEDY, Sampling

TokenIds = list[int]

_REQUEST_TIMEOUT_SECONDS = 1800
_PROBE_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Completion:
    token_ids: TokenIds
    verify_steps: int  # 0 without speculation, and until a streamed answer is complete
    steps_by_accepted: list[int]  # how many accepted no draft, one, two, and so on

    @classmethod
    def from_reply(cls, reply: dict[str, Any]) -> "Completion":
        meta = reply["meta_info"]
        counts = meta.get("spec_correct_drafts_histogram", [])
        return cls(reply["output_ids"], meta.get("spec_verify_ct", 0), counts)


@dataclass(frozen=True)
class Answer(Completion):
    first_token_seconds: float
    seconds: float


def loopback(port: int) -> str:
    return f"http://127.0.0.1:{port}"


class Client:
    def __init__(self, name: str, url: str, api_key: str | None = None) -> None:
        self.name, self.url = name, url
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=httpx.Timeout(_REQUEST_TIMEOUT_SECONDS, connect=_PROBE_TIMEOUT_SECONDS),
            trust_env=False,  # a proxy cannot reach our loopback, and would be timed too
            # A kept connection can expire while another server has its turn.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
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

    def tokenize(self, conversation: Conversation) -> TokenIds:
        """The conversation in the server's own chat template, ready to be answered."""
        question = first_question(conversation)
        if "templated" not in question:
            body = as_request(conversation)
            return self._request("POST", "/tokenize", json=body).json()["tokens"]
        try:
            return self.tokenize_text(self._separators.prompt(question["content"]))
        except TemplateRefusal as refusal:
            raise UserError(
                f"the {self.name} server's chat template does not fit the prompts: {refusal}",
                "use text that this target's template wrote, or rows of messages",
            ) from None

    @functools.cached_property
    def _separators(self) -> Separators:
        def render(chat: Conversation) -> str:
            body = {"tokens": self.tokenize(chat), "skip_special_tokens": False}
            return self._request("POST", "/detokenize", json=body).json()["text"]

        return Separators.of(render)

    def tokenize_text(self, text: str) -> TokenIds:
        body = {"prompt": text, "add_special_tokens": False}
        return self._request("POST", "/tokenize", json=body).json()["tokens"]

    def detokenize(self, sequences: list[TokenIds]) -> list[str]:
        return self._request("POST", "/detokenize", json={"tokens": sequences}).json()["text"]

    def complete(
        self, prompts: list[TokenIds], max_new_tokens: int, **more: Any
    ) -> list[Completion]:
        """Greedy answers to prompts that are all in flight at once."""
        params = GREEDY.params(max_new_tokens)
        replies = self.generate(input_ids=prompts, sampling_params=params, **more)
        for reply in replies:
            self._refuse_if_aborted(reply)
        return [Completion.from_reply(reply) for reply in replies]

    def answer(
        self, prompt: TokenIds, max_new_tokens: int, cache_salt: str, sampling: Sampling = GREEDY
    ) -> Answer:
        """Streams the first token and then the rest, so that the client takes no CPU in between."""
        start = time.perf_counter()
        updates = self.stream(
            prompt, max_new_tokens, max_new_tokens + 1, sampling, cache_salt=cache_salt
        )
        arrivals = [(update, time.perf_counter() - start) for update in updates]
        if not arrivals:
            raise self._refusal("/generate", "its stream was empty")
        (_, first), (whole, seconds) = arrivals[0], arrivals[-1]
        return Answer(**vars(whole), first_token_seconds=first, seconds=seconds)

    def stream(
        self,
        prompt: TokenIds,
        max_new_tokens: int,
        interval: int = 1,
        sampling: Sampling = GREEDY,
        **more: Any,
    ) -> Iterator[Completion]:
        """The answer so far, each time that it has grown by `interval` tokens."""
        params = sampling.params(max_new_tokens) | {"stream_interval": interval}
        body = {"input_ids": prompt, "sampling_params": params, "stream": True, **more}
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
        return UserError(
            f"the {self.name} server does not answer ({error})", "check its address and its log"
        )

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
        if "Unauthorized" in str(reason):
            remedy = "set SGL_EAGLE3_API_KEY to the server's key"
        return UserError(f"the {self.name} server refused {path}: {shown(reason)}", remedy)
