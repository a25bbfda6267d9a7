"""What one scheduler's speculation is doing: its counters, the watch on its head, and pausing."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any

from sglang.srt.runtime_context import get_model, get_spec

from sgl_eagle3.check import Finding, Plan
from sgl_eagle3.checkpoint.dialects import is_blank
from sgl_eagle3.checkpoint.locate import loaded_folder
from sgl_eagle3.checkpoint.values import HeadIdentity, identify
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import refusal
from sgl_eagle3.monitoring import trial
from sgl_eagle3.monitoring.advice import CHECK_THE_MTP_LAYER, MTP
from sgl_eagle3.monitoring.counters import HEAD, SOURCES, Draft, DraftCounters, RequestStep
from sgl_eagle3.monitoring.watch import HeadRecord
from sgl_eagle3_srt.base.draft_trace import trace_of
from sgl_eagle3_srt.base.reporting import log_findings, logger
from sgl_eagle3_srt.base.scope import is_a_users, is_running, wants_drafts
from sgl_eagle3_srt.base.status import Status
from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.compat.protocols import Batch, Request, Scheduler, StepResult
from sgl_eagle3_srt.live.metrics import Metrics
from sgl_eagle3_srt.weight_sync.prefix_cache import is_stale

_PUBLISH_SECONDS = 1
_CAP_NAMED_SECONDS = 60
_FAILING = "nothing-accepted"


class _ZeroSteps:
    """Stands in for the policy of --speculative-adaptive."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def get_steps_for_batch(self, _batch_size: int) -> int:
        return 0

    def on_verify_complete(self, *_: object) -> None:
        pass


class Monitor:
    def __init__(self, scheduler: Scheduler, status: Status) -> None:
        self.status, self._worker = status, scheduler.draft_worker
        self._governor = getattr(getattr(self._worker, "draft_worker", None), "governor", None)
        self._is_paused = False
        reporting = scheduler.metrics_collector_context
        self.speaks = reporting.is_stats_logging_rank
        self._metrics = None
        # A replica's other ranks would count the same tokens again.
        if reporting.current_scheduler_metrics_enabled and self.speaks:
            self._metrics = Metrics(reporting.collector.labels)
        self._published = 0.0
        self._cap, self._names_cap_until = scheduler.max_running_requests, 0.0
        self.counters = DraftCounters()
        self.swaps: Counter[str] = Counter()  # by outcome
        self._is_counting = True
        self._algorithm = get_spec().speculative_algorithm
        # Without a Plan, the draft's folder may be the whole target's.
        self.start_over(_launched_head(status.plan) if status.plan else HeadIdentity())
        status.sections.append(self.to_json)

    def start_over(self, head: HeadIdentity, is_on_trial: bool = False) -> None:
        """What was measured lately says nothing of other weights."""
        self.head, self.record, self._is_blank = head, HeadRecord(), is_blank(head.provenance)
        self.is_on_trial = is_on_trial and not self._is_blank
        self._is_failing = self._has_warned = False
        self._require_drafts(self.is_on_trial)
        if self._governor:
            self._governor.policy.change_head(self._is_blank)
        self._steer_adaptive_steps()
        if not self._is_blank:
            self.status.withdraw("blank-drafts")
        self.status.withdraw(_FAILING)
        self.counters.forget_recent()

    def forget_head(self) -> None:
        """A trainer has sent tensors, which no folder is known to hold."""
        self.start_over(HeadIdentity())
        self.publish()

    def counted(self, requests: list[Request]) -> list[bool]:
        return [is_running(each) and is_a_users(each) and wants_drafts(each) for each in requests]

    def count(
        self,
        requests: list[Request],
        is_counted: list[bool],
        result: StepResult | None,
        queue: Sized,
    ) -> None:
        """`result` is a decode step's, or else None."""
        if not self._is_counting:
            return
        try:
            if result is not None and result.num_correct_drafts_per_req_cpu:
                self._observe(requests, is_counted, result)
                if len(queue) and len(requests) >= self._cap:
                    self._names_cap_until = time.monotonic() + _CAP_NAMED_SECONDS
            # No step may follow the last request's end.
            self.publish(at_once=not any(map(is_running, requests)))
        except Exception as error:  # no counter is worth a server
            logger.debug("counting failed", exc_info=True)
            self._is_counting = False
            self._require_drafts(False)
            cause = f"{type(error).__name__}: {sanitized(error)}"
            message = f"drafts are no longer counted or watched\n{cause}"
            remedy = "please report this, with your flags; serving goes on"
            self.report(Finding("not-counted", "warning", message, remedy))

    def _observe(self, requests: list[Request], is_counted: list[bool], result: StepResult) -> None:
        record, rounds, beyond_ends = self.record, [], 0
        record.steps += 1
        for request, counts, each in zip(requests, is_counted, rounds_of(result), strict=True):
            if counts:
                rounds.append(each)
                if request.finished_len:
                    beyond_ends += len(request.output_ids) - request.finished_len
                is_telling = not (self._is_blank or is_stale(request.extra_key))
                if each.is_first_choice_right is not None and is_telling:
                    record.observe(request.rid, request.spec_verify_ct, each.is_first_choice_right)
        if rounds:
            self.counters.add(rounds, beyond_ends)
        is_untried = self.is_on_trial and trial.needs_drafts(len(record.tallies), record.guesses)
        self._require_drafts(is_untried or record.watch.has_a_suspicion)
        if record.watch.is_failing != self._is_failing:
            self._is_failing = record.watch.is_failing
            self.status.withdraw(_FAILING)
            if self._is_failing:
                finding = record.watch.finding()
                if self._algorithm == MTP:
                    finding = replace(finding, remedy=CHECK_THE_MTP_LAYER)
                self.report(finding, logs=not self._has_warned)
                self._has_warned = True

    def _require_drafts(self, is_required: bool) -> None:
        if self._governor:
            self._governor.policy.must_draft = is_required

    @property
    def can_pause(self) -> bool:
        """Where the governor or SGLang's own controller has a state without drafts."""
        controller = getattr(self._worker, "adaptive_controller", None)
        return self.status.governor or bool(controller and 0 in controller.candidate_steps)

    def set_paused(self, is_paused: bool) -> None:
        if not self.can_pause:
            raise refusal(
                "this launch has no graphs for a step without drafts",
                "launch with --eagle3-governor on, or with --speculative-adaptive and a step of 0",
            )
        if self._governor:
            self._governor.is_paused = is_paused
        self._is_paused = is_paused
        self._steer_adaptive_steps()
        self.counters.forget_recent()
        self.publish()

    def _steer_adaptive_steps(self) -> None:
        if self.can_pause and (controller := self._worker.adaptive_controller):
            policy = controller.params
            policy = policy.policy if isinstance(policy, _ZeroSteps) else policy
            controller.params = _ZeroSteps(policy) if self._is_paused or self._is_blank else policy

    def report(self, finding: Finding, logs: bool = True) -> None:
        self.status.findings.append(finding)
        if logs and self.speaks:
            log_findings([finding])

    def publish(self, at_once: bool = True) -> None:
        if self._metrics and (at_once or time.monotonic() > self._published + _PUBLISH_SECONDS):
            self._published = time.monotonic()
            self._metrics.publish(self.to_json(), self.status.findings)

    @property
    def state(self) -> str:
        if self.status.plain:
            return "plain"
        if self._is_paused:
            return "paused"
        if self._is_failing:
            return "failing"
        return "stepped_aside" if self.counters.rarely_drafts else "drafting"

    def to_json(self) -> dict[str, Any]:
        steps, nodes = (self._governor and self._governor.size) or (
            getattr(self._worker, "speculative_num_steps", 0),
            getattr(self._worker, "speculative_num_draft_tokens", 1),
        )
        return {
            "state": self.state,
            "algorithm": self._algorithm,
            "head": self.head.to_json(),
            "on_trial": self.is_on_trial,
            "can_pause": self.can_pause,
            "swaps": dict(self.swaps),
            "draft_size": {"steps": steps, "draft_tokens": nodes},
            "held_at": self._cap if time.monotonic() < self._names_cap_until else None,
            "speedup": self._governor and self._governor.policy.speedup,
            "first_choice_rate": self.record.watch.rate,
            **self.counters.to_json(),
        }


def _launched_head(plan: Plan) -> HeadIdentity:
    spec = get_spec()
    name, revision = spec.speculative_draft_model_path, spec.speculative_draft_model_revision
    head = HeadIdentity()
    try:
        head = identify(loaded_folder(name, revision, get_model().download_dir))
    except Exception:  # SGLang loads from more places than we can read
        logger.debug("cannot identify the head", exc_info=True)
    # All ranks must leave a blank head out, whatever each could read.
    return replace(head, provenance=head.provenance or {"blank": True}) if plan.blank else head


@Around("srt.speculative.eagle_worker_v2.EAGLEWorkerV2.verify", "batch")
def trace_tree(
    original: Callable[..., Any], worker: Any, batch: Batch, *args: Any, **kw: Any
) -> Any:
    """A chain's shape is known, and needs no copy."""
    if worker.topk == 1 or not worker.speculative_num_steps or batch.forward_mode.is_idle():
        return original(worker, batch, *args, **kw)
    tree = batch.spec_info
    result = original(worker, batch, *args, **kw)
    trace = trace_of(result)
    trace.positions, trace.first_choices = (
        tree.positions,
        tree.draft_token[1 :: tree.draft_token_num],
    )
    return result


def rounds_of(result: StepResult) -> list[RequestStep]:
    """Each request's part in a decode step."""
    trace, counts = trace_of(result), result.num_correct_drafts_per_req_cpu
    nodes = result.speculative_num_draft_tokens
    lens = [nodes] * len(counts) if trace.verify_lens is None else trace.verify_lens.tolist()
    if trace.first_choices is None and trace.looked_up is None:
        return list(map(_round_of_a_chain, lens, counts))

    def rows(values: Any, otherwise: Any) -> Any:
        if values is None:
            return [otherwise] * len(counts)
        return values.reshape(len(counts), -1).tolist()

    rounds = []
    for count, verified, token, [first_choice], (root, *positions), looked_up, path in zip(
        counts,
        lens,
        result.next_token_ids.tolist()[::nodes],
        rows(trace.first_choices, [None]),
        rows(trace.positions, range(nodes)),
        rows(trace.looked_up, [False] * (nodes - 1)),
        rows(trace.paths, None),
        strict=True,
    ):
        has_head = first_choice is not None
        sources = (SOURCES[own or not has_head] for own in looked_up[: verified - 1])
        drafted = [(source, at - root) for source, at in zip(sources, positions, strict=False)]
        accepted = _chain(count)
        if path:
            accepted = tuple(drafted[node % nodes - 1] for node in path[1 : count + 1])
        rounds.append(RequestStep(drafted, accepted, token == first_choice if has_head else None))
    return rounds


@functools.cache
def _round_of_a_chain(verified: int, accepted: int) -> RequestStep:
    return RequestStep(
        _chain(verified - 1), _chain(accepted), accepted > 0 if verified > 1 else None
    )


@functools.cache
def _chain(length: int) -> tuple[Draft, ...]:
    return tuple((HEAD, position) for position in range(1, length + 1))
