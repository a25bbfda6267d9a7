"""Every name of SGLang that we hook, override or rebind. versions.py has those that differ."""

from sgl_eagle3_srt import versions
from sgl_eagle3_srt.hooks import Around, AttentionBackend, Replace, Resolution, Seam, Supply, Uses

_SCHEDULER = "srt.managers.scheduler.Scheduler"
_WORKER = "srt.speculative.eagle_worker_v2"
_DRAFT_RUNNER = "srt.speculative.eagle_draft_cuda_graph_runner.EAGLEDraftCudaGraphRunner"
_EXTEND = "srt.speculative.eagle_draft_extend_cuda_graph_runner"
_EAGLE_UTILS = "srt.speculative.eagle_utils"
_OPS = "kernels.ops.speculative"
_PARTS = "srt.model_executor.model_runner_components"
_TRITON = "srt.layers.attention.triton_backend.TritonAttnBackend"
_EXTEND_KERNELS = "kernels.ops.attention.extend_attention"

# Kept under SGL_EAGLE3=0, so that the same command line still parses.
FLAGS: list[Seam] = [
    Around("srt.server_args.ServerArgs.add_cli_args", "flags.add_flags", "parser"),
    Around("srt.server_args.ServerArgs.from_cli_args", "flags.keep_flags", "args"),
]

EAGLE3: list[Seam] = [
    Resolution("srt.arg_groups.serving_hook.handle_missing_default_values", "launch.check_launch"),
    Resolution(
        "srt.arg_groups.speculative_hook.handle_speculative_decoding", "models.config.resolve_draft"
    ),
    Around(versions.GET_CONFIG, "models.config.read_config", "model"),
    Around(
        "srt.model_loader.utils.get_model_architecture", "models.head.choose_class", "model_config"
    ),
    Around(
        "srt.speculative.spec_info.SpeculativeAlgorithm.create_worker",
        "speculative.steering.choose_class",
        "server_args",
    ),
    Around(f"{_SCHEDULER}.init_model_worker", "speculative.startup.start"),
    Around(f"{_SCHEDULER}.maybe_init_draft_worker", "speculative.startup.load_draft"),
    Around(f"{_SCHEDULER}.init_memory_pools", "speculative.startup.allocate_pools"),
    Around(f"{_SCHEDULER}.init_all_attention_backends", "speculative.startup.build_backends"),
    Around(f"{_SCHEDULER}.init_all_cuda_graphs", "speculative.startup.capture_graphs"),
    Around(
        "srt.managers.scheduler_components.internal_state"
        ".SchedulerInternalStateController._add_speculative",
        "reporting.add_to_server_info",
        "state",
    ),
    Around(
        f"{_PARTS}.attention_backend_setup.configure_aux_hidden_state_capture",
        "speculative.taps.start_tapping",
        "model eagle_use_aux_hidden_state eagle_aux_hidden_state_layer_ids",
    ),
    Around(
        "srt.layers.layer_boundary.residual.batch.final_norm",
        "speculative.taps.final_norm",
        "layernorm capture",
    ),
    Uses(
        "srt.layers.logits_processor.LogitsProcessor.forward",
        "input_ids hidden_states lm_head logits_metadata aux_hidden_states",
    ),
    Around(f"{_TRITON}.__init__", "layers.tree_window.correct_backend", "model_runner"),
    Uses(f"{_TRITON}.forward_extend", "q k v layer forward_batch"),
    Uses(f"{_EXTEND_KERNELS}.extend_attention_fwd", "sliding_window_size skip_prefix_custom_mask"),
    Uses(f"{_EXTEND_KERNELS}.extend_attention_fwd_unified", "sliding_window_size"),
    *versions.ROOM_FOR_TREES,
    Around(
        "srt.managers.scheduler_components.weight_updater"
        ".SchedulerWeightUpdaterManager.update_weights_from_disk",
        "speculative.worker.update_only_the_target",
    ),
    Uses(f"{_WORKER}.EAGLEWorkerV2.weight_update_runners"),
    Around(
        "srt.managers.tokenizer_manager.TokenizerManager._calculate_spec_decoding_metrics",
        "reporting.add_to_meta_info",
        "recv_obj i",
    ),
    Uses("srt.model_executor.model_runner.ModelRunner.init_prefill_cuda_graph"),
    Uses(f"{_PARTS}.cuda_graph_setup.drop_elastic_cuda_graph_state", "decode_runner eager_runner"),
    Uses(f"{_WORKER}.EagleDraftWorker._capture_cuda_graphs"),
    Uses(f"{_WORKER}.EAGLEWorkerV2.alloc_memory_pool"),
    Uses(f"{_WORKER}.EAGLEWorkerV2.init_attention_backends"),
    Uses(f"{_WORKER}.EAGLEWorkerV2.init_cuda_graphs"),
    Uses(f"{_WORKER}._select_spec_graph_runner_cls"),
    Uses(f"{_WORKER}.organize_draft_results", "score_list token_list parents_list"),
    Uses(f"{_WORKER}.build_eagle_verify_input", "parent_list draft_probs topk num_steps"),
    Uses(f"{_WORKER}.EagleDraftWorker.draft_forward", "forward_batch"),
    Uses(f"{_WORKER}.EagleDraftWorker._draft_extend_for_decode", "batch batch_result"),
    Uses(f"{_WORKER}.EagleDraftWorker._draft_extend_for_prefill"),
    Uses(f"{_WORKER}.EAGLEWorkerV2.verify"),
    Uses(f"{_WORKER}.run_eagle_verify", "finalize_tree_path"),
    Uses(f"{_WORKER}.EAGLEWorkerV2._stub_skipped_draft_extend", "batch batch_output"),
    Uses(f"{_WORKER}.EAGLEWorkerV2.build_adaptive_runtime_state", "speculative_num_draft_tokens"),
    Uses(f"{_WORKER}.EAGLEWorkerV2.apply_runtime_state", "state"),
    Uses(f"{_WORKER}.EAGLEWorkerV2.on_verify_complete_cpu", "batch_size"),
    Uses(f"{_WORKER}.log_info_on_rank0"),
    Uses("srt.runtime_context.RuntimeContext._overrides_log"),
    Uses("srt.managers.schedule_batch.Req.get_fill_ids"),
    Uses(f"{_DRAFT_RUNNER}.capture"),
    Uses(f"{_DRAFT_RUNNER}.capture_one_shape"),
    Uses(f"{_EXTEND}.EAGLEDraftExtendCudaGraphRunner.capture_one_shape"),
    Uses(f"{_EXTEND}.get_draft_input_from_target_hidden_dim"),
    Uses("srt.models.llama_eagle3.LlamaForCausalLMEagle3.set_embed", "embed"),
    Uses("srt.models.llama.LlamaAttention.forward_prepare_native", "positions hidden_states"),
]

CPU_PLATFORM: list[Seam] = [
    Resolution(
        "srt.arg_groups.serving_hook.handle_missing_default_values", "cpu.defaults.choose_dtype"
    ),
    Resolution(
        "srt.arg_groups.attention_hook.handle_attention_backend_compatibility",
        "cpu.defaults.choose_attention_backend",
    ),
    Replace(
        "srt.utils.numa_utils.init_threads_binding",
        "cpu.defaults.set_up_process",
        "numa_index world_size",
    ),
    Replace(versions.CURRENT_STREAM, "cpu.graph_backend.current_stream"),
    AttentionBackend(
        "srt.layers.attention.attention_registry.register_attention_backend",
        "cpu.attention.CpuAttentionBackend",
    ),
    Around(
        "srt.speculative.draft_utils.DraftBackendFactory.create_decode_backend",
        "cpu.attention.create_draft_decode_backend",
    ),
    Around(
        "srt.speculative.draft_utils.DraftBackendFactory.create_draft_extend_backend",
        "cpu.attention.create_draft_extend_backend",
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
        Around(f"{_PARTS}.weight_updater.WeightUpdater.{update}", "cpu.layers.after_weight_update")
        for update in (
            "update_weights_from_disk",
            "update_weights_from_tensor",
            "update_weights_from_ipc",
            "load_weights_from_distributed",
        )
    ),
    Replace("srt.mem_cache.allocation.get_last_loc", "cpu.cache_ops.last_slots", "req_to_token"),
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
        f"{_OPS}.cache_locs.fill_front_out_cache_loc_func", "cpu.cache_ops.front_slots", "num_front"
    ),
    Replace(
        f"{_OPS}.eagle.fill_accept_out_cache_loc_func",
        "cpu.cache_ops.accepted_slots",
        "accept_index",
    ),
    Replace(f"{_OPS}.eagle.fill_bonus_tokens_func", "cpu.cache_ops.bonus_tokens", "accept_stride"),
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
    Replace(
        "kernels.ops.sampling.murmur_hash.murmur_hash32",
        "cpu.sampling_ops.murmur_hash32",
        "seed positions col_indices",
    ),
    *versions.ROW_ARGMAX,
    Around(f"{_EAGLE_UTILS}.eagle_sample", versions.CPU_VERIFY),
    Around("srt.layers.sampler.Sampler.forward", "cpu.shortcuts.with_vector_argmax"),
    Around(
        "srt.configs.hybrid_arch.mambaish_config",
        "cpu.shortcuts.once_for_each_model",
        "model_config",
    ),
    Supply(f"{_EAGLE_UTILS}.tree_speculative_sampling_target_only", "cpu.sampling_ops.sample_tree"),
    Supply(f"{_EAGLE_UTILS}.chain_speculative_sampling_triton", "cpu.sampling_ops.sample_chain"),
    Supply(f"{_EAGLE_UTILS}.top_k_renorm_prob", "cpu.sampling_ops.keep_top_k"),
    Supply(f"{_EAGLE_UTILS}.top_p_renorm_prob", "cpu.sampling_ops.keep_top_p"),
    Uses("srt.mem_cache.memory_pool.MHATokenToKVPool._move_kv_cache_impl", "tgt_loc src_loc"),
    Uses("srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup"),
]
