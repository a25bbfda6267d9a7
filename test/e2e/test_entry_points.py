"""`sglang serve` and `sglang.Engine`, in ordinary processes. test_real_model.py has the third."""

import collections
import json
import sys
from pathlib import Path

import pytest

from sgl_eagle3.servers.server import kill_group, spawn_group, start_server, wait_until_ready
from support import eagle, tiny

pytestmark = [pytest.mark.slow, pytest.mark.both_versions]

ONE_THREAD = {"OMP_NUM_THREADS": "1", "SGL_EAGLE3_GOVERNOR": "off", "SGL_EAGLE3_LOOKUP": "off"}
ENGINE = """
import json, sys
import sglang

if __name__ == "__main__":
    target, head, prompt, out = sys.argv[1:]
    engine = sglang.Engine(
        model_path=target, speculative_algorithm="EAGLE3", speculative_draft_model_path=head,
        max_total_tokens=1024, cuda_graph_bs_decode=[1],
        speculative_num_steps=3, speculative_eagle_topk=1, speculative_num_draft_tokens=4,
    )
    answer = engine.generate(
        input_ids=json.loads(prompt), return_logprob=True,
        sampling_params={"temperature": 0, "max_new_tokens": 30},
    )
    status = engine.get_server_info()["internal_states"][0]["eagle3"]
    with open(out, "w") as file:
        json.dump([answer, status], file)
    engine.shutdown()
"""


def test_sglang_serve(target, head, tmp_path):
    def spawn(flags, env, log):
        return spawn_group([Path(sys.executable).with_name("sglang"), "serve", *flags], env, log)

    flags = [*map(str, eagle.flags(target, head)), "--eagle3-lookup", "off"]
    overruled = ONE_THREAD | {"SGL_EAGLE3_LOOKUP": "on"}
    with start_server("serve", flags, tmp_path / "log", overruled, spawn) as server:
        wait_until_ready(server, timeout=600)
        eagle.assert_drafts_as(head, server)
        assert (eagle.status(server)["mode"], eagle.status(server)["lookup"]) == ("graph", False)


def test_sglang_engine(target, head, tmp_path):
    [prompt], script, out = tiny.prompts(9), tmp_path / "script.py", tmp_path / "out.json"
    script.write_text(ENGINE)
    command = [sys.executable, script, target.folder, head.folder, str(prompt), out]
    process = spawn_group(command, ONE_THREAD, tmp_path / "log")
    try:
        process.wait(600)
    finally:
        kill_group(process.pid)
    assert out.exists(), (tmp_path / "log").read_text()
    answer, status = json.loads(out.read_text())
    eagle.assert_is_targets(target, prompt, answer)
    predicted = collections.Counter(head.chain_rounds(prompt, answer["output_ids"], steps=3))
    assert status["mode"] == "graph" and max(predicted) > 1
    assert predicted <= collections.Counter(
        eagle.histogram(answer)
    )  # it leaves out the last rounds
