"""The live tier runs after every step, where there is no fallback, so it probes what it reads."""

from sgl_eagle3_srt.base.seams import (
    CHECK_ARGUMENTS,
    PROCESS_RESULT,
    REQUESTS,
    START_DISPATCHER,
    TRACE,
)
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, Resolution, SetUp
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.models.seams import CAPTURE_PARAMETERS, CONFIGURE_CAPTURE, FINAL_LAYER

_SCHEDULER = "srt.managers.scheduler.Scheduler"
_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
_CONTROL = "srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
_WORKER = "srt.speculative.eagle_worker_v2.EAGLEWorkerV2"
_METRICS = "srt.observability.metrics_collector"
_LOGITS = Requires(
    "srt.layers.logits_processor.LogitsProcessor.forward",
    "input_ids hidden_states lm_head logits_metadata aux_hidden_states",
)

LIVE = Tier(
    "live",
    [
        SetUp("srt.managers.io_struct.hook_custom_types", "live.ranks.register_messages"),
        Around(CHECK_ARGUMENTS, "live.traffic.check_flags"),
        Around(f"{_CONTROL}.init_communicators", "live.install.in_http_server"),
        Around(START_DISPATCHER, "live.install.in_scheduler"),
        Around(f"{_SCHEDULER}.run_batch", "live.install.run_batch", "batch"),
        Around(PROCESS_RESULT, "live.install.process_result", "batch result"),
        Around(f"{_WORKER}.verify", "live.rounds.trace_tree", "batch"),
        *TRACE,
        REQUESTS,
        _LOGITS,
        Attributes(
            _SCHEDULER,
            "_request_dispatcher max_req_input_len draft_worker metrics_collector_context "
            "waiting_queue max_running_requests model_config tp_worker is_fully_idle",
        ),
        Attributes(
            _MANAGER,
            "_dispatch_to_scheduler _result_dispatcher auto_create_handle_loop generate_request "
            "model_config",
        ),
        Attributes(
            versions.REQUEST,
            "spec_verify_ct origin_input_ids output_ids_through_stop finished_reason lora_id "
            "multimodal_inputs input_embeds positional_embed_overrides skip_radix_cache_insert",
        ),
        Attributes(
            "srt.managers.schedule_batch.ScheduleBatch",
            "reqs forward_mode spec_info prefix_lens extend_lens",
        ),
        Attributes(
            _WORKER, "topk speculative_num_steps speculative_num_draft_tokens adaptive_controller"
        ),
        Attributes(
            "srt.speculative.adaptive_runtime_state.AdaptiveController",
            "params candidate_steps get_steps_for_batch on_verify_complete",
        ),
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
        Requires(versions.AUTH_LEVELS),
        Requires("srt.managers.io_struct.GenerateReqInput", "input_ids rid cache_salt"),
        Requires("srt.distributed.parallel_state.GroupCoordinator.all_gather_object"),
        Requires("srt.managers.communicator.FanOutCommunicator.handle_recv"),
    ],
    needs=("launch",),
)

_REDACT = "srt.sampling.watermarking.core.redact_watermark"
_HIDE_KEYS = [
    Around(f"{_REDACT}_secrets", "live.keys.hide_in_arguments", "value"),
    Around(f"{_REDACT}_command_line", "live.keys.hide_in_command", "argv"),
    Around(f"{_MANAGER}._server_args_for_dump", "live.keys.hide_in_dump"),
]
KEYS = Tier("keys", _HIDE_KEYS if versions.SHOWS_KEYS else [])

# For the plain server that `train` or `probe` starts.
RECORDING = Tier(
    "recording",
    [
        Resolution(
            "srt.arg_groups.serving_hook.handle_missing_default_values",
            "live.trainer_states.prepare_launch",
        ),
        Around(CONFIGURE_CAPTURE, "live.trainer_states.start", CAPTURE_PARAMETERS),
        FINAL_LAYER,
        _LOGITS,
        Attributes(
            "srt.model_executor.forward_batch_info.ForwardBatch",
            "forward_mode rids extend_seq_lens_cpu extend_prefix_lens_cpu",
        ),
    ],
)
