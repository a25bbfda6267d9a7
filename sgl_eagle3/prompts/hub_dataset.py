"""The data files of a dataset on the Hugging Face Hub. Its loading script, if any, never runs."""

import os
import re
from pathlib import Path

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts.decoding import MAX_BYTES

_DATASET = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
# A dataset that offers several of these offers the same rows in each.
_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "requirements.txt")
_TIMEOUT_SECONDS = 20


def names_a_dataset(source: str | Path) -> bool:
    """`owner/name`, or `owner/name:part`. A mistyped path to a file is not sent to the Hub."""
    match = _DATASET.fullmatch(source) if isinstance(source, str) else None
    if match is None or os.path.lexists(source):
        return False
    return not match[1].lower().endswith(_SUFFIXES)


def dataset_files(source: str | Path) -> list[Path]:
    import httpx
    from huggingface_hub import HfApi, hf_hub_download

    name, _, part = str(source).partition(":")
    try:
        info = HfApi().dataset_info(name, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        chosen = _choose(name, sizes, part)
        return [Path(hf_hub_download(name, file, repo_type="dataset")) for file in chosen]
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise UserError(
            f"{shown(name)} is not a file, and the Hub gives no such dataset: {shown(error)}",
            "check the name and the network; for a private or gated one, run `hf auth login`",
        ) from error


def _choose(name: str, sizes: dict[str, int], part: str) -> list[str]:
    data = sorted(f for f in sizes if f.endswith(_SUFFIXES) and Path(f).name not in _NOT_DATA)
    narrow = f"choose by a part of their names, as in {name}:PART"
    if data:
        narrow += f"; it has {', '.join(map(shown, data[:8]))}"
    files = [file for file in data if (part or "train") in file] or ([] if part else data)
    if not files:
        raise UserError(f"{name} has no data file that matches {shown(part or '*')}", narrow)
    suffix = next(suffix for suffix in _SUFFIXES if any(file.endswith(suffix) for file in files))
    files = [file for file in files if file.endswith(suffix)]
    if sum(sizes[file] for file in files) > MAX_BYTES:
        raise UserError(f"the files of {name} are over the limit of {MAX_BYTES >> 20} MiB", narrow)
    return files
