"""This tier runs in the decode loop, where there is no fallback, so it probes what it reads too."""

from sgl_eagle3_srt.base.seams import INT64_CANDIDATES
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.speculative.seams import CREATE_WORKER, WORKER

_BATCHES = "srt.managers.schedule_batch"
_FORWARD_BATCH = "srt.model_executor.forward_batch_info.ForwardBatch"
_RUNNER = "srt.model_executor.runner.decode_cuda_graph_runner"

ADAPTIVE = Tier(
    "adaptive",
    [
        Around(CREATE_WORKER, "adaptive.worker.choose_class", "server_args"),
        INT64_CANDIDATES,
        Requires(f"{WORKER}.organize_draft_results", "score_list token_list parents_list"),
        Requires(f"{WORKER}.build_eagle_verify_input", "parent_list draft_probs topk num_steps"),
        Requires(f"{WORKER}.log_info_on_rank0"),
        Requires(f"{WORKER}.get_available_gpu_memory", "device gpu_id"),
        Around("srt.arg_groups.pipeline.run_resolution_pipeline", "adaptive.memory.make_room"),
        Requires("srt.arg_groups.memory_hook.reserve_for_graph_mb"),
        Requires("srt.arg_groups.memory_hook.get_device_memory_capacity"),
        Requires("srt.arg_groups.overrides.pre_capture_activation_reserve_mb_of", "cfg gpu_mem"),
        Requires("srt.arg_groups.overrides.post_capture_kv_sizing_planned"),
        Requires("srt.arg_groups.overrides.attention_backends_of"),
        Requires("srt.configs.hybrid_arch.mambaish_config"),
        Attributes(
            "srt.configs.model_config.ModelConfig",
            "is_hybrid_swa swa_attention_layer_ids swa_head_dim get_swa_num_kv_heads",
        ),
        Requires(
            f"{WORKER}.SpecRuntimeState",
            "speculative_num_steps speculative_num_draft_tokens draft_attn_backend "
            "cuda_graph_runner target_attn_backend target_graph_runner "
            "draft_extend_attn_backend cuda_graph_runner_for_draft_extend",
        ),
        Requires(f"{WORKER}.EagleDraftWorker.draft_forward", "forward_batch"),
        Requires(f"{WORKER}.EagleDraftWorker._draft_extend_for_decode", "batch batch_result"),
        Requires(
            f"{WORKER}.EagleDraftWorker._draft_extend_for_prefill",
            "batch target_hidden_states next_token_ids mm_input_embeds",
        ),
        Requires(f"{WORKER}._eagle_prefill_tail_tokens", "batch next_token_ids"),
        Requires(
            f"{WORKER}.EagleDraftInput",
            "bonus_tokens num_tokens_per_req num_tokens_for_logprob_per_req",
        ),
        Attributes(f"{WORKER}.EagleDraftWorker", "draft hot_token_id topk tree_mask_mode"),
        Attributes(f"{WORKER}.EAGLEWorkerV2", "forward_batch_generation topk"),
        Attributes(
            f"{_RUNNER}.DecodeCudaGraphRunner",
            "_build_ragged_verify_token_buckets _capture_one_stream _capture_ragged_verify_layout "
            "get_spec_info can_run_graph load_batch execute capture_bs captured_req_width "
            "capture_forward_mode capture_hidden_mode "
            "require_gathered_buffer use_ngram_embedding",
        ),
        Requires(f"{_RUNNER}.ragged_verify_compact_graphs_enabled"),
        Attributes(
            "srt.model_executor.model_runner.ModelRunner",
            "_get_attention_backend init_new_workspace attn_backend forward max_running_requests "
            "sliding_window_size ngram_embedding_manager",
        ),
        Attributes(_FORWARD_BATCH, "init_new forward_mode spec_info seq_lens_cpu seq_lens_sum"),
        Requires(f"{WORKER}.EAGLEWorkerV2._stub_skipped_draft_extend", "batch batch_output"),
        Requires(
            f"{WORKER}.EAGLEWorkerV2.build_adaptive_runtime_state", "speculative_num_draft_tokens"
        ),
        Requires(f"{WORKER}.EAGLEWorkerV2.apply_runtime_state", "state"),
        Requires(f"{WORKER}.EAGLEWorkerV2.on_verify_complete_cpu", "batch_size"),
        Requires("srt.runtime_context.RuntimeContext._overrides_log"),
        Attributes(f"{_BATCHES}.Req", "extend_end full_untruncated_fill_ids get_fill_ids kv"),
        Attributes(
            f"{_BATCHES}.ScheduleBatch",
            "reqs decoding_reqs forward_mode seq_lens req_pool_indices out_cache_loc spec_info "
            "input_ids prefix_lens extend_lens",
        ),
        Attributes(
            "srt.managers.utils.GenerationBatchResult",
            "next_token_ids accept_lens accept_index logits_output next_draft_input "
            "speculative_num_draft_tokens can_run_cuda_graph",
        ),
    ],
    needs=("speculative",),
)
