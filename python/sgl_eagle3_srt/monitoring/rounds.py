"""Reads each request's round from a decode step's result."""

import functools
from collections.abc import Callable
from typing import Any

from sgl_eagle3.monitoring.counters import HEAD, SOURCES, Draft, Round
from sgl_eagle3_srt.base.draft_trace import to_host, trace_of


def trace_tree(original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kw: Any) -> Any:
    """A chain's shape is known, and needs no copy."""
    if worker.topk == 1 or not worker.speculative_num_steps or batch.forward_mode.is_idle():
        return original(worker, batch, *args, **kw)
    tree = batch.spec_info
    positions, tokens = to_host(tree.positions), to_host(tree.draft_token)
    result = original(worker, batch, *args, **kw)
    trace = trace_of(result)
    trace.positions, trace.first_choices = positions, tokens[1 :: tree.draft_token_num]
    return result


def rounds_of(result: Any) -> list[Round]:
    trace, counts = trace_of(result), result.num_correct_drafts_per_req_cpu
    nodes = result.speculative_num_draft_tokens
    if trace.first_choices is None:
        return [_round_of_a_chain(nodes - 1, count) for count in counts]

    def rows(values: Any, otherwise: Any) -> Any:
        if values is None:
            return [otherwise] * len(counts)
        return values.reshape(len(counts), -1).tolist()

    rounds = []
    for count, token, first_choice, (root, *positions), looked_up, path in zip(
        counts,
        result.next_token_ids.tolist()[::nodes],
        trace.first_choices.tolist(),
        rows(trace.positions, range(nodes)),
        rows(trace.looked_up, [False] * (nodes - 1)),
        rows(trace.paths, None),
        strict=True,
    ):
        drafted = [(SOURCES[own], at - root) for own, at in zip(looked_up, positions, strict=True)]
        accepted = _chain(count)
        if path:
            accepted = tuple(drafted[node % nodes - 1] for node in path[1 : count + 1])
        rounds.append(Round(drafted, accepted, token == first_choice))
    return rounds


@functools.cache
def _round_of_a_chain(drafted: int, accepted: int) -> Round:
    return Round(_chain(drafted), _chain(accepted), accepted > 0)


@functools.cache
def _chain(length: int) -> tuple[Draft, ...]:
    return tuple((HEAD, position) for position in range(1, length + 1))
