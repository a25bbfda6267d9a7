"""When `learn` runs a round: once, or under --watch whenever enough new traffic has come."""

import gc
import time
from collections.abc import Iterator

import torch

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.learn.heads import HeadFolder, open_head_folder
from sgl_eagle3.learn.outcome import Outcome
from sgl_eagle3.learn.run import SETBACKS, Run, Settings, catch_up
from sgl_eagle3.learn.texts import FEWEST_PROMPTS
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.fleet import Fleet, Seen
from sgl_eagle3.train.timetable import Heartbeat, Say

_POLL_SECONDS = 2
_NEW_SHARE = 0.25  # of the recording; less would teach little


def learn_rounds(fleet: Fleet, settings: Settings, say: Say, started: float) -> Iterator[Outcome]:
    """The first round's time counts from `started`, a reading of time.monotonic."""
    _require_device(settings.device)
    torch.set_flush_denormal(True)  # tiny probabilities otherwise slow a CPU down many times
    with open_head_folder(settings.out) as heads:
        if settings.watch:
            yield from _Watch(fleet, settings, heads, say).rounds(started)
        else:
            yield _round(fleet, settings, heads, say, started)


def _round(
    fleet: Fleet, settings: Settings, heads: HeadFolder, say: Say, started: float
) -> Outcome:
    say("fetching the traffic")  # at once, since loading torch has been silent
    output = Heartbeat(say, started)
    try:
        with output.beating("fetching the traffic"):
            return Run(fleet, settings, heads, output, started).run()
    except torch.OutOfMemoryError:
        cause = f"the device {sanitized(settings.device)} has run out of memory"
        raise UserError(cause, "give --device a GPU with more room, as cuda:N") from None


class _Watch:
    """Outlasts whatever befalls a server or the disk, and says it."""

    def __init__(self, fleet: Fleet, settings: Settings, heads: HeadFolder, say: Say) -> None:
        self._fleet, self._settings, self._heads, self._say = fleet, settings, heads, say
        self._written: dict[AdminClient, int] = {}  # at each server's last report

    def rounds(self, started: float) -> Iterator[Outcome]:
        pause: float = _POLL_SECONDS
        while True:
            # A round that comes to nothing has still cost the servers, so those get rarer.
            pause, wanted = min(2 * pause, self._settings.seconds), FEWEST_PROMPTS
            try:
                self._new_requests(self._heads.look(self._fleet))
                outcome = _round(self._fleet, self._settings, self._heads, self._say, started)
            except SETBACKS as error:
                self._say(f"this round is lost:\n{error}")
            else:
                yield outcome
                wanted = _requests_to_wait_for(outcome)
                pause = pause if outcome.is_declined else _POLL_SECONDS
            gc.collect()  # users' states go with their round, and a server may share the GPU
            torch.cuda.empty_cache()
            self._wait(wanted, not_before=time.monotonic() + pause)
            started = time.monotonic()

    def _wait(self, wanted: int, not_before: float) -> None:
        self._say(f"waiting for {wanted:,} more requests")
        fault = ""
        while True:
            time.sleep(_POLL_SECONDS)
            catch_up(self._fleet, self._heads, self._settings, self._say)
            try:
                seen = self._heads.look(self._fleet)
            except SETBACKS as error:
                if str(error) != fault:
                    self._say(str(error))
                fault = str(error)
                continue
            wanted, fault = wanted - self._new_requests(seen), ""
            if wanted <= 0 and time.monotonic() >= not_before and not _is_rolling_out(seen):
                return

    def _new_requests(self, seen: Seen) -> int:
        """Since the last call."""
        new = 0
        for server, replicas in seen.items():
            count = sum(each.get("recording", {}).get("written", 0) for each in replicas)
            before, self._written[server] = self._written.get(server, 0), count
            new += count - before if count >= before else count  # it has restarted
        return new


def _requests_to_wait_for(outcome: Outcome) -> int:
    wanted = outcome.more_prompts or max(FEWEST_PROMPTS, int(_NEW_SHARE * outcome.prompts))
    return min(wanted, max(FEWEST_PROMPTS, outcome.prompts))


def _is_rolling_out(seen: Seen) -> bool:
    """Not once any server has judged the head, since an idle server's own trial never ends."""
    reports = [replicas[0] for replicas in seen.values() if replicas[0].get("can_swap")]
    tried = {each["head"]["id"] for each in reports if each["on_trial"]}
    judged = {head for r in reports for head, trial in r["trials"].items() if trial != "running"}
    return bool(tried - judged) and len({each["head"]["id"] for each in reports}) > 1


def _require_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = f"cannot train on the device {sanitized(name)}: {sanitized(error)}"
        raise UserError(cause, "give --device cpu, or a GPU with room, as cuda:N") from None
