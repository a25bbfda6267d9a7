"""Says at launch where this server's replies will still differ from a plain server's."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from sgl_eagle3.check import Finding
from sgl_eagle3_srt.base.reporting import log_findings
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.tier import is_live

# What a client meets without each workaround.
_FAULTS = {
    "stops": "of two stops within one step, the later one can end the answer",
    "partial_stops": "the start of a stop string can be sent",
    "split_characters": "text is sent twice where steps end inside a character",
    "chat_logprobs": "which log-probabilities a chat stream has depends on where steps end",
    "joint_filters": "top_p cuts too much when top_k is given too",
    "min_p": "min_p is ignored" if versions.HAS_OLD_SAMPLER else "min_p is refused",
    "penalties": "penalties and min_new_tokens count one token a step, even in greedy answers",
    "context_limit": "a request that leaves no room for a draft in the context is refused",
}


def warn(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    status = status_of(server_args)
    if status is None or status.plain:
        return
    if faults := list(_remaining(resolving_view(server_args))):
        headline = f"on SGLang {version('sglang')}, some replies differ from a plain server's"
        remedy = f"if your clients rely on these, use SGLang {versions.TESTED[-1]}"
        finding = Finding("replies-differ", "warning", "\n".join([headline, *faults]), remedy)
        status.findings.append(finding)
        log_findings([finding])


def _remaining(args: Any) -> Iterator[str]:
    missing = {name for name in _FAULTS if not is_live(name)}
    is_on_cpu = args.device == "cpu"
    if versions.HAS_OLD_SAMPLER and not is_on_cpu:
        missing |= {"min_p", "penalties"}
    if versions.HAS_OLD_SAMPLER and not args.disable_overlap_schedule:
        missing.add("penalties")
    yield from (fault for name, fault in _FAULTS.items() if name in missing)
    if versions.HAS_SHORT_ROWS and not is_on_cpu and "context_limit" not in missing:
        yield "an answer that reaches the context limit ends a draft's length sooner"
    if versions.HAS_OLD_SAMPLER and args.enable_custom_logit_processor:
        yield "custom logit processors apply to the first token only"
    if args.enable_deterministic_inference and args.enable_mixed_chunk:
        yield "with --enable-mixed-chunk, what a seed gives depends on other traffic"
