"""Stands in for what an RL loop needs of a GPU, when TEST_RL_HARDWARE=1.

The memory saver really spoils what it releases. An IPC handle is the path of a safetensors file.
"""

import collections
import contextlib
import os
import sys
import types
import weakref

import torch
from safetensors.torch import load_file
from sglang.srt.platforms import current_platform
from sglang.srt.utils import torch_memory_saver_adapter as adapter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_GARBAGE = 0x3F  # about 0.75 in any float format


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Region(TorchDispatchMode):
    """Notes each storage that an operator allocates."""

    def __init__(self, keeps_copies):
        super().__init__()
        self.keeps_copies, self.allocated, self.copies = keeps_copies, [], []

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {each.untyped_storage().data_ptr() for each in _tensors((args, kwargs))}
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if not func._schema.is_mutable and storage.data_ptr() not in given:
                filler = _GARBAGE if tensor.is_floating_point() else 0
                self.allocated.append((weakref.ref(storage), filler))
        return result

    def pause(self):
        for reference, filler in self.allocated:
            if (storage := reference()) is not None:
                if self.keeps_copies:
                    self.copies.append((storage, _bytes(storage).clone()))
                _bytes(storage).fill_(filler)

    def resume(self):
        while self.copies:
            storage, copy = self.copies.pop()
            _bytes(storage).copy_(copy)


class MemorySaver:
    enabled = True

    def __init__(self):
        self._regions = collections.defaultdict(list)

    def region(self, tag, enable_cpu_backup):
        self._regions[tag].append(Region(enable_cpu_backup))
        return self._regions[tag][-1]

    def pause(self, tag):
        for region in self._regions[tag]:
            region.pause()

    def resume(self, tag):
        for region in self._regions[tag]:
            region.resume()


def receive_by_ipc(_context, handle, device_id, run, post_hook):
    run(list(load_file(handle).items()))


def _ignoring_pin_memory(factory):
    return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)


def install():
    if not os.environ.get("TEST_RL_HARDWARE"):
        return
    adapter._memory_saver = MemorySaver()
    adapter.torch_memory_saver.configure_subprocess = contextlib.nullcontext

    engine = sys.modules["checkpoint_engine.worker"] = types.ModuleType("checkpoint_engine.worker")
    engine.update_weights_from_ipc = receive_by_ipc
    current_platform.get_device_uuid = lambda _device: "0"

    # SGLang's torch backend for LoRA pins memory, which takes a driver.
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = map(_ignoring_pin_memory, (torch.tensor, torch.zeros))
