"""This tier runs after every step, where there is no fallback, so it probes what it reads too."""

from sgl_eagle3_srt.base.seams import PROCESS_RESULT, REQUESTS, START_DISPATCHER, TRACE
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes
from sgl_eagle3_srt.compat.tier import Tier

_WORKER = "srt.speculative.eagle_worker_v2.EAGLEWorkerV2"
_METRICS = "srt.observability.metrics_collector"

MONITORING = Tier(
    "monitoring",
    [
        Around(START_DISPATCHER, "monitoring.monitor.install"),
        Around(PROCESS_RESULT, "monitoring.monitor.count_results", "batch result"),
        Around(f"{_WORKER}.verify", "monitoring.rounds.trace_tree", "batch"),
        *TRACE,
        REQUESTS,
        Attributes(versions.REQUEST, "spec_verify_ct"),
        Attributes(_WORKER, "topk speculative_num_steps speculative_num_draft_tokens"),
        Attributes("srt.managers.scheduler.Scheduler", "draft_worker metrics_collector_context"),
        Attributes("srt.managers.scheduler.Scheduler", "waiting_queue max_running_requests"),
        Attributes("srt.managers.schedule_batch.ScheduleBatch", "reqs forward_mode spec_info"),
        Attributes(
            "srt.speculative.eagle_info.EagleVerifyInput", "positions draft_token draft_token_num"
        ),
        Attributes(
            "srt.managers.utils.GenerationBatchResult",
            "next_token_ids num_correct_drafts_per_req_cpu speculative_num_draft_tokens",
        ),
        Attributes(f"{_METRICS}.SchedulerMetricsCollector", "labels"),
        Attributes(
            f"{_METRICS}.SchedulerMetricsCollectorContext",
            "is_stats_logging_rank current_scheduler_metrics_enabled collector",
        ),
    ],
    needs=("launch",),
)
