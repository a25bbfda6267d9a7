"""Requests to a running server, with each failure put into words; and its /eagle3 routes."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import IO, Any

import httpx

from sgl_eagle3.errors import HIDDEN, UserError, sanitized
from sgl_eagle3.findings import Finding, Refusal
from sgl_eagle3.traffic.segments import Exchange, Segment, newest_first

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
# For one call of the routes that run the target. Tokens before a text's start do not count.
MOST_TEXTS, MOST_TOKENS = 64, 16_384
BUSY_HEADER = "x-eagle3-busy"  # 1 if the server has other requests too

_REQUEST_TIMEOUT_SECONDS = 1800
_PROBE_TIMEOUT_SECONDS = 5
_LOOK_UP_TIMEOUT_SECONDS = 60
_tls_context = functools.cache(httpx.create_ssl_context)  # slow to make, and a fleet has many


def loopback(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def key_from_environment() -> str | None:
    return os.environ.get("SGL_EAGLE3_API_KEY") or os.environ.get(ADMIN_KEY_VARIABLE)


class Unauthorized(UserError):
    pass


class Unreachable(UserError):
    pass


class Overloaded(UserError):
    """The same request may succeed later."""


class NoPlugin(UserError):
    def __init__(self) -> None:
        super().__init__(
            "this server reports nothing on EAGLE3",
            "check the address; the server needs this plugin, and --speculative-algorithm EAGLE3",
        )


class Connection:
    """Puts each failure into words, and those never hold the key."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        # Clients of the OpenAI API keep the address with its /v1.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._key = api_key
        self._http = httpx.Client(
            headers={b"Authorization": os.fsencode(f"Bearer {api_key}")} if api_key else None,
            trust_env=False,  # the key and users' tokens go to no proxy, which would be timed too
            verify=_tls_context(trust_env=False),
            # A kept connection can expire while another server has its turn.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._http.close()

    def is_ready(self) -> bool:
        try:
            return self._http.get(f"{self.url}/ready", timeout=_PROBE_TIMEOUT_SECONDS).is_success
        except httpx.TransportError:
            return False

    def request(
        self, path: str, body: object = None, seconds: float = _REQUEST_TIMEOUT_SECONDS
    ) -> httpx.Response:
        """A POST if it has a body, and otherwise a GET."""
        with self._open(path, body, seconds) as response:
            response.read()
            return response

    def explain_silence(self, error: httpx.TransportError) -> UserError:
        return self._unreachable(error)

    def _unreachable(self, error: Exception) -> UserError:
        return Unreachable(
            f"no answer from {sanitized(self.url)}: {self._quoted(error) or type(error).__name__}",
            "give the address of a running server, such as http://localhost:30000",
        )

    def _explain_status(self, path: str, status: int, text: str) -> UserError:
        cause = f"the server answered {path} with {status}: {self._quoted(text)}"
        return UserError(cause, "see its log")

    def _quoted(self, text: object) -> str:
        """A proxy's error page may repeat the request's headers."""
        return sanitized(str(text).replace(self._key, HIDDEN) if self._key else text)

    @contextlib.contextmanager
    def _open(
        self, path: str, body: object, seconds: float = _REQUEST_TIMEOUT_SECONDS, **more: Any
    ) -> Iterator[httpx.Response]:
        method = "GET" if body is None else "POST"
        timeout = httpx.Timeout(seconds, connect=_PROBE_TIMEOUT_SECONDS)
        try:
            url = self.url + path
            with self._http.stream(method, url, json=body, timeout=timeout, **more) as response:
                if not response.is_success:
                    response.read()
                    raise self._failure(path, response)
                yield response
        except httpx.LocalProtocolError:  # its text would quote the key
            raise UserError("the key cannot be sent in a header", "remove its line break") from None
        except UnicodeEncodeError as error:
            near = sanitized(error.object[max(0, error.start - 40) : error.end])
            raise UserError(f"cannot send what is not UTF-8: {near}", "use another name") from None
        except httpx.TransportError as error:
            raise self.explain_silence(error) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self._unreachable(error) from None

    def _failure(self, path: str, response: httpx.Response) -> Exception:
        status = response.status_code
        if status == httpx.codes.UNAUTHORIZED:
            which = "its --admin-api-key, if it has one" if "eagle3" in path else "its key"
            remedy = f"set SGL_EAGLE3_API_KEY to {which}"
            return Unauthorized("the server wants a key, or another than was given", remedy)
        if status == httpx.codes.FORBIDDEN:
            return Unauthorized(
                f"the server has no admin key, and so has closed {path}",
                "launch it with --admin-api-key KEY, and give that key here",
            )
        if findings := _object_in(response).get("findings"):
            return Refusal(*(Finding(**each) for each in findings))
        error = self._explain_status(path, status, response.text)
        if status in (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE):
            return Overloaded(error.message, "send less at once, or raise --max-queued-requests")
        return error


def _object_in(response: httpx.Response) -> dict[str, Any]:
    try:
        values = response.json()
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


class AdminClient(Connection):
    """As `status`, `swap` and `learn` call a server."""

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
            raise NoPlugin()
        return reports

    def replicas_for_admin(self) -> list[dict[str, Any]]:
        return self._look_up("/eagle3/status", "replicas")

    def act(self, action: str, **body: Any) -> dict[str, Any]:
        """Raises `Refusal` with the server's findings."""
        return _reply_with("success", self.request(f"/eagle3/{action}", body))

    def upload(self, action: str, files: dict[str, IO[bytes]], **query: str) -> dict[str, Any]:
        with self._open(f"/eagle3/{action}", {}, files=files, params=query) as response:
            response.read()
            return _reply_with("success", response)

    def list_files(self, of: str) -> dict[str, Any]:
        """Of the "head" or the "target"."""
        listing = self.request("/eagle3/files", {"of": of}, _LOOK_UP_TIMEOUT_SECONDS)
        return _reply_with("success", listing)

    def download(self, of: str, name: str, into: IO[bytes]) -> None:
        body = {"of": of, "name": name}
        with self._open("/eagle3/files", body, _LOOK_UP_TIMEOUT_SECONDS) as response:  # of silence
            into.writelines(response.iter_bytes())

    def hidden_states(
        self, texts: list[list[int]], starts: list[int] | None = None
    ) -> tuple[bytes, bool]:
        """From each text's start on, as safetensors; and whether other requests were in flight."""
        response = self.request("/eagle3/hidden_states", {"input_ids": texts, "starts": starts})
        return response.content, response.headers.get(BUSY_HEADER) == "1"

    def traffic(self) -> Iterator[Exchange]:
        """The recording as it is now, the newest first. Pages are fetched as they are needed."""

        def page(name: str, end: int) -> bytes:
            body = {"segment": name, "end": end}
            return self.request("/eagle3/traffic_page", body, _LOOK_UP_TIMEOUT_SECONDS).content

        return newest_first([Segment(*each) for each in self.act("traffic")["segments"]], page)

    def _look_up(self, path: str, key: str) -> list[dict[str, Any]]:
        return list(_reply_with(key, self.request(path, seconds=_LOOK_UP_TIMEOUT_SECONDS))[key])

    def _explain_status(self, path: str, status: int, text: str) -> UserError:
        if status == httpx.codes.NOT_FOUND:
            return NoPlugin()
        error = super()._explain_status(path, status, text)
        if status in (httpx.codes.BAD_GATEWAY, httpx.codes.GATEWAY_TIMEOUT):  # from a proxy
            return Unreachable(error.message, error.remedy)
        return error


def _reply_with(key: str, response: httpx.Response) -> dict[str, Any]:
    if key not in (values := _object_in(response)):
        raise NoPlugin()
    return values
