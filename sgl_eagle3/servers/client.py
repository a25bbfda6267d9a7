"""Has an SGLang server tokenize and answer, and times the answers."""

import functools
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from sgl_eagle3.errors import UserError
from sgl_eagle3.prompts import Conversation, as_request
from sgl_eagle3.prompts.logged import CHAT, COMPLETIONS, GENERATE
from sgl_eagle3.prompts.messages import Json, first_question
from sgl_eagle3.prompts.templated import Separators, TemplateRefusal
from sgl_eagle3.servers.connection import Connection

TokenIds = list[int]


@dataclass(frozen=True)
class Sampling:
    """Fields carry the names and the meanings of SGLang's sampling parameters."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = -1  # no limit
    ignore_eos: bool = False

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def params(self, max_new_tokens: int) -> dict[str, Any]:
        return asdict(self) | {"max_new_tokens": max_new_tokens}

    def __str__(self) -> str:
        if self.is_greedy:
            return "Greedy"
        top_p = f", top-p {self.top_p:g}" if self.top_p < 1 else ""
        top_k = f", top-k {self.top_k}" if self.top_k > 0 else ""
        return f"Temperature {self.temperature:g}{top_p}{top_k}"


GREEDY = Sampling()


@dataclass(frozen=True)
class Replayed(Sampling):
    """A logged request's own fields, for its own route."""

    route: str = GENERATE
    body: Json = field(default_factory=dict)

    def params(self, max_new_tokens: int) -> dict[str, Any]:
        limit = "max_new_tokens" if self.route == GENERATE else "max_tokens"
        params = self.body | {limit: max_new_tokens}
        for least in params.keys() & {"min_tokens", "min_new_tokens"}:
            params[least] = min(params[least], max_new_tokens)
        endless = {"ignore_eos": True, "stop": None, "stop_regex": None}
        return params | endless if self.ignore_eos else params


class Rejected(UserError):
    """The fault is the request's, so others may be served."""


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
    is_sampled: bool = False


class Client(Connection):
    def __init__(self, name: str, url: str, api_key: str | None = None) -> None:
        super().__init__(url, api_key)
        self.name = name

    def info(self) -> dict[str, Any]:
        return self.request("/server_info").json()

    def generate(self, **body: Any) -> Any:
        return self.request("/generate", body).json()

    def tokenize(self, conversation: Conversation) -> TokenIds:
        """The conversation in the server's own chat template, ready to be answered."""
        question = first_question(conversation)
        if "tokens" in question:
            return question["tokens"].prompt.tolist()
        if question.get("templated") == "bare":
            return self.request("/tokenize", {"prompt": question["content"]}).json()["tokens"]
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
        if isinstance(sampling, Replayed) and sampling.route != GENERATE:
            updates = self._replay(prompt, max_new_tokens, cache_salt, sampling)
        else:
            updates = self.stream(
                prompt, max_new_tokens, max_new_tokens + 1, sampling, cache_salt=cache_salt
            )
        arrivals = [(update, time.perf_counter() - start) for update in updates]
        if not arrivals:
            raise self._refusal("/generate", "its stream was empty")
        (_, first), (whole, seconds) = arrivals[0], arrivals[-1]
        sampled = not sampling.is_greedy
        return Answer(**vars(whole), first_token_seconds=first, seconds=seconds, is_sampled=sampled)

    def _replay(
        self, prompt: TokenIds, max_new_tokens: int, cache_salt: str, request: Replayed
    ) -> Iterator[Completion]:
        """OpenAI's routes stream every step. A chat's tokens come only with its end."""
        asked: dict[str, Json] = {
            CHAT: {"return_output_ids_in_sglext": True},
            COMPLETIONS: {"prompt": prompt, "return_token_ids": True},
        }
        body = request.params(max_new_tokens) | asked[request.route]
        body |= {"stream": True, "cache_salt": cache_salt, "return_spec_tokens_details": True}
        tokens, counts = TokenIds(), Json()
        for event in self._events(request.route, body):
            for choice in event["choices"]:
                if choice.get("finish_reason") == "abort":
                    raise self._refusal(request.route, "it aborted the answer")
                tokens += choice.get("token_ids") or []
            more = event.get("sglext") or {}
            [tokens] = more.get("output_ids") or [tokens]
            counts = more.get("spec_tokens_details") or counts
            yield Completion.from_reply({"output_ids": tokens, "meta_info": counts})
        if not tokens:
            raise self._refusal(request.route, "its reply has no token ids")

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
        for reply in self._events("/generate", body):
            self._refuse_if_aborted(reply)
            yield Completion.from_reply(reply)

    def _events(self, path: str, body: Json) -> Iterator[Json]:
        with self._open(path, body) as response:
            # Not iter_lines: it also breaks at U+2028, which may stand unescaped in the text.
            pending = b""
            for received in response.iter_bytes():
                *events, pending = (pending + received).split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {"):
                        reply = json.loads(event.removeprefix(b"data: "))
                        if error := reply.get("error"):
                            status = error.get("code", 0) if isinstance(error, dict) else 0
                            raise self._explain_status(path, status, error)
                        yield reply

    def _explain_status(self, path: str, status: int, text: str) -> UserError:
        return self._refusal(path, text, Rejected if status == 400 else UserError)

    def _refuse_if_aborted(self, reply: dict[str, Any]) -> None:
        """Some failures come with status 200, and must not be counted as short answers."""
        if "error" in reply:
            raise self._refusal("/generate", reply["error"])
        finish = reply["meta_info"].get("finish_reason") or {}
        if finish.get("type") == "abort":
            raise self._refusal("/generate", finish.get("message"))

    def _refusal(self, path: str, reason: object, kind: type[UserError] = UserError) -> UserError:
        remedy = {
            **dict.fromkeys(
                (CHAT, COMPLETIONS), "correct the request, or give the launch flags that it needs"
            ),
            "/tokenize": "use a target with a chat template, or pass --chat-template",
            "/generate": "if a prompt is too long, shorten it or lower --max-new-tokens",
        }.get(path, "check that the launch flags leave this endpoint open")
        return kind(f"the {self.name} server refused {path}: {self._quoted(reason)}", remedy)
