"""By tier, the names of SGLang's that we rely on without importing or hooking them.

A decode step has no fallback behind it, so what it reads is listed too.
"""

from sgl_eagle3_srt.compat import protocols, versions
from sgl_eagle3_srt.compat.hooks import Attributes, Requires

_SCHEDULER = "srt.managers.scheduler.Scheduler"
_COMPONENTS = "srt.managers.scheduler_components"
_TOKENIZER = "srt.managers.tokenizer_manager.TokenizerManager"
_MESSAGES = "srt.managers.io_struct"
_MODEL_RUNNER = "srt.model_executor.model_runner.ModelRunner"
_PARTS = "srt.model_executor.model_runner_components"
_FORWARD = "srt.model_executor.forward_batch_info"
_GRAPHS = "srt.model_executor.runner.decode_cuda_graph_runner"
_WORKERS = "srt.speculative.eagle_worker_v2"
_WORKER, _DRAFT_WORKER = f"{_WORKERS}.EAGLEWorkerV2", f"{_WORKERS}.EagleDraftWorker"
_DRAFT_GRAPHS = "srt.speculative.eagle_draft_cuda_graph_runner"
_EXTEND_GRAPHS = "srt.speculative.eagle_draft_extend_cuda_graph_runner"
_EAGLE_UTILS = "srt.speculative.eagle_utils"
_SAMPLING_INFO = "srt.sampling.sampling_batch_info.SamplingBatchInfo"
_SAMPLING_PARAMS = "srt.sampling.sampling_params.SamplingParams"
_MODEL_CONFIG = "srt.configs.model_config.ModelConfig"
_GROUPS = "srt.distributed.parallel_state"
_TRITON = "srt.layers.attention.triton_backend.TritonAttnBackend"
_EXTEND_KERNEL = "kernels.ops.attention.extend_attention.extend_attention_fwd"
_HEAD = "srt.models.llama_eagle3.LlamaForCausalLMEagle3"
_METRICS = "srt.observability.metrics_collector"

_RESULT = Attributes.of("srt.managers.utils.GenerationBatchResult", protocols.StepResult)
_STEP = [
    Attributes.of(_SCHEDULER, protocols.Scheduler),
    Attributes.of("srt.managers.schedule_batch.ScheduleBatch", protocols.Batch),
    Attributes.of(versions.REQUEST, protocols.Request),
    _RESULT,
]
_TRACE = Requires("srt.managers.utils._async_d2h")

CPU = [
    Requires("srt.mem_cache.memory_pool.MHATokenToKVPool._move_kv_cache_impl", "tgt_loc src_loc"),
    Requires("srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup"),
    Attributes("srt.layers.layernorm.RMSNorm", "_forward_method variance_size_override"),
    Attributes(versions.REQUEST, "grammar custom_logit_processor return_sampling_mask"),
    Attributes(_SAMPLING_PARAMS, "beam_width"),
    Attributes(
        f"{_GROUPS}.GroupCoordinator",
        "_all_gather_into_tensor _reduce_scatter_tensor _all_reduce_in_place",
    ),
    Requires(f"{_GROUPS}._groups"),
    Requires(f"{_FORWARD}._is_cpu"),
    Requires(f"{_GRAPHS}.DecodeCudaGraphRunner._record_in_graph_metadata_prep_done"),
]

LAUNCH = [
    Requires("srt.server_args.ServerArgs.resolve_once"),
    Requires("srt.arg_groups.arg_utils.record_fields"),
]

REPORTS = [
    _RESULT,
    Attributes(
        f"{_COMPONENTS}.metrics_reporter.SchedulerMetricsReporter",
        "spec_num_cap_tokens spec_num_forward_ct",
    ),
    Requires(f"{_COMPONENTS}.metrics_reporter.get_spec"),
]

TRITON_WINDOW = [
    Requires(f"{_TRITON}.forward_extend", "q k v layer forward_batch"),
    Requires(f"{_TRITON}.init_forward_metadata", "forward_batch"),
    Requires(f"{_TRITON}.init_forward_metadata_out_graph", "forward_batch"),
    Attributes(_TRITON, "init_cuda_graph_state sliding_window_size forward_metadata"),
    Attributes(_TRITON, "extend_attention_fwd extend_attention_fwd_unified"),
    Requires(_EXTEND_KERNEL, "sliding_window_size skip_prefix_custom_mask"),
    Requires(f"{_EXTEND_KERNEL}_unified", "sliding_window_size"),
]

_OLD_SAMPLER = [
    Attributes(
        _SAMPLING_INFO,
        "need_top_k_sampling need_top_p_sampling need_min_p_sampling top_ps min_ps "
        "acc_additive_penalties acc_scaling_penalties penalizer_orchestrator "
        "has_custom_logit_processor",
    ),
    Attributes(_EAGLE_UTILS, "sampling_softmax top_p_renorm_prob"),
    Attributes(_SCHEDULER, "result_queue"),
    Attributes.of(versions.REQUEST, protocols.PenalizedRequest),
    Requires("srt.layers.sampler.apply_custom_logit_processor"),
]
_NEW_SAMPLER = [Requires(f"{_EAGLE_UTILS}.min_p_renorm_prob")]  # verification does apply min_p
_SHORT_ROWS = [
    Requires("srt.mem_cache.allocation_sizing.get_alloc_reserve_per_decode"),
    Attributes(_MODEL_CONFIG, "context_len"),
]

CORRECTIONS = [
    *_STEP,
    *(_OLD_SAMPLER if versions.HAS_OLD_SAMPLER else _NEW_SAMPLER),
    Requires("srt.speculative.eagle_worker_common.eagle_sample", "verify_input logits_output"),
    Requires(
        f"{_EAGLE_UTILS}._verify_uses_greedy",
        "is_all_greedy is_cpu is_hip is_xpu use_rejection_sampling",
    ),
    Attributes(_EAGLE_UTILS, "_is_cpu _is_hip _is_xpu"),
    Attributes(_MODEL_RUNNER, "sample compute_logprobs_only"),
    Requires("srt.layers.sampler.Sampler.forward", "sampling_info return_logprob positions"),
    *(_SHORT_ROWS if versions.HAS_SHORT_ROWS else ()),
    Attributes(_SAMPLING_PARAMS, "stop_strs stop_regex_strs"),
    Attributes(versions.REQUEST, "check_match_stop_str_prefix"),
    Attributes(
        f"{_COMPONENTS}.output_streamer._GenerationStreamAccumulator",
        "default_force_stream_interval",
    ),
    Attributes(_TOKENIZER, "tokenizer incremental_streaming_output preferred_sampling_params"),
    Attributes(
        "srt.entrypoints.openai.serving_chat.OpenAIServingChat",
        "reasoning_parser _tool_call_parsing_active",
    ),
    Requires(
        "srt.managers.detokenizer_manager.DetokenizerManager._grouped_batch_decode",
        "ids_list skip_list space_list",
    ),
    Requires("srt.managers.tokenizer_manager._INCREMENTAL_STREAMING_META_INFO_KEYS"),
]

SPECULATIVE = [
    *_STEP,
    _TRACE,
    Attributes(
        _WORKERS,
        "_select_spec_graph_runner_cls EAGLEDraftCudaGraphRunner EAGLEDraftExtendCudaGraphRunner",
    ),
    Attributes(
        _DRAFT_WORKER,
        "_capture_cuda_graphs init_cuda_graphs cuda_graph_runner "
        "cuda_graph_runner_for_draft_extend",
    ),
    Attributes(_WORKER, "alloc_memory_pool init_attention_backends init_cuda_graphs verify"),
    Requires("srt.speculative.eagle_worker_common.eagle_sample", "verify_input"),
    Attributes(_SAMPLING_PARAMS, "custom_params"),
    Attributes(f"{_DRAFT_GRAPHS}.EAGLEDraftCudaGraphRunner", "capture capture_one_shape backend"),
    Attributes(f"{_EXTEND_GRAPHS}.EAGLEDraftExtendCudaGraphRunner", "capture_one_shape buffers"),
    Requires(f"{_DRAFT_GRAPHS}.maybe_flashinfer_autotune_speculative_draft"),
    Requires(f"{_EXTEND_GRAPHS}.maybe_flashinfer_autotune_speculative_draft"),
    Requires(f"{_EXTEND_GRAPHS}.get_draft_input_from_target_hidden_dim"),
    Requires(
        f"{_PARTS}.cuda_graph_setup.drop_elastic_cuda_graph_state", "decode_runner eager_runner"
    ),
    Attributes(
        _MODEL_RUNNER,
        "init_prefill_cuda_graph prefill_cuda_graph_runner decode_cuda_graph_runner "
        "eager_runner spec_algorithm spec_aux_config",
    ),
    Attributes(_HEAD, "_draft_window_size set_embed_and_head load_weights"),
    Requires(f"{_HEAD}.set_embed", "embed"),
    Requires("srt.models.llama.LlamaAttention.forward_prepare_native", "positions hidden_states"),
    Attributes("srt.models.llama_eagle3.LlamaModel", "fc fc_norm input_norm is_mrope_enabled"),
    Attributes(
        "srt.models.kimi_k25_eagle3.Eagle3DeepseekV2ForCausalLM",
        "set_embed set_embed_and_head load_weights post_load_weights",
    ),
    Attributes("srt.models.llama.LlamaForCausalLM", "capture_aux_hidden_states layers_to_capture"),
    Attributes("srt.models.qwen2_moe.Qwen2MoeModel", "_is_layer_to_capture"),
    Requires("srt.speculative.spec_info.SpeculativeAlgorithm.is_eagle3"),
]

ADAPTIVE = [
    Attributes.of(versions.REQUEST, protocols.LookedUpRequest),
    Requires(f"{_WORKERS}.organize_draft_results", "score_list token_list parents_list"),
    Requires(f"{_WORKERS}.build_eagle_verify_input", "parent_list draft_probs topk num_steps"),
    Requires(f"{_WORKERS}.log_info_on_rank0"),
    Requires(f"{_WORKERS}.get_available_gpu_memory", "device gpu_id"),
    Requires(f"{_WORKERS}._eagle_prefill_tail_tokens", "batch next_token_ids"),
    Requires(
        f"{_WORKERS}.EagleDraftInput",
        "bonus_tokens num_tokens_per_req num_tokens_for_logprob_per_req",
    ),
    Requires(
        f"{_WORKERS}.SpecRuntimeState",
        "speculative_num_steps speculative_num_draft_tokens draft_attn_backend "
        "cuda_graph_runner target_attn_backend target_graph_runner "
        "draft_extend_attn_backend cuda_graph_runner_for_draft_extend",
    ),
    Attributes(_DRAFT_WORKER, "draft hot_token_id topk tree_mask_mode"),
    Requires(f"{_DRAFT_WORKER}.draft_forward", "forward_batch"),
    Requires(f"{_DRAFT_WORKER}._draft_extend_for_decode", "batch batch_result"),
    Attributes(_WORKER, "forward_batch_generation topk"),
    Requires(f"{_WORKER}._stub_skipped_draft_extend", "batch batch_output"),
    Requires(f"{_WORKER}.build_adaptive_runtime_state", "speculative_num_draft_tokens"),
    Requires(f"{_WORKER}.apply_runtime_state", "state"),
    Requires(f"{_WORKER}.on_verify_complete_cpu", "batch_size"),
    Attributes("srt.arg_groups.memory_hook", "reserve_for_graph_mb get_device_memory_capacity"),
    Attributes("srt.arg_groups.overrides", "post_capture_kv_sizing_planned attention_backends_of"),
    Requires("srt.arg_groups.overrides.pre_capture_activation_reserve_mb_of", "cfg gpu_mem"),
    Attributes(
        _MODEL_CONFIG, "is_hybrid_swa swa_attention_layer_ids swa_head_dim get_swa_num_kv_heads"
    ),
    Attributes(
        f"{_GRAPHS}.DecodeCudaGraphRunner",
        "_build_ragged_verify_token_buckets _capture_one_stream _capture_ragged_verify_layout "
        "get_spec_info can_run_graph load_batch execute capture_bs captured_req_width "
        "capture_forward_mode capture_hidden_mode require_gathered_buffer use_ngram_embedding",
    ),
    Requires(f"{_GRAPHS}.ragged_verify_compact_graphs_enabled"),
    Attributes(
        _MODEL_RUNNER,
        "_get_attention_backend init_new_workspace attn_backend forward max_running_requests "
        "sliding_window_size ngram_embedding_manager",
    ),
    Attributes(
        f"{_FORWARD}.ForwardBatch", "init_new forward_mode spec_info seq_lens_cpu seq_lens_sum"
    ),
    Requires("srt.runtime_context.RuntimeContext._overrides_log"),
]

WEIGHT_SYNC = [
    Attributes(f"{_PARTS}.weight_updater.WeightUpdater", "begin_weight_update get_model_runner"),
    Attributes(
        f"{_COMPONENTS}.weight_updater.SchedulerWeightUpdaterManager", "draft_worker offload_tags"
    ),
    Attributes(f"{_MESSAGES}.CheckWeightsReqInput", "action"),
    Attributes(f"{_MESSAGES}.TokenizedGenerateReqInput", "extra_key session_params"),
    Attributes(_SCHEDULER, "session_controller"),
    Attributes("srt.session.session_controller.Session", "streaming"),
    Attributes(f"{_MESSAGES}.UpdateWeightFromDiskReqInput", "model_path"),
    Attributes(f"{_MESSAGES}.UpdateWeightFromDiskReqOutput", "success message"),
    Attributes(_MODEL_RUNNER, "weight_updater is_draft_worker"),
    Attributes(_DRAFT_WORKER, "draft_runner hot_token_id"),
    Attributes(
        "srt.arg_groups.fields.exec_.ExecFeatures",
        "enable_memory_saver enable_draft_weights_cpu_backup",
    ),
]

LIVE = [
    *_STEP,
    _TRACE,
    Attributes.of(_SCHEDULER, protocols.WatchedScheduler),
    Attributes.of(versions.REQUEST, protocols.WatchedRequest),
    Attributes(
        _TOKENIZER,
        "_dispatch_to_scheduler _result_dispatcher auto_create_handle_loop generate_request "
        "model_config",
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
    Attributes(f"{_METRICS}.SchedulerMetricsCollector", "labels"),
    Attributes(
        f"{_METRICS}.SchedulerMetricsCollectorContext",
        "is_stats_logging_rank current_scheduler_metrics_enabled collector",
    ),
    Requires(
        "srt.layers.logits_processor.LogitsProcessor.forward",
        "input_ids hidden_states lm_head logits_metadata aux_hidden_states",
    ),
    Requires(versions.AUTH_LEVELS),
    Requires(f"{_MESSAGES}.GenerateReqInput", "input_ids rid"),
    Requires(f"{_GROUPS}.GroupCoordinator.all_gather_object"),
    Requires("srt.managers.communicator.FanOutCommunicator.handle_recv"),
]

CPU_ADAPTIVE = [
    Attributes(_RESULT.target, "new_seq_lens"),
    Attributes(_SAMPLING_INFO, "temperatures top_ks top_ps min_ps"),
]
