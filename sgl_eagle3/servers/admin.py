"""A running server's /eagle3 routes, as `status`, `swap` and `learn` call them."""

from typing import Any

import httpx

from sgl_eagle3.check.findings import Finding, Refusal
from sgl_eagle3.errors import UserError, shown

# For one call of the routes that run the target.
MOST_TEXTS, MOST_TOKENS = 64, 16_384
BUSY_HEADER = "x-eagle3-busy"  # 1 if the server has other requests too

_SECONDS_TO_CONNECT, _SECONDS_TO_LOOK, _SECONDS_TO_WORK = 5, 60, 1800
_NO_PLUGIN = UserError(
    "this server reports nothing on EAGLE3",
    "check the address; the server needs this plugin, and --speculative-algorithm EAGLE3",
)


class Unauthorized(UserError):
    pass


class Unreachable(UserError):
    pass


class AdminClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        # Clients of the OpenAI API keep the address with its /v1.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}

    def replicas(self) -> list[dict[str, Any]]:
        """Each replica's report. Either of the server's two keys will do."""
        try:
            states = self._json("GET", "/server_info", "internal_states")["internal_states"]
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
        return list(self._json("GET", "/eagle3/status", "replicas")["replicas"])

    def act(self, action: str, **body: Any) -> dict[str, Any]:
        """Raises `Refusal` with the server's findings."""
        return self._json("POST", f"/eagle3/{action}", "success", body)

    def hidden_states(self, texts: list[list[int]]) -> tuple[bytes, bool]:
        """As safetensors, and whether other requests were in flight."""
        response = self._request("POST", "/eagle3/hidden_states", {"input_ids": texts})
        return response.content, response.headers.get(BUSY_HEADER) == "1"

    def _json(self, method: str, path: str, expected: str, body: object = None) -> dict[str, Any]:
        if expected not in (values := _object_in(self._request(method, path, body))):
            raise _NO_PLUGIN
        return values

    def _request(self, method: str, path: str, body: object) -> httpx.Response:
        seconds = _SECONDS_TO_LOOK if method == "GET" else _SECONDS_TO_WORK
        timeout = httpx.Timeout(seconds, connect=_SECONDS_TO_CONNECT)
        try:
            # The key and users' tokens go to no proxy.
            with httpx.Client(headers=self._headers, timeout=timeout, trust_env=False) as http:
                response = http.request(method, self.url + path, json=body)
        except httpx.LocalProtocolError:  # its text would quote the key
            raise UserError("the key cannot be sent in a header", "remove its line break") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Unreachable(
                f"no answer from {shown(self.url)}: {shown(error) or type(error).__name__}",
                "give the address of a running server, such as http://localhost:30000",
            ) from None
        if not response.is_success:
            raise _explained(response, path)
        return response


def _object_in(response: httpx.Response) -> dict[str, Any]:
    try:
        values = response.json()
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


def _explained(response: httpx.Response, path: str) -> Exception:
    if findings := _object_in(response).get("findings"):
        return Refusal(*(Finding(**each) for each in findings))
    if response.status_code == httpx.codes.UNAUTHORIZED:
        which = "its --admin-api-key, if it has one" if "eagle3" in path else "its key"
        remedy = f"give {which}, with --api-key or SGL_EAGLE3_API_KEY"
        return Unauthorized("the server wants a key, or another than was given", remedy)
    if response.status_code == httpx.codes.FORBIDDEN:
        return Unauthorized(
            "this SGLang allows no changes to a server that has no admin key",
            "launch it with --admin-api-key KEY, and give that key here",
        )
    if response.status_code == httpx.codes.NOT_FOUND:
        return _NO_PLUGIN
    cause = f"the server answered {path} with {response.status_code}: {shown(response.text)}"
    return UserError(cause, "see its log")
