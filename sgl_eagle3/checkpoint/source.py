"""A model's files, wherever they lie."""

import fnmatch
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Protocol

from sgl_eagle3.checkpoint.config import Config, read_config
from sgl_eagle3.checkpoint.faults import CheckpointError
from sgl_eagle3.errors import sanitized

CONFIG = "config.json"
_LFS_POINTER = b"version https://git-lfs"
ADAPTER_CONFIG = "adapter_config.json"
_TRAINERS_FILES = ("train*_state*", "optimizer*", "*_states.pt", "*.distcp", "zero_to_fp32.py")


class Source(Protocol):
    name: str

    def has(self, file: str) -> bool:
        """Whether it is among `files`, which may be known without listing them."""

    def files(self) -> frozenset[str]:
        """The names of the files at the top level."""

    def open(self, file: str) -> IO[bytes]:
        """A seekable stream that fetches only what is read."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    def has(self, file: str) -> bool:
        return file in self.files()

    def files(self) -> frozenset[str]:
        try:
            return frozenset(os.listdir(self._path))
        except OSError as error:
            raise _unreadable(self.name, error) from error

    def open(self, file: str) -> IO[bytes]:
        path = self._path / file
        # Opening a pipe would wait for ever.
        if path.exists() and not path.is_file():
            raise OSError("not a regular file")
        return open(path, "rb")


class Files:
    """Files that no one folder holds."""

    def __init__(self, name: str, paths: Mapping[str, str]) -> None:
        self.name, self.paths = name, paths

    def has(self, file: str) -> bool:
        return file in self.paths

    def files(self) -> frozenset[str]:
        return frozenset(self.paths)

    def open(self, file: str) -> IO[bytes]:
        if file not in self.paths:
            raise FileNotFoundError("there is no such file")
        return open(self.paths[file], "rb")


@contextmanager
def reading(source: Source, file: str) -> Iterator[IO[bytes]]:
    """`source.open`, with the faults that any kind of file can have put into words."""
    try:
        with source.open(file) as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    "lfs-pointer",
                    f"{sanitized(file)} is a Git LFS pointer, not the file itself",
                    f"run `git lfs pull` in {sanitized(source.name)}, or give the Hugging Face id",
                )
            stream.seek(0)
            yield stream
    except OSError as error:
        raise _unreadable(f"{source.name}/{file}", error) from error


def read_json(source: Source, file: str) -> Config:
    if not source.has(file):
        raise CheckpointError(
            "not-found",
            f"{sanitized(source.name)} has no {file}",
            advice_on_leftovers(source) or f"give the folder that holds the model's {file}",
        )
    with reading(source, file) as stream:
        return read_config(stream, sanitized(f"{source.name}/{file}"))


def advice_on_leftovers(source: Source) -> str | None:
    """For a folder that lacks part of a model, if its other files tell what it is."""
    files = source.files()
    if ADAPTER_CONFIG in files:
        return "this is an adapter, such as a LoRA: merge it into its model, and give the result"
    if any(fnmatch.filter(files, pattern) for pattern in _TRAINERS_FILES):
        return "this is a training checkpoint: export it with its trainer, and give the result"
    return None


def _unreadable(path: str, error: OSError) -> CheckpointError:
    return CheckpointError(
        "file-unreadable",
        f"cannot read {sanitized(path)}\n{error.strerror or sanitized(error)}",
        "check that it exists, that you may read it, and that no link to it is broken",
    )
