"""Tells the prompts whose answers go round in circles, which any drafter finds too easy."""

from collections.abc import Sequence

from sgl_eagle3.bench.progress import counted
from sgl_eagle3.bench.rounds import Engine, Request, answers_to, new_salt
from sgl_eagle3.servers.client import TokenIds

ORDINARY, LOOPING = "ordinary", "looping"

_PHRASE_TOKENS = 8
_MOST_REPEATED = 0.2  # of an answer's phrases
_CONCURRENCY = 16


def loops(answer: TokenIds) -> bool:
    phrases = list(zip(*(answer[start:] for start in range(_PHRASE_TOKENS)), strict=False))
    return len(phrases) - len(set(phrases)) > _MOST_REPEATED * len(phrases)


def sort_by_answer(engine: Engine, requests: Sequence[Request]) -> dict[str, list[Request]]:
    """The kinds that occur, the ordinary first. A sampled request keeps this answer's length."""
    arriving = answers_to(engine, requests, _CONCURRENCY, new_salt())
    answers = list(counted(arriving, "Answering each prompt once", len(requests)))
    kinds: dict[str, list[Request]] = {ORDINARY: [], LOOPING: []}
    for request, answer in zip(requests, answers, strict=True):
        # A server that happened to draw longer answers would spread its prefills over more tokens.
        fixed = request if request.sampling.is_greedy else request.exactly(len(answer.token_ids))
        kinds[LOOPING if loops(answer.token_ids) else ORDINARY].append(fixed)
    return {kind: members for kind, members in kinds.items() if members}
