"""Heads and targets on their way to and from a server, with which no disk need be shared."""

import contextlib
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint.head import head_files
from sgl_eagle3.checkpoint.source import Folder, reading
from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.servers.connection import AdminClient


def fetch_head(server: AdminClient, folder: Path) -> None:
    """The served head's files."""
    served = _fetch(server, "head", folder)["head_id"]
    if identify(folder).id != served:
        raise UserError(
            f"the server's files no longer hold the head that it served, {sanitized(served)}",
            "try again; if the files were changed, swap them in first",
        )


def fetch_target(server: AdminClient, folder: Path) -> None:
    """Its configs, tokenizer, embedding and lm_head, and none of its layers."""
    _fetch(server, "target", folder)


def deliver(server: AdminClient, head: Path, replaces: str | None = None) -> dict[str, Any]:
    """Sends a head from this machine, and swaps it in. Raises `Refusal`."""
    head = head.resolve()  # once, since a link such as heads/current may move meanwhile
    if not server.replicas_for_admin()[0].get("takes_deliveries"):
        # Several nodes need a folder in common. Any other such server says why it cannot swap.
        return server.act("swap", head=str(head), replaces=replaces)
    source = Folder(head)
    with contextlib.ExitStack() as opened:
        files = {name: opened.enter_context(reading(source, name)) for name in head_files(source)}
        return server.upload("deliver", files, replaces=replaces or "")


def _fetch(server: AdminClient, of: str, folder: Path) -> dict[str, Any]:
    listing = server.list_files(of)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for name in listing["files"]:
            path = folder / Path(name).name  # no server decides where we write
            path.touch(0o600)
            with path.open("wb") as file:
                server.download(of, name, file)
    except OSError as error:
        raise UserError(
            f"cannot write to {sanitized(folder)}: {error.strerror or sanitized(error)}",
            f"choose a folder that you may write to, on a disk with room for the {of}",
        ) from error
    return listing
