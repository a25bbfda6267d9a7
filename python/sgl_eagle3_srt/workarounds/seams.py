"""Each workaround is probed alone. All need `launch`, which marks the launches that are ours."""

from sgl_eagle3_srt.base.seams import INT64_CANDIDATES
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, Resolution, Seam
from sgl_eagle3_srt.compat.tier import Tier

_SCHEDULER = "srt.managers.scheduler.Scheduler"
_COMPONENTS = "srt.managers.scheduler_components"
_REPORTER = f"{_COMPONENTS}.metrics_reporter.SchedulerMetricsReporter"
_TRITON = "srt.layers.attention.triton_backend.TritonAttnBackend"
_EXTEND_KERNELS = "kernels.ops.attention.extend_attention"
_EAGLE_UTILS = "srt.speculative.eagle_utils"
_VERIFY = f"{_EAGLE_UTILS}.eagle_sample"
_SAMPLING_INFO = "srt.sampling.sampling_batch_info.SamplingBatchInfo"
_SIZING = "srt.mem_cache.allocation_sizing"

_JOINT_FILTERS = (
    Around(_VERIFY, "workarounds.joint_filters.filter_jointly", "verify_input batch"),
    Attributes(_SAMPLING_INFO, "need_top_k_sampling need_top_p_sampling need_min_p_sampling"),
    Attributes(_SAMPLING_INFO, "top_ps min_ps"),
    Requires(f"{_EAGLE_UTILS}.sampling_softmax"),
    Requires(f"{_EAGLE_UTILS}.top_p_renorm_prob"),
)
_MIN_P_REFUSED = (
    Around(
        f"{_SCHEDULER}._handle_generate_request",
        "workarounds.min_p_admission.admit",
        "recv_req",
    ),
    Attributes(_SCHEDULER, "spec_algorithm"),
    Requires(f"{_EAGLE_UTILS}.min_p_renorm_prob"),  # verification does apply it
)
_SAMPLER = (
    Around(f"{_SCHEDULER}.run_batch", "workarounds.sampler.run_batch", "batch"),
    Around(
        versions.TRAVERSE_TREE,
        "workarounds.sampler.mask_root_alone",
        "retrieve_next_token retrieve_next_sibling",
    ),
    Requires("srt.speculative.eagle_worker_common.eagle_sample", "verify_input logits_output"),
    Requires(
        f"{_EAGLE_UTILS}._verify_uses_greedy",
        "is_all_greedy is_cpu is_hip is_xpu use_rejection_sampling",
    ),
    *(Requires(f"{_EAGLE_UTILS}._is_{device}") for device in ("cpu", "hip", "xpu")),
    Attributes(versions.REQUEST, "custom_logit_processor grammar output_ids"),
    Requires("srt.layers.logits_processor.LogitsProcessorOutput"),
    Attributes("srt.model_executor.model_runner.ModelRunner", "sample compute_logprobs_only"),
    Requires("srt.layers.sampler.Sampler.forward", "sampling_info return_logprob positions"),
)
_OLD_SAMPLER = (
    Attributes(_SAMPLING_INFO, "acc_additive_penalties acc_scaling_penalties"),
    Attributes(_SAMPLING_INFO, "penalizer_orchestrator has_custom_logit_processor"),
    Attributes(_SCHEDULER, "result_queue"),
    Attributes(versions.REQUEST, "inflight_middle_chunks eos_token_ids"),
    Requires("srt.layers.sampler.apply_custom_logit_processor"),
)
_SHORT_ROWS = (
    Around(
        f"{_SIZING}.get_req_to_token_extra_context_len", "workarounds.context_limit.spare_columns"
    ),
    Requires(f"{_SIZING}.get_alloc_reserve_per_decode"),
    Attributes("srt.configs.model_config.ModelConfig", "context_len"),
    Around(f"{_SCHEDULER}.init_all_attention_backends", "workarounds.context_limit.widen_tables"),
    Around(f"{_SCHEDULER}.init_all_cuda_graphs", "workarounds.context_limit.widen_tables"),
)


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
        "decode_window",
        Around(f"{_TRITON}.__init__", "workarounds.decode_window.correct_backend", "model_runner"),
        Requires(f"{_TRITON}.init_forward_metadata", "forward_batch"),
        Requires(f"{_TRITON}.init_forward_metadata_out_graph", "forward_batch"),
        Attributes(_TRITON, "init_cuda_graph_state sliding_window_size"),
    ),
    _workaround(
        "zero_steps",
        INT64_CANDIDATES,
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
    _workaround("joint_filters", *(_JOINT_FILTERS if versions.HAS_OLD_SAMPLER else ())),
    _workaround("min_p", *(() if versions.HAS_OLD_SAMPLER else _MIN_P_REFUSED)),
    _workaround("sampler", *_SAMPLER, *(_OLD_SAMPLER if versions.HAS_OLD_SAMPLER else ())),
    _workaround(
        "context_limit",
        Around(
            "srt.managers.utils.compute_num_reserved_tokens",
            "workarounds.context_limit.reserve_nothing",
        ),
        *(_SHORT_ROWS if versions.HAS_SHORT_ROWS else ()),
    ),
]
