"""What a server serves and records, found again on this machine's disk."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint import Plan, local_folder
from sgl_eagle3.checkpoint.identity import HeadIdentity, identify
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.train.design import plan_fine_tuning

_SAME_MACHINE = "run `learn` on the server's machine, as its user and with its paths"
_USUAL_STEPS = 3


@dataclass(frozen=True)
class Served:
    target: Path
    head: HeadIdentity
    head_folder: Path
    plan: Plan
    steps: int
    longest_text: int
    recording: Path
    recorded_target: str

    @classmethod
    def of(cls, report: dict[str, Any]) -> "Served":
        _require_learnable(report)
        head, recording = HeadIdentity(**report["head"]), report["recording"]
        folder, where = Path(str(head.path)), report["target"]
        if not folder.is_dir() or identify(folder).id != head.id:
            raise UserError(
                f"{shown(folder)} does not hold the head that is being served, {shown(head.id)}",
                f"{_SAME_MACHINE}; if the files have changed, swap them in first",
            )
        target = local_folder(where["path"], where["revision"], where["download_dir"])
        tree = report["plan"]["tree"]
        # A swap cannot change the window, so the new head learns and is judged with the served one.
        window = report["plan"].get("draft_window")
        return cls(
            target=target,
            head=head,
            head_folder=folder,
            plan=replace(plan_fine_tuning(target, folder), draft_window=window),
            steps=min(_USUAL_STEPS, tree and tree["steps"] or _USUAL_STEPS),
            longest_text=where["longest_prompt"],
            recording=Path(recording["folder"]),
            recorded_target=recording["target"],
        )


def _require_learnable(report: dict[str, Any]) -> None:
    plan = report["plan"]
    if not plan or plan["quantization"] or plan["mla"] or "previous_head" not in report:
        raise UserError(
            "this server has no head that can be fine-tuned and replaced in place",
            "serve an unquantized Llama head that passes `sgl-eagle3 check`",
        )
    if not report.get("recording"):
        raise UserError("this server records no traffic", "launch it with --eagle3-record DIR")
    if not report["head"]["id"]:
        raise UserError(
            "no folder is known to hold the served head, which may have been sent as tensors",
            "save it, and serve it with `sgl-eagle3 swap URL HEAD`",
        )
