"""Which of a head's parameters are the target's, and a copy of the rest to go back to."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.nn import Module

from sgl_eagle3_srt.base.weight_events import weights_changed
from sgl_eagle3_srt.compat.patching import patched


@contextlib.contextmanager
def without_borrowed(head: Module, target: Module) -> Iterator[None]:
    """Takes the target's parameters out of the head, so that no loader can write into them."""
    targets = {_address(parameter) for parameter in target.parameters()}
    with contextlib.ExitStack() as hidden:
        for module in head.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if _address(parameter) in targets:
                    hidden.enter_context(patched(module, name, None))
        yield


class Snapshot:
    """Kept on the host, since the KV pool has taken the device's free memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._copies = [each.data.to("cpu", copy=True) for each in self._tensors]

    def restore(self) -> None:
        """In place: graphs hold the tensors' addresses."""
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.data.copy_(copy)
        weights_changed(self._tensors)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
