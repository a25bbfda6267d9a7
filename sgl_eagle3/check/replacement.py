"""Whether a head can take the served one's place without new graphs, and its tensors if so."""

import contextlib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from sgl_eagle3.check.verdict import judge
from sgl_eagle3.check.vocabulary import EMBEDDING
from sgl_eagle3.checkpoint import Plan, local_folder, required_tensors
from sgl_eagle3.checkpoint.faults import CheckpointError
from sgl_eagle3.checkpoint.head import planned_ids, read_head
from sgl_eagle3.checkpoint.hub_requests import cached_snapshot
from sgl_eagle3.checkpoint.locate import existing_folder, open_source
from sgl_eagle3.checkpoint.source import Folder, Source
from sgl_eagle3.checkpoint.tensors import PLAIN_FLOATS, StoredTensor
from sgl_eagle3.checkpoint.values import (
    Bytes,
    HeadIdentity,
    identify,
    is_finite,
    read_bytes,
    value_digest,
)
from sgl_eagle3.checkpoint.weights import find_embedding, weight_files
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import EXPORT_AGAIN, Finding, Findings, Refusal, refusal
from sgl_eagle3.launch.settings import Launch

_RESTART = "restart the server with it"
# These say how the files are read or what the launch chose. All other fields shape the graphs.
_FREE_TO_DIFFER = (
    *("dialect", "taps_from", "token_map", "unused_tensors", "max_positions", "memory", "blank"),
    *("recommended", "recommended_largest", "tree", "changed_backends"),
    *("recommended_window", "draft_window"),  # the served window stays
)


class Values(NamedTuple):
    stored: StoredTensor
    data: Bytes


@dataclass(frozen=True)
class Replacement:
    identity: HeadIdentity
    findings: tuple[Finding, ...]
    tensors: dict[str, Values]  # by canonical name
    target_ids: list[int]  # by draft id


def is_replaceable(served: Plan | None) -> bool:
    """In place. Of the quantized heads, only a Llama head that SGLang makes FP8 as it loads."""
    if served is None or served.quantization_config:
        return False
    return not served.quantization or (served.quantization == "fp8" and not served.mla)


def read_replacement(
    target: str, head: str | Source, revision: str | None, launch: Launch, served: Plan
) -> Replacement:
    """One whole head, as it was checked. Raises `Refusal` or `UserError`."""
    try:
        if not isinstance(head, str):
            return _read_head(target, head, launch, served)
        folder = existing_folder(head)
        if folder and revision:
            raise refusal(f"{sanitized(head)} is a folder, and has no revisions", "leave that out")
        # Once, since a link such as heads/current may move meanwhile.
        folder = (folder or _download(target, head, revision, launch, served)).resolve()
        before = _versions_of_files(folder)
        replacement = _read_head(target, Folder(folder), launch, served)
    except CheckpointError as fault:
        raise Refusal(Finding(fault.code, "error", fault.message, fault.remedy)) from None
    if _versions_of_files(folder) != before:
        raise refusal(
            f"{sanitized(folder)} changed while it was being read",
            "swap again once it is written; better, write each head to a folder of its own",
        )
    return replacement


def _download(target: str, head: str, revision: str | None, launch: Launch, served: Plan) -> Path:
    """Only once it has passed the check, and the very commit that has."""
    open_source(head, revision, launch.download_dir)  # asks the Hub where the revision points
    snapshot = cached_snapshot(head, revision)
    commit = snapshot.name if snapshot else revision
    _check(target, head, commit, launch, served)
    return local_folder(head, commit, launch.download_dir)


def _versions_of_files(folder: Path) -> list[tuple[Path, int, int, int]]:
    """Every write and every rename moves a ctime, which no program can set back."""
    paths = [folder, *sorted(folder.glob("*.json"))]
    with contextlib.suppress(UserError):  # the check will say why
        paths += [folder / file for file in weight_files(Folder(folder))]
    versions = []
    for path in paths:
        with contextlib.suppress(OSError):
            stat = path.stat()
            versions.append((path, stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return versions


def _check(
    target: str, head: str | Source, revision: str | None, launch: Launch, served: Plan
) -> tuple[Plan, tuple[Finding, ...]]:
    report = judge(target, head, replace(launch, speculative_draft_model_revision=revision))
    if report.plan is None:
        unchecked = refusal("only a head that was checked in full is swapped in", _RESTART).findings
        raise Refusal(*report.findings, *(() if report.verdict == "unusable" else unchecked))
    # Who supplies the embedding matters only if the values differ.
    _require_same_graphs(replace(report.plan, embedding=served.embedding), served)
    return report.plan, report.findings


def _read_head(target: str, head: Source, launch: Launch, served: Plan) -> Replacement:
    plan, findings = _check(target, head, None, launch, served)
    stored = read_head(head)
    names = [name for name in required_tensors(plan) if name != "d2t"]
    tensors = {name: _read(stored.source, stored.tensors[name]) for name in names}
    identity = identify(head, {each.name: data.data for each, data in tensors.values()})
    if plan.embedding != served.embedding:
        source = open_source(target, launch.revision, launch.download_dir)
        targets = _read(source, find_embedding(source))
        if served.embedding == "head":
            tensors[EMBEDDING] = targets
        elif _digest(tensors.pop(EMBEDDING)) != _digest(targets):
            _require_same_graphs(plan, served)
    ids = planned_ids(plan, stored) or list(range(served.draft_vocab_size))
    return Replacement(identity, (*findings, *_unused_window(plan, served)), tensors, ids)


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
        f"{name}: {sanitized(getattr(new, name))} in the new head, "
        f"{sanitized(getattr(served, name))} in the served one"
        for name in names
        if name not in _FREE_TO_DIFFER and getattr(new, name) != getattr(served, name)
    ]
    if differences:
        message = "\n".join(["this head needs other graphs than the served one", *differences])
        raise Refusal(Finding("swap-misfit", "error", message, _RESTART))


def _read(source: Source, stored: StoredTensor) -> Values:
    data = read_bytes(source, stored)
    if stored.dtype in PLAIN_FLOATS and not is_finite(data, stored.dtype):
        message = f"{sanitized(stored.name)} holds NaN or infinity"
        raise Refusal(Finding("not-finite", "error", message, EXPORT_AGAIN))
    return Values(stored, data)


def _digest(values: Values) -> bytes:
    return value_digest(values.data, values.stored.dtype)
