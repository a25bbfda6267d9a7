"""Records a function's operators once and replays them on the same memory, as a CUDA graph does.

Python runs only while recording. So numbers are frozen, a buffer that is rebound afterwards is
never seen, and reading a tensor's value from Python is an error.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from sgl_eagle3_srt.compat.protocols import StepResult
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.signatures import Argument

_T = TypeVar("_T")
_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_recording: "Graph | None" = None


class HostReadError(RuntimeError):
    def __init__(self, operator: object) -> None:
        super().__init__(f"{operator} reads a tensor on the host, which a graph cannot replay")


class Graph:
    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._program = bytearray()  # kernel calls since the last torch operator
        self._kept: list[object] = []  # owners of the addresses in programs
        self._blocks: set[int] = set()
        self._free_blocks: defaultdict[int, list[Tensor]] = defaultdict(list)  # by bytes

    def record(self, function: Callable[[], _T]) -> _T:
        """Returns the function's result, whose tensors every replay fills anew."""
        global _recording
        _recording = self
        try:
            with _RefuseHostReads(), _RecordOperators(self):
                return function()
        finally:
            _recording = None
            self._end_program()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _add_step(self, step: Callable[[], object]) -> None:
        self._end_program()
        self._steps.append(step)

    def _add_kernel(self, call: bytes, arguments: tuple[Argument, ...]) -> None:
        self._program += call
        tensors = (value for value in arguments if isinstance(value, Tensor))
        self._kept += (tensor for tensor in tensors if _address(tensor) not in self._blocks)

    def _end_program(self) -> None:
        if self._program and (kernels := library()):
            self._steps.append(functools.partial(kernels.run, bytes(self._program)))
            self._program.clear()

    def _allocate(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Reuses the memory of dead results, which keeps all layers in the processor's cache."""
        size = rows * width * dtype.itemsize
        free = self._free_blocks[size]
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
            self._kept.append(block)
            self._blocks.add(_address(block))
            loan: np.ndarray[Any, Any] = block.numpy()  # lives as long as any view of the result
            weakref.finalize(loan, free.append, block)
            return torch.from_numpy(loan).view(dtype).view(rows, width)


def new_output(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    if _recording is None:
        return torch.empty(rows, width, dtype=dtype)
    return _recording._allocate(rows, width, dtype)


def launch(kernel: str, *arguments: Argument) -> None:
    kernels = library()
    assert kernels is not None
    call = kernels.encode(kernel, arguments)
    kernels.run(call)
    if _recording is not None:
        _recording._add_kernel(call, arguments)


def launch_python(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Runs a torch function as one kernel: free to read values, with a fixed shape of result."""
    global _recording
    graph, _recording = _recording, None
    if graph is None:
        return function(*arguments)
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result = function(*arguments)
    finally:
        _recording = graph
    graph._add_step(lambda: result.copy_(function(*arguments)))
    return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _RefuseHostReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            raise HostReadError(func.__name__)
        return func(*args, **(kwargs or {}))


class _RecordOperators(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _depends_on_values(func, args, kwargs):
            raise HostReadError(func)
        # Aliases keep today's shapes, whatever is done to the originals later.
        fixed_args, fixed_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        call = functools.partial(func, *fixed_args, **fixed_kwargs)
        if func.namespace == "c10d":
            # As on CUDA, recording a collective does not run it, so no rank waits for another.
            self._graph._add_step(lambda: call()[-1].wait())
            return args[0], torch._C._distributed_c10d.FakeWork().boxed()
        result = func(*args, **kwargs)
        if step := _replay_step(func, call, result):
            self._graph._add_step(step)
        return result


def _depends_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    if torch.Tag.dynamic_output_shape in func.tags:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in func.tags


def _replay_step(
    func: Any, call: functools.partial[Any], result: StepResult
) -> Callable[[], Any] | None:
    """None for an operator that only makes a view or reserves memory."""
    if torch.Tag.inplace_view in func.tags or "empty" in func.__name__:
        return None
    if func._schema.is_mutable:
        return call
    inputs = {_address(tensor) for tensor in _tensors((call.args, call.keywords))}
    outputs = [tensor.detach() for tensor in _tensors(result)]
    if all(_address(output) in inputs for output in outputs):
        return None
    if isinstance(result, Tensor):
        return lambda: outputs[0].copy_(call())
    return lambda: torch._foreach_copy_(outputs, _tensors(call()))
