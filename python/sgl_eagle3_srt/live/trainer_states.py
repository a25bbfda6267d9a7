"""Makes a plain server hand its hidden states to the trainer that started it.

They go by files, which take far fewer copies than the way to the route in hidden_states.py.
"""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from sgl_eagle3.errors import UserError
from sgl_eagle3.teacher.recording import HiddenStateRecording
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.compat.hooks import Around, Resolution
from sgl_eagle3_srt.launch.check import choose_plain_backends
from sgl_eagle3_srt.models.aux_hidden_states import (
    enable_aux_hidden_states,
    logits_processors,
    states_among,
)

_PARTS = "srt.model_executor.model_runner_components"


@Resolution("srt.arg_groups.serving_hook.handle_missing_default_values")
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


@Around(
    f"{_PARTS}.attention_backend_setup.configure_aux_hidden_state_capture",
    "model eagle_use_aux_hidden_state eagle_aux_hidden_state_layer_ids",
)
def start(original: Callable[..., None], *, model: Any, **choice: Any) -> None:
    recording = HiddenStateRecording.requested()
    if recording is None:
        original(model=model, **choice)
        return
    if get_parallel().tp_group.rank_in_group == 0:  # every rank has whole hidden states
        for part in logits_processors(model):
            part.register_forward_pre_hook(lambda _, inputs: _write(recording, inputs))
    enable_aux_hidden_states(original, model, recording.taps, choice)


def _write(recording: HiddenStateRecording, inputs: tuple[Any, ...]) -> None:
    _, _, _, batch, *_ = inputs
    if not batch.forward_mode.is_extend():
        return
    lengths = list(batch.extend_seq_lens_cpu)
    states = torch.cat(states_among(inputs), -1)[: sum(lengths)].split(lengths)
    for stretch in zip(batch.rids, batch.extend_prefix_lens_cpu, states, strict=True):
        recording.put(*stretch)
