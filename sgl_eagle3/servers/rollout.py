"""A new head's way through a fleet: to one server for its trial, and then to the others."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.errors import sanitized
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.fleet import Failures, Fleet, Report, Seen, ask_all, cause_of, describe

REJECTED = ("rolled_back", "withdrawn")
# Of two servers' words on a head, the later one here holds. Only an operator withdraws a head.
_VERDICTS = (None, "running", "rolled_back", "passed", "withdrawn")

IDLE_SECONDS = 10  # without a request to any server, after which no trial is waited for
_POLL_SECONDS = 1
_SAYING_SECONDS = 10
_MOST_CANARIES = 3  # the head itself may be why they die
_ROUNDS_ELSEWHERE = 4096  # while the canary has none; enough for several trials
_FIRST_RETRY_SECONDS = 5
_SWAP_SECONDS = 60  # that are waited in any case; a server goes on with a swap that takes longer


def strongest(verdicts: Iterable[str | None]) -> str | None:
    return max(verdicts, key=_VERDICTS.index, default=None)


def verdict_on(head_id: str | None, report: Report) -> str | None:
    """A server that holds no trials keeps its rejection of a head that it serves again."""
    verdict = report.get("trials", {}).get(head_id)
    return None if verdict in REJECTED and report["head"]["id"] == head_id else verdict


def is_as_launched(report: Report) -> bool:
    return not report["swaps"].get("swapped")


class Rollout:
    """`give` swaps the head in on a server, and `wants` says whether a server should have it."""

    def __init__(
        self,
        fleet: Fleet,
        give: Callable[[AdminClient, Report], dict[str, Any]],
        wants: Callable[[Report], bool],
        say: Callable[[str], None],
        head_id: str | None = None,  # else the first server tells
        localized: Callable[[HeadIdentity], HeadIdentity] = lambda head: head,
    ) -> None:
        self._fleet, self._give, self._wants, self._say = fleet, give, wants, say
        self.id, self._localized = head_id, localized
        self.trial: str | None = None
        self.replies: dict[AdminClient, dict[str, Any]] = {}
        self.failures: Failures = {}
        self._retries: dict[AdminClient, tuple[float, float]] = {}  # when, and the next delay
        self.seen: Seen = {}
        self._canaries = 0
        # Each server's rounds at the last look, and when a canary last had traffic.
        self._rounds: dict[AdminClient, int] = {}
        self._marks: dict[AdminClient, int] = {}
        self._idle_since = time.monotonic()

    def run(self, look: Callable[[], Seen], until: float) -> None:
        """Even past `until`, one server gets the head. Raises if none would take it."""
        self._observe(look())
        said = time.monotonic()
        if len(self.seen) > 1:
            time.sleep(_POLL_SECONDS)  # to see where the traffic goes
        while self.step(look(), max(_SWAP_SECONDS, until - time.monotonic())):
            if (self.replies or self.holders) and time.monotonic() > until:
                break
            if time.monotonic() > said + _SAYING_SECONDS:
                said = time.monotonic()
                self._say(f"waiting for the trial of head {sanitized(self.id)}")
            time.sleep(_POLL_SECONDS)
        self._observe(look())
        if self.failures and not (self.replies or self.holders):
            raise next(iter(self.failures.values()))

    def step(self, seen: Seen, seconds: float = _SWAP_SECONDS) -> bool:
        """Does what is due, and returns whether there is a trial to wait for."""
        self._observe(seen)
        if self.trial in REJECTED:
            return False
        waiting, canaries = list(filter(self._is_waiting, seen)), self.holders
        is_idle = time.monotonic() >= self._idle_since + IDLE_SECONDS
        is_on_trial = any(seen[each][0]["on_trial"] for each in canaries)  # a blank head never is
        if self.trial == "passed" or (canaries and (is_idle or not is_on_trial)):
            if waiting and is_on_trial and self.trial != "passed":
                self._say("no request has come to judge the head by, so each server gets a trial")
            self._swap(waiting, seconds)
            return False
        if not waiting or self._canaries >= _MOST_CANARIES:
            return bool(canaries)
        best = max(waiting, key=self._fitness)
        if not canaries or self._new_rounds(best) >= _ROUNDS_ELSEWHERE:
            self._canaries += 1
            # A decode server's drafts build on what the prefill server's head wrote.
            is_split = any(each[0].get("disaggregated") for each in seen.values())
            self._swap([best], seconds)
            if is_split and best in self.replies:
                self._swap([each for each in waiting if each is not best], seconds)
            self._marks, self._idle_since = dict(self._rounds), time.monotonic()
        return True

    @property
    def holders(self) -> list[AdminClient]:
        return [s for s, each in self.seen.items() if self.id and each[0]["head"]["id"] == self.id]

    @property
    def head(self) -> HeadIdentity:
        """What serves: the new head, unless it was rejected or no server has it."""
        heads = [HeadIdentity(**report["head"]) for report, *_ in self.seen.values()]
        is_kept = self.trial not in REJECTED
        fitting = [head for head in heads if (head.id == self.id) == is_kept]
        return self._localized((fitting or heads)[0])

    def to_json(self) -> dict[str, Any]:
        return {"servers": self._fleet.roster(self.seen)}

    def lines(self) -> list[str]:
        rows = [] if self._fleet.is_one_server else self._fleet.roster(self.seen)
        return list(map(describe, rows))

    def _observe(self, seen: Seen) -> None:
        self.seen = seen
        # Another server's verdict may be that of an earlier rollout.
        judges = (seen[each][0] for each in (*self.holders, *self.replies) if each in seen)
        self.trial = strongest([self.trial, *(verdict_on(self.id, each) for each in judges)])
        rounds = {server: sum(r["rounds"] for r in reports) for server, reports in seen.items()}
        busy = [each for each, count in rounds.items() if count != self._rounds.get(each, count)]
        if busy:
            self._idle_since = time.monotonic()
        if any(each in busy for each in self.holders):
            self._marks = {}
        self._rounds, self._marks = rounds, rounds | self._marks

    def _new_rounds(self, server: AdminClient) -> int:
        return self._rounds[server] - self._marks[server]

    def _fitness(self, server: AdminClient) -> tuple[bool, bool, int, int]:
        """As the canary. A trial that is running may be this head's, from an earlier command."""
        report = self.seen[server][0]
        can_judge = report["state"] not in ("plain", "paused")
        is_chosen = self.id is None and report["on_trial"]
        return can_judge, is_chosen, self._new_rounds(server), self._rounds[server]

    def _is_waiting(self, server: AdminClient) -> bool:
        report = self.seen[server][0]
        has_had_it = server in self.replies and not is_as_launched(report)
        is_due = time.monotonic() >= self._retries.get(server, (0, 0))[0]
        return server not in self.holders and not has_had_it and is_due and self._wants(report)

    def _swap(self, servers: list[AdminClient], seconds: float) -> None:
        replies, failures = ask_all(servers, lambda s: self._give(s, self.seen[s][0]), seconds)
        for server, reply in replies.items():
            self.id = self.id or reply["head"]["id"]
            self.failures.pop(server, None)
            self._retries.pop(server, None)
            self._say(f"{sanitized(server.url)} has taken head {sanitized(self.id)}")
        for server, why in failures.items():
            _, delay = self._retries.get(server, (0, _FIRST_RETRY_SECONDS))
            self._retries[server] = time.monotonic() + delay, 2 * delay
            self._say(f"{sanitized(server.url)} has not taken the head: {cause_of(why)}")
        self.replies |= replies
        self.failures |= failures
