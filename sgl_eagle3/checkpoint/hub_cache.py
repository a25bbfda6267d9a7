"""Looks into the Hub client's cache, without the network and without writing to it."""

from pathlib import Path


def cached_snapshot(
    name: str, revision: str | None = None, cache_dir: str | None = None, kind: str = "model"
) -> Path | None:
    """The folder with whichever files of this revision have been downloaded."""
    from huggingface_hub import constants

    root = Path(cache_dir or constants.HF_HUB_CACHE, "--".join([f"{kind}s", *name.split("/")]))
    commit = revision or "main"
    if (ref := root / "refs" / commit).is_file():
        commit = ref.read_text().strip()
    snapshot = root / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None
