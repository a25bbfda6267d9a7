"""The files that let a run resume. Each appears whole or not at all, and states its version."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.samples import Sample, states_of

SHARD_FORMAT = {"format": "sgl-eagle3-features", "version": "1"}
CHECKPOINT_FORMAT = {"format": "sgl-eagle3-checkpoint", "version": "1"}
MANIFEST_FORMAT = {"format": "sgl-eagle3-answers", "version": "1"}


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_suffix(".partial")
    try:
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError, RuntimeError) as error:  # torch.save raises the last
        raise UserError(
            f"cannot write {shown(path)}, probably because the disk is full: {shown(error)}",
            "make room or lower --disk-gib, and run the command again: it resumes",
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_shard(path: Path, samples: list[Sample], keep_states: bool) -> None:
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "lengths": torch.tensor([len(sample.tokens) for sample in samples]),
        "prompt_lengths": torch.tensor([sample.prompt_length for sample in samples]),
    }
    if keep_states:
        tensors["states"] = torch.cat([states_of(sample) for sample in samples])
    write_whole(path, lambda partial: save_file(tensors, partial, SHARD_FORMAT))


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
    text = json.dumps(MANIFEST_FORMAT | {"shards": shards})
    write_whole(path, lambda partial: partial.write_text(text))


def read_manifest(path: Path) -> int:
    """How many shards the run had when it stopped answering."""
    try:
        values = json.loads(path.read_bytes())
        shards: int = values.pop("shards")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise _damaged(path, error) from error
    _require_format(path, values, MANIFEST_FORMAT)
    return shards


def write_checkpoint(path: Path, values: dict[str, Any]) -> None:
    write_whole(path, lambda partial: torch.save(CHECKPOINT_FORMAT | values, partial))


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
            f"{shown(path)} is marked {shown(found)}, and this release reads {expected}",
            "upgrade sgl-eagle3, or train into another folder",
        )


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{shown(path)} is damaged: {shown(error)}", "delete that file and run the command again"
    )
