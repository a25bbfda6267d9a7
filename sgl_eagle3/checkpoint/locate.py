"""From what the user typed to a folder, or to a repository on the Hub."""

import os
import re
from pathlib import Path

from sgl_eagle3.checkpoint.faults import CheckpointError, NotUnderstood
from sgl_eagle3.checkpoint.hub import Repository
from sgl_eagle3.checkpoint.hub_requests import cached_snapshot
from sgl_eagle3.checkpoint.source import CONFIG, Folder, Source
from sgl_eagle3.errors import sanitized

_REPOSITORY_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_USUAL_PATH = re.compile(r"(heads|models|checkpoints|outputs?)/.*|.*/current")


def open_source(name: str, revision: str | None = None, cache_dir: str | None = None) -> Source:
    if folder := existing_folder(name):
        return Folder(folder)
    return Repository(name, revision, cache_dir)


def local_folder(
    name_or_path: str | Path, revision: str | None = None, cache_dir: str | None = None
) -> Path:
    """The folder of a whole model (config, tokenizer, weights), downloaded first if need be."""
    name = str(name_or_path)
    if folder := existing_folder(name):
        return folder
    return Repository(name, revision, cache_dir).download_model()


def loaded_folder(name: str, revision: str | None, cache_dir: str | None) -> Path:
    """Where SGLang has found the weights that it has just loaded. Never asks the Hub."""
    folder = existing_folder(name) or cached_snapshot(name, revision, cache_dir)
    if folder := folder or cached_snapshot(name, revision):
        return folder
    raise NotUnderstood(f"{sanitized(name)} is not in the Hub's cache")


def existing_folder(name: str) -> Path | None:
    """None for a name that can only be a repository on the Hub."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path)
    if "://" in name or name.endswith(".gguf"):
        raise NotUnderstood(f"{sanitized(name)} is neither a folder nor a Hugging Face repository")
    if os.path.exists(path):
        remedy = f"give the folder that holds it: {sanitized(Path(path).parent)}"
        raise CheckpointError("not-found", f"{sanitized(name)} is a file, not a folder", remedy)
    if not _REPOSITORY_ID.fullmatch(name) or is_plainly_a_path(name):
        remedy = "give a folder that holds config.json, or a Hugging Face id such as owner/name"
        raise CheckpointError("not-found", f"there is no folder {sanitized(name)}", remedy)
    if os.environ.get("SGLANG_USE_MODELSCOPE", "").lower() in ("1", "true"):
        raise NotUnderstood(f"{sanitized(name)} is on ModelScope (SGLANG_USE_MODELSCOPE is set)")
    return None


def is_plainly_a_path(name: str, kind: str = "model") -> bool:
    """Whoever owns that name on the Hub must not get to supply a folder that is missing here."""
    parent = Path(name).parent
    # People also keep downloads in a folder named for their owner, and fetch others of that owner.
    is_within = "/" in name and os.path.isdir(parent) and not any(parent.glob(f"*/{CONFIG}"))
    is_path = is_within or _USUAL_PATH.fullmatch(name)
    return os.path.islink(name) or bool(is_path and not cached_snapshot(name, kind=kind))
