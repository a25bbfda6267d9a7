from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, Resolution
from sgl_eagle3_srt.compat.tier import Tier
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
