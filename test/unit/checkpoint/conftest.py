from pathlib import Path

import pytest

from support.checkpoints import Pair


@pytest.fixture
def pair(tmp_path: Path) -> Pair:
    return Pair.sound(tmp_path)
