"""All need `launch`, which marks the launches that are ours."""

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, Seam
from sgl_eagle3_srt.compat.tier import Tier

_OUTPUTS = "srt.managers.scheduler_components.output_streamer._GenerationStreamAccumulator"
_CHAT = "srt.entrypoints.openai.serving_chat.OpenAIServingChat"
_RESPONSES = "srt.entrypoints.openai.serving_responses.OpenAIServingResponses"
_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
_STOP_SETTINGS = Attributes(
    "srt.sampling.sampling_params.SamplingParams", "stop_strs stop_regex_strs"
)


def _workaround(name: str, *seams: Seam) -> Tier:
    return Tier(name, seams, needs=("launch",))


STREAMS = [
    _workaround(
        "stops",
        Around(
            f"{versions.REQUEST}.update_finish_state",
            "streams.stops.finish_token_by_token",
            "new_accepted_len",
        ),
        Attributes(versions.REQUEST, "output_ids grammar finished_len reasoning_tokens"),
        _STOP_SETTINGS,
    ),
    _workaround(
        "partial_stops",
        Around(f"{_OUTPUTS}.accept", "streams.partial_stops.hold_back", "req"),
        Attributes(_OUTPUTS, "default_force_stream_interval"),
        Attributes(versions.REQUEST, "output_ids stream finished tail_str"),
        _STOP_SETTINGS,
    ),
    _workaround(
        "split_characters",
        Around(versions.PRINTABLE_TEXT, "streams.split_characters.whole_characters", "text"),
    ),
    _workaround(
        "token_by_token",
        Around(f"{_MANAGER}.generate_request", "streams.token_by_token.cut_stream", "obj"),
        Around(
            f"{_CHAT}._generate_chat_stream",
            "streams.token_by_token.mark_chat",
            "adapted_request request",
        ),
        Around(
            f"{_RESPONSES}._generate_with_builtin_tools",
            "streams.token_by_token.mark_response",
            "request_id request_prompt adapted_request",
        ),
        Requires(
            "srt.managers.detokenizer_manager.DetokenizerManager._grouped_batch_decode",
            "ids_list skip_list space_list",
        ),
        Requires("srt.managers.tokenizer_manager._INCREMENTAL_STREAMING_META_INFO_KEYS"),
        Attributes(_MANAGER, "tokenizer incremental_streaming_output preferred_sampling_params"),
        Attributes(versions.REQUEST, "check_match_stop_str_prefix"),
        Attributes(_CHAT, "reasoning_parser _tool_call_parsing_active"),
    ),
]
