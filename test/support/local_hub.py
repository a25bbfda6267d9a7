"""A stand-in for the Hugging Face Hub on loopback, serving the repository `owner/head`."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOKEN = "a-test-token"


class LocalHub(ThreadingHTTPServer):
    def __init__(self, revisions: dict[str, Path]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions = revisions
        self.lists_files = True
        self.gated = False
        self.bytes_sent = 0
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    server: LocalHub

    def do_GET(self) -> None:
        match self.path.partition("?")[0].split("/")[1:]:
            case ["api", "models", "owner", "head", *rest] if self.server.lists_files:
                folder = self.server.revisions[rest[1] if rest else "main"]
                files = [{"rfilename": path.name} for path in folder.iterdir()]
                self._reply(200, {}, json.dumps({"id": "owner/head", "siblings": files}).encode())
            case ["owner", "head", "resolve", revision, file]:
                self._file(revision, file)
            case _:
                self._reply(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _file(self, revision: str, file: str) -> None:
        if self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if revision not in self.server.revisions:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        path = self.server.revisions[revision] / file
        if not path.exists():
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        headers = {"ETag": _digest(data), "X-Repo-Commit": _digest(revision.encode())}
        if wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self._reply(206, headers, data[first : last + 1])
        self._reply(200, headers, data)

    def _reply(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def _digest(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()
