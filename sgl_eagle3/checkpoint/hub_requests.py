"""Requests to the Hub: retries, byte ranges, the cache, and what the user is told of a failure.

Each major version of the client has another HTTP library, so errors are told apart by status.
"""

import functools
import io
import logging
import re
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sgl_eagle3.checkpoint.faults import CheckpointError, HubUnreachable
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.errors import sanitized

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20
_PAUSE_SECONDS = (1, 2, 4, 8)
# A client that has spent this long has retried by itself. One timeout stays below it.
_PATIENCE_SECONDS = 22
_RATE_LIMIT_SECONDS = 620  # two of the Hub's windows

T = TypeVar("T")


def retried(request: Callable[[], T]) -> T:
    start = time.monotonic()
    for pause in _PAUSE_SECONDS:
        try:
            return request()
        except Exception as error:
            asked = _asked_pause(error)
            patience = _RATE_LIMIT_SECONDS - asked if asked else _PATIENCE_SECONDS
            if not is_transient(error) or time.monotonic() - start > patience:
                raise
        if asked:
            logger.warning("the Hub's rate limit is reached; trying again in %d s", asked)
        time.sleep(asked or pause)
    return request()


def _asked_pause(error: BaseException) -> int:
    """The seconds after which a rate limit ends, or 0 if the reply does not say."""
    if status(error) != 429:
        return 0
    headers = root_cause(error).response.headers  # type: ignore[attr-defined]
    seconds = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    seconds = seconds or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    return int(seconds[1]) + 1 if seconds else 0


def is_transient(error: BaseException) -> bool:
    from huggingface_hub import constants, utils

    if code := status(error):
        return code in (408, 429) or code >= 500
    lasting = isinstance(root_cause(error), utils.HFValidationError | PermissionError)
    return not lasting and not constants.HF_HUB_OFFLINE


def is_refusal(error: BaseException) -> bool:
    """The Hub was reached, and its answer is no."""
    from huggingface_hub import utils

    return status(error) in (401, 403, 404) or isinstance(error, utils.HFValidationError)


def root_cause(error: BaseException) -> BaseException:
    """The client wraps whatever kept it from the Hub in "not in the cache"."""
    from huggingface_hub import utils

    return isinstance(error, utils.LocalEntryNotFoundError) and error.__cause__ or error


def status(error: BaseException) -> int | None:
    return getattr(getattr(root_cause(error), "response", None), "status_code", None)


def explain(error: Exception, name: str, revision: str | None, file: str) -> CheckpointError:
    from huggingface_hub import constants, utils

    name, file, cause = sanitized(name), sanitized(file), root_cause(error)
    if not is_refusal(error):
        return unreachable(error, name, file, f"hf download {name}")
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(cause, utils.GatedRepoError):
        remedy = f"accept its terms at {constants.ENDPOINT}/{name}, then {log_in}"
        return CheckpointError("hub-gated", f"{name} is gated, and you have no access yet", remedy)
    if isinstance(cause, utils.RevisionNotFoundError):
        message = f"{name} has no revision {sanitized(revision)}"
        return CheckpointError("not-found", message, "give a branch, tag or commit that it has")
    if isinstance(cause, utils.EntryNotFoundError):
        remedy = "give the id of a repository that holds a transformers model or an EAGLE3 head"
        return CheckpointError("not-found", f"{name} has no {file}", remedy)
    if file != CONFIG and status(cause) != 401:
        message = f"{constants.ENDPOINT} does not serve {file} of {name}"
        remedy = "try another HF_ENDPOINT, or give a local folder"
        return CheckpointError("not-found", message, remedy)
    message = f"{name} is neither a folder nor a repository that you can see"
    return CheckpointError("not-found", message, f"check the name; if it is private, {log_in}")


def unreachable(error: Exception, name: str, what: str, download: str) -> HubUnreachable:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return HubUnreachable(
            f"the files of {name} are not in the cache, and HF_HUB_OFFLINE is set",
            f"unset HF_HUB_OFFLINE, or run `{download}` while online",
        )
    return HubUnreachable(
        f"cannot fetch {what} of {name} from {constants.ENDPOINT}\n{sanitized(root_cause(error))}",
        "check the network, the proxy and HF_ENDPOINT, or give a local path",
    )


def cached_snapshot(
    name: str, revision: str | None = None, cache_dir: str | None = None, kind: str = "model"
) -> Path | None:
    """The folder with whichever files of this revision have been downloaded. Asks no network."""
    from huggingface_hub import constants

    root = Path(cache_dir or constants.HF_HUB_CACHE, "--".join([f"{kind}s", *name.split("/")]))
    commit = revision or "main"
    if (ref := root / "refs" / commit).is_file():
        commit = ref.read_text().strip()
    snapshot = root / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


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
