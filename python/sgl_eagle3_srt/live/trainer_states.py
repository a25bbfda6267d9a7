"""Makes a plain server hand its hidden states to the trainer that started it."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.aux_hidden_states import pack_aux_hidden_states
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sgl_eagle3.errors import UserError
from sgl_eagle3.teacher.recording import HiddenStateRecording
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.launch.check import choose_plain_backends
from sgl_eagle3_srt.models.aux_hidden_states import enable_aux_hidden_states


def prepare_launch(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    try:
        recording = HiddenStateRecording.requested()
    except UserError as error:
        flags.stop(server_args, error)
    if recording:
        threading.Thread(target=_end_with_trainer, args=(recording,), daemon=True).start()
        choose_plain_backends(server_args)


def _end_with_trainer(recording: HiddenStateRecording) -> None:
    """A killed trainer would leave this server holding the devices that its next run needs."""
    recording.wait_until_abandoned()
    recording.discard()
    os.killpg(os.getpid(), signal.SIGKILL)


def start(original: Callable[..., None], *, model: Any, **choice: Any) -> None:
    recording = HiddenStateRecording.requested()
    if recording is None:
        original(model=model, **choice)
        return
    if get_parallel().tp_group.rank_in_group == 0:  # every rank has whole hidden states
        for part in model.modules():  # a vision model may use its text model's
            if isinstance(part, LogitsProcessor):
                part.register_forward_pre_hook(lambda _, inputs: _write(recording, *inputs))
    enable_aux_hidden_states(original, model, recording.taps, choice)


def _write(
    recording: HiddenStateRecording,
    _tokens: Tensor,
    final: Tensor,
    _lm_head: object,
    batch: Any,
    *aux: Any,
) -> None:
    if not batch.forward_mode.is_extend():
        return
    parts = [pack_aux_hidden_states(aux[0]), final] if recording.taps else [final]
    lengths = list(batch.extend_seq_lens_cpu)
    states = torch.cat(parts, -1)[: sum(lengths)].split(lengths)
    for stretch in zip(batch.rids, batch.extend_prefix_lens_cpu, states, strict=True):
        recording.put(*stretch)
