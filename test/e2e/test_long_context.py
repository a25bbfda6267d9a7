"""A recommended window in real servers, and `probe` finding one."""

import functools
import json
from dataclasses import replace

import pytest

from sgl_eagle3.check import check
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.cli.main import main
from sgl_eagle3.launch.settings import RECOMMENDED_WINDOW
from sgl_eagle3.learn.served import Deployment
from sgl_eagle3.probe import diagnosis, run
from sgl_eagle3.servers.fleet import Fleet
from support import eagle, tiny
from support.eagle import ADMIN, TREE, flags
from support.operating import command, report
from support.triton_interpreter import FLAGS, InterpreterLauncher

pytestmark = pytest.mark.both_versions_when_slow
slow = pytest.mark.slow
WINDOW = 4


def recommending(source, folder, window):
    def config(values):
        return values | {"eagle_config": values["eagle_config"] | {"recommended_window": window}}

    return tiny.edited_copy(source, folder, config)


def seeing(head, window):
    """The same head in plain PyTorch, with this window."""
    twin = object.__new__(type(head))
    vars(twin).update(vars(head), plan=replace(head.plan, draft_window=window))
    return twin


@pytest.mark.parametrize(
    ("more", "env", "window"),
    [
        ((), {}, WINDOW),
        pytest.param(("--speculative-draft-window-size", 11), {}, 12, marks=slow),
        pytest.param((), {RECOMMENDED_WINDOW: "0"}, None, marks=slow),
    ],
)
def test_drafts_and_learning_follow_the_served_window(
    launch, target, head, tmp_path, more, env, window
):
    served = recommending(head.folder, tmp_path / "head", WINDOW)
    more = (*more, *ADMIN, "--eagle3-record", tmp_path / "record")
    with launch(*flags(target, served, graphs=eagle.EAGER), *more, env=env) as server:
        eagle.assert_drafts_as(seeing(head, window), server)
        assert eagle.codes(server) == []
        deployment = Deployment.of(Fleet([server.url], ADMIN[1]).look())
        assert deployment.fetch(tmp_path).plan.window == window


@slow
def test_a_swap_keeps_the_window_and_says_so(launch, target, head, tmp_path):
    first, second = (recommending(head.folder, tmp_path / str(n), n) for n in (WINDOW, 64))
    with launch(*flags(target, first), *ADMIN) as server:
        assert "window-unused" in json.dumps(report("swap", server, second))
        assert command("swap", server, head.folder).status == 0
        eagle.assert_drafts_as(seeing(head, WINDOW), server)


@slow
def test_a_tree_with_lookup_and_the_governor_stays_lossless(launch, target, head, tmp_path):
    served = recommending(head.folder, tmp_path / "head", WINDOW)
    more = (*eagle.LOOKUP, *eagle.GOVERNOR)
    with launch(*flags(target, served, TREE), *more, env=eagle.SWITCHING) as server:
        eagle.assert_lossless(server, target)
        assert eagle.status(server)["plan"]["draft_window"] == WINDOW


@slow
def test_stock_sglang_serves_the_head_without_it(launch, target, head, tmp_path):
    served = recommending(head.folder, tmp_path / "head", WINDOW)
    with launch(*flags(target, served), env={"SGL_EAGLE3": "0"}) as server:
        eagle.assert_drafts_as(head, server)


@slow
def test_triton_drafts_a_tree_with_it_beside_a_windowed_target(tmp_path):
    small = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    target = tiny.Target(tmp_path / "target", "gpt_oss", **small)
    sizes = {"target_layers": 4, "taps": (1, 2, 3), "heads": 2, "kv_heads": 1}
    head = tiny.TrainedHead(tmp_path / "head", target, recommended_window=WINDOW, **sizes)
    with (
        InterpreterLauncher(tmp_path / "logs") as launch,
        launch(*flags(target, head, (2, 2, 4), eagle.EAGER), *FLAGS) as server,
    ):
        answers = eagle.assert_lossless(server, target, tiny.prompts(12), [12])
        status = eagle.status(server)
    assert (status["plan"]["draft_window"], status["findings"]) == (WINDOW, [])
    assert eagle.accept_length(answers) > 1.1


@slow
def test_both_engines_measure_the_same_long_chat(launch, head, tmp_path, capsys, monkeypatch):
    for name in ("recorded_texts", "long_chat"):
        monkeypatch.setattr(run, name, functools.partial(getattr(run, name), spawn=launch.fork))
    # The tiny head never saw a chat, and on these its acceptance lies right at the threshold.
    monkeypatch.setattr(diagnosis, "WEAK", diagnosis.WEAK / 2)
    target = tiny.Target(tmp_path / "target", max_position_embeddings=2048)
    (tmp_path / "prompts.txt").write_text("\n".join("abcdefgh"))

    def long_context(*more):
        words = [target.folder, head.folder, "--prompts", tmp_path / "prompts.txt", "--json", *more]
        assert main(["probe", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)["long_context"]

    expected, found = long_context(), long_context(*eagle.EAGER)
    assert found["tokens"] == expected["tokens"] > 2000
    lengths = "accept_length_by_window"
    assert found[lengths] == pytest.approx(expected[lengths], rel=0.01)
    assert long_context(*eagle.EAGER, "--max-total-tokens", 1500)["skipped"]


@slow
def test_probe_finds_a_window_for_the_bundled_head(tmp_path, capsys):
    bare, target = recommending(HEAD, tmp_path / "bare", None), str(local_folder(TARGET))
    assert main(["probe", target, str(bare), "--json", "--out", str(tmp_path / "out")]) == 0
    found = json.loads(capsys.readouterr().out)
    [change] = found["changes"]
    assert change["setting"] == "recommended_window" and change["gain"] > 0.1
    assert found["accept_length"]["best"] == found["accept_length"]["declared"]
    assert check(target, str(tmp_path / "out")).plan.window == change["best"] <= 1024
