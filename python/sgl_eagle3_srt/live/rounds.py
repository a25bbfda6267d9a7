"""Reads each request's round from a decode step's result."""

import functools
from collections.abc import Callable
from typing import Any

from sgl_eagle3.monitoring.counters import HEAD, SOURCES, Draft, RequestStep
from sgl_eagle3_srt.base.draft_trace import trace_of


def trace_tree(original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kw: Any) -> Any:
    """A chain's shape is known, and needs no copy."""
    if worker.topk == 1 or not worker.speculative_num_steps or batch.forward_mode.is_idle():
        return original(worker, batch, *args, **kw)
    tree = batch.spec_info
    result = original(worker, batch, *args, **kw)
    trace = trace_of(result)
    trace.positions, trace.first_choices = (
        tree.positions,
        tree.draft_token[1 :: tree.draft_token_num],
    )
    return result


def rounds_of(result: Any) -> list[RequestStep]:
    trace, counts = trace_of(result), result.num_correct_drafts_per_req_cpu
    nodes = result.speculative_num_draft_tokens
    lens = [nodes] * len(counts) if trace.verify_lens is None else trace.verify_lens.tolist()
    if trace.first_choices is None and trace.looked_up is None:
        return list(map(_round_of_a_chain, lens, counts))

    def rows(values: Any, otherwise: Any) -> Any:
        if values is None:
            return [otherwise] * len(counts)
        return values.reshape(len(counts), -1).tolist()

    rounds = []
    for count, verified, token, [first_choice], (root, *positions), looked_up, path in zip(
        counts,
        lens,
        result.next_token_ids.tolist()[::nodes],
        rows(trace.first_choices, [None]),
        rows(trace.positions, range(nodes)),
        rows(trace.looked_up, [False] * (nodes - 1)),
        rows(trace.paths, None),
        strict=True,
    ):
        has_head = first_choice is not None
        sources = (SOURCES[own or not has_head] for own in looked_up[: verified - 1])
        drafted = [(source, at - root) for source, at in zip(sources, positions, strict=False)]
        accepted = _chain(count)
        if path:
            accepted = tuple(drafted[node % nodes - 1] for node in path[1 : count + 1])
        rounds.append(RequestStep(drafted, accepted, token == first_choice if has_head else None))
    return rounds


@functools.cache
def _round_of_a_chain(verified: int, accepted: int) -> RequestStep:
    return RequestStep(
        _chain(verified - 1), _chain(accepted), accepted > 0 if verified > 1 else None
    )


@functools.cache
def _chain(length: int) -> tuple[Draft, ...]:
    return tuple((HEAD, position) for position in range(1, length + 1))
