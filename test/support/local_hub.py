"""A stand-in for the Hugging Face Hub on loopback, with the model `owner/head`
and the dataset `owner/chats`.
"""

import contextlib
import hashlib
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants, file_download

TOKEN = "a-test-token"
DROPPED, CUT = "closed without an answer", "closed halfway through the body"


class LocalHub(ThreadingHTTPServer):
    def __init__(self, revisions: dict[str, Path]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions = revisions
        self.lists_files = True
        self.withheld: set[str] = set()  # listed, but refused without a reason, as mirrors do
        self.gated = False
        self.serves_ranges = True
        self.commit = "first"  # another value moves every revision to a new commit
        self.requests = 0
        self.faults: dict[int, int | str] = {}  # by request number: a status, DROPPED or CUT
        self.fault_headers: dict[str, str] = {}
        self.down_from = math.inf  # the number of the request from which all get 503
        self.bytes_sent = 0
        self.url = f"http://127.0.0.1:{self.server_port}"

    def go_offline(self) -> None:
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serving(folder, cache, monkeypatch):
    """A hub with the files of `folder`, to which the real client is pointed."""
    server = LocalHub({"main": folder})
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Clients before 1.0 read a copy.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "another-token")
    # The pauses between retries, ours and the client's.
    monkeypatch.setattr("time.sleep", lambda _: None)
    yield server
    server.go_offline()


class _Handler(BaseHTTPRequestHandler):
    server: LocalHub

    def do_GET(self) -> None:
        number, self.server.requests = self.server.requests, self.server.requests + 1
        self.fault = 503 if number >= self.server.down_from else self.server.faults.get(number)
        if self.fault == DROPPED:
            return
        if isinstance(self.fault, int):
            return self._reply(self.fault, self.server.fault_headers)
        match self.path.partition("?")[0].split("/")[1:]:
            case ["api", "models", "owner", "head", *rest] if self.server.lists_files:
                folder = self.server.revisions[rest[1] if rest else "main"]
                files = [{"rfilename": path.name} for path in folder.iterdir()]
                self._reply(200, {}, json.dumps({"id": "owner/head", "siblings": files}).encode())
            case ["owner", "head", "resolve", revision, file]:
                self._file(revision, file)
            case ["api", "datasets", "owner", "chats"]:
                folder = self.server.revisions["main"]
                paths = [path for path in folder.rglob("*") if path.is_file()]
                files = [
                    {"rfilename": str(path.relative_to(folder)), "size": path.stat().st_size}
                    for path in paths
                ]
                self._reply(200, {}, json.dumps({"id": "owner/chats", "siblings": files}).encode())
            case ["datasets", "owner", "chats", "resolve", revision, *file]:
                self._file(revision, "/".join(file))
            case _:
                self._reply(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _file(self, revision: str, file: str) -> None:
        if self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if revision not in self.server.revisions:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if file in self.server.withheld:
            return self._reply(404, {})
        path = self.server.revisions[revision] / file
        if not path.exists():
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        commit = _digest(f"{revision} {self.server.commit}".encode())
        headers = {"ETag": _digest(data), "X-Repo-Commit": commit}
        if self.server.serves_ranges and (wanted := self.headers["Range"]):
            start, end = wanted.removeprefix("bytes=").split("-")
            first, last = int(start), int(end or len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self._reply(206, headers, data[first : last + 1])
        self._reply(200, headers, data)

    def _reply(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            with contextlib.suppress(ConnectionError):  # a client may have seen enough
                self.wfile.write(body[: len(body) // 2] if self.fault == CUT else body)

    def log_message(self, *_: object) -> None:
        pass


def _digest(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()
