"""Which head this is: a hash of its tensors, where it lies, and where it says it came from."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint.config import Config
from sgl_eagle3.checkpoint.names import canonical_names
from sgl_eagle3.checkpoint.source import CONFIG, Folder, read_json
from sgl_eagle3.checkpoint.weights import read_chunks, read_index

_ID_LENGTH = 12


@dataclass(frozen=True)
class HeadIdentity:
    """All None for weights that no folder is known to hold."""

    id: str | None = None
    path: str | None = None
    provenance: dict[str, Any] | None = None  # as `learn` wrote it

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def identify(folder: Path, read: Mapping[str, memoryview] | None = None) -> HeadIdentity:
    """`read` holds, by stored name, the tensors that the caller has in memory already."""
    source, digest = Folder(folder.resolve()), hashlib.sha256()
    stored, read = read_index(source), read or {}
    for name, stored_name in sorted(canonical_names(stored).items()):
        digest.update(ascii((name, stored[stored_name].shape)).encode())
        is_read = stored_name in read
        for chunk in [read[stored_name]] if is_read else read_chunks(source, stored[stored_name]):
            digest.update(chunk)
    # Under --download-dir, SGLang keeps the config apart from the weights.
    config = read_json(source, CONFIG) if source.has(CONFIG) else Config({}, CONFIG)
    provenance = config.section("eagle_config").section("provenance").values
    return HeadIdentity(digest.hexdigest()[:_ID_LENGTH], str(folder.resolve()), provenance or None)
