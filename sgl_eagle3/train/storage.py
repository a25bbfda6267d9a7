"""The files that let a run resume. Each appears whole or not at all, and states its version."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open

from sgl_eagle3.checkpoint.tensors import TensorBytes, write_safetensors
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.samples import READ_TOKENS, Sample, Teacher, passes, states_of, with_states
from sgl_eagle3.train.settings import Settings

SHARD_FORMAT = {"format": "sgl-eagle3-features", "version": "1"}
CHECKPOINT_FORMAT = {"format": "sgl-eagle3-checkpoint", "version": "1"}
MANIFEST_FORMAT = {"format": "sgl-eagle3-answers", "version": "1"}
RUN_FORMAT = {"format": "sgl-eagle3-run", "version": "1"}
RUN_FILE = "run.json"
_RUN_SETTINGS = (
    *("max_prompt_tokens", "skips_repeats", "holds_out_chats"),
    *("fewest_held_out", "share_within_window"),
)


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    partial = path.with_suffix(".partial")
    try:
        with open(partial, "wb", opener=_for_the_owner) as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(
            f"cannot write {sanitized(path)}, probably because the disk is full: "
            f"{sanitized(error)}",
            "make room or lower --disk-gib, and run the command again: it resumes",
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _for_the_owner(path: str, flags: int) -> int:
    """The tokens may be users' text."""
    return os.open(path, flags, 0o600)


def write_shard(
    path: Path, samples: list[Sample], keep_states: bool, teacher: Teacher | None = None
) -> None:
    """`teacher` reads the texts that lack states, a few at a time: a batch's take gigabytes."""
    indices = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "lengths": torch.tensor([len(sample.tokens) for sample in samples]),
        "prompt_lengths": torch.tensor([sample.prompt_length for sample in samples]),
    }
    tensors = {name: TensorBytes.from_torch(tensor) for name, tensor in indices.items()}
    if keep_states:
        tensors["states"] = _joined_states(samples, teacher)
    write_whole(path, lambda file: write_safetensors(file, tensors, SHARD_FORMAT))


def _joined_states(samples: list[Sample], teacher: Teacher | None) -> TensorBytes:
    read = (each for some in passes(samples, READ_TOKENS) for each in with_states(some, teacher))
    parts = (TensorBytes.from_torch(states_of(sample)) for sample in read)
    first = next(parts)

    def chunks() -> Iterator[bytes]:
        for part in itertools.chain([first], parts):
            yield from part.chunks()

    rows = sum(len(sample.tokens) - 1 for sample in samples)
    return TensorBytes(first.dtype, (rows, first.shape[1]), chunks)


def read_shard(path: Path) -> list[Sample]:
    """The states stay on disk, mapped, until they are used."""
    try:
        with safe_open(path, "pt") as shard:
            _require_format(path, shard.metadata(), SHARD_FORMAT)
            tensors = {name: shard.get_tensor(name) for name in list(shard.keys())}
    except SafetensorError as error:
        raise _damaged(path, error) from error
    lengths = tensors["lengths"].tolist()
    states = [None] * len(lengths)
    if "states" in tensors:
        states = tensors["states"].split([length - 1 for length in lengths])
    tokens = tensors["tokens"].split(lengths)
    return list(map(Sample, tokens, states, tensors["prompt_lengths"].tolist()))


def write_manifest(path: Path, shards: int) -> None:
    _write_json(path, MANIFEST_FORMAT | {"shards": shards})


def read_manifest(path: Path) -> int:
    """How many shards the run had when it stopped answering."""
    return int(_read_json(path, MANIFEST_FORMAT, ["shards"])["shards"])


def write_run(folder: Path, settings: Settings) -> None:
    """The defaults that a run began with, so that it resumes in a release that has others."""
    values = {name: getattr(settings, name) for name in _RUN_SETTINGS}
    _write_json(folder / RUN_FILE, RUN_FORMAT | values)


def read_run(folder: Path, asked: Settings) -> Settings:
    return replace(asked, **_read_json(folder / RUN_FILE, RUN_FORMAT, _RUN_SETTINGS))


def _write_json(path: Path, values: dict[str, Any]) -> None:
    write_whole(path, lambda file: file.write(json.dumps(values).encode()))


def _read_json(path: Path, expected: dict[str, str], keys: Sequence[str]) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
        _require_format(path, {key: values[key] for key in expected}, expected)
        return {key: values[key] for key in keys}
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error


def write_checkpoint(path: Path, values: dict[str, Any]) -> None:
    def write(file: IO[bytes]) -> None:
        try:
            torch.save(CHECKPOINT_FORMAT | values, file)
        except RuntimeError as error:  # how torch reports a failed write
            raise OSError(error) from error

    write_whole(path, write)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        values: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch has no error type for a file that it cannot read
        raise _damaged(path, error) from error
    _require_format(path, {key: values.get(key) for key in CHECKPOINT_FORMAT}, CHECKPOINT_FORMAT)
    return values


def _require_format(path: Path, found: object, expected: dict[str, str]) -> None:
    if found != expected:
        raise UserError(
            f"{sanitized(path)} is marked {sanitized(found)}, and this release reads {expected}",
            "upgrade sgl-eagle3, or train into another folder",
        )


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{sanitized(path)} is damaged: {sanitized(error)}",
        "delete that file and run the command again",
    )
