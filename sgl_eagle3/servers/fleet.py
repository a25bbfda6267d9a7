"""The servers behind some URLs, of which each is a server's own or that of SGLang's router."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Refusal
from sgl_eagle3.servers.connection import AdminClient, NoPlugin, Unauthorized, Unreachable

Report = dict[str, Any]  # of one data-parallel replica; those of one server share their head
Seen = dict[AdminClient, list[Report]]
Failures = dict[AdminClient, UserError | Refusal]
_Answer = TypeVar("_Answer")

_LOOK_SECONDS, _LOOK_SECONDS_ALONE = 10, 60
_DP_RANK = re.compile(r"@\d+$")  # under --dp-aware, the router lists a server once for each rank


class Late(Unreachable):
    """The server may still be at work on the request."""


class Fleet:
    def __init__(self, urls: Sequence[str], key: str | None, router_key: str | None = None) -> None:
        self._key, self._router_key = key, router_key or key
        self._clients: dict[str, AdminClient] = {}
        self._named = list(dict.fromkeys(map(self._client, urls)))
        self._workers: dict[AdminClient, list[AdminClient]] = {}  # as each router last listed them
        self.down: Failures = {}  # at the last look

    @property
    def is_one_server(self) -> bool:
        """Known after a look."""
        return len(self._named) == 1 and not self._workers

    def look(self, any_key: bool = False) -> Seen:
        """The servers that answer. With `any_key`, one that is not their admin key will do."""

        def reports(server: AdminClient) -> list[Report]:
            try:
                return server.replicas_for_admin()
            except Unauthorized:
                if not any_key:
                    raise
                return server.replicas()

        def reports_or_workers(named: AdminClient) -> list[Report]:
            """A router may forward /server_info, but knows none of our routes."""
            try:
                return self._list_workers(named) if named in self._workers else reports(named)
            except NoPlugin:
                return self._list_workers(named)

        seconds = _LOOK_SECONDS_ALONE if self.is_one_server else _LOOK_SECONDS
        seen, down = ask_all(self._named, reports_or_workers, seconds)
        # The workers of a router that is down may well be up.
        listed = {each for workers in list(self._workers.values()) for each in workers}
        workers = sorted(listed - {*self._named}, key=lambda each: each.url)
        seen_workers, down_workers = ask_all(workers, reports, _LOOK_SECONDS)
        self.down = down | down_workers
        if found := {server: each for server, each in (seen | seen_workers).items() if each}:
            return found
        first = next(iter(self.down.values()))
        if [*self.down] == self._named[:1]:
            raise first
        causes = (f"  {sanitized(each.url)}: {cause_of(why)}" for each, why in self.down.items())
        remedy = first.remedy if isinstance(first, UserError) else first.findings[0].remedy
        raise Unreachable("\n".join(["no server answers", *causes]), remedy)

    def roster(self, seen: Seen) -> list[dict[str, Any]]:
        """Who serves what."""
        rows = [
            {"url": sanitized(server.url), "head": report["head"]["id"]}
            | {name: report[name] for name in ("state", "on_trial")}
            for server, (report, *_) in seen.items()
        ]
        return rows + [
            {"url": sanitized(server.url), "state": "down", "cause": cause_of(why)}
            for server, why in self.down.items()
        ]

    def _client(self, url: str) -> AdminClient:
        if url not in self._clients:
            client = AdminClient(url, self._key)
            self._clients[url] = self._clients.setdefault(client.url, client)
        return self._clients[url]

    def _list_workers(self, router: AdminClient) -> list[Report]:
        """A router has no reports of its own."""
        try:
            with contextlib.closing(AdminClient(router.url, self._router_key)) as connection:
                listing = connection.request("/workers").json()["workers"]
            urls = [_DP_RANK.sub("", worker["url"]) for worker in listing]
        except Unauthorized:
            remedy = "set SGL_EAGLE3_ROUTER_KEY to its --api-key, or to a control plane key"
            raise Unauthorized(
                "the router wants a key, or another than was given", remedy
            ) from None
        except (UserError, ValueError, LookupError, TypeError) as error:
            lost = Unreachable(f"the router lists no workers: {sanitized(error)}", "see its log")
            raise (lost if router in self._workers else NoPlugin()) from None
        self._workers[router] = list(map(self._client, urls))
        if not urls:
            raise Unreachable("the router has no workers", "start some, or name the servers")
        return []


def ask_all(
    servers: Iterable[AdminClient], ask: Callable[[AdminClient], _Answer], seconds: float
) -> tuple[dict[AdminClient, _Answer], Failures]:
    """All at once. Not from a pool, whose threads would keep us waiting for a server that hangs."""
    late = Late(f"no answer within {seconds:.0f} s", "see the server's log")
    outcomes: dict[AdminClient, Any] = dict.fromkeys(servers, late)

    def keep(server: AdminClient) -> None:
        try:
            outcomes[server] = ask(server)
        except Exception as error:
            outcomes[server] = error

    threads = [threading.Thread(target=keep, args=[each], daemon=True) for each in outcomes]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(deadline - time.monotonic())
    answers, failures = {}, {}
    for server, outcome in outcomes.items():
        if isinstance(outcome, UserError | Refusal):
            failures[server] = outcome
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            answers[server] = outcome
    return answers, failures


def cause_of(error: UserError | Refusal) -> str:
    return sanitized(error.message if isinstance(error, UserError) else error.findings[0].message)


def describe(row: dict[str, Any]) -> str:
    """A row of the roster."""
    if row["state"] == "down":
        return f"{row['url']}  down: {row['cause']}"
    facts = [f"head {row['head'] or 'unknown'}", row["state"].replace("_", " ")]
    return f"{row['url']}  {sanitized(', '.join(facts + ['on trial'] * row['on_trial']))}"


def by_target(seen: Seen) -> list[list[AdminClient]]:
    """Leaves out those whose target is unknown."""
    groups: dict[str, list[AdminClient]] = {}
    for server, (report, *_) in seen.items():
        if target := report.get("target_id"):
            groups.setdefault(target, []).append(server)
    return list(groups.values())


def require_one_target(seen: Seen) -> None:
    if len(groups := by_target(seen)) > 1:
        examples = " and ".join(sanitized(servers[0].url) for servers in groups[:2])
        raise UserError(f"{examples} serve different targets", "name the servers of one target")
