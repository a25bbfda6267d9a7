import contextlib

import pytest

from support import sglang_gates
from support.fake_gpus import FakeGpuHost


@pytest.fixture(scope="session")
def host():
    """Shared by the files, since it takes an import of SGLang. Each job runs in a fresh fork."""
    with contextlib.closing(FakeGpuHost()) as fake:
        yield fake


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="session")
def resolve(host, root):
    """Maps each case to its outcome."""

    def resolve(cases, *, plugin, broken=None):
        outcomes = {}
        for gpus in {case.gpus for case in cases}:
            batch = [case for case in dict.fromkeys(cases) if case.gpus == gpus]
            commands = [case.command(root) for case in batch]
            found = host.run(gpus, sglang_gates.outcomes, commands, broken, plugin=plugin)
            outcomes.update(zip(batch, found, strict=True))
        return {case: outcomes[case] for case in cases}

    return resolve
