"""A target in transformers, tapped where SGLang taps it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from sgl_eagle3.checkpoint.families import Family
from sgl_eagle3.checkpoint.source import CONFIG, Folder, read_json
from sgl_eagle3.errors import UserError, sanitized


def auto_class(model_type: str | None, remedy: str = "use --engine sglang") -> Any:
    """The class that builds such a target. One that reads images is built whole."""
    if model_type in CONFIG_MAPPING:
        if CONFIG_MAPPING[model_type] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
        if CONFIG_MAPPING[model_type] in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
    raise UserError(
        f"transformers has no model of type {sanitized(model_type)}, "
        "and a checkpoint's own code is never run",
        remedy,
    )


def auto_class_of(folder: Path) -> Any:
    return auto_class(read_json(Folder(folder), CONFIG).text("model_type"))


def decoder_of(model: Any) -> Any:
    """The text model's layers and final norm. Llama 4's `get_decoder` stops one level above."""
    modules = model.get_decoder().modules()
    return next(part for part in modules if hasattr(part, "layers") and hasattr(part, "norm"))


def collect_taps(
    model: Any, family: Family, taps: Sequence[int], into: list[Tensor]
) -> list[RemovableHandle]:
    """Makes each pass of the text model append its states at these taps, in layer order."""
    decoder = decoder_of(model)

    def hook(tap: int) -> RemovableHandle:
        handle: RemovableHandle
        if family.tap_holds == "mlp" and tap > 0:
            norm = decoder.layers[tap - 1].post_feedforward_layernorm
            handle = norm.register_forward_hook(lambda _, __, output: into.append(output))
        else:
            boundary = [*decoder.layers, decoder.norm][tap]
            handle = boundary.register_forward_pre_hook(lambda _, args: into.append(args[0]))
        return handle

    return list(map(hook, taps))
