"""Sends the same requests to a plain and a speculating server, and compares whole replies."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import httpx

from support.parser_scripts import offered

TOP = 3  # log-probabilities for each token
_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens")


@dataclass
class Choice:
    text: str = ""
    finish: object = None  # the reason, and the stop that matched
    tokens: list = field(default_factory=list)  # as far as the route tells them
    logprobs: list = field(default_factory=list)  # for each token: its own, then the likeliest
    calls: dict = field(default_factory=dict)  # by index: the name, then the arguments
    longest_chunk: int = 0  # in characters


@dataclass
class Reply:
    choices: list
    usage: dict = field(default_factory=dict)
    refusal: object = None
    steps: int = 0  # of verification, on the native route


def send(server, request):
    with httpx.Client(timeout=600, trust_env=False, verify=False) as client:  # loads no CAs
        response = client.post(f"{server.url}/{request.route}", json=_body(request))
    if not response.is_success:
        return Reply([], refusal=(response.status_code, response.text))
    events = response.content.split(b"\n\n") if request.stream else [b"data: " + response.content]
    updates = [json.loads(event[6:]) for event in events if event.startswith(b"data: {")]
    if "error" in updates[-1]:
        return Reply([], refusal=updates[-1]["error"])
    return _native(updates) if request.route == "generate" else _openai(updates, request.choices)


def send_all(server, requests, in_flight=8):
    with ThreadPoolExecutor(in_flight) as pool:
        return list(pool.map(lambda request: send(server, request), requests))


def _body(request):
    if request.route == "generate":
        body = {"input_ids": request.prompt, "sampling_params": request.sampling}
        wanted = {"return_logprob": True, "top_logprobs_num": TOP}
    else:
        body = {_OPENAI_NAMES.get(name, name): value for name, value in request.sampling.items()}
        body |= {"model": "default", "n": request.choices}
        body |= {"stream_options": {"include_usage": True}} if request.stream else {}
        is_chat = "chat" in request.route
        body |= {"messages": request.messages} if is_chat else {"prompt": request.prompt}
        body |= {"tools": offered("chat")} if request.tools else {}
        wanted = {"logprobs": True, "top_logprobs": TOP} if is_chat else {"logprobs": TOP}
    return body | {"stream": request.stream} | (wanted if request.logprobs else {})


def _native(updates):
    """Each update holds the whole answer so far."""
    last, meta = updates[-1], updates[-1]["meta_info"]
    assert all(last["text"].startswith(update["text"]) for update in updates)
    rows = zip(*(meta.get(f"output_{k}_logprobs", []) for k in ("token", "top")), strict=True)
    logprobs = [[own[0], *(entry[0] for entry in top)] for own, top in rows]
    choice = Choice(last["text"], meta["finish_reason"], last["output_ids"], logprobs)
    usage = {name: meta.get(name) for name in _COUNTS}
    return Reply([choice], usage, steps=meta.get("spec_verify_ct", 0))


def _openai(updates, count):
    choices = [Choice() for _ in range(count)]
    for part in (part for update in updates for part in update["choices"]):
        choice, message = choices[part["index"]], part.get("delta") or part.get("message") or {}
        text = part.get("text") or message.get("content") or ""
        choice.text, choice.longest_chunk = choice.text + text, max(choice.longest_chunk, len(text))
        for call in message.get("tool_calls") or ():
            more = "".join(call["function"].get(key) or "" for key in ("name", "arguments"))
            choice.calls[call["index"]] = choice.calls.get(call["index"], "") + more
        if reason := part["finish_reason"]:  # only a stream names the stop after a call
            choice.finish = (reason, None if reason == "tool_calls" else part.get("matched_stop"))
        scores = part.get("logprobs") or {}
        for entry in scores.get("content") or ():
            choice.tokens.append(entry["token"])
            choice.logprobs.append([each["logprob"] for each in (entry, *entry["top_logprobs"])])
        choice.tokens += scores.get("tokens", ())
        rows = zip(scores.get("token_logprobs", ()), scores.get("top_logprobs", ()), strict=True)
        choice.logprobs += [[own, *top.values()] for own, top in rows]
    return Reply(choices, {name: updates[-1]["usage"].get(name) for name in _COUNTS})


@dataclass
class Comparison:
    plain: object  # the server, which is asked again to explain a difference
    tolerance: float  # of a log-probability
    same: int = 0
    ties: int = 0
    slips: int = 0  # where the plain server's stream is not its own text, and ours is
    differences: list = field(default_factory=list)

    def add(self, request, plain, ours):
        if self._are_same(plain, ours):
            self.same += 1
        elif self._is_slip(request, plain, ours):
            self.slips += 1
        elif self._is_tie(request, plain, ours):
            self.ties += 1
        else:
            self.differences.append(f"{request}\n plain: {plain}\n  ours: {ours}")

    def __str__(self):
        counts = f"{self.same} same, {self.ties} ties, {self.slips} slips of the plain stream"
        return "\n".join([f"{counts}, {len(self.differences)} different", *self.differences[:8]])

    def _are_same(self, plain, ours):
        def exact(reply):
            parts = [
                (c.text, [*c.calls.values()], c.finish, c.tokens, [*map(len, c.logprobs)])
                for c in reply.choices
            ]
            return reply.refusal, reply.usage, parts

        def rounded(reply):
            return [value for choice in reply.choices for row in choice.logprobs for value in row]

        return exact(plain) == exact(ours) and all(
            math.isclose(one, other, abs_tol=self.tolerance)
            for one, other in zip(rounded(plain), rounded(ours), strict=True)
        )

    def _is_slip(self, request, plain, ours):
        """Ours is the plain server's unstreamed reply, and its own stream is not.

        That can repeat a character, hold the start of a stop, or lose text that it read late.
        """
        if not (request.stream and plain.choices and ours.choices):
            return False
        return self._are_same(send(self.plain, replace(request, stream=False)), ours)

    def _is_tie(self, request, plain, ours):
        """Each text that differs takes the runner-up where the two likeliest tokens were level."""
        if not (plain.choices and ours.choices):
            return False
        answer = self.plain.generate(
            input_ids=request.prompt_ids(self.plain),
            sampling_params=request.sampling,
            return_logprob=True,
            top_logprobs_num=2,
        )
        tokens, tops = answer["output_ids"], answer["meta_info"]["output_top_logprobs"]
        forks = [
            [*tokens[:at], second[1]]
            for at, (first, second) in enumerate(tops)
            if first[0] - second[0] < self.tolerance
        ]
        starts = tuple(text.rstrip("�") for text in self.plain.detokenize(forks)) if forks else ()
        others = {each.text for each in plain.choices + ours.choices} - {answer["text"]}
        return bool(others) and all(text.startswith(starts) for text in others)


def compare(plain, ours, requests, tolerance):
    """Returns the Comparison, and our replies."""
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda server: send_all(server, requests), (plain, ours)))
    comparison = Comparison(plain, tolerance)
    for case in zip(requests, *replies, strict=True):
        comparison.add(*case)
    return comparison, replies[1]
