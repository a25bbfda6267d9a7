"""Our flags, which work on any SGLang, and the reports, each of which can be lost alone."""

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires
from sgl_eagle3_srt.compat.tier import Tier

_ARGS = "srt.server_args.ServerArgs"
_STATE = "srt.managers.scheduler_components.internal_state.SchedulerInternalStateController"
_TOKENIZER = "srt.managers.tokenizer_manager.TokenizerManager"

# Several tiers hook these: once a scheduler is nearly ready, and after each of its steps.
START_DISPATCHER = "srt.managers.scheduler.Scheduler.init_request_dispatcher"
PROCESS_RESULT = "srt.managers.scheduler.Scheduler.process_batch_result"
CHECK_ARGUMENTS = f"{_ARGS}.check_server_args"
REQUESTS = Attributes(versions.REQUEST, "rid is_retracted finished")  # for requests.py
INT64_CANDIDATES = Around(  # for a step without drafts, be it SGLang's or the governor's
    "srt.speculative.eagle_worker_v2.EAGLEWorkerV2._build_trivial_verify_input",
    "workarounds.zero_steps.with_int64_candidates",
)
TRACE = (
    Around("srt.managers.utils.GenerationBatchResult.copy_to_cpu", "base.draft_trace.copy_to_host"),
    Requires("srt.managers.utils._async_d2h"),
)

FLAGS = [
    Tier(
        "flags",
        [
            Around(f"{_ARGS}.add_cli_args", "base.flags.add_flags", "parser"),
            Around(f"{_ARGS}.from_cli_args", "base.flags.keep_flags", "args"),
            Around(CHECK_ARGUMENTS, "base.flags.refuse_unchecked"),
        ],
    )
]

REPORTS = [
    Tier(
        "server_info",
        [Around(f"{_STATE}._add_speculative", "base.reporting.add_to_server_info", "state")],
        needs=("launch",),
    ),
    Tier(
        "meta_info",
        [
            Around(
                f"{_TOKENIZER}._calculate_spec_decoding_metrics",
                "base.reporting.add_to_meta_info",
                "recv_obj i",
            )
        ],
        needs=("launch",),
    ),
]
