"""New weights for a head that SGLang has quantized to FP8 while it loaded plain ones."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from torch.nn import Module

from sgl_eagle3_srt.compat.hooks import patched


@contextlib.contextmanager
def quantizing(head: Module) -> Iterator[None]:
    """What is loaded within is quantized by SGLang's own method, and then copied in place.

    That method binds new tensors, and graphs hold the old ones. So twins of the layers stand in.
    """
    twins: dict[Module, Any] = {}
    with contextlib.ExitStack() as standing_in:
        for parent in list(head.modules()):
            for name, layer in list(parent.named_children()):
                if isinstance(getattr(layer, "quant_method", None), Fp8LinearMethod):
                    twins[layer] = _before_loading(layer)
                    standing_in.enter_context(patched(parent, name, twins[layer]))
        yield
    while twins:
        layer, twin = twins.popitem()
        twin.quant_method.process_weights_after_loading(twin)
        for name, parameter in layer.named_parameters():
            parameter.data.copy_(getattr(twin, name).data)


def _before_loading(layer: Any) -> Any:
    twin = copy.copy(layer)
    twin._parameters = {"bias": layer.bias}  # which is never quantized
    with layer.weight.device:
        twin.quant_method.create_weights(
            twin,
            input_size_per_partition=layer.input_size_per_partition,
            output_partition_sizes=layer.logical_widths,
            input_size=layer.input_size,
            output_size=layer.output_size,
            params_dtype=layer.orig_dtype,
            weight_loader=twin.weight_loader_v2,
        )
    return twin
