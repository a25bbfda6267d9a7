"""Small calls in SGLang's decode step that a CPU feels. No result or distribution changes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3_srt.compat.patching import patched
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.rowwise import Filters, sample

_torch_argmax = torch.argmax


def _argmax(values: Tensor, dim: int | None = None, **options: Any) -> Tensor:
    if options or dim != -1 or values.ndim != 2 or values.dtype != torch.float32:
        return _torch_argmax(values, dim, **options)
    return torch.from_numpy(values.detach().numpy().argmax(-1))


def with_vector_argmax(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NumPy's argmax uses vector instructions, and torch's does not."""
    with patched(torch, "argmax", _argmax):
        return original(*args, **kwargs)


def sample_without_sorting(
    original: Callable[..., Any],
    probs: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    need_min_p: bool,
    seeds: Tensor | None,
    *more: Any,
    **options: Any,
) -> Any:
    wants_more = seeds is not None or options.get("return_filtered_probs")
    if wants_more or library() is None or probs.dtype != torch.float32:
        return original(probs, top_ks, top_ps, min_ps, need_min_p, seeds, *more, **options)
    filters = Filters(top_ks.int().contiguous(), top_ps.contiguous(), min_ps.contiguous())
    return sample(probs, torch.arange(len(probs)), filters).int()


def once_for_each_model(original: Callable[[Any], Any], model_config: Any) -> Any:
    """Asking a transformers config a hundred questions takes a third of a millisecond."""
    if "_eagle3_mambaish" not in vars(model_config):
        model_config._eagle3_mambaish = original(model_config)
    return model_config._eagle3_mambaish
