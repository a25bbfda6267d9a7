"""The CPU platform, in tiers: a plain server needs only the first."""

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import (
    Around,
    Attributes,
    Replace,
    Requires,
    Resolution,
    SetUp,
    Supply,
)
from sgl_eagle3_srt.compat.tier import Tier

_EAGLE_UTILS = "srt.speculative.eagle_utils"
_OPS = "kernels.ops.speculative"
_PARTS = "srt.model_executor.model_runner_components"
_PENALTY_ORDER = Around(
    "srt.sampling.penaltylib.orchestrator.BatchedPenalizerOrchestrator.__init__",
    "cpu.defaults.order_penalties",
    "penalizers",
)

CPU = Tier(
    "cpu",
    [
        Resolution(
            "srt.arg_groups.serving_hook.handle_missing_default_values", "cpu.defaults.choose_dtype"
        ),
        Resolution(
            "srt.arg_groups.attention_hook.handle_deterministic_inference",
            "cpu.defaults.choose_attention_backend",
        ),
        SetUp(
            "srt.arg_groups.choices.add_deterministic_attention_backend_choices",
            "cpu.defaults.allow_deterministic_inference",
        ),
        Replace(
            "srt.model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode",
            "cpu.defaults.keep_kernels",
        ),
        *([_PENALTY_ORDER] if versions.HAS_OLD_SAMPLER else []),
        Replace(
            "srt.utils.numa_utils.init_threads_binding",
            "cpu.defaults.set_up_process",
            "numa_index world_size",
        ),
        Resolution("srt.arg_groups.platform_hook.handle_cpu_backends", "cpu.defaults.set_aside"),
        Replace(versions.CURRENT_STREAM, "cpu.graph_backend.current_stream"),
        SetUp(
            "srt.layers.attention.attention_registry.register_attention_backend",
            "cpu.attention.register",
        ),
        Replace(
            "srt.model_executor.runner.base_cuda_graph_runner.freeze_gc",
            "cpu.graph_backend.leave_gc_alone",
        ),
        Around(
            f"{_PARTS}.cuda_graph_setup.capture_decode_graph",
            "cpu.graph_backend.capture_target",
            "model_runner",
        ),
        Replace(
            "srt.model_executor.forward_batch_info.ForwardMode.is_cpu_graph",
            "cpu.graph_backend.runs_in_graph",
        ),
        Replace(
            "srt.layers.quantization.unquant.UnquantizedLinearMethod.apply",
            "cpu.layers.apply_linear",
            "layer x bias",
        ),
        Around(
            "srt.layers.logits_processor.LogitsProcessor._compute_lm_head",
            "cpu.layers.apply_lm_head",
            "hidden_states lm_head",
        ),
        Around("srt.layers.moe.fused_moe_native.moe_forward_native", "cpu.layers.apply_experts"),
        *(
            Around(f"{_PARTS}.weight_updater.WeightUpdater.{update}", "cpu.weights.repack_after")
            for update in (
                "update_weights_from_disk",
                "update_weights_from_tensor",
                "update_weights_from_ipc",
                "load_weights_from_distributed",
            )
        ),
        Around(
            "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager.release_memory_occupation",
            "cpu.weights.release_memory",
        ),
        Replace(
            "srt.mem_cache.allocation.get_last_loc", "cpu.cache_ops.last_slots", "req_to_token"
        ),
        Replace(
            "kernels.ops.sampling.murmur_hash.murmur_hash32",
            "cpu.sampling_ops.murmur_hash32",
            "seed positions col_indices",
        ),
        Replace(
            "srt.layers.rotary_embedding.factory.get_rope_cpu", "cpu.layers.any_rope", "device"
        ),
        Around("srt.layers.sampler.Sampler.forward", "cpu.shortcuts.with_vector_argmax"),
        Around(
            "srt.layers.sampler.top_k_top_p_min_p_sampling_from_probs_torch",
            "cpu.shortcuts.sample_without_sorting",
            "probs top_ks top_ps min_ps return_filtered_probs",
        ),
        Around(
            "srt.configs.hybrid_arch.mambaish_config",
            "cpu.shortcuts.once_for_each_model",
            "model_config",
        ),
        Requires(
            "srt.mem_cache.memory_pool.MHATokenToKVPool._move_kv_cache_impl", "tgt_loc src_loc"
        ),
        Requires("srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup"),
        Attributes("srt.layers.layernorm.RMSNorm", "_forward_method variance_size_override"),
        Requires(
            "srt.model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner._record_in_graph_metadata_prep_done"
        ),
    ],
)

CPU_SPECULATION = Tier(
    "cpu_speculation",
    [
        Around(
            "srt.speculative.draft_utils.DraftBackendFactory.create_decode_backend",
            "cpu.attention.create_draft_decode_backend",
        ),
        Around(
            "srt.speculative.draft_utils.DraftBackendFactory.create_draft_extend_backend",
            "cpu.attention.create_draft_extend_backend",
        ),
        Replace(
            "srt.mem_cache.allocation.assign_req_to_token_pool_func",
            "cpu.cache_ops.assign_slots",
            "start_offset end_offset out_cache_loc",
        ),
        Replace(
            f"{_OPS}.cache_locs.assign_draft_cache_locs_contiguous_func",
            "cpu.cache_ops.draft_slots",
            "topk num_cols",
        ),
        Replace(
            f"{_OPS}.cache_locs.fill_front_out_cache_loc_func",
            "cpu.cache_ops.front_slots",
            "num_front",
        ),
        Replace(
            f"{_OPS}.eagle.fill_accept_out_cache_loc_func",
            "cpu.cache_ops.accepted_slots",
            "accept_index",
        ),
        Replace(
            f"{_OPS}.eagle.fill_bonus_tokens_func", "cpu.cache_ops.bonus_tokens", "accept_stride"
        ),
        Replace(
            f"{_OPS}.spec_tree.build_tree_kernel_efficient_func",
            "cpu.tree_ops.build_tree",
            "parent_list top_scores_index tree_mask_mode",
        ),
        Replace(
            f"{_OPS}.spec_tree.verify_tree_greedy_func",
            "cpu.tree_ops.verify_greedy",
            "candidates target_predict",
        ),
        *versions.ROW_ARGMAX,
        Around(f"{_EAGLE_UTILS}.eagle_sample", "cpu.shortcuts.with_vector_argmax"),
        Supply(
            f"{_EAGLE_UTILS}.tree_speculative_sampling_target_only", "cpu.sampling_ops.sample_tree"
        ),
        Supply(
            f"{_EAGLE_UTILS}.chain_speculative_sampling_triton", "cpu.sampling_ops.sample_chain"
        ),
        Supply(f"{_EAGLE_UTILS}.top_k_renorm_prob", "cpu.sampling_ops.keep_top_k"),
        Supply(f"{_EAGLE_UTILS}.top_p_renorm_prob", "cpu.sampling_ops.keep_top_p"),
    ],
    needs=("cpu",),
)

CPU_8_BITS = Tier(
    "cpu_8_bits",
    [
        Around(
            "srt.model_executor.model_runner.ModelRunner.maybe_apply_post_load_model_transforms",
            "cpu.weights.choose_accuracy",
        ),
        Around(
            "srt.managers.scheduler.Scheduler.run_batch", "cpu.weights.screen_if_greedy", "batch"
        ),
        Attributes(versions.REQUEST, "grammar custom_logit_processor return_sampling_mask"),
        Attributes("srt.sampling.sampling_params.SamplingParams", "beam_width"),
    ],
    needs=("cpu",),
)

_BATCH = "srt.model_executor.forward_batch_info"
_GROUPS = "srt.distributed.parallel_state"

CPU_DISTRIBUTED = Tier(
    "cpu_distributed",
    [
        Requires(f"{_GROUPS}._groups"),
        Attributes(
            f"{_GROUPS}.GroupCoordinator",
            "_all_gather_into_tensor _reduce_scatter_tensor _all_reduce_in_place",
        ),
        Replace(f"{_GROUPS}.reg_all_gather_into_tensor", "cpu.distributed.all_gather"),
        Replace(f"{_GROUPS}.reg_reduce_scatter_tensor", "cpu.distributed.reduce_scatter"),
        Replace(f"{_GROUPS}.inplace_all_reduce", "cpu.distributed.all_reduce"),
        Replace("srt.layers.dp_attention.memcpy", "cpu.distributed.copy_rows", "sz offset_src"),
        Requires(f"{_BATCH}._is_cpu"),
        Around(f"{_BATCH}.ForwardBatch.prepare_mlp_sync_batch", "cpu.distributed.without_pinning"),
        Around("srt.disaggregation.utils.get_kv_class", "cpu.distributed.without_events"),
    ],
    needs=("cpu",),
)

CPU_ADAPTIVE = Tier(
    "cpu_adaptive",
    [
        SetUp("srt.speculative.eagle_worker_v2.EAGLEWorkerV2", "cpu.adaptive.fast_path.register"),
        Requires(
            "srt.managers.utils.GenerationBatchResult",
            "logits_output next_token_ids can_run_cuda_graph speculative_num_draft_tokens "
            "next_draft_input accept_lens accept_index new_seq_lens",
        ),
        Attributes("srt.managers.schedule_batch.Req", "return_sampling_mask"),
        Attributes(
            "srt.managers.schedule_batch.ScheduleBatch",
            "return_logprob return_hidden_states has_grammar sampling_info",
        ),
        Attributes(
            "srt.sampling.sampling_batch_info.SamplingBatchInfo",
            "temperatures top_ks top_ps min_ps",
        ),
    ],
    needs=("adaptive", "cpu_speculation"),
)
