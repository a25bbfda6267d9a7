"""Updates of the target's weights, which SGLang would load into the head too."""

from typing import Any

from sgl_eagle3_srt.compat.patching import patched
from sgl_eagle3_srt.speculative.worker import Eagle3Worker


def update_only_the_target(original: Any, updater: Any, request: Any) -> Any:
    worker = updater.draft_worker
    if not (isinstance(worker, Eagle3Worker) and worker.status.plan):
        return original(updater, request)
    with patched(worker, "weight_update_runners", list):
        return original(updater, request)
