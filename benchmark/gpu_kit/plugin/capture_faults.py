"""An SGLang plugin that makes torch itself fail while one of the head's graphs is being captured.

CAPTURE_FAULT=KIND:PHASE  KIND is shape, sync or memory, and PHASE is draft or extend
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

HEAD = "sglang.srt.models.llama_eagle3.LlamaForCausalLMEagle3"
MODES = {"draft": "DECODE", "extend": "DRAFT_EXTEND"}


def multiply_wrong_shapes(logits: torch.Tensor) -> None:
    torch.mm(logits, logits)


def read_on_the_host(logits: torch.Tensor) -> None:
    logits.sum().item()


def fill_the_device(logits: torch.Tensor) -> None:
    # Linux would promise a host's memory block by block, but it refuses this much at once.
    block, held = 1 << (28 if logits.is_cuda else 60), []
    while True:
        held.append(logits.new_empty(block, dtype=torch.uint8))


FAULTS = {"shape": multiply_wrong_shapes, "sync": read_on_the_host, "memory": fill_the_device}


def is_capturing(tensor: torch.Tensor) -> bool:
    if tensor.is_cuda:
        return torch.cuda.is_current_stream_capturing()
    from sgl_eagle3_srt.cpu.kernels import graph

    return graph._recording is not None


def install() -> None:
    if not (wanted := os.environ.get("CAPTURE_FAULT")):
        return
    kind, phase = wanted.split(":")

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output, batch = original(*args, **kwargs), args[3]
        # One request's graph is captured last, so the runner has others to give up.
        is_chosen = batch.forward_mode.name.startswith(MODES[phase]) and batch.batch_size == 1
        if is_chosen and is_capturing(output.next_token_logits):
            FAULTS[kind](output.next_token_logits)
        return output

    HookRegistry.register(f"{HEAD}.forward", forward, HookType.AROUND)
