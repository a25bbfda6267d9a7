"""The served head is one tier with speculative/. Its aux hidden states serve recording/ too."""

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, Resolution

_SETUP = "srt.model_executor.model_runner_components.attention_backend_setup"
_HEAD = "srt.models.llama_eagle3"

CONFIGURE_CAPTURE = f"{_SETUP}.configure_aux_hidden_state_capture"
CAPTURE_PARAMETERS = "model eagle_use_aux_hidden_state eagle_aux_hidden_state_layer_ids"
FINAL_LAYER = Around(
    "srt.layers.layer_boundary.residual.batch.final_norm",
    "models.aux_hidden_states.final_norm",
    "layernorm capture",
)

MODELS = [
    Resolution(
        "srt.arg_groups.speculative_hook.handle_speculative_decoding", "models.config.resolve_draft"
    ),
    Around(versions.GET_CONFIG, "models.config.read_config", "model"),
    Around(
        "srt.model_loader.utils.get_model_architecture", "models.head.choose_class", "model_config"
    ),
    Around(CONFIGURE_CAPTURE, "models.aux_hidden_states.follow_the_plan", CAPTURE_PARAMETERS),
    FINAL_LAYER,
    Around(
        "srt.speculative.eagle_worker_v2.EagleDraftWorker._draft_extend_for_prefill",
        "models.images.with_fitting_embeddings",
        "batch target_hidden_states next_token_ids mm_input_embeds",
    ),
    Requires("srt.speculative.spec_info.SpeculativeAlgorithm.is_eagle3"),
    Requires(f"{_HEAD}.LlamaForCausalLMEagle3.set_embed", "embed"),
    Requires("srt.models.llama.LlamaAttention.forward_prepare_native", "positions hidden_states"),
    Attributes(
        f"{_HEAD}.LlamaForCausalLMEagle3", "_draft_window_size set_embed_and_head load_weights"
    ),
    Attributes(
        "srt.models.kimi_k25_eagle3.Eagle3DeepseekV2ForCausalLM",
        "set_embed set_embed_and_head load_weights post_load_weights",
    ),
    Attributes(f"{_HEAD}.LlamaModel", "fc fc_norm input_norm is_mrope_enabled"),
    Attributes("srt.models.llama.LlamaForCausalLM", "capture_aux_hidden_states layers_to_capture"),
    Attributes("srt.models.qwen2_moe.Qwen2MoeModel", "_is_layer_to_capture"),
]
