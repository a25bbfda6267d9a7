"""Lookup and the governor on a model's own MTP layer, through real servers."""

import json

import pytest

from sgl_eagle3.cli.main import main
from sgl_eagle3.testing.lossless import assert_first_choices
from support import eagle, mtp, tiny
from support.eagle import CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE, assert_lossless

slow = pytest.mark.slow
pytestmark = pytest.mark.both_versions
UNSET = {"SGL_EAGLE3_LOOKUP": "", "SGL_EAGLE3_GOVERNOR": ""}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return mtp.target(tmp_path_factory.mktemp("deepseek"))


def flags(target, algorithm="NEXTN", tree=CHAIN, names_the_draft=False):
    words = [*eagle.flags(target, target, tree), "--speculative-algorithm", algorithm]
    if not names_the_draft:
        at = words.index("--speculative-draft-model-path")
        del words[at : at + 2]
    return words


def quotes(target):
    """Prompts that hold a text of the target's own, and then its start again."""
    return [text + text[:6] for text in target.training_text[:16].tolist()]


@pytest.mark.parametrize(
    ("algorithm", "tree", "names_the_draft", "more"),
    [
        ("NEXTN", CHAIN, False, {}),
        pytest.param("EAGLE", TREE, True, {}, marks=slow),
        pytest.param("EAGLE", CHAIN, False, {"TEST_OVERLAP": "1"}, marks=slow),
    ],
    ids=["chain", "tree", "overlap"],
)
def test_both_draft_exactly_across_switches(
    launch, target, capsys, algorithm, tree, names_the_draft, more
):
    words = (*flags(target, algorithm, tree, names_the_draft), *LOOKUP, *GOVERNOR, *eagle.ADMIN)
    with launch(*words, env=SWITCHING | more) as server:
        assert_lossless(server, target)
        prompts = quotes(target)
        assert_lossless(server, target, prompts, [20] * len(prompts))
        [prompt] = tiny.prompts(10)
        settings = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
        answer = server.generate(input_ids=prompt, sampling_params=settings)
        assert_first_choices(target.model, prompt, answer["output_ids"])

        key = ("--api-key", eagle.ADMIN[1])
        capsys.readouterr()
        assert main(["status", server.url, "--json", *key]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["mode"], report["lookup"], report["governor"]) == ("graph", True, True)
        assert len(report["gears"]) == 4 and "not-steered" not in eagle.codes(server)
        assert report["first_choice_rate"] > 0.3
        assert sum(report["accepted"]["head"]) > 30 and sum(report["accepted"]["lookup"]) > 10
        assert not any(word in report["advice"] for word in ("swap", "learn", "probe"))
        assert main(["swap", server.url, str(target.folder), *key]) == 1


@slow
def test_two_ranks_switch_together(launch, target):
    with launch(*flags(target), *LOOKUP, *GOVERNOR, "--tp-size", 2, env=SWITCHING) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.1
        assert len(eagle.sizes_used(server)) == 4


@slow
def test_the_variable_turns_on_lookup_alone(launch, target):
    with launch(*flags(target), env=UNSET | {"SGL_EAGLE3_LOOKUP": "on"}) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.3
        assert (eagle.status(server)["lookup"], eagle.status(server)["governor"]) == (True, False)


@slow
def test_unasked_it_is_sglangs_launch_even_on_a_cpu(launch, target):
    with launch(*flags(target), env=UNSET) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.3
        assert "eagle3" not in server.info()["internal_states"][0]
        assert "hooks applied" not in server.log
