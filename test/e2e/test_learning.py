"""--eagle3-record and `sgl-eagle3 learn`, on a real server."""

import contextlib
import itertools
import json
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from time import sleep

import pytest
import torch

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.cli.main import main
from sgl_eagle3.servers.connection import AdminClient, Overloaded
from sgl_eagle3.train.fit import fit
from sgl_eagle3.train.settings import Recipe
from support import eagle, tiny
from support.eagle import ADMIN, flags
from support.operating import answer, command, read_newest_first, report, until
from support.trainer import Trainer, tensors_of

slow = pytest.mark.slow
HEAD_ALONE = ("--eagle3-lookup", "off", "--eagle3-governor", "off")


@pytest.fixture(scope="module")
def weak(head_of):
    return head_of("llama", updates=15)


@pytest.fixture(autouse=True)
def keep_this_process_as_it_is(monkeypatch):
    monkeypatch.setattr("os.nice", lambda _: 0)
    monkeypatch.setattr("sgl_eagle3.servers.rollout.IDLE_SECONDS", 0)
    yield
    torch.set_flush_denormal(False)


def send(server, count, seed, temperature=0, system=()):
    prompts = torch.randint(200, (count, 6), generator=torch.Generator().manual_seed(seed))
    answers = answer(server, [[*system, *each] for each in prompts.tolist()], 24, temperature)
    until(lambda: len({*map(recording(server).get, ("finished", "written"))}) == 1)
    return answers


def recording(server):
    return eagle.status(server)["recording"]


@contextlib.contextmanager
def learning(server, out, *more):
    """A round ends with its passes, long before its time, even on a busy machine."""
    words = ["learn", server.url, "--out", out, "--api-key", ADMIN[1], "--minutes", "5", *more]
    process = subprocess.Popen(
        [sys.executable, "-m", "sgl_eagle3", *words], stdout=subprocess.PIPE, text=True
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.both_versions_when_slow
@pytest.mark.parametrize("temperature", [0, pytest.param(0.7, marks=slow)])
def test_the_head_learns_from_its_traffic(launch, target, weak, tmp_path, temperature):
    record, out, parent = tmp_path / "record", tmp_path / "heads", identify(weak.folder)
    learn = ("--out", out)
    with launch(*flags(target, weak), *ADMIN, "--eagle3-record", record) as server:
        first = send(server, 30, seed=0, temperature=temperature)
        kept = read_newest_first(record, recording(server)["target"])
        assert {tuple(each["output_ids"]) for each in first} <= {tuple(e.answer) for e in kept}
        modes = {stat.S_IMODE(path.stat().st_mode) for path in (record, *record.iterdir())}
        assert modes == {0o700, 0o600}
        early = report("learn", server, *learn)
        assert early["result"] == "too-little-data" and early["more_prompts"] >= 69

        send(server, 270, seed=1, temperature=temperature)
        before = eagle.status(server)
        learned = report("learn", server, *learn)
        after = eagle.status(server)
        assert (after["rounds"], after["recording"]) == (before["rounds"], before["recording"])
        assert learned["result"] == "swapped" and learned["traffic"]["interval"][0] > 0.01
        assert learned["head"] == identify(out / "head-0001").to_json()
        assert after["head"]["id"] == learned["head"]["id"]
        assert learned["trial"] == "running" and identify(out / "current").id == parent.id
        private = (out, out / "head-0001", *(out / "head-0001").iterdir())
        assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o700, 0o600}
        provenance = after["head"]["provenance"]
        assert provenance["parent"] == parent.id and 200 < provenance["data"]["requests"] < 300
        assert provenance["score"]["traffic"] == learned["traffic"]

        # What it measured offline is what the server accepts, on prompts that it has never seen.
        live = eagle.accept_length(send(server, 100, seed=2, temperature=temperature))
        assert live == pytest.approx(learned["traffic"]["new"], rel=0.15)
        assert live > 1.1 * eagle.accept_length(first)

        # Any later run moves the link, even one that is refused.
        until(lambda: not eagle.status(server)["on_trial"], lambda: send(server, 50, seed=3))
        shutil.rmtree(record)
        assert command("learn", server, *learn).status == 1
        assert identify(out / "current").to_json() == learned["head"]
        assert command("swap", server, "--rollback").status == 0
        assert command("learn", server, *learn).status == 1
        assert identify(out / "current").id == parent.id
    assert {path.name for path in out.glob("[!.]*")} == {"current", "head-0000", "head-0001"}
    assert not list(out.glob(".partial-*"))


@slow
def test_a_blank_head_grows_behind_a_shared_prompt_with_nothing_on_disk(launch, target, tmp_path):
    blank, out, system = tmp_path / "blank", tmp_path / "heads", tiny.prompts(100)[0]
    assert main(["init", str(target.folder), "--out", str(blank), "--window", "32"]) == 0
    learn = ("--out", out, "--disk-gib", 0)
    with launch(*flags(target, blank), *ADMIN, *HEAD_ALONE, "--eagle3-record", "memory") as server:
        send(server, 200, seed=0, system=system)
        dry = report("learn", server, *learn, "--dry-run")
        assert dry["result"] == "would-swap" and eagle.status(server)["swaps"] == {}
        assert identify(Path(dry["folder"])).provenance["from_blank"]

        first = report("learn", server, *learn)
        assert first["result"] == "swapped" and first["traffic"]["old"] < 1.1
        live = eagle.accept_length(send(server, 100, seed=1, system=system))
        assert live == pytest.approx(first["traffic"]["new"], rel=0.1) and live > 1.3

        send(server, 300, seed=2)  # of another kind, so that there is more to learn
        second = report("learn", server, *learn)
        assert second["result"] == "swapped", second
        early, late = second["head"]["provenance"]["history"]
        assert 150 < early["requests"] < 200 and 450 < late["requests"] < 600
        eagle.assert_lossless(server, target)


@slow
def test_a_round_that_harms_the_head_swaps_nothing(launch, target, head, tmp_path, monkeypatch):
    monkeypatch.setattr(Recipe, "for_traffic", lambda recipe, _: replace(recipe, learning_rate=30))
    with launch(*flags(target, head), *ADMIN, "--eagle3-record", tmp_path / "record") as server:
        send(server, 150, seed=0)
        hurried = command("learn", server, "--out", tmp_path / "heads", "--minutes", 0.001)
        assert hurried.status == 1 and "Too little time" in hurried.out
        outcome = report("learn", server, "--out", tmp_path / "heads")
        assert outcome["traffic"]["interval"][1] < 0
        assert outcome["result"] == "kept" and eagle.status(server)["swaps"] == {}
    assert identify(tmp_path / "heads" / "current").id == identify(head.folder).id


@slow
def test_a_killed_run_changes_nothing_and_a_watching_one_goes_on(launch, target, weak, tmp_path):
    out = tmp_path / "heads"
    with launch(*flags(target, weak), *ADMIN, "--eagle3-record", tmp_path / "record") as server:
        send(server, 200, seed=0)
        before = eagle.status(server)
        for stage in ("reading", "learning"):
            with learning(server, out) as process:
                assert any(line.startswith(stage) for line in process.stdout)
                assert "another `learn`" in command("learn", server, "--out", out).err
                process.send_signal(signal.SIGKILL)
            after = eagle.status(server)
            assert after | {"held_at": None} == before | {"held_at": None}  # which times out
        eagle.assert_lossless(server, target)

        with learning(server, out, "--watch", "--json") as process:
            first = json.loads(process.stdout.readline())
            send(server, 400, seed=1)
            second = json.loads(process.stdout.readline())
            until(
                lambda: identify(out / "current").to_json() == second["head"],
                lambda: send(server, 20, seed=2) if eagle.status(server)["on_trial"] else sleep(1),
                seconds=300,
            )
    assert first["result"] == "swapped" and second["prompts"] > first["prompts"]
    with launch(*flags(target, out / "current")) as restarted:
        assert eagle.status(restarted)["head"] == second["head"]


@slow
def test_a_short_queue_a_trial_under_load_and_an_updated_target(
    launch, target, weak, tmp_path, monkeypatch
):
    monkeypatch.setattr("sgl_eagle3.servers.rollout.IDLE_SECONDS", 60)
    out, more = tmp_path / "heads", ("--eagle3-record", tmp_path / "record")
    with launch(*flags(target, weak), *ADMIN, *more, "--max-queued-requests", 8) as server:
        for seed in range(30):
            send(server, 8, seed)
        with pytest.raises(Overloaded):
            AdminClient(server.url, ADMIN[1]).hidden_states([[5] * 30] * 60, [0] * 60)
        with learning(server, out, "--json") as process:
            until(lambda: eagle.status(server)["on_trial"], seconds=300)
            seeds = itertools.count(100)
            until(lambda: process.poll() is not None, lambda: send(server, 8, next(seeds)), 120)
            learned = json.load(process.stdout)
        assert (learned["result"], learned["trial"]) == ("swapped", "passed")
        assert identify(out / "current").to_json() == learned["head"]

        def update_meanwhile(*args, **options):
            assert Trainer(server).by_disk(target)["success"]
            return fit(*args, **options)

        monkeypatch.setattr("sgl_eagle3.learn.run.fit", update_meanwhile)
        assert command("swap", server, "--rollback").status == 0
        assert "updated during this run" in command("learn", server, "--out", out).err
        assert Trainer(server).by_tensor({"lm_head.weight": -tensors_of(target)["lm_head.weight"]})
        assert "no longer hold the served lm_head" in command("learn", server, "--out", out).err


@slow
def test_a_recording_that_fails_costs_no_reply(launch, target, head, tmp_path):
    record = tmp_path / "record"
    env = {"SGL_EAGLE3_RECORD": str(record)}
    with launch(*flags(target, head), "--skip-server-warmup", env=env) as server:
        record.rename(tmp_path / "moved")
        record.touch()
        until(lambda: eagle.codes(server), lambda: eagle.assert_lossless(server, target))
        assert eagle.codes(server) == ["record-failed"]
        record.unlink()
        until(lambda: not eagle.codes(server), lambda: eagle.assert_lossless(server, target))
    failure = launch.failing(*flags(target, head), "--eagle3-record-mib", "nan")
    assert failure.status == 1 and "--eagle3-record-mib" in failure.log
    assert "Traceback" not in failure.log
