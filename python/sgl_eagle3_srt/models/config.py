"""Gives SGLang the draft's config from the Plan. The head's own config.json is never read here."""

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_server_args, publish_role
from transformers import DeepseekV3Config, LlamaConfig

from sgl_eagle3.checkpoint.export import sglang_config
from sgl_eagle3_srt.base.status import plan_of

# get_config is told nothing but a path, and the launcher asks before it publishes its arguments.
_resolving: Any = None


class _HeadConfig(LlamaConfig):
    def validate_architecture(self) -> None:
        """A head's width need not divide by its attention heads, since it states head_dim."""

    def validate(self) -> None:
        """The check has judged these values."""


class _MlaHeadConfig(DeepseekV3Config):
    def validate(self) -> None:
        """The check has judged these values."""


def resolve_draft(server_args: Any, step: Callable[[Any], None]) -> None:
    global _resolving
    _resolving = server_args
    step(server_args)


def read_config(original: Callable[..., Any], model: str, *args: Any, **kwargs: Any) -> Any:
    launch = get_server_args() if publish_role() == "scheduler" else _resolving
    plan = plan_of(launch)
    if plan is None or resolving_view(launch).speculative_draft_model_path != model:
        return original(model, *args, **kwargs)
    return (_MlaHeadConfig if plan.mla else _HeadConfig)(**copy.deepcopy(sglang_config(plan)))
