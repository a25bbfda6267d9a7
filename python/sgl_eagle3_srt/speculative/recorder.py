"""Makes a plain server hand its hidden states to the trainer that started it."""

import os
import shutil
import signal
import threading
from typing import Any

import torch
from sglang.srt.layers.aux_hidden_states import pack_aux_hidden_states
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sgl_eagle3.teacher.capture import Capture


def record(model: Any, capture: Capture) -> None:
    """Every rank has whole hidden states, so the first writes them."""

    def write(_: object, inputs: tuple[Any, ...]) -> None:
        _tokens, final, _lm_head, batch, *taps = inputs
        if not batch.forward_mode.is_extend():
            return
        parts: list[Tensor] = [pack_aux_hidden_states(taps[0]), final] if capture.taps else [final]
        lengths = list(batch.extend_seq_lens_cpu)
        states = torch.cat(parts, -1)[: sum(lengths)].split(lengths)
        for stretch in zip(batch.rids, batch.extend_prefix_lens_cpu, states, strict=True):
            capture.put(*stretch)

    if get_parallel().tp_group.rank_in_group == 0:
        model.logits_processor.register_forward_pre_hook(write)


def end_with_trainer(capture: Capture) -> None:
    """A killed trainer would leave this server holding the devices that its next run needs."""

    def watch() -> None:
        capture.wait_until_abandoned()
        shutil.rmtree(capture.folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
