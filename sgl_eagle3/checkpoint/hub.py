"""A repository on the Hugging Face Hub, read in pieces. The client is slow to import, so late."""

import fnmatch
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from sgl_eagle3.checkpoint.faults import CheckpointError
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.checkpoint.weights import INDEXES, weight_files
from sgl_eagle3.errors import shown

TIMEOUT_SECONDS = 20
BLOCK_BYTES = 1 << 16
# Asked for one by one when a mirror serves files but no listing.
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin", "hf_quant_config.json", *INDEXES)
_TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
)
_SMALL_FILES = ("*.json", *_TOKENIZER_FILES)


class Repository:
    """Files in the client's cache are read from there; the others by byte range."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        self.name = name
        self._revision = revision
        self._cache_dir = cache_dir
        # This one download tells whether the repository can be had, and where its cache lies.
        self._snapshot = self._download(CONFIG).parent

    def files(self) -> frozenset[str]:
        return self._files

    def open(self, file: str) -> IO[bytes]:
        if (self._snapshot / file).is_file():
            return open(self._snapshot / file, "rb")
        if file.endswith(".json"):
            return open(self._download(file), "rb")
        with self._explained(file):
            size = self._size(file)
        if size is None:
            raise FileNotFoundError("the repository has no such file")
        remote = _RemoteFile(size, lambda start, end: self._fetch(file, start, end))
        return io.BufferedReader(remote, BLOCK_BYTES)

    def download_model(self) -> Path:
        named = self._listing or self.files() | frozenset(_TOKENIZER_FILES)
        small = {file for pattern in _SMALL_FILES for file in fnmatch.filter(named, pattern)}
        # Asked for first even when listed: a mirror may list files that it does not serve.
        served = self._probe(self._uncached(small))
        for file in self._uncached([*served, *weight_files(self)]):
            self._download(file)
        return self._snapshot

    def _uncached(self, files: Iterable[str]) -> list[str]:
        return sorted({file for file in files if not (self._snapshot / file).is_file()})

    @cached_property
    def _files(self) -> frozenset[str]:
        cached = frozenset(path.name for path in self._snapshot.iterdir())
        return self._listing or cached | self._probe(_USUAL_FILES)

    @cached_property
    def _listing(self) -> frozenset[str] | None:
        import huggingface_hub

        try:
            info = huggingface_hub.HfApi().model_info(
                self.name, revision=self._revision, timeout=TIMEOUT_SECONDS
            )
        except Exception:
            return None  # offline, or a mirror: the files themselves will tell
        return frozenset(s.rfilename for s in info.siblings or () if "/" not in s.rfilename)

    def _probe(self, files: Iterable[str]) -> frozenset[str]:
        found = set()
        for file in files:
            try:
                with self._explained(file):
                    if self._size(file) is not None:
                        found.add(file)
            except CheckpointError:
                if any(
                    path.suffix in (".safetensors", ".bin") for path in self._snapshot.iterdir()
                ):
                    break  # without the Hub, SGLang too makes do with what is cached
                raise
        return frozenset(found)

    def _download(self, file: str) -> Path:
        import huggingface_hub

        with self._explained(file):
            path = huggingface_hub.hf_hub_download(
                self.name, file, revision=self._revision, cache_dir=self._cache_dir
            )
        return Path(path)

    def _size(self, file: str) -> int | None:
        import huggingface_hub

        try:
            metadata = huggingface_hub.get_hf_file_metadata(
                self._url(file), timeout=TIMEOUT_SECONDS
            )
        except huggingface_hub.errors.HfHubHTTPError as error:
            # config.json was served, so a refusal is a mirror's way of saying "no such file".
            if _status(error) in (403, 404):
                return None
            raise
        size: int | None = metadata.size
        return size

    def _fetch(self, file: str, start: int, end: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{end - 1}",
            "Accept-Encoding": "identity",
        }
        options = {"headers": headers, "timeout": TIMEOUT_SECONDS, "follow_redirects": True}
        data = bytearray()
        with (
            self._explained(file),
            get_session().stream("GET", self._url(file), **options) as reply,
        ):
            hf_raise_for_status(reply)
            if reply.status_code != 206 and start > 0:
                raise OSError("the server ignores byte ranges; download the head first")
            for chunk in reply.iter_bytes(BLOCK_BYTES):
                data += chunk
                if len(data) >= end - start:
                    break
        return bytes(data[: end - start])

    def _url(self, file: str) -> str:
        import huggingface_hub

        return str(huggingface_hub.hf_hub_url(self.name, file, revision=self._revision))

    @contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _explain(error, shown(self.name), self._revision, shown(file)) from error


class _RemoteFile(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._fetch(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _explain(error: Exception, name: str, revision: str | None, file: str) -> CheckpointError:
    from huggingface_hub import constants, errors

    # The client wraps whatever kept it from the Hub in "not in the cache".
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    cause = cause or error
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(cause, errors.GatedRepoError):
        remedy = f"accept its terms at {constants.ENDPOINT}/{name}, then {log_in}"
        return CheckpointError("hub-gated", f"{name} is gated, and you have no access yet", remedy)
    if isinstance(cause, errors.RevisionNotFoundError):
        message = f"{name} has no revision {shown(revision)}"
        return CheckpointError("not-found", message, "give a branch, tag or commit that it has")
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        remedy = "give the id of a repository that holds a transformers model or an EAGLE3 head"
        return CheckpointError("not-found", f"{name} has no {file}", remedy)
    if file != CONFIG and _status(cause) in (403, 404):
        message = f"{constants.ENDPOINT} does not serve {file} of {name}"
        remedy = "try another HF_ENDPOINT, or give a local folder"
        return CheckpointError("not-found", message, remedy)
    if isinstance(cause, errors.HFValidationError) or _status(cause) in (401, 403, 404):
        message = f"{name} is neither a folder nor a repository that you can see"
        return CheckpointError("not-found", message, f"check the name; if it is private, {log_in}")
    if constants.HF_HUB_OFFLINE:
        message = f"the files of {name} are not in the cache, and HF_HUB_OFFLINE is set"
        remedy = f"unset HF_HUB_OFFLINE, or run `hf download {name}` while online"
        return CheckpointError("hub-unreachable", message, remedy)
    message = f"cannot fetch {file} of {name} from {constants.ENDPOINT}\n{shown(cause)}"
    remedy = "check the network, the proxy and HF_ENDPOINT, or give a local folder"
    return CheckpointError("hub-unreachable", message, remedy)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
