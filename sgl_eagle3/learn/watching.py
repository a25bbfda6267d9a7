"""One round of learning, or under --watch another whenever enough new traffic has come."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from sgl_eagle3.check.findings import Refusal
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.learn.heads import HeadFolder, open_head_folder
from sgl_eagle3.learn.outcome import Outcome
from sgl_eagle3.learn.round import Round, Say
from sgl_eagle3.learn.settings import Settings
from sgl_eagle3.learn.texts import FEWEST_PROMPTS
from sgl_eagle3.servers.admin import AdminClient, Unreachable

_POLL_SECONDS = 2
_NEW_SHARE = 0.25  # of the recording; less would teach little


def learn_rounds(
    server: AdminClient, settings: Settings, say: Say, watch: bool
) -> Iterator[Outcome]:
    _require_device(settings.device)
    torch.set_flush_denormal(True)  # tiny probabilities otherwise slow a CPU down many times
    with open_head_folder(settings.out) as heads:
        while True:
            seen, wanted = _written(server, heads), FEWEST_PROMPTS
            try:
                yield (outcome := Round(server, settings, heads, say).run())
                wanted = outcome.more_prompts or max(wanted, int(_NEW_SHARE * outcome.prompts))
                wanted = min(wanted, max(FEWEST_PROMPTS, outcome.prompts))
            except (Refusal, Unreachable) as error:  # a restart, or someone else's swap
                if not watch:
                    raise
                say(f"this round is lost:\n{error}")
            if not watch:
                return
            say(f"waiting for {wanted:,} more requests")
            _wait_for_traffic(server, heads, seen, wanted)


def _wait_for_traffic(server: AdminClient, heads: HeadFolder, seen: int, wanted: int) -> None:
    while True:
        with contextlib.suppress(Unreachable):
            written = _written(server, heads)
            seen = seen if written >= seen else 0  # the server has restarted
            if written - seen >= wanted:
                return
        time.sleep(_POLL_SECONDS)


def _written(server: AdminClient, heads: HeadFolder) -> int:
    """The requests that the server has recorded. Also lets the link follow a swap or a rollback."""
    replicas = server.replicas_for_admin()
    if (path := replicas[0].get("head", {}).get("path")) and Path(path).is_dir():
        heads.mark_as_served(Path(path))
    return sum(each.get("recording", {}).get("written", 0) for each in replicas)


def _require_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = f"cannot train on the device {shown(name)}: {shown(error)}"
        raise UserError(cause, "give --device cpu, or a GPU with room, as cuda:N") from None
