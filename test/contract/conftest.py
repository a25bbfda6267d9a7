import contextlib

import pytest

from support.fake_gpus import FakeGpuHost


@pytest.fixture(scope="module")
def host():
    with contextlib.closing(FakeGpuHost()) as fake:
        yield fake
