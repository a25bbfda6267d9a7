"""A repository on the Hugging Face Hub, read in pieces. The client is slow to import, so late."""

import fnmatch
import io
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from sgl_eagle3.checkpoint.faults import CheckpointError, HubUnreachable
from sgl_eagle3.checkpoint.hub_requests import (
    TIMEOUT_SECONDS,
    RemoteFile,
    cached_snapshot,
    explain,
    retried,
    status,
)
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.checkpoint.weights import INDEXES, weight_files
from sgl_eagle3.errors import sanitized

BLOCK_BYTES = 1 << 16
# What a Hub without byte ranges is asked for: enough for a head, too little for a large model.
MAX_WHOLE_BYTES = 8 << 30
# Asked for one by one when a mirror serves files but no listing.
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin", "hf_quant_config.json", *INDEXES)
TOKENIZER_FILES = (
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
_SMALL_FILES = ("*.json", *TOKENIZER_FILES)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")


class Repository:
    """Files in the client's cache are read from there; the others by byte range.

    The caches are used as SGLang uses them. Configs go to the default one. Weights are sought in
    `download_dir`, and in the default cache only while `download_dir` has no snapshot at all, so
    a stray config there would hide them.
    """

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name = name
        self._revision = revision
        given = cached_snapshot(name, revision, download_dir) if download_dir else None
        try:
            # This one download tells whether the repository can be had, and where its cache lies.
            self._configs = self._download(CONFIG, None).parent
        except HubUnreachable:
            if not (given and (given / CONFIG).is_file()):
                raise
            self._configs = given
        self._weights = given or self._configs
        self._has_weights = _any_weights(_files_in(self._weights))
        if not self._has_weights:
            self._weights = self._configs  # `given` may be of an earlier commit
        self._weights_cache = None if self._has_weights and not given else download_dir

    def has(self, file: str) -> bool:
        return self._cached(file) is not None or file in self._files

    def files(self) -> frozenset[str]:
        return self._files

    def open(self, file: str) -> IO[bytes]:
        if path := self._cached(file):
            return open(path, "rb")
        if file.endswith(".json"):
            return open(self._download(file, None), "rb")
        metadata = self._metadata(file)
        if metadata is None:
            raise FileNotFoundError("the repository has no such file")
        download = partial(self._download_for_reading, file)
        if metadata.size is None:
            return open(download(), "rb")
        return io.BufferedReader(RemoteFile(self._url(file), metadata.size, download), BLOCK_BYTES)

    def download_model(self) -> Path:
        """One folder with the config, the tokenizer and the weights."""
        folder = self._configs
        if self._weights_cache:
            self._join_caches()
            folder = self._download(CONFIG, self._weights_cache).parent
        named = self._listing or self.files() | frozenset(TOKENIZER_FILES)
        # Asked for first even when listed: a mirror may list files that it does not serve.
        served = self._probe(sorted(_small(named) - _files_in(folder)))
        for file in [*sorted(served), *weight_files(self)]:
            if not (folder / file).is_file():
                self._download(file, self._weights_cache)
        return folder

    def _join_caches(self) -> None:
        """SGLang leaves config and tokenizer apart from the weights, and we may be offline."""
        if self._weights.name == self._configs.name:  # the commit
            for file in _small(_files_in(self._configs) - _files_in(self._weights)):
                with suppress(OSError):  # then it is downloaded, or the cause is named
                    shutil.copy(self._configs / file, self._weights)

    def _download_for_reading(self, file: str) -> Path:
        """The weights go where SGLang will look for them, so a launch fetches them only once."""
        files = weight_files(self)
        sizes = (getattr(self._metadata(each), "size", None) or 0 for each in files)
        if sum(sizes) > MAX_WHOLE_BYTES:
            raise HubUnreachable(
                f"the Hub serves no byte ranges of {sanitized(self.name)}, "
                f"and its weights are over {MAX_WHOLE_BYTES >> 30} GiB",
                f"run `hf download {sanitized(self.name)}` first",
            )
        # By the index, SGLang tells an interrupted download from a whole one.
        files = [index for index in INDEXES if index in self._files] + files
        paths = {each: self._download(each, self._weights_cache) for each in files}
        self._weights = paths[file].parents[file.count("/")]
        return paths[file]

    def _cached(self, file: str) -> Path | None:
        folders = [self._configs] if file == CONFIG else [self._weights, self._configs]
        return next((folder / file for folder in folders if (folder / file).is_file()), None)

    @cached_property
    def _files(self) -> frozenset[str]:
        if self._listing:
            return self._listing
        files = _files_in(self._configs) | _files_in(self._weights) | self._probe(_USUAL_FILES)
        if not _any_weights(files) and not files.intersection(INDEXES):
            raise HubUnreachable(
                f"the Hub does not list the files of {sanitized(self.name)}, "
                "and its weights have none of the usual names",
                "try again, try another HF_ENDPOINT, or give a local folder",
            )
        return files

    @cached_property
    def _listing(self) -> frozenset[str] | None:
        from huggingface_hub import HfApi

        ask = partial(
            HfApi().model_info, self.name, revision=self._revision, timeout=TIMEOUT_SECONDS
        )
        try:
            info = ask() if self._has_weights else retried(ask)
        except Exception:
            return None  # offline, or a mirror: the files themselves will tell
        return frozenset(s.rfilename for s in info.siblings or () if "/" not in s.rfilename)

    def _probe(self, files: Iterable[str]) -> frozenset[str]:
        found = set()
        try:
            for file in files:
                if self._metadata(file, retry=not self._has_weights):
                    found.add(file)
        except CheckpointError:
            if not self._has_weights:  # else SGLang too makes do with what is cached
                raise
        return frozenset(found)

    def _download(self, file: str, cache_dir: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        options = {"revision": self._revision, "cache_dir": cache_dir}
        with self._explained(file):
            return Path(retried(partial(hf_hub_download, self.name, file, **options)))

    def _metadata(self, file: str, retry: bool = True) -> Any:
        """None if there is no such file."""
        from huggingface_hub import get_hf_file_metadata

        ask = partial(get_hf_file_metadata, self._url(file), timeout=TIMEOUT_SECONDS)
        with self._explained(file):
            try:
                return retried(ask) if retry else ask()
            except Exception as error:
                # config.json was served, so a refusal is a mirror's way of saying "no such file".
                if status(error) in (403, 404):
                    return None
                raise

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return str(hf_hub_url(self.name, file, revision=self._revision))

    @contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise explain(error, self.name, self._revision, file) from error


def _files_in(snapshot: Path) -> frozenset[str]:
    return frozenset(path.name for path in snapshot.iterdir() if path.is_file())


def _small(files: frozenset[str]) -> set[str]:
    return {file for pattern in _SMALL_FILES for file in fnmatch.filter(files, pattern)}


def _any_weights(files: Iterable[str]) -> bool:
    return any(file.endswith(_WEIGHTS) for file in files)
