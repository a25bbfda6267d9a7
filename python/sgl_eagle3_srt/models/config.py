"""Gives SGLang the draft's config from the Plan. The head's own config.json is never read here."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from transformers import LlamaConfig

from sgl_eagle3.check import Plan
from sgl_eagle3.checkpoint.export import sglang_config
from sgl_eagle3_srt.status import plan_of

# The draft that SGLang is working on, since get_config is told nothing but a path.
_draft: ContextVar[tuple[str, Plan] | None] = ContextVar("draft", default=None)


class _HeadConfig(LlamaConfig):
    def validate_architecture(self) -> None:
        """A head's width need not divide by its attention heads, since it states head_dim."""

    def validate(self) -> None:
        """The check has judged these values."""


def _draft_of(server_args: Any) -> tuple[str, Plan] | None:
    plan = plan_of(server_args)
    return (resolving_view(server_args).speculative_draft_model_path, plan) if plan else None


@contextlib.contextmanager
def _planned(server_args: Any) -> Iterator[None]:
    token = _draft.set(_draft_of(server_args))
    try:
        yield
    finally:
        _draft.reset(token)


def resolve_draft(server_args: Any, step: Callable[[Any], None]) -> None:
    # Stays set until the next launch: a later step of the resolution reads the config again.
    _draft.set(_draft_of(server_args))
    step(server_args)


def build_model_config(
    original: Callable[..., Any], server_args: Any, *args: Any, **kwargs: Any
) -> Any:
    with _planned(server_args) if kwargs.get("is_draft_model") else contextlib.nullcontext():
        return original(server_args, *args, **kwargs)


def read_config(original: Callable[..., Any], model: str, *args: Any, **kwargs: Any) -> Any:
    draft = _draft.get()
    if draft is None or draft[0] != model:
        return original(model, *args, **kwargs)
    return _HeadConfig(**copy.deepcopy(sglang_config(draft[1])))
