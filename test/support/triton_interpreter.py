"""Servers that run SGLang's real Triton kernels on the CPU. The fork server imports this too."""

import os

from sgl_eagle3.servers.fork_server import SGLANG_MODULES, ForkServer
from support.quick_interpreter import skip_bookkeeping
from support.servers import Launcher

FLAGS = (
    *("--attention-backend", "triton", "--triton-attention-num-kv-splits", 1),
    "--skip-server-warmup",  # it would take longer than the test
)


class InterpreterLauncher(Launcher):
    def __init__(self, log_folder):
        env = {
            "TRITON_INTERPRET": "1",
            "OMP_NUM_THREADS": "1",
            "SGL_EAGLE3_LOOKUP": "off",
            "SGL_EAGLE3_GOVERNOR": "off",
        }
        super().__init__(log_folder, env)
        self._fork_server = ForkServer(self._env, preload=(*SGLANG_MODULES, __name__))


def _record_kernels():
    """A CPU graph then replays a kernel as CUDA's would: with the arguments that it captured."""
    import torch
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def launch(*args, **kwargs):
        def kernel():
            run(*args, **kwargs)
            return torch.empty(0)

        # Late, because importing the CPU platform's modules would fix them for every launch.
        from sgl_eagle3_srt.cpu.kernels.graph import launch_python

        launch_python(kernel)

    InterpretedFunction.run = launch


if os.environ.get("TRITON_INTERPRET"):
    from sglang.srt import batch_invariant_ops

    skip_bookkeeping()
    _record_kernels()
    # Deterministic inference swaps in GPU matrix products. Its attention kernel is what we want.
    batch_invariant_ops.enable_batch_invariant_mode = lambda: None
