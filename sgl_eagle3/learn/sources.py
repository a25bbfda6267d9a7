"""The servers that a phase of a round fetches from, any of which may fail meanwhile."""

import time
from collections.abc import Callable, Iterable

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Refusal
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.fleet import Late, ask_all, cause_of
from sgl_eagle3.train.timetable import Say

RETRY_SECONDS = 1  # for a full queue


class Sources:
    def __init__(self, servers: Iterable[AdminClient], say: Say) -> None:
        self.servers, self._say = list(servers), say

    def ask(self, job: Callable[[AdminClient], None], until: float) -> None:
        """All at once. A job that is late is left behind."""
        _, failures = ask_all(self.servers, job, until - time.monotonic())
        for server, error in failures.items():
            if not isinstance(error, Late):
                self.leave_out(server, error)

    def leave_out(self, server: AdminClient, error: UserError | Refusal) -> None:
        """The last server's error is raised."""
        if self.servers == [server]:
            raise error
        self.servers = [each for each in self.servers if each is not server]
        self._say(f"going on without {sanitized(server.url)}: {cause_of(error)}")
