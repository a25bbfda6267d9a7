"""A file on the Hub, read by byte range."""

import functools
import io
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint.hub_faults import TIMEOUT_SECONDS, retried


class RemoteFile(io.RawIOBase):
    """Where ranges fail, `download` is asked for the whole file: SGLang itself needs no ranges."""

    def __init__(self, url: str, size: int, download: Callable[[], Path]) -> None:
        import httpx
        from huggingface_hub.utils import build_hf_headers

        # Not the Hub client's session, whose interface differs between its major versions.
        self._client = httpx.Client(
            headers=build_hf_headers() | {"Accept-Encoding": "identity"},
            timeout=TIMEOUT_SECONDS,
            follow_redirects=True,
            verify=_trust(),
        )
        self._url = url
        self._size = size
        self._download = download
        self._whole: Path | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._client.close()
        super().close()

    def seek(self, offset: int, whence: int = 0) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        data = self._read(count) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        import httpx

        if self._whole is None:
            try:
                if data := retried(lambda: self._range(count)):
                    return data
            except httpx.HTTPError:
                pass  # the download either gets through, or names the cause
            self._whole = self._download()
        with self._whole.open("rb") as file:
            file.seek(self._position)
            return file.read(count)

    def _range(self, count: int) -> bytes | None:
        """None if the server answers with anything but that range."""
        wanted = f"{self._position}-{self._position + count - 1}"
        with self._client.stream("GET", self._url, headers={"Range": f"bytes={wanted}"}) as reply:
            reply.raise_for_status()
            if not reply.headers.get("Content-Range", "").startswith(f"bytes {wanted}/"):
                return None
            data = b""
            for chunk in reply.iter_bytes(count):
                data += chunk
                if len(data) > count:
                    break
        return data if len(data) == count else None


@functools.cache
def _trust() -> ssl.SSLContext:
    """Loading the certificates takes longer than a request."""
    import httpx

    return httpx.create_ssl_context()
