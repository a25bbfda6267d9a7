"""All need `launch`, which marks the launches that are ours."""

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Seam
from sgl_eagle3_srt.compat.tier import Tier

_OUTPUTS = "srt.managers.scheduler_components.output_streamer._GenerationStreamAccumulator"
_CHAT = "srt.entrypoints.openai.serving_chat.OpenAIServingChat"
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
        "chat_logprobs",
        Around(
            f"{_CHAT}._generate_stream_content",
            "streams.chat_logprobs.follow_the_text",
            "content index request stream_offsets choice_logprobs",
        ),
        Attributes(_CHAT, "reasoning_parser tool_call_parser tokenizer_manager"),
    ),
]
