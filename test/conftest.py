import contextlib
import os
from pathlib import Path

import pytest

from sgl_eagle3.servers import fork_server
from sgl_eagle3.servers.server import spawn_sglang
from support.fake_engine import FakeEngine
from support.servers import Launcher

SABOTEUR = Path(__file__).parent / "support" / "saboteur"


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """`with launch(*flags) as server:` gives a real SGLang server; see support/servers.py."""
    # Tiny models gain nothing from threads, and several servers may be up at once.
    path = filter(None, [os.environ.get("PYTHONPATH"), str(SABOTEUR)])
    env = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(path)}
    # Most tests count what the head alone drafts. The flags turn these on again.
    env |= {"SGL_EAGLE3_LOOKUP": "off", "SGL_EAGLE3_GOVERNOR": "off"}
    with Launcher(tmp_path_factory.mktemp("logs"), env=env) as launcher:
        yield launcher


@pytest.fixture
def fake_engine(tmp_path, monkeypatch):
    """Makes `python -m sglang.launch_server` start support/fake_sglang.py instead."""
    monkeypatch.setattr(fork_server, "quickest_spawn", lambda: contextlib.nullcontext(spawn_sglang))
    return FakeEngine(tmp_path, monkeypatch)
