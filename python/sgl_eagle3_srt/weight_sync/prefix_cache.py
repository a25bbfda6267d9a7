"""Gives each head a namespace in the prefix cache, which holds the head's keys and values too.

Another head cannot read those. They age out as unused entries do, or serve after a rollback.
"""

from collections.abc import Callable
from typing import Any

from sgl_eagle3.checkpoint.dialects import is_blank
from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3_srt.base.tp_group import gather_in_replica
from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.compat.protocols import Scheduler

_MARK = "eagle3-head="

# The head of the launch has none, so a server that never swaps keys its cache as SGLang does.
_namespace = ""
_namespaces: dict[str | None, str] = {}  # of the earlier heads, by id


def change_head(old: HeadIdentity, new: HeadIdentity) -> None:
    """On all ranks of a replica at once."""
    global _namespace
    _namespaces[old.id] = _namespace
    own = _namespace if _is_gentle_fine_tune(new, old) else f"{_MARK}{new.id}|"
    # Each node has read files of its own, and ranks whose caches differ would run unlike batches.
    _namespace, *_ = gather_in_replica(_namespaces.get(new.id, own))


def is_stale(extra_key: str | None) -> bool:
    """Whether a request with this key was queued for an earlier head, and reads its entries."""
    return _namespace not in (extra_key or "") if _namespace else _MARK in (extra_key or "")


def _is_gentle_fine_tune(new: HeadIdentity, old: HeadIdentity) -> bool:
    """Such a head reads its parent's keys and values well, and losing them costs many prefills."""
    origin = new.provenance or {}
    is_its_child = old.id is not None and origin.get("parent") == old.id
    return is_its_child and not (origin.get("from_blank") or is_blank(old.provenance))


@Around("srt.managers.scheduler.Scheduler.handle_generate_request", "recv_req")
def in_namespace(
    original: Callable[..., Any], scheduler: Scheduler, recv_req: Any, **kw: Any
) -> Any:
    """In front, since SGLang finds a LoRA adapter's id at the key's end."""
    namespace, given = _namespace, recv_req.session_params
    session = given and scheduler.session_controller.get(given.id)
    if session and session.streaming:
        # It keeps its KV slots between turns, and 0.5.23 would give them to a second namespace too.
        namespace = vars(session).setdefault("_eagle3_namespace", namespace)
    if namespace:
        recv_req.extra_key = namespace + (recv_req.extra_key or "")
    return original(scheduler, recv_req, **kw)
