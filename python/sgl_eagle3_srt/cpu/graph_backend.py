"""SGLang's graph backend interface over kernels/graph.py, and graphs for the target."""

import bisect
import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec
import numpy as np
import torch
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Replace, theirs
from sgl_eagle3_srt.cpu.kernels.graph import Graph, HostReadError

_PARTS = "srt.model_executor.model_runner_components"

logger = logging.getLogger(__name__)

Array: TypeAlias = np.ndarray[Any, Any]


def as_array(tensor: torch.Tensor) -> Array:
    """The same memory. NumPy has no bfloat16, and moves its bits as integers."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class CpuGraphBackend(theirs(versions.GRAPH_BACKEND)):  # type: ignore[misc]
    def __init__(self, runner: Any, *, enable_memory_saver: bool = False) -> None:
        self.graphs: dict[Any, tuple[Graph, Any]] = {}

    def capture_session(self, stream: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def capture_one(
        self,
        shape_key: object,
        forward_fn: Callable[[], Any],
        capture_inputs: object = None,
        post_warmup_hook: Callable[[], None] | None = None,
    ) -> None:
        forward_fn()  # lazy set-up, such as packing weights, must stay out of the graph
        if post_warmup_hook is not None:
            post_warmup_hook()
        graph = Graph()
        self.graphs[shape_key] = graph, graph.record(forward_fn)

    def can_run(self, forward_batch: object, shape_key: object) -> bool:
        return shape_key in self.graphs

    def replay_session(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def replay(self, shape_key: object, static_forward_batch: object, **_: Any) -> Any:
        graph, output = self.graphs[shape_key]
        graph.replay()
        return output

    def cleanup(self) -> None:
        self.graphs.clear()


class RunnerGraphs:
    """Replays a runner's graphs from NumPy arrays, without the runner's own replay code."""

    @staticmethod
    def can_replay(runner: Any) -> bool:
        """Choosing among several graphs of one size is the runner's job."""
        backend = getattr(runner, "backend", None)
        if not isinstance(backend, CpuGraphBackend):
            return False
        return 0 < len(backend.graphs) == len({key.size for key in backend.graphs})

    def __init__(self, runner: Any) -> None:
        graphs = {key.size: graph for key, graph in runner.backend.graphs.items()}
        self._sizes, self._graphs = sorted(graphs), graphs
        self._buffer = functools.cache(lambda name: as_array(getattr(runner.buffers, name)))
        self.most_requests = self._sizes[-1]

    def replay(self, **inputs: Array) -> Any:
        """Pads as SGLang does. The result has rows for the padding too."""
        requests = len(inputs["seq_lens"])
        size = self._sizes[bisect.bisect_left(self._sizes, requests)]
        for name, values in inputs.items():
            buffer, used = self._buffer(name), len(values)
            buffer[:used] = values
            if size > requests:
                buffer[used : used // requests * size] = name == "seq_lens"
        graph, output = self._graphs[size]
        graph.replay()
        return output

    def replay_ragged(self, starts: Array, verify_lens: Array, **inputs: Array) -> Any:
        """The graph's spare requests get no tokens, so nothing is padded."""
        tokens = len(inputs["input_ids"])
        starts[1 : 1 + len(verify_lens)] = verify_lens.cumsum()
        starts[1 + len(verify_lens) : 1 + tokens] = tokens
        for name, values in inputs.items():
            self._buffer(name)[: len(values)] = values
        graph, output = self._graphs[tokens]
        graph.replay()
        return output


class TargetGraphRunner(DecodeCudaGraphRunner):
    def _record_in_graph_metadata_prep_done(self) -> None:
        """A CPU has no streams to signal."""


@Around(f"{_PARTS}.cuda_graph_setup.capture_decode_graph", "model_runner")
def capture_target(original: Callable[..., Any], *, model_runner: Any, **options: Any) -> Any:
    """SGLang gives a CPU target graphs only through torch.compile."""
    capture = original(model_runner=model_runner, **options)
    disabled = check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED)
    if capture.runner is not None or disabled or not model_runner.is_generation:
        return capture
    try:
        return msgspec.structs.replace(capture, runner=TargetGraphRunner(model_runner))
    except Exception as error:
        if not isinstance(error.__context__, HostReadError):
            raise
        logger.warning("sgl-eagle3: this model runs without graphs: %s", error.__context__)
        return capture


@Replace("srt.model_executor.runner.base_cuda_graph_runner.freeze_gc")
def leave_gc_alone(*_: object, **__: object) -> contextlib.nullcontext[None]:
    """A collection cannot harm these graphs, and SGLang's two for each runner take a second."""
    return contextlib.nullcontext()


@Replace(versions.CURRENT_STREAM)
def current_stream() -> object:
    """SGLang asks torch's default device, which in a CUDA build is CUDA even without a GPU."""
    return torch.cpu.current_stream()


@Replace("srt.model_executor.forward_batch_info.ForwardMode.is_cpu_graph")
def runs_in_graph(mode: Any) -> bool:
    """Verification too, as on CUDA."""
    return bool(mode.is_cuda_graph())
