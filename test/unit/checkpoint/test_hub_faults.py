"""A fault of the network is never held against the head."""

import pickle
import shutil

import pytest

from sgl_eagle3.check import Launch, check
from sgl_eagle3.checkpoint import hub as hub_module
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.checkpoint.faults import HubUnreachable
from sgl_eagle3.cli.main import main
from sgl_eagle3.errors import UserError
from support.checkpoints import Tensor, labels, only
from support.local_hub import CUT, DROPPED, serving

HEAD = "owner/head"
UNREACHABLE = "warning[hub-unreachable]"


@pytest.fixture
def hub(pair, monkeypatch):
    # Large enough that the token map lies beyond the first range.
    pair.tensors = {"embed_tokens.weight": Tensor((1000, 100))} | pair.tensors
    with serving(pair.head, pair.root / "cache", monkeypatch) as server:
        yield server


def from_an_empty_cache(pair, hub):
    shutil.rmtree(pair.root / "cache", ignore_errors=True)
    hub.requests = 0
    return check(pair.paths[0], HEAD)


@pytest.fixture
def requests(pair, hub):
    """The numbers of all requests of one check. Only the listing reveals these weights."""
    assert from_an_empty_cache(pair.write("draft.safetensors"), hub).plan
    return range(hub.requests)


@pytest.mark.parametrize("fault", [429, 503, DROPPED, CUT])
def test_any_one_request_may_fail(pair, hub, requests, fault):
    for number in requests:
        hub.faults = {number: fault}
        assert from_an_empty_cache(pair, hub) == pair.check(), number
        assert not list(pair.root.glob("cache/**/draft.safetensors")), "retried, not downloaded"


@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=280'}, {"Retry-After": "280"}])
def test_a_rate_limit_is_waited_out_aloud(pair, hub, requests, header, monkeypatch, caplog):
    def sleep(seconds):
        if seconds >= 280:
            hub.faults = {}

    monkeypatch.setattr("time.sleep", sleep)
    hub.fault_headers = header
    for number in requests:
        hub.faults = dict.fromkeys(range(number, 1000), 429)
        assert from_an_empty_cache(pair, hub) == pair.check(), number
    assert "rate limit is reached; trying again in 281 s" in caplog.text


def test_a_rate_limit_of_hours_is_not_waited_for(pair, hub, requests, monkeypatch):
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    hub.fault_headers = {"Retry-After": "7200"}
    hub.faults = dict.fromkeys(range(2, 1000), 429)  # after the config, which the client fetches
    assert labels(from_an_empty_cache(pair, hub)) == [UNREACHABLE]
    assert sum(pauses) < 60


@pytest.mark.parametrize("name", ["heads/current", "models/x", "empty/head", "kept/link", "link"])
def test_a_missing_path_is_not_sought_on_the_hub(pair, hub, monkeypatch, name):
    monkeypatch.chdir(pair.write().root)
    for folder in ("empty", "kept", "owner"):
        (pair.root / folder).mkdir()
    for link in ("kept/link", "link"):
        (pair.root / link).symlink_to("gone")
    for link in ("kept/other", "owner/other"):
        (pair.root / link).symlink_to(pair.head)
    finding = only(check(pair.paths[0], name), "error[not-found]")
    assert (finding.message, hub.requests) == (f"there is no folder {name}", 0)
    assert check(pair.paths[0], HEAD).plan


def test_a_hub_that_goes_down_at_any_point_leaves_the_launch_to_sglang(pair, hub, requests):
    for hub.down_from in requests:
        report = from_an_empty_cache(pair, hub)
        *established, last = labels(report)
        assert last == UNREACHABLE and established in ([], ["warning[embedding-unused]"])
        assert "unchecked" in report.findings[-1].message
        assert (report.verdict, report.plan) == ("ok", None)


def test_without_a_listing_weights_are_not_called_missing(pair, hub, requests):
    hub.lists_files = False
    assert "does not list" in only(from_an_empty_cache(pair, hub), UNREACHABLE).message


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_mirror_without_ranges_gives_a_plan_and_the_weights_once(pair, hub, file):
    hub.serves_ranges = False
    assert from_an_empty_cache(pair.write(file), hub) == pair.check()
    hub.bytes_sent = 0
    assert (local_folder(HEAD) / file).read_bytes() == (pair.head / file).read_bytes()
    assert hub.bytes_sent < 1000


def test_a_mirror_without_ranges_is_not_asked_for_a_large_model(pair, hub, monkeypatch):
    hub.serves_ranges = False
    monkeypatch.setattr(hub_module, "MAX_WHOLE_BYTES", 1000)
    assert "no byte ranges" in only(from_an_empty_cache(pair.write(), hub), UNREACHABLE).message


def test_of_a_target_the_cached_config_is_enough(pair, hub):
    hub.revisions["target"] = pair.write().root / "target"
    launch = Launch(revision="target")
    online = check(HEAD, str(pair.head), launch)
    hub.go_offline()
    assert online.plan and check(HEAD, str(pair.head), launch) == online


def test_check_says_that_it_did_not_check(pair, hub, capsys):
    hub.go_offline()
    assert main(["check", pair.write().paths[0], HEAD]) == 0
    said = capsys.readouterr().out
    assert hub.url in said and said.splitlines()[-1].startswith("unchecked:")


@pytest.mark.parametrize(
    "command",
    [
        "convert {target} owner/head --out {out}",
        "probe {target} owner/head",
        "bench {target} owner/head",
        "train {target} --from owner/head --prompts {prompts} --out {out}",
    ],
)
def test_a_command_that_needs_a_plan_stops_with_the_cause(pair, hub, capsys, command):
    hub.down_from = 0
    prompts, out = pair.write().root / "prompts.txt", pair.root / "out"
    prompts.write_text("one\ntwo\n")
    assert main(command.format(target=pair.paths[0], prompts=prompts, out=out).split()) == 1
    assert f"cannot fetch config.json of owner/head from {hub.url}" in capsys.readouterr().err


def test_miniatures_stop_with_the_cause(pair, hub):
    from sgl_eagle3.testing import write_miniatures

    hub.down_from = 0
    with pytest.raises(UserError, match="cannot fetch config.json"):
        write_miniatures(pair.write().paths[0], HEAD, pair.root / "out")


def test_the_fault_can_be_sent_to_another_process():
    fault = pickle.loads(pickle.dumps(HubUnreachable("down", "wait")))
    assert (fault.code, fault.message, fault.remedy) == ("hub-unreachable", "down", "wait")
