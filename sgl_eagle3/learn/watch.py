"""When `learn` runs a round: once, or under --watch whenever enough new traffic has come."""

import contextlib
import time
from collections.abc import Iterator

import torch

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Refusal
from sgl_eagle3.learn.heads import open_head_folder
from sgl_eagle3.learn.outcome import Outcome
from sgl_eagle3.learn.run import Run, Settings, catch_up
from sgl_eagle3.learn.texts import FEWEST_PROMPTS
from sgl_eagle3.servers.connection import AdminClient, Overloaded, Unreachable
from sgl_eagle3.servers.fleet import Fleet, Seen
from sgl_eagle3.train.timetable import Heartbeat, Say

_POLL_SECONDS = 2
_NEW_SHARE = 0.25  # of the recording; less would teach little


def learn_rounds(fleet: Fleet, settings: Settings, say: Say, started: float) -> Iterator[Outcome]:
    """The first round's time counts from `started`, a reading of time.monotonic."""
    _require_device(settings.device)
    torch.set_flush_denormal(True)  # tiny probabilities otherwise slow a CPU down many times
    with open_head_folder(settings.out) as heads:
        while True:
            recorded, wanted = dict[AdminClient, int](), FEWEST_PROMPTS
            try:
                _new_requests(heads.look(fleet), recorded)
                with (output := Heartbeat(say, started)).beating("fetching the traffic"):
                    outcome = Run(fleet, settings, heads, output, started).run()
                yield outcome
                wanted = outcome.more_prompts or max(wanted, int(_NEW_SHARE * outcome.prompts))
                wanted = min(wanted, max(FEWEST_PROMPTS, outcome.prompts))
            except (Refusal, Unreachable, Overloaded) as error:  # a restart, a swap, an update
                if not settings.watch:
                    raise
                say(f"this round is lost:\n{error}")
            if not settings.watch:
                return
            say(f"waiting for {wanted:,} more requests")
            seen: Seen = {}
            while wanted > 0 or _is_rolling_out(seen):
                time.sleep(_POLL_SECONDS)
                catch_up(fleet, heads, settings, say)
                with contextlib.suppress(Unreachable):
                    wanted -= _new_requests(seen := heads.look(fleet), recorded)
            started = time.monotonic()


def _new_requests(seen: Seen, recorded: dict[AdminClient, int]) -> int:
    """Since the counts in `recorded`, which it brings up to date."""
    new = 0
    for server, replicas in seen.items():
        count = sum(each.get("recording", {}).get("written", 0) for each in replicas)
        before, recorded[server] = recorded.get(server, 0), count
        new += count - before if count >= before else count  # it has restarted
    return new


def _is_rolling_out(seen: Seen) -> bool:
    reports = [replicas[0] for replicas in seen.values()]
    return any(r["on_trial"] for r in reports) and len({r["head"]["id"] for r in reports}) > 1


def _require_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = f"cannot train on the device {sanitized(name)}: {sanitized(error)}"
        raise UserError(cause, "give --device cpu, or a GPU with room, as cuda:N") from None
