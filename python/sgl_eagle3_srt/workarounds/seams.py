"""Each workaround is probed alone. All need `launch`, which marks the launches that are ours."""

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, Resolution, Seam
from sgl_eagle3_srt.compat.tier import Tier

_COMPONENTS = "srt.managers.scheduler_components"
_REPORTER = f"{_COMPONENTS}.metrics_reporter.SchedulerMetricsReporter"
_TRITON = "srt.layers.attention.triton_backend.TritonAttnBackend"
_EXTEND_KERNELS = "kernels.ops.attention.extend_attention"


def _workaround(name: str, *seams: Seam) -> Tier:
    return Tier(name, seams, needs=("launch",))


WORKAROUNDS = [
    _workaround(
        "tree_window",
        Around(f"{_TRITON}.__init__", "workarounds.tree_window.correct_backend", "model_runner"),
        Requires(f"{_TRITON}.forward_extend", "q k v layer forward_batch"),
        Attributes(_TRITON, "forward_metadata extend_attention_fwd extend_attention_fwd_unified"),
        Requires(
            f"{_EXTEND_KERNELS}.extend_attention_fwd", "sliding_window_size skip_prefix_custom_mask"
        ),
        Requires(f"{_EXTEND_KERNELS}.extend_attention_fwd_unified", "sliding_window_size"),
    ),
    _workaround(
        "zero_steps",
        Around(
            "srt.speculative.eagle_worker_v2.EAGLEWorkerV2._build_trivial_verify_input",
            "workarounds.zero_steps.with_int64_candidates",
        ),
    ),
    _workaround(
        "accept_rate",
        Around(
            f"{_REPORTER}.snapshot_spec_decode_metrics",
            "workarounds.accept_rate.count_verified",
            "batch result",
        ),
        Around(
            f"{_REPORTER}.report_decode_stats", "workarounds.accept_rate.report_at_the_mean_size"
        ),
        Around(
            "srt.managers.tokenizer_manager.TokenizerManager._calculate_spec_decoding_metrics",
            "workarounds.accept_rate.correct_meta_info",
            "meta_info recv_obj i",
        ),
        Attributes(_REPORTER, "spec_num_cap_tokens spec_num_forward_ct"),
        Requires(f"{_COMPONENTS}.metrics_reporter.get_spec"),
        Attributes(
            "srt.managers.utils.GenerationBatchResult",
            "cap_lens accept_lens speculative_num_draft_tokens",
        ),
    ),
    _workaround(
        "plugin_loading",
        Resolution(
            "srt.arg_groups.speculative_hook.handle_speculative_decoding",
            "workarounds.plugin_loading.follow_the_arguments",
        ),
    ),
    _workaround("context_limit", *versions.ROOM_FOR_TREES),
]
