"""The data files of a dataset on the Hugging Face Hub. Its loading script, if any, never runs."""

import logging
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from sgl_eagle3.checkpoint.hub_requests import (
    TIMEOUT_SECONDS,
    cached_snapshot,
    is_refusal,
    retried,
    unreachable,
)
from sgl_eagle3.checkpoint.locate import is_plainly_a_path
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.prompts.formats import MAX_BYTES

logger = logging.getLogger(__name__)

_DATASET = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
# A dataset that offers several of these offers the same rows in each.
_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "requirements.txt")


def names_a_dataset(source: str | Path) -> bool:
    """`owner/name`, or `owner/name:part`. A mistyped path to a file is not sent to the Hub."""
    match = _DATASET.fullmatch(source) if isinstance(source, str) else None
    if match is None or os.path.lexists(source) or is_plainly_a_path(match[1], "dataset"):
        return False
    return not match[1].lower().endswith(_SUFFIXES)


def dataset_files(source: str | Path) -> list[Path]:
    name, _, part = str(source).partition(":")
    try:
        return _download(name, part)
    except UserError:
        raise
    except Exception as error:  # each major version of the client has other classes
        if is_refusal(error):
            raise UserError(
                f"{sanitized(name)} is not a file, "
                f"and the Hub gives no such dataset: {sanitized(error)}",
                "check the name; for a private or gated one, run `hf auth login`",
            ) from error
        if files := _cached(name, part):
            return files
        download = f"hf download --repo-type dataset {name}"
        raise unreachable(error, f"the dataset {name}", "the files", download) from error


def _download(name: str, part: str) -> list[Path]:
    from huggingface_hub import HfApi, hf_hub_download

    ask = partial(HfApi().dataset_info, name, files_metadata=True, timeout=TIMEOUT_SECONDS)
    info = retried(ask)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    download = partial(hf_hub_download, name, repo_type="dataset")
    return [Path(retried(partial(download, file))) for file in _choose(name, sizes, part)]


def _cached(name: str, part: str) -> list[Path]:
    folder = cached_snapshot(name, kind="dataset")
    if folder is None:
        return []
    paths = (path for path in folder.rglob("*") if path.is_file())
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
    if not any(part in file for file in _data_files(sizes)):
        return []
    files = _choose(name, sizes, part)
    # Only the Hub knows whether these are all.
    logger.warning("%s: reading only what is cached: %s", name, sanitized(", ".join(files)))
    return [folder / file for file in files]


def _data_files(files: Iterable[str]) -> list[str]:
    return sorted(f for f in files if f.endswith(_SUFFIXES) and Path(f).name not in _NOT_DATA)


def _choose(name: str, sizes: dict[str, int], part: str) -> list[str]:
    data = _data_files(sizes)
    narrow = f"choose by a part of their names, as in {name}:PART"
    if data:
        narrow += f"; it has {', '.join(map(sanitized, data[:8]))}"
    files = [file for file in data if (part or "train") in file] or ([] if part else data)
    if not files:
        raise UserError(f"{name} has no data file that matches {sanitized(part or '*')}", narrow)
    suffix = next(suffix for suffix in _SUFFIXES if any(file.endswith(suffix) for file in files))
    files = [file for file in files if file.endswith(suffix)]
    if sum(sizes[file] for file in files) > MAX_BYTES:
        raise UserError(f"the files of {name} are over the limit of {MAX_BYTES >> 20} MiB", narrow)
    return files
