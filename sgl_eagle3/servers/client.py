"""Requests to an SGLang server, and the few calls that a measurement needs."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from sgl_eagle3.check.findings import Finding, Refusal
from sgl_eagle3.errors import HIDDEN, UserError, shown
from sgl_eagle3.prompts import Conversation, as_request
from sgl_eagle3.prompts.messages import first_question
from sgl_eagle3.prompts.templated import Separators, TemplateRefusal
from sgl_eagle3.servers.sampling import GREEDY, Sampling

TokenIds = list[int]

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"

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


def key_from_environment() -> str | None:
    return os.environ.get("SGL_EAGLE3_API_KEY") or os.environ.get(ADMIN_KEY_VARIABLE)


class Unauthorized(UserError):
    pass


class Unreachable(UserError):
    pass


class Overloaded(UserError):
    """The same request may succeed later."""


class Connection:
    """Puts each failure into words, and those never hold the key."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        # Clients of the OpenAI API keep the address with its /v1.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._key = api_key
        self._http = httpx.Client(
            headers={b"Authorization": os.fsencode(f"Bearer {api_key}")} if api_key else None,
            trust_env=False,  # the key and users' tokens go to no proxy, which would be timed too
            # A kept connection can expire while another server has its turn.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._http.close()

    def request(
        self, path: str, body: object = None, seconds: float = _REQUEST_TIMEOUT_SECONDS
    ) -> httpx.Response:
        """A POST if it has a body, and otherwise a GET."""
        with self._open(path, body, seconds) as response:
            response.read()
            return response

    def explain_silence(self, error: httpx.TransportError) -> UserError:
        return self._unreachable(error)

    def _unreachable(self, error: Exception) -> UserError:
        return Unreachable(
            f"no answer from {shown(self.url)}: {self._quoted(error) or type(error).__name__}",
            "give the address of a running server, such as http://localhost:30000",
        )

    def _explain_status(self, path: str, status: int, text: str) -> UserError:
        cause = f"the server answered {path} with {status}: {self._quoted(text)}"
        return UserError(cause, "see its log")

    def _quoted(self, text: object) -> str:
        """A proxy's error page may repeat the request's headers."""
        return shown(str(text).replace(self._key, HIDDEN) if self._key else text)

    @contextlib.contextmanager
    def _open(
        self, path: str, body: object, seconds: float = _REQUEST_TIMEOUT_SECONDS
    ) -> Iterator[httpx.Response]:
        method = "GET" if body is None else "POST"
        timeout = httpx.Timeout(seconds, connect=_PROBE_TIMEOUT_SECONDS)
        try:
            with self._http.stream(method, self.url + path, json=body, timeout=timeout) as response:
                if not response.is_success:
                    response.read()
                    raise self._failure(path, response)
                yield response
        except httpx.LocalProtocolError:  # its text would quote the key
            raise UserError("the key cannot be sent in a header", "remove its line break") from None
        except UnicodeEncodeError as error:
            near = shown(error.object[max(0, error.start - 40) : error.end])
            raise UserError(f"cannot send what is not UTF-8: {near}", "use another name") from None
        except httpx.TransportError as error:
            raise self.explain_silence(error) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self._unreachable(error) from None

    def _failure(self, path: str, response: httpx.Response) -> Exception:
        status = response.status_code
        if status == httpx.codes.UNAUTHORIZED:
            which = "its --admin-api-key, if it has one" if "eagle3" in path else "its key"
            remedy = f"set SGL_EAGLE3_API_KEY to {which}"
            return Unauthorized("the server wants a key, or another than was given", remedy)
        if status == httpx.codes.FORBIDDEN:
            return Unauthorized(
                f"the server has no admin key, and so has closed {path}",
                "launch it with --admin-api-key KEY, and give that key here",
            )
        if findings := object_in(response).get("findings"):
            return Refusal(*(Finding(**each) for each in findings))
        error = self._explain_status(path, status, response.text)
        if status in (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE):
            return Overloaded(error.message, "send less at once, or raise --max-queued-requests")
        return error


def object_in(response: httpx.Response) -> dict[str, Any]:
    try:
        values = response.json()
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


class Client(Connection):
    def __init__(self, name: str, url: str, api_key: str | None = None) -> None:
        super().__init__(url, api_key)
        self.name = name

    def is_ready(self) -> bool:
        try:
            return self._http.get(f"{self.url}/ready", timeout=_PROBE_TIMEOUT_SECONDS).is_success
        except httpx.TransportError:
            return False

    def info(self) -> dict[str, Any]:
        return self.request("/server_info").json()

    def generate(self, **body: Any) -> Any:
        return self.request("/generate", body).json()

    def tokenize(self, conversation: Conversation) -> TokenIds:
        """The conversation in the server's own chat template, ready to be answered."""
        question = first_question(conversation)
        if "templated" not in question:
            body = as_request(conversation)
            return self.request("/tokenize", body).json()["tokens"]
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
            return self.request("/detokenize", body).json()["text"]

        return Separators.of(render)

    def tokenize_text(self, text: str) -> TokenIds:
        body = {"prompt": text, "add_special_tokens": False}
        return self.request("/tokenize", body).json()["tokens"]

    def detokenize(self, sequences: list[TokenIds]) -> list[str]:
        return self.request("/detokenize", {"tokens": sequences}).json()["text"]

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
        with self._open("/generate", body) as response:
            # Not iter_lines: it also breaks at U+2028, which may stand unescaped in the text.
            pending = b""
            for received in response.iter_bytes():
                *events, pending = (pending + received).split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {"):
                        reply = json.loads(event.removeprefix(b"data: "))
                        self._refuse_if_aborted(reply)
                        yield Completion.from_reply(reply)

    def _explain_status(self, path: str, status: int, text: str) -> UserError:
        return self._refusal(path, text)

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
        return UserError(f"the {self.name} server refused {path}: {self._quoted(reason)}", remedy)
