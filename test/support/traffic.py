"""Seeded mixes of requests. Each has one right answer, so two servers' replies can be compared."""

import json
import random
import re
from dataclasses import dataclass, replace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support import tiny

ROUTES = ("generate", "v1/completions", "v1/chat/completions")
_WAVE = 20  # requests
# Each leaves a sampled request only the likeliest token.
_NARROW_FILTERS = ({"top_p": 1e-6}, {"min_p": 1.0}, {"top_k": 5, "top_p": 0.9, "min_p": 1.0})


@dataclass(frozen=True)
class Request:
    route: str
    prompt: str | list[int]  # text only for a chat
    sampling: dict  # under the native route's names
    stream: bool = False
    logprobs: bool = False
    choices: int = 1
    tools: bool = False

    def prompt_ids(self, server):
        is_text = isinstance(self.prompt, str)
        return server.tokenize(self.messages) if is_text else self.prompt

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]


def splitting_tokenizer():
    """For tiny models: words, Chinese, and tokens that end inside a character or complete one."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    letters = [chr(code) for code in range(32, 127)]
    chinese = [chr(code) for code in range(0x4E00, 0x4E40)]  # their first two bytes are the same
    whole = [*letters, *chinese[:16], *(f"{letter} " for letter in "abcdefghijklmnop")]
    pieces = [spell(text)[0][0] for text in whole]
    pieces += [spell(f"{text}一")[0][0][:-1] for text in (*chinese[:32], *letters[:32])]
    pieces += [spell(character)[0][0][-1] for character in chinese]
    random.Random(0).shuffle(pieces)
    vocabulary = {piece: number for number, piece in enumerate([*pieces, "</s>"])}
    assert len(vocabulary) == tiny.VOCAB
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
    )


def tool_call(lead, name, arguments, gap="", stream=True):
    """A regex makes the model write `lead` and a call. The prompt quotes them, for lookup."""
    call = json.dumps({"name": name, "arguments": arguments})
    text = f"{lead}<tool_call>{gap}{call}{gap}</tool_call>"
    sampling = {"temperature": 0, "regex": re.escape(text), "max_new_tokens": len(text) + 1}
    return Request(ROUTES[2], text, sampling, stream, tools=True)


class Traffic:
    """Takes stops from what `server` answers to each prompt, so that they do occur.

    With `call_gap`, which is what the server's parser wants inside a call's tags, some call tools.
    """

    def __init__(self, server, prompts, longest, context, seed=0, call_gap=None):
        self._random, self._longest, self._context = random.Random(seed), longest, context
        self._call_gap = call_gap
        usual = {"temperature": 0, "max_new_tokens": longest, "ignore_eos": True}
        ids = [Request("", prompt, {}).prompt_ids(server) for prompt in prompts]
        answers = server.generate(input_ids=ids, sampling_params=usual)
        self._cases = list(zip(prompts, ids, answers, strict=True))

    def requests(self, count):
        """In waves that each use a few options, since one request can change its batch's path."""
        options = (
            *(self._stop_strings, self._stop_strings, self._stop_regexes, self._stop_tokens),
            *(self._penalties, self._least_length, self._filters, self._bias),
        )
        requests = []
        while len(requests) < count:
            wave = self._random.sample(options, self._random.randint(2, 5))
            logprobs = self._random.choice((0, 0, 0.6))
            requests += [self._request(wave, logprobs) for _ in range(_WAVE)]
        return requests[:count]

    def _request(self, options, share_with_logprobs):
        draw = self._random
        if self._call_gap is not None and draw.random() < 0.06:
            return self._tool_call()
        prompt, ids, usual = draw.choice(self._cases)
        route = draw.choice(ROUTES if isinstance(prompt, str) else ROUTES[:2])
        sampling = {"temperature": 0, "max_new_tokens": draw.randint(1, self._longest)}
        for option in options:
            sampling |= option(usual) if draw.random() < 0.5 else {}
        for name in ("no_stop_trim", "ignore_eos"):
            sampling[name] = draw.random() < 0.15
        sampling["skip_special_tokens"] = draw.random() < 0.8
        if least := sampling.get("min_new_tokens"):
            sampling["max_new_tokens"] = max(least, sampling["max_new_tokens"])
        request = Request(
            route,
            prompt if "chat" in route else ids,
            sampling,
            stream=draw.random() < 0.5,
            logprobs=draw.random() < share_with_logprobs,
            choices=2 if route != "generate" and draw.random() < 0.05 else 1,
        )
        return self._at_the_limit(request, ids) if draw.random() < 0.04 else request

    def _tool_call(self):
        draw = self._random
        lead = draw.choice(("", "So", "I see.", "Let me look."))
        call = draw.choice((("now", {}), ("weather", {"city": "Rome"})))
        request = tool_call(lead, *call, self._call_gap, stream=draw.random() < 0.9)
        return replace(request, choices=2) if draw.random() < 0.05 else request

    def _snippets(self, usual):
        """Near each other, and in any order, so that one step often holds several."""
        text, draw = usual["text"], self._random
        near = draw.randrange(len(text) // 2 + 1)
        starts = [near + draw.randrange(10) for _ in range(draw.randint(1, 3))]
        snippets = (text[start : start + draw.randint(1, 8)].split("�")[0] for start in starts)
        return [snippet for snippet in snippets if snippet] or ["never"]

    def _stop_strings(self, usual):
        return {"stop": self._snippets(usual)}

    def _stop_regexes(self, usual):
        shapes = ("{}", "(?:{})$", "(?:{}).", "(?:{}|never)")
        escaped = map(re.escape, self._snippets(usual))
        return {"stop_regex": [self._random.choice(shapes).format(text) for text in escaped]}

    def _stop_tokens(self, usual):
        return {"stop_token_ids": self._random.sample(usual["output_ids"], 2)}

    def _penalties(self, _usual):
        ranges = {
            "frequency_penalty": (-0.5, 1.5),
            "presence_penalty": (-0.5, 1.5),
            "repetition_penalty": (0.8, 1.6),
        }
        names = self._random.sample(list(ranges), self._random.randint(1, 3))
        return {name: round(self._random.uniform(*ranges[name]), 2) for name in names}

    def _least_length(self, usual):
        return self._stop_tokens(usual) | {"min_new_tokens": self._random.randint(1, self._longest)}

    def _filters(self, _usual):
        return {"temperature": 0.8} | self._random.choice(_NARROW_FILTERS)

    def _bias(self, usual):
        token = self._random.choice(usual["output_ids"])
        return {"logit_bias": {str(token): self._random.choice((-5.0, 2.0))}}

    def _at_the_limit(self, request, ids):
        """Asks for all the room that is left, for one token more, or for no number at all."""
        room = self._random.randint(4, self._longest)
        prompt = (ids * self._context)[room - self._context :]
        wanted = self._random.choice((room, room, room + 1, None))
        sampling = request.sampling | {"max_new_tokens": wanted, "min_new_tokens": 0}
        return replace(request, route="generate", prompt=prompt, sampling=sampling, choices=1)
