"""SGLang runs 48 requests at once when it speculates. With the governor, more do."""

import re

import pytest

from sgl_eagle3.cli.main import main
from support import eagle, tiny


@pytest.mark.slow
@pytest.mark.both_versions
@pytest.mark.parametrize(("more", "at_once"), [(eagle.GOVERNOR, 64), ((), 48)])
def test_only_a_server_without_the_governor_is_held(launch, target, head, capsys, more, at_once):
    words = (*eagle.flags(target, head), *eagle.LOOKUP, *more, "--decode-log-interval", 1)
    with launch(*words, env=eagle.SWITCHING) as server:
        eagle.assert_lossless(server, target, tiny.prompts(*[4] * 64), [36] * 64)
        batches = re.findall(r"Decode batch.*#running-req: (\d+)", server.log)
        assert max(map(int, batches)) == at_once
        capsys.readouterr()
        assert main(["status", server.url]) == 0
        assert ("--max-running-requests 48" in capsys.readouterr().out) == (at_once == 48)
