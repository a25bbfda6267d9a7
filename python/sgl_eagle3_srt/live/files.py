"""Files over HTTP: those of a head that is delivered, and those that `learn` fetches.

A delivered head lies in files without a name under TMPDIR, which processes reach through /proc.
SGLang ends by SIGKILL, so only the kernel can be trusted to remove them.
"""

import asyncio
import contextlib
import functools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, Literal

from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from sglang.srt.runtime_context import get_model, get_serving, get_spec
from starlette.requests import ClientDisconnect

from sgl_eagle3.checkpoint import Plan, required_tensors
from sgl_eagle3.checkpoint.head import head_files
from sgl_eagle3.checkpoint.hub import TOKENIZER_FILES
from sgl_eagle3.checkpoint.hub_requests import cached_snapshot
from sgl_eagle3.checkpoint.source import CONFIG, Files, Folder, Source, reading
from sgl_eagle3.checkpoint.tensors import TensorBytes, safetensors_chunks
from sgl_eagle3.checkpoint.weights import find_embedding, find_tensor, read_chunks
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import refusal
from sgl_eagle3_srt.live.keys import MOST_BODY_BYTES
from sgl_eagle3_srt.live.ranks import Ranks

Paths = dict[str, str]  # by file name
Contents = dict[str, Callable[[], Iterator[bytes]]]

DELIVERED = "the delivered head"
_CHUNK_BYTES = 1 << 20
_MODELS_OWN = (CONFIG, "generation_config.json")


def most_delivered_bytes(plan: Plan | None) -> int:
    """The served head in float32, with the two matrices that some dialects store in any case."""
    shapes = required_tensors(replace(plan, embedding="head", lm_head="head")) if plan else {}
    return MOST_BODY_BYTES + 4 * sum(map(prod, shapes.values()))


@contextlib.asynccontextmanager
async def received(upload: Request) -> AsyncIterator[Paths]:
    """The paths of a form's files, by their fields' names."""
    try:
        form = await upload.form()
        files = {name: each.file for name, each in form.items() if not isinstance(each, str)}
        paths = {name: _path_of(file.fileno()) for name, file in files.items()}
    except (OSError, ClientDisconnect) as error:
        raise refusal(
            f"the server could not store the head: {sanitized(error) or 'the upload was cut'}",
            "give it a TMPDIR that it may write to, with room for four heads",
        ) from None
    try:
        yield paths
    finally:
        await form.close()


def held(files: Files, closer: Executor) -> Files:
    """The same files, for as long as the result lives. Freeing a large one takes a while."""
    with contextlib.ExitStack() as opened:
        streams = {name: opened.enter_context(files.open(name)) for name in head_files(files)}
        kept = Files(files.name, {name: _path_of(each.fileno()) for name, each in streams.items()})
        weakref.finalize(kept, closer.submit, opened.pop_all().close).atexit = False
    return kept


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class FilesRequest(BaseModel):
    of: Literal["head", "target"]
    name: str | None = None


class FileRoutes:
    def __init__(self, ranks: Ranks) -> None:
        self._ask = ranks.ask

    async def files(self, body: FilesRequest) -> Any:
        """The names of the served head's or the target's files, or the one that is named."""
        if body.of == "head":
            [head, *_] = await self._ask("locate_head")
            head_id, contents = head["id"], await asyncio.to_thread(_of_head, head)
        else:
            [report, *_] = await self._ask("report")
            head_id, contents = None, await asyncio.to_thread(_of_target, report["target"])
        if body.name is None:
            return {"success": True, "files": list(contents), "head_id": head_id}
        if body.name not in contents:
            message = f"{sanitized(body.name)} is not among the files of the served {body.of}"
            raise refusal(message, "ask for their names again")
        return StreamingResponse(contents[body.name]())  # which reads in a thread


def _of_head(found: dict[str, Any]) -> Contents:
    paths = found["delivered"] or _paths_in(found["path"])
    if CONFIG not in paths:  # under --download-dir, SGLang keeps it apart from the weights
        name, commit = get_spec().speculative_draft_model_path, Path(found["path"]).name
        if snapshot := cached_snapshot(name, commit):
            paths[CONFIG] = str(snapshot / CONFIG)
    source = Files(found["path"] or DELIVERED, paths)
    return {name: functools.partial(_read, source, name) for name in head_files(source)}


def _of_target(found: dict[str, Any]) -> Contents:
    if not found["is_on_disk"]:
        raise refusal(
            "the target's weights were updated, and its files no longer hold what is served",
            "save the target, and load it with /update_weights_from_disk",
        )
    serving, revision = get_serving(), get_model().revision
    model = Files(found["path"], _paths_in(found["path"], revision))
    # An update from disk keeps the tokenizer of the launch.
    tokenizer = _paths_in(serving.tokenizer_path, revision) or model.paths
    paths = {name: tokenizer[name] for name in TOKENIZER_FILES if name in tokenizer}
    paths |= {name: model.paths[name] for name in _MODELS_OWN if model.has(name)}
    if (serving.chat_template or "").endswith(".jinja"):
        paths["chat_template.jinja"] = serving.chat_template
    matrices = {
        each.name: TensorBytes(each.dtype, each.shape, functools.partial(read_chunks, model, each))
        for each in (find_embedding(model), find_tensor(model, "lm_head.weight"))
        if each
    }
    contents: Contents = {
        name: functools.partial(_read, Files(model.name, paths), name) for name in paths
    }
    return contents | {"model.safetensors": functools.partial(safetensors_chunks, matrices)}


def _paths_in(model: str, revision: str | None = None) -> Paths:
    """Of a folder, or of a repository in both of SGLang's caches. Never asks the Hub."""
    cached = (cached_snapshot(model, revision, each) for each in (None, get_model().download_dir))
    folders = [Path(model)] if os.path.isdir(model) else filter(None, cached)
    return {name: str(folder / name) for folder in folders for name in Folder(folder).files()}


def _read(source: Source, name: str) -> Iterator[bytes]:
    with reading(source, name) as stream:
        yield from iter(functools.partial(stream.read, _CHUNK_BYTES), b"")
