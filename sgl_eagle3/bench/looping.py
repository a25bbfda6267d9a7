"""Tells the prompts whose answers go round in circles, which any drafter finds too easy."""

from collections.abc import Sequence

from sgl_eagle3.bench.rounds import Engine, answer_all, new_salt
from sgl_eagle3.servers.client import TokenIds

ORDINARY, LOOPING = "ordinary", "looping"

_PHRASE_TOKENS = 8
_MOST_REPEATED = 0.2  # of an answer's phrases
_CONCURRENCY = 16


def loops(answer: TokenIds) -> bool:
    phrases = list(zip(*(answer[start:] for start in range(_PHRASE_TOKENS)), strict=False))
    return len(phrases) - len(set(phrases)) > _MOST_REPEATED * len(phrases)


def sort_by_answer(
    engine: Engine, prompts: Sequence[TokenIds], max_new_tokens: int
) -> dict[str, list[TokenIds]]:
    """The kinds that occur, the ordinary first."""
    answers = answer_all(engine, prompts, _CONCURRENCY, max_new_tokens, new_salt())
    kinds: dict[str, list[TokenIds]] = {ORDINARY: [], LOOPING: []}
    for prompt, answer in zip(prompts, answers, strict=True):
        kinds[LOOPING if loops(answer.token_ids) else ORDINARY].append(prompt)
    return {kind: members for kind, members in kinds.items() if members}
