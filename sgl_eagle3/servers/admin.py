"""A running server's /eagle3 routes, as `status`, `swap` and `learn` call them."""

from typing import Any

import httpx

from sgl_eagle3.errors import UserError
from sgl_eagle3.servers.client import Connection, Unauthorized, object_in
from sgl_eagle3.servers.client import Unreachable as Unreachable

# For one call of the routes that run the target.
MOST_TEXTS, MOST_TOKENS = 64, 16_384
BUSY_HEADER = "x-eagle3-busy"  # 1 if the server has other requests too

_SECONDS_TO_LOOK = 60
_NO_PLUGIN = UserError(
    "this server reports nothing on EAGLE3",
    "check the address; the server needs this plugin, and --speculative-algorithm EAGLE3",
)


class AdminClient(Connection):
    def replicas(self) -> list[dict[str, Any]]:
        """Each replica's report. Either of the server's two keys will do."""
        try:
            states = self._look_up("/server_info", "internal_states")
        except Unauthorized as refused:
            try:
                return self.replicas_for_admin()
            except Unauthorized:
                raise refused from None
        reports = [state.get("eagle3", {}) for state in states]
        if not reports or not all("state" in report for report in reports):
            raise _NO_PLUGIN
        return reports

    def replicas_for_admin(self) -> list[dict[str, Any]]:
        return self._look_up("/eagle3/status", "replicas")

    def act(self, action: str, **body: Any) -> dict[str, Any]:
        """Raises `Refusal` with the server's findings."""
        return _reply_with("success", self.request(f"/eagle3/{action}", body))

    def hidden_states(self, texts: list[list[int]]) -> tuple[bytes, bool]:
        """As safetensors, and whether other requests were in flight."""
        response = self.request("/eagle3/hidden_states", {"input_ids": texts})
        return response.content, response.headers.get(BUSY_HEADER) == "1"

    def _look_up(self, path: str, key: str) -> list[dict[str, Any]]:
        return list(_reply_with(key, self.request(path, seconds=_SECONDS_TO_LOOK))[key])

    def _explain_status(self, path: str, status: int, text: str) -> UserError:
        if status == httpx.codes.NOT_FOUND:
            return _NO_PLUGIN
        return super()._explain_status(path, status, text)


def _reply_with(key: str, response: httpx.Response) -> dict[str, Any]:
    if key not in (values := object_in(response)):
        raise _NO_PLUGIN
    return values
