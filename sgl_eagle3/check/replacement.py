"""Whether a head can take the served one's place without new graphs, and its tensors if so."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from sgl_eagle3.check.findings import EXPORT_AGAIN, Finding, Findings, Refusal, refusal
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.check.verdict import check
from sgl_eagle3.check.vocabulary import EMBEDDING
from sgl_eagle3.checkpoint import Plan, local_folder, required_tensors
from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.identity import HeadIdentity, identify
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.source import Folder, Source
from sgl_eagle3.checkpoint.tensors import PLAIN_FLOATS, StoredTensor
from sgl_eagle3.checkpoint.token_map import planned_ids
from sgl_eagle3.checkpoint.values import is_finite, read_bytes, value_digest
from sgl_eagle3.checkpoint.weights import find_embedding
from sgl_eagle3.errors import shown

_RESTART = "restart the server with it"
# These say how the files are read or what the launch chose. All other fields shape the graphs.
_FREE_TO_DIFFER = (
    *("dialect", "taps_from", "token_map", "unused_tensors", "max_positions", "memory"),
    *("recommended", "recommended_largest", "tree", "changed_backends"),
    *("recommended_window", "draft_window"),  # the served window stays
)


class Values(NamedTuple):
    stored: StoredTensor
    data: bytearray


@dataclass(frozen=True)
class Replacement:
    identity: HeadIdentity
    findings: tuple[Finding, ...]
    tensors: dict[str, Values]  # by canonical name
    target_ids: list[int]  # by draft id


def read_replacement(target: str, head: str, launch: Launch, served: Plan) -> Replacement:
    """Raises `Refusal`. A head on the Hub is downloaded only once it has passed the check."""
    report = check(target, head, replace(launch, speculative_draft_model_revision=None))
    if report.plan is None:
        unchecked = refusal("only a head that was checked in full is swapped in", _RESTART).findings
        raise Refusal(*report.findings, *(() if report.verdict == "unusable" else unchecked))
    # Who supplies the embedding matters only if the values differ.
    _require_same_graphs(replace(report.plan, embedding=served.embedding), served)
    folder: Path = local_folder(head, None, launch.download_dir)
    stored = read_head(Folder(folder))
    names = [name for name in required_tensors(report.plan) if name != "d2t"]
    tensors = {name: _read(stored.source, stored.tensors[name]) for name in names}
    if report.plan.embedding != served.embedding:
        source = open_source(target, launch.revision, launch.download_dir)
        targets = _read(source, find_embedding(source))
        if served.embedding == "head":
            tensors[EMBEDDING] = targets
        elif _digest(tensors.pop(EMBEDDING)) != _digest(targets):
            _require_same_graphs(report.plan, served)
    ids = planned_ids(report.plan, stored) or list(range(served.draft_vocab_size))
    findings = (*report.findings, *_unused_window(report.plan, served))
    return Replacement(identify(folder), findings, tensors, ids)


def _unused_window(new: Plan, served: Plan) -> Findings:
    found = Findings()
    if new.recommended_window not in (None, served.recommended_window, served.window):
        found.warning(
            "window-unused",
            f"serving without the window of {new.recommended_window} that this head recommends",
            f"a swap keeps the server's window ({served.window or 'none'})",
            remedy=f"if long prompts are slow, {_RESTART}",
        )
    return found


def _require_same_graphs(new: Plan, served: Plan) -> None:
    names = (each.name for each in fields(Plan) if not each.name.endswith("attention_backend"))
    differences = [
        f"{name}: {shown(getattr(new, name))} in the new head, "
        f"{shown(getattr(served, name))} in the served one"
        for name in names
        if name not in _FREE_TO_DIFFER and getattr(new, name) != getattr(served, name)
    ]
    if differences:
        message = "\n".join(["this head needs other graphs than the served one", *differences])
        raise Refusal(Finding("swap-misfit", "error", message, _RESTART))


def _read(source: Source, stored: StoredTensor) -> Values:
    data = read_bytes(source, stored)
    if stored.dtype in PLAIN_FLOATS and not is_finite(data, stored.dtype):
        message = f"{shown(stored.name)} holds NaN or infinity"
        raise Refusal(Finding("not-finite", "error", message, EXPORT_AGAIN))
    return Values(stored, data)


def _digest(values: Values) -> bytes:
    return value_digest(values.data, values.stored.dtype)
