"""The texts to learn from and to judge on, and the tokens that they add to a head."""

import heapq
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from sgl_eagle3.learn.served import Deployment
from sgl_eagle3.learn.sources import RETRY_SECONDS, Sources
from sgl_eagle3.model.acceptance import FEWEST_CHATS
from sgl_eagle3.model.drafter import Drafter, TargetWeights
from sgl_eagle3.samples import Sample, TokenIds
from sgl_eagle3.servers.connection import AdminClient, Overloaded
from sgl_eagle3.traffic.segments import Exchange
from sgl_eagle3.train.corpus import PromptId, by_chat, first_turns, in_turn, turns_before
from sgl_eagle3.train.timetable import Say

FEWEST_PROMPTS = 100
_HELD_OUT_ONE_IN, _MOST_HELD_OUT = 6, 256
_LONGEST_WITHOUT_A_WINDOW, _LONGEST_ANSWER, _GENERAL_ANSWER = 8192, 1024, 96
_MOST_TOKENS = 8_000_000
_AT_ONCE = 8  # of the server's running requests
_FEWEST_ANSWERS = 2  # that use a token
_MOST_REPLACED = 0.25  # of the vocabulary


@dataclass(frozen=True)
class Recorded:
    text: Sample
    time: float
    chat: PromptId  # its first turn
    is_held_out: bool  # follows from the first turn, and so holds for every run


@dataclass(frozen=True)
class TrafficSplit:
    """The newest first."""

    training: list[Recorded]
    held_out: list[Recorded]  # one for each prompt, and the first from different chats
    prompts: int
    left_out: int  # too long a prompt, or too short an answer

    @property
    def missing_prompts(self) -> int:
        judged = {each.chat for each in self.held_out}
        turns = self.prompts / max(1, len(judged | {each.chat for each in self.training}))
        chats = _HELD_OUT_ONE_IN * (FEWEST_CHATS - len(judged))
        return max(0, FEWEST_PROMPTS - self.prompts, math.ceil(chats * turns))

    def in_reading_order(self) -> list[Recorded]:
        """Enough to judge by come first. Wherever reading ends, the rest are in proportion."""
        first, later = self.held_out[:FEWEST_CHATS], self.held_out[FEWEST_CHATS:_MOST_HELD_OUT]
        places = [
            enumerate(self.training),
            ((n * (_HELD_OUT_ONE_IN - 1), each) for n, each in enumerate(later, FEWEST_CHATS)),
        ]
        return first + [each for _, each in heapq.merge(*places, key=lambda placed: placed[0])]


def fetch_traffic(servers: Sequence[AdminClient], until: float, say: Say = print) -> list[Exchange]:
    """The newest first."""
    found: dict[int, Exchange] = {}  # servers that share a folder each give all of it

    def fetch(server: AdminClient) -> None:
        room = _MOST_TOKENS // len(servers)
        for exchange in server.traffic():
            key = hash((exchange.time, *exchange.prompt, *exchange.answer))
            if found.setdefault(key, exchange) is exchange:
                room -= len(exchange.prompt) + len(exchange.answer)
            if room < 0 or time.monotonic() > until:
                return

    Sources(servers, say).ask(fetch, until)
    return sorted(found.copy().values(), key=lambda exchange: -exchange.time)


def split_traffic(exchanges: Iterable[Exchange], served: Deployment) -> TrafficSplit:
    longest, left_out = served.longest_text, 0
    if not served.window:
        longest = min(longest, _LONGEST_WITHOUT_A_WINDOW)
    found: dict[tuple[PromptId, tuple[int, ...]], tuple[Sample, float]] = {}
    for ended, prompt, answer in exchanges:
        answer = answer[: max(0, min(_LONGEST_ANSWER, longest - len(prompt)))]
        ids = [*prompt, *answer]
        # The target itself writes an answer's first token, so a head learns from the second on.
        if len(answer) < 2 or min(ids) < 0 or max(ids) >= served.vocab_size:
            left_out += 1
            continue
        text = Sample(torch.tensor(ids), None, len(prompt))
        found.setdefault((PromptId.of(text), tuple(answer)), (text, ended))
    texts = [text for text, _ in found.values()]
    chats = first_turns(texts, turns_before(texts))
    recorded = [
        Recorded(text, ended, chats[turn], chats[turn].checksum % _HELD_OUT_ONE_IN == 0)
        for (turn, _), (text, ended) in found.items()
    ]
    held_out = {PromptId.of(each.text): each for each in recorded if each.is_held_out}
    spread = in_turn(by_chat([each.text for each in held_out.values()], chats))
    training = [each for each in recorded if not each.is_held_out]
    return TrafficSplit(training, [held_out[PromptId.of(t)] for t in spread], len(chats), left_out)


def general_texts(
    served: Deployment, prompts: list[TokenIds], until: float, say: Say
) -> list[Sample]:
    """They show what a head forgets as it fits narrow traffic."""
    waiting = [each for each in prompts if len(each) + _GENERAL_ANSWER <= served.longest_text]
    servers, texts = list(served.servers), list[Sample]()

    def answer(server: AdminClient) -> None:
        mine, at_once = waiting[servers.index(server) :: len(servers)], _AT_ONCE
        while (some := mine[:at_once]) and time.monotonic() < until:
            try:
                reply = server.act("answer", input_ids=some, max_new_tokens=_GENERAL_ANSWER)
            except Overloaded:
                at_once = max(1, at_once // 2)
                time.sleep(RETRY_SECONDS)
                continue
            for prompt, ids in zip(some, reply["output_ids"], strict=True):
                texts.append(Sample(torch.tensor(prompt + ids), None, len(prompt)))
            del mine[: len(some)]

    Sources(servers, say).ask(answer, until)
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
