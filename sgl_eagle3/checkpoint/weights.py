"""Which files hold a model's weights, what they list, and the bytes of one tensor."""

import fnmatch
import os
import re
from collections.abc import Iterator
from typing import IO

from sgl_eagle3.checkpoint.faults import (
    DOWNLOAD_AGAIN,
    CheckpointError,
    NotUnderstood,
    damaged,
    too_large,
)
from sgl_eagle3.checkpoint.source import Source, advice_on_leftovers, read_json, reading
from sgl_eagle3.checkpoint.tensors import StoredTensor, read_safetensors_index
from sgl_eagle3.checkpoint.torch_file import (
    MAX_READ_BYTES,
    open_archive,
    open_member,
    read_torch_index,
)
from sgl_eagle3.errors import UserError, sanitized

MAX_FILES = 512
MAX_TENSORS = 20_000
INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")

# In SGLang's order of preference: (index, files to take when there is none).
_FORMATS = ((INDEXES[0], "*.safetensors"), (INDEXES[1], "*.bin"), (None, "*.pt"))
# What trainers, and macOS, leave beside the weights.
_NOT_WEIGHTS = ("training_*", "optimizer*", "scheduler*", "scaler*", "rng_state*", ".*")
# A target's multi-token-prediction layers and its encoders can have embeddings of their own.
_OF_ANOTHER_PART = re.compile(r"(^|\.)(mtp|layers|visual|vision_\w+|audio_\w+)\.")


def weight_files(source: Source) -> list[str]:
    present = source.files()
    for index, pattern in _FORMATS:
        if index is not None and index in present:
            return _shards(source, index)
        if files := [file for file in fnmatch.filter(present, pattern) if _holds_weights(file)]:
            return sorted(files)
    if fnmatch.filter(present, "*.gguf"):
        raise NotUnderstood(f"{sanitized(source.name)} holds its weights as GGUF")
    raise CheckpointError(
        "weights-missing",
        f"{sanitized(source.name)} has no weights\nit holds no *.safetensors, *.bin or *.pt file",
        advice_on_leftovers(source)
        or "finish the download, or give the folder that holds the weights",
    )


def stored_bytes(source: Source) -> int:
    """Of all the weights. An index that states it spares a request for each shard."""
    for index in filter(source.has, INDEXES):
        if size := read_json(source, index).section("metadata").number("total_size"):
            return int(size)
    total = 0
    for file in weight_files(source):
        with reading(source, file) as stream:
            total += stream.seek(0, os.SEEK_END)
    return total


def read_index(source: Source) -> dict[str, StoredTensor]:
    """Every tensor, by its stored name."""
    files = weight_files(source)
    if len(files) > MAX_FILES:
        raise too_large(sanitized(source.name), "weight files", MAX_FILES)
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        tensors |= {tensor.name: tensor for tensor in _listed(source, file)}
        if len(tensors) > MAX_TENSORS:
            raise too_large(sanitized(source.name), "tensors", MAX_TENSORS)
    return tensors


def find_tensor(source: Source, *endings: str) -> StoredTensor | None:
    """For a target, which may list far more tensors than `read_index` takes."""
    tensors = (tensor for file in weight_files(source) for tensor in _listed(source, file))
    named = (tensor for tensor in tensors if tensor.name.endswith(endings))
    return next((tensor for tensor in named if not _OF_ANOTHER_PART.search(tensor.name)), None)


def find_embedding(target: Source) -> StoredTensor:
    embedding = find_tensor(target, "embed_tokens.weight", "word_embeddings.weight")
    if embedding is None:
        raise UserError(
            f"the target in {sanitized(target.name)} stores no embed_tokens.weight",
            "use a target in the transformers format",
        )
    return embedding


def _listed(source: Source, file: str) -> list[StoredTensor]:
    read = read_safetensors_index if file.endswith(".safetensors") else read_torch_index
    with reading(source, file) as stream:
        return read(stream, file)


def read_chunks(source: Source, tensor: StoredTensor) -> Iterator[bytes]:
    if not tensor.contiguous:
        raise NotUnderstood(
            f"{sanitized(tensor.name)} is stored as a strided view",
            "save the head again as safetensors",
        )
    with reading(source, tensor.file) as stream:
        if tensor.member is None:
            stream.seek(tensor.offset)
            yield from _exactly(stream, tensor.size, tensor)
        else:
            with (
                open_archive(stream, tensor.file) as archive,
                open_member(archive, tensor.member) as member,
            ):
                # A zip member seeks by reading, in larger pieces than the archive allows.
                for _ in _exactly(member, tensor.offset, tensor):
                    pass
                yield from _exactly(member, tensor.size, tensor)


def _exactly(stream: IO[bytes], size: int, tensor: StoredTensor) -> Iterator[bytes]:
    while size:
        chunk = stream.read(min(size, MAX_READ_BYTES))
        if not chunk:
            raise damaged(sanitized(tensor.file), f"it ends inside {sanitized(tensor.name)}")
        size -= len(chunk)
        yield chunk


def _holds_weights(file: str) -> bool:
    return not any(fnmatch.fnmatch(file, pattern) for pattern in _NOT_WEIGHTS)


def _shards(source: Source, index: str) -> list[str]:
    config = read_json(source, index)
    files = list(config.section("weight_map").values.values())
    if not files or not all(_is_plain_name(file) for file in files):
        raise CheckpointError(
            "config-invalid",
            f"the weight_map of {config.file} does not name files in its own folder",
            DOWNLOAD_AGAIN,
        )
    return sorted(set(files))


def _is_plain_name(file: object) -> bool:
    return isinstance(file, str) and file.isprintable() and not {"", ".."} & set(file.split("/"))
