"""What the servers serve, as `learn` needs to know it, and copies of the files."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.export import scratch_folder
from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.errors import UserError
from sgl_eagle3.findings import Refusal, refusal
from sgl_eagle3.learn.sources import Sources
from sgl_eagle3.model.drafter import Drafter, TargetWeights, load_drafter
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.samples import TokenIds
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.files import fetch_head, fetch_target
from sgl_eagle3.servers.fleet import Report, Seen
from sgl_eagle3.teacher.chat import Chat, TemplateRefusal
from sgl_eagle3.train.design import plan_fine_tuning
from sgl_eagle3.train.timetable import Say

_USUAL_STEPS = 3
_OTHER_TAPS = UserError("its head reads other layers of the target", "launch it like the others")


@dataclass(frozen=True)
class Copies:
    plan: Plan
    target: TargetWeights
    drafter: Drafter
    general_prompts: list[TokenIds]  # none without a chat template


@dataclass(frozen=True)
class Deployment:
    servers: dict[AdminClient, Report]  # that can be learned from
    head: HeadIdentity  # that most of them serve, and if possible not on trial
    window: int | None
    steps: int
    vocab_size: int
    longest_text: int

    @classmethod
    def of(cls, reports: Seen, say: Say = print) -> "Deployment":
        sources = Sources(reports, say)
        for server, replicas in reports.items():
            if fault := _why_unlearnable(replicas[0]):
                sources.leave_out(server, fault)
        learnable = [reports[server][0] for server in sources.servers]
        holders = Counter(each["head"]["id"] for each in learnable)
        usual = min(learnable, key=lambda r: (r["on_trial"], -holders[r["head"]["id"]]))
        plan = usual["plan"]
        for server in list(sources.servers):
            if reports[server][0]["plan"]["taps"] != plan["taps"]:
                sources.leave_out(server, _OTHER_TAPS)
        servers = {server: reports[server][0] for server in sources.servers}
        launched_steps = plan["tree"]["steps"] if plan["tree"] else None
        return cls(
            servers=servers,
            head=HeadIdentity(**usual["head"]),
            window=plan.get("draft_window"),
            steps=min(_USUAL_STEPS, launched_steps or _USUAL_STEPS),
            vocab_size=plan["vocab_size"],
            longest_text=min(each["target"]["longest_prompt"] for each in servers.values()),
        )

    def fetch(self, scratch: Path) -> Copies:
        """From any server that has the head."""
        *others, last = (s for s, r in self.servers.items() if r["head"]["id"] == self.head.id)
        for server in others:
            try:
                return self._fetch_from(server, scratch)
            except (UserError, Refusal):
                continue
        return self._fetch_from(last, scratch)

    def _fetch_from(self, server: AdminClient, scratch: Path) -> Copies:
        with scratch_folder(scratch) as folder:
            target, head = folder / "target", folder / "head"
            fetch_target(server, target)
            fetch_head(server, head)
            # A swap keeps the window, so the new head learns and is judged with the served one.
            plan = replace(plan_fine_tuning(target, head), draft_window=self.window)
            weights = TargetWeights.load(target)
            drafter = load_drafter(plan, read_head(Folder(head)), weights)
            return Copies(plan, weights, drafter, _general_prompts(target))

    def require_same_target(self, reports: Seen) -> None:
        for server in reports.keys() & self.servers.keys():
            if reports[server][0]["target"]["updates"] != self.servers[server]["target"]["updates"]:
                cause = "the target's weights were updated during this run"
                raise refusal(cause, "run `learn` again")


def _general_prompts(target: Path) -> list[TokenIds]:
    try:
        return list(map(Chat(target).prompt, builtin_prompts()))
    except (UserError, TemplateRefusal):
        return []


def _why_unlearnable(report: Report) -> UserError | Refusal | None:
    if not report.get("can_swap") or report["plan"]["mla"]:
        return UserError(
            "this server has no head that can be fine-tuned and replaced in place",
            "serve a Llama head from 16-bit files; `sgl-eagle3 init` makes a blank one",
        )
    if report.get("disaggregated"):
        return UserError(
            "a disaggregated server cannot read texts alone",
            "run `learn` against a server that both prefills and decodes",
        )
    if not report.get("recording"):
        return UserError("this server records no traffic", "launch it with --eagle3-record")
    if not report["target"]["is_on_disk"]:
        return refusal(
            "the target's weights were updated, and its files no longer hold the served lm_head",
            "save the target, and load it with /update_weights_from_disk",
        )
    if not report["head"]["id"]:
        return UserError(
            "no folder is known to hold the served head, which may have been sent as tensors",
            "save it, and serve it with `sgl-eagle3 swap URL HEAD`",
        )
    return None
