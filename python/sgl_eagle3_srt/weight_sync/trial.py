"""Judges a new head on the requests of all replicas, so that they keep it or drop it together."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from sgl_eagle3.check.findings import Finding, Refusal
from sgl_eagle3.monitoring.trial import Score, has_passed, is_clearly_worse

_POLL_SECONDS = 0.5


async def try_out(
    ask: Callable[..., Awaitable[list[Any]]], ticket: str, changing: asyncio.Lock
) -> None:
    while all(replicas := await ask("trial", ticket=ticket)):
        by_head = zip(*(replica["tallies"] for replica in replicas), strict=True)
        new, *earlier = (Score.of([*itertools.chain(*tallies)]) for tallies in by_head)
        head_id = replicas[0]["id"]
        better = next((old for old in earlier if is_clearly_worse(new, old)), None)
        if better or has_passed(new):
            finding = _rolled_back(head_id, new, better).to_json() if better else None
            with contextlib.suppress(Refusal):  # while the weights are released
                async with changing:
                    await ask("end_trial", ticket=ticket, head_id=head_id, finding=finding)
        await asyncio.sleep(_POLL_SECONDS)


def _rolled_back(head_id: str, new: Score, old: Score) -> Finding:
    lines = [f"head {head_id} did clearly worse, and the earlier one serves again"]
    lines += [f"its first choice was right {new}"]
    lines += [f"an earlier head's was right {old}"] if old.guesses else []
    remedy = "run `sgl-eagle3 probe TARGET HEAD` on it; if a prefill server has it, roll that back"
    return Finding("rolled-back", "warning", "\n".join(lines), remedy)
