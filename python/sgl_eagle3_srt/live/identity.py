"""What a server says of its target. In a fleet, whose paths may all differ, a hash names it."""

import functools
import hashlib
from dataclasses import replace
from typing import Any

from sglang.srt.runtime_context import get_disagg, get_model

from sgl_eagle3.checkpoint.locate import loaded_folder
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.weights import find_embedding, read_chunks
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.status import Status
from sgl_eagle3_srt.compat.protocols import Scheduler

_HASHED_ROWS = 256  # decoding waits for them once


def add_to(status: Status) -> None:
    launched = status.to_json()["head"]["id"]

    def section() -> dict[str, Any]:
        return {
            "target_id": _target_id(get_model().model_path, status.target_updates),
            "launch_head_id": launched,
            "disaggregated": get_disagg().disaggregation_mode != "null",
        }

    status.sections.append(section)


def describe_target(scheduler: Scheduler, status: Status) -> dict[str, Any]:
    """For `learn`."""
    return {
        "path": get_model().model_path,
        "longest_prompt": scheduler.max_req_input_len - 1,
        "updates": status.target_updates,
        "is_on_disk": status.is_target_on_disk,
    }


@functools.lru_cache(1)
def _target_id(name: str, _updates: int) -> str | None:
    """A hash of the embedding's first rows, in which a full fine-tune differs, and FP8 does not."""
    try:
        source = Folder(loaded_folder(name, get_model().revision, get_model().download_dir))
        embedding = find_embedding(source)
        rows, width = embedding.shape
        start = replace(embedding, shape=(min(rows, _HASHED_ROWS), width))
        return hashlib.sha256(b"".join(read_chunks(source, start))).hexdigest()[:12]
    except Exception:  # SGLang loads from more places than we can read
        logger.debug("cannot identify the target", exc_info=True)
        return None
