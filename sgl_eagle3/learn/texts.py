"""Chooses the recorded requests to learn from, and those to judge on."""

import zlib
from array import array
from dataclasses import dataclass, field

import torch

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.learn.served import Served
from sgl_eagle3.samples import Sample
from sgl_eagle3.traffic.segments import Exchange, read_newest_first
from sgl_eagle3.train.judge import FEWEST_CHATS

FEWEST_PROMPTS = 100
FEWEST_HELD_OUT = FEWEST_CHATS
_HELD_OUT_ONE_IN = 6
_LONGEST_TEXT, _LONGEST_ANSWER = 8192, 1024
_MOST_TOKENS = 4_000_000


@dataclass
class Texts:
    """The newest first. A prompt's side never changes, so no parent has learned a held-out one."""

    training: list[Sample] = field(default_factory=list)
    held_out: list[Sample] = field(default_factory=list)  # one for each prompt
    prompts: int = 0
    left_out: int = 0  # too long a prompt, or too short an answer
    times: list[float] = field(default_factory=list)

    @property
    def missing_prompts(self) -> int:
        to_judge = _HELD_OUT_ONE_IN * (FEWEST_HELD_OUT - len(self.held_out))
        return max(0, FEWEST_PROMPTS - self.prompts, to_judge)


def recorded_texts(served: Served) -> Texts:
    texts, longest = Texts(), min(_LONGEST_TEXT, served.longest_text)
    answers: dict[bytes, set[bytes]] = {}
    tokens = 0
    try:
        for time, prompt, answer in read_newest_first(served.recording, served.recorded_target):
            answer = answer[: max(0, min(_LONGEST_ANSWER, longest - len(prompt)))]
            # The target itself writes an answer's first token, so a head learns from the second on.
            if len(answer) < 2 or not _is_in_vocabulary(Exchange(time, prompt, answer), served):
                texts.left_out += 1
                continue
            asked, answered = array("q", prompt).tobytes(), array("q", answer).tobytes()
            is_held_out = zlib.crc32(asked) % _HELD_OUT_ONE_IN == 0
            seen = answers.setdefault(asked, set())
            if answered in seen or (is_held_out and seen):
                continue
            seen.add(answered)
            sample = Sample(torch.tensor([*prompt, *answer]), None, len(prompt))
            (texts.held_out if is_held_out else texts.training).append(sample)
            texts.times.append(time)
            if (tokens := tokens + len(sample.tokens)) > _MOST_TOKENS:
                break
    except OSError as error:
        raise UserError(
            f"cannot read the recording in {shown(served.recording)}: {error.strerror}",
            "run `learn` on the server's machine, as its user",
        ) from None
    texts.prompts = len(answers)
    return texts


def _is_in_vocabulary(exchange: Exchange, served: Served) -> bool:
    tokens = [*exchange.prompt, *exchange.answer]
    return min(tokens) >= 0 and max(tokens) < served.plan.vocab_size
