"""The ladder's steps down: graph to eager, and eager to plain. Every rank takes each one."""

import gc
from typing import Any

from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import (
    drop_elastic_cuda_graph_state,
)
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    SpecAuxHiddenStateConfig,
)
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_context, get_disagg, get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sgl_eagle3.check import Finding
from sgl_eagle3.check.backend_table import PORTABLE
from sgl_eagle3_srt.base.reporting import NO_FALLBACK_ALONE, SERVING_PLAIN, log_findings, logger
from sgl_eagle3_srt.base.status import Status, no_speculation
from sgl_eagle3_srt.base.tp_group import RankFailure, TpGroup
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.protocols import Scheduler
from sgl_eagle3_srt.models.aux_hidden_states import disable_aux_hidden_states

_MORE_MEMORY = "lower --mem-fraction-static or --cuda-graph-max-bs-decode"
_MORE_DETAIL = "--log-level debug shows the traceback"


def remedy_for(failure: RankFailure, otherwise: str = _MORE_DETAIL) -> str:
    return _MORE_MEMORY if any(fault.out_of_memory for fault in failure.faults) else otherwise


def report(status: Status, group: TpGroup, findings: list[Finding]) -> None:
    """Every rank keeps the findings, and one logs them."""
    news = status.add(findings)
    if group.rank == 0:
        log_findings(news)


def to_eager(status: Status, group: TpGroup, phase: str, failure: RankFailure) -> None:
    message = "\n".join([f"the {phase} phase runs without graphs, more slowly", *failure.facts()])
    remedy = remedy_for(failure)
    report(status, group, [Finding("capture-failed", "warning", message, remedy)])
    status.graphs[phase] = False


def draft_failed(failure: RankFailure) -> Finding:
    message = "\n".join(["the head cannot be served", *failure.facts()])
    remedy = remedy_for(failure, f"fetch the head again, or use another; {_MORE_DETAIL}")
    return Finding("draft-failed", "error", message, remedy)


def to_plain(scheduler: Scheduler, status: Status, group: TpGroup, findings: list[Finding]) -> None:
    """Undoes speculation in whatever the scheduler has built so far."""
    report(status, group, findings)
    if any(group.all_gather(status.stops_on_fault)):
        if group.rank == 0 and get_disagg().disaggregation_mode != "null":
            logger.error(NO_FALLBACK_ALONE)
        group.stop(findings[0].message.partition("\n")[0])
    if group.rank == 0:
        logger.error(SERVING_PLAIN)
    status.go_plain()

    get_context().override("sgl_eagle3.fallback", **no_speculation(get_context().server_args))
    scheduler.spec_algorithm = SpeculativeAlgorithm.NONE
    scheduler.draft_worker = scheduler.external_corpus_manager = None
    if target := getattr(scheduler, "tp_worker", None):
        target.enable_spec = False
        target.model_runner.spec_algorithm = SpeculativeAlgorithm.NONE
        target.model_runner.spec_aux_config = SpecAuxHiddenStateConfig()
        disable_aux_hidden_states(target.model_runner.model)


def portable_backend() -> str:
    """The attention backend that every device of this kind can run."""
    if current_platform.is_out_of_tree():
        return str(current_platform.get_default_attention_backend())
    return PORTABLE


def forget_graph_inputs() -> None:
    """The custom all-reduce keeps a failed capture's addresses, to register with the next."""
    all_reduce = getattr(get_parallel().tp_group, "ca_comm", None)
    for name in versions.PENDING_INPUTS:
        getattr(all_reduce, name, []).clear()


def drop_target_graphs(target: Any) -> None:
    """With their memory pool, which cannot be captured into again once its graphs are gone."""
    prefill, decode = target.prefill_cuda_graph_runner, target.decode_cuda_graph_runner
    target.prefill_cuda_graph_runner = target.decode_cuda_graph_runner = None
    for runner in (prefill, decode):
        drop_elastic_cuda_graph_state(decode_runner=runner, eager_runner=target.eager_runner)


def free_memory() -> None:
    gc.collect()
    current_platform.empty_cache()
