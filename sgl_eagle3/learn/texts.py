"""The texts to learn from and to judge on, and the tokens that they add to a head."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.learn.served import Deployment, ServedTeacher
from sgl_eagle3.model.acceptance import FEWEST_CHATS
from sgl_eagle3.model.drafter import Drafter, TargetWeights
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.samples import Sample
from sgl_eagle3.teacher.chat import Chat, TemplateRefusal
from sgl_eagle3.traffic.segments import Exchange, read_newest_first
from sgl_eagle3.train.corpus import PromptId, by_chat, first_turns, in_turn, turns_before

FEWEST_PROMPTS = 100
_HELD_OUT_ONE_IN = 6
_LONGEST_TEXT, _LONGEST_ANSWER, _GENERAL_ANSWER = 8192, 1024, 96
_MOST_TOKENS = 4_000_000
_AT_ONCE = 8  # of the server's running requests
_FEWEST_ANSWERS = 2  # that use a token
_MOST_REPLACED = 0.25  # of the vocabulary


@dataclass(frozen=True)
class TrafficSplit:
    """The newest first. A chat's side follows from its first turn, and so holds for every run."""

    training: list[Sample]
    held_out: list[Sample]  # one for each prompt
    chats: dict[PromptId, PromptId]  # for each prompt, the first of its chat
    left_out: int  # too long a prompt, or too short an answer
    times: list[float]

    @property
    def prompts(self) -> int:
        return len(self.chats)

    @property
    def missing_prompts(self) -> int:
        turns = self.prompts / len(set(self.chats.values())) if self.chats else 1
        chats = _HELD_OUT_ONE_IN * (FEWEST_CHATS - len(set(self.chats_of(self.held_out))))
        return max(0, FEWEST_PROMPTS - self.prompts, math.ceil(chats * turns))

    def chats_of(self, texts: Sequence[Sample]) -> list[PromptId]:
        return [self.chats[PromptId.of(text)] for text in texts]


def recorded_texts(served: Deployment) -> TrafficSplit:
    longest, tokens, left_out = min(_LONGEST_TEXT, served.longest_text), 0, 0
    found: dict[tuple[PromptId, tuple[int, ...]], Sample] = {}
    times = []
    for time, prompt, answer in _exchanges(served):
        answer = answer[: max(0, min(_LONGEST_ANSWER, longest - len(prompt)))]
        ids = [*prompt, *answer]
        # The target itself writes an answer's first token, so a head learns from the second on.
        if len(answer) < 2 or min(ids) < 0 or max(ids) >= served.plan.vocab_size:
            left_out += 1
            continue
        text = Sample(torch.tensor(ids), None, len(prompt))
        if found.setdefault((PromptId.of(text), tuple(answer)), text) is text:
            times.append(time)
            if (tokens := tokens + len(ids)) > _MOST_TOKENS:
                break
    texts = list(found.values())
    chats = first_turns(texts, turns_before(texts))
    training, held_out = list[Sample](), list[Sample]()
    for (turn, _), text in found.items():
        (training if chats[turn].checksum % _HELD_OUT_ONE_IN else held_out).append(text)
    return TrafficSplit(training, in_turn(by_chat(held_out, chats)), chats, left_out, times)


def _exchanges(served: Deployment) -> Iterator[Exchange]:
    try:
        yield from read_newest_first(served.recording, served.recorded_target)
    except OSError as error:
        raise UserError(
            f"cannot read the recording in {sanitized(served.recording)}: {error.strerror}",
            "run `learn` on the server's machine, as its user",
        ) from None


def general_texts(served: Deployment, teacher: ServedTeacher) -> list[Sample]:
    """They show what a head forgets as it fits narrow traffic. None without a chat template."""
    try:
        prompts = list(map(Chat(served.target).prompt, builtin_prompts()))
    except (UserError, TemplateRefusal):
        return []
    prompts = [each for each in prompts if len(each) + _GENERAL_ANSWER <= served.longest_text]
    groups = (prompts[at : at + _AT_ONCE] for at in range(0, len(prompts), _AT_ONCE))
    texts = [text for group in groups for text in teacher.answer(group, _GENERAL_ANSWER)]
    return [text for text in texts if len(text.answer) > 1]


def refresh_vocabulary(drafter: Drafter, target: TargetWeights, texts: Sequence[Sample]) -> int:
    """Gives the traffic's tokens the places of unused ones, and returns how many.

    Only where the head's lm_head is rows of the target's, which then has a row for any token.
    """
    ids, rows = drafter.target_ids, drafter.lm_head
    is_reduced = len(ids) < len(target.lm_head)
    if not (is_reduced and torch.equal(rows, target.lm_head[ids].to(rows.dtype))):
        return 0
    uses = torch.zeros(len(target.lm_head), dtype=torch.long)
    for text in texts:
        uses[text.answer.unique()] += 1
    # Tokenizers number tokens roughly by frequency, so the unused with the highest ids go first.
    spare = ids[uses[ids] == 0].sort(descending=True).values[: int(_MOST_REPLACED * len(ids))]
    counts, wanted = uses.index_fill(0, ids, 0).topk(len(spare))
    wanted = wanted[counts >= _FEWEST_ANSWERS]
    kept = ids[~torch.isin(ids, spare[: len(wanted)])]
    drafter.target_ids = torch.cat([kept, wanted]).sort().values
    drafter.lm_head = target.lm_head[drafter.target_ids]
    return len(wanted)
