"""Makes a plain server fit for the trainer that started it: its taps, its routes, and its end."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from sgl_eagle3.errors import UserError
from sgl_eagle3.teacher.trainer import Trainer, is_alive
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.status import Status, attach
from sgl_eagle3_srt.compat.hooks import Around, Resolution
from sgl_eagle3_srt.launch.check import choose_plain_backends
from sgl_eagle3_srt.models.aux_hidden_states import enable_aux_hidden_states

_PARTS = "srt.model_executor.model_runner_components"
_POLL_SECONDS = 0.5


@Resolution("srt.arg_groups.serving_hook.handle_missing_default_values")
def prepare_launch(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    try:
        trainer = Trainer.of_this_server()
    except UserError as error:
        flags.stop(server_args, error)
    if trainer:
        threading.Thread(target=_end_with, args=(trainer,), daemon=True).start()
        choose_plain_backends(server_args)
        attach(server_args, Status(None, [], stops_on_fault=False, plain=True))


def _end_with(trainer: Trainer) -> None:
    """A killed trainer would leave this server holding the devices that its next run needs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(trainer.pid)
        while is_alive(process):
            time.sleep(_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


@Around(
    f"{_PARTS}.attention_backend_setup.configure_aux_hidden_state_capture",
    "model eagle_use_aux_hidden_state eagle_aux_hidden_state_layer_ids",
)
def tap_layers(original: Callable[..., None], *, model: Any, **choice: Any) -> None:
    if trainer := Trainer.of_this_server():
        enable_aux_hidden_states(original, model, trainer.taps, choice)
    else:
        original(model=model, **choice)
