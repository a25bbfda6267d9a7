from sgl_eagle3_srt.compat.hooks import Resolution
from sgl_eagle3_srt.compat.tier import Tier

LAUNCH = Tier(
    "launch",
    [
        Resolution(
            "srt.arg_groups.serving_hook.handle_missing_default_values", "launch.check.check_launch"
        ),
        Resolution(
            "srt.arg_groups.speculative_hook.handle_speculative_decoding",
            "launch.unguarded.predict_mode",
        ),
    ],
)
