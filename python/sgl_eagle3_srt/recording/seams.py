from sgl_eagle3_srt.base.seams import CHECK_ARGUMENTS, PROCESS_RESULT, REQUESTS, START_DISPATCHER
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, Resolution
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.control.seams import MANAGER, START_COMMUNICATORS
from sgl_eagle3_srt.models.seams import CAPTURE_PARAMETERS, CONFIGURE_CAPTURE, FINAL_LAYER

RECORDING = Tier(
    "recording",
    [
        Resolution(
            "srt.arg_groups.serving_hook.handle_missing_default_values",
            "recording.hidden_states.prepare_launch",
        ),
        Around(CONFIGURE_CAPTURE, "recording.hidden_states.start", CAPTURE_PARAMETERS),
        FINAL_LAYER,
        Requires(
            "srt.layers.logits_processor.LogitsProcessor.forward",
            "input_ids hidden_states lm_head logits_metadata aux_hidden_states",
        ),
        Attributes(
            "srt.model_executor.forward_batch_info.ForwardBatch",
            "forward_mode rids extend_seq_lens_cpu extend_prefix_lens_cpu",
        ),
    ],
)

_SCHEDULER = "srt.managers.scheduler.Scheduler"

TRAFFIC = Tier(
    "traffic",
    [
        Around(CHECK_ARGUMENTS, "recording.traffic.check_flags"),
        Around(START_DISPATCHER, "recording.traffic.start"),
        Around(PROCESS_RESULT, "recording.traffic.record_finished", "batch result"),
        Attributes(_SCHEDULER, "model_config metrics_collector_context"),
        REQUESTS,
        Attributes(
            versions.REQUEST,
            "origin_input_ids output_ids_through_stop finished_reason multimodal_inputs "
            "input_embeds positional_embed_overrides lora_id",
        ),
    ],
    needs=("launch",),
)

SERVED_STATES = Tier(
    "served_states",
    [
        Around(START_DISPATCHER, "recording.served_states.offer_actions"),
        Around(f"{_SCHEDULER}.run_batch", "recording.served_states.capture", "batch"),
        Around(START_COMMUNICATORS, "recording.teacher_routes.add_routes"),
        Attributes(_SCHEDULER, "tp_worker is_fully_idle metrics_collector_context"),
        Attributes("srt.managers.schedule_batch.ScheduleBatch", "prefix_lens extend_lens"),
        Attributes(versions.REQUEST, "skip_radix_cache_insert"),
        Attributes(MANAGER, "generate_request model_config"),
        Requires("srt.managers.io_struct.GenerateReqInput", "input_ids rid cache_salt"),
    ],
    needs=("control", "recording"),
)
