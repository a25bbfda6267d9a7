from sgl_eagle3_srt.base.seams import CHECK_ARGUMENTS
from sgl_eagle3_srt.compat.hooks import Around, Requires, Resolution
from sgl_eagle3_srt.compat.tier import Tier

_STEPS = "srt.arg_groups"
_PIPELINE = f"{_STEPS}.pipeline.run_resolution_pipeline"
_SPECULATIVE_STEP = f"{_STEPS}.speculative_hook.handle_speculative_decoding"

LAUNCH = Tier(
    "launch",
    [
        Resolution(
            f"{_STEPS}.serving_hook.handle_missing_default_values", "launch.check.check_launch"
        ),
        Resolution(_SPECULATIVE_STEP, "launch.resolved.fill_in_tree"),
        Around(_PIPELINE, "launch.resolved.finish", "server_args"),
        Around(_PIPELINE, "launch.fallback.resolve", "server_args"),
        Around(CHECK_ARGUMENTS, "launch.fallback.validate"),
        Requires("srt.server_args.ServerArgs.resolve_once"),
        Requires(f"{_STEPS}.arg_utils.record_fields"),
        Requires(f"{_STEPS}.model_override_base.model_config_of"),
    ],
)
