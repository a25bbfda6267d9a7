"""The first and the last lines of a run."""

import re

import pytest

from sgl_eagle3.check import check
from sgl_eagle3.checkpoint import Tree
from sgl_eagle3.cli.main import parse_arguments
from sgl_eagle3.cli.train import settings_from
from sgl_eagle3.model.acceptance import walk
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.train import estimate
from sgl_eagle3.train.estimate import Forecast
from sgl_eagle3.train.settings import Recipe
from sgl_eagle3.train.verdict import Verdict
from support import tiny


def settings(*options):
    words = ["train", "my model", "--prompts", "p", "--out", "head", *options]
    return settings_from(parse_arguments(words))


def texts(*accepted):
    """Of 12 tokens each, with that many drafts right in every round."""
    return [list(walk([count] * 12, 1)) for count in accepted]


def lines(held_out, *options, before=None, limit="prompts"):
    verdict = Verdict(settings(*options), held_out, range(len(held_out)), before, limit)
    largest = verdict.draft_size(True, None)
    return verdict.lines(Tree.chain(largest.steps), largest if largest.topk > 1 else None)


def test_a_good_head_goes_to_bench():
    """In 95% of the draws, 4 to 12 of the 16 texts are the easy ones."""
    assert lines(texts(1, 3) * 8, "--tp-size", "2", "--admin-api-key", "hush") == [
        "accept length 2.667 with chains of 3 (2.29 to 3.20 at 95%, on 16 held-out texts)",
        "its config recommends --speculative-num-steps 3 --speculative-eagle-topk 1 "
        "--speculative-num-draft-tokens 4, and up to 3/4/8 with the governor",
        "next: sgl-eagle3 bench 'my model' head --tp-size 2 --admin-api-key ***",
    ]


@pytest.mark.parametrize(
    ("limit", "more"),
    [
        ("prompts", "more --prompts"),
        ("minutes", "--minutes 40"),
        ("answer-tokens", "--answer-tokens 10000000"),
    ],
)
def test_a_weak_head_gets_a_warning_and_more_of_what_it_lacked(limit, more):
    length, size, warning, following = lines(texts(0, 0, 1), "--minutes=4", limit=limit)
    assert length.startswith("accept length 1.200") and "too few to trust" in length
    assert re.findall(r"\d+", size) == ["1", "1", "2"]
    assert warning.startswith("warning: expect no speed-up")
    assert following == f"next: run the same command with {more}"


@pytest.mark.parametrize(
    ("accepted", "trees", "earlier", "size"),
    [
        ([0], True, None, Tree(1, 1, 2)),
        ([2], True, None, Tree(2, 4, 6)),
        ([2], False, None, Tree(2, 1, 3)),
        ([2] * 20 + [3], True, None, Tree(2, 4, 6)),
        ([2], True, Tree(5, 4, 8), Tree(2, 4, 6)),
        ([3], True, Tree(5, 4, 8), Tree(5, 4, 8)),
    ],
)
def test_drafts_go_as_deep_as_they_are_accepted(accepted, trees, earlier, size):
    verdict = Verdict(settings(), texts(*accepted), range(len(accepted)), None, "prompts")
    assert verdict.draft_size(trees, earlier) == size


@pytest.mark.parametrize(
    ("before", "after", "said", "following"),
    [
        ([1] * 10, [2] * 10, "better than the --from head, which reaches 2.000: +50.0%", "bench"),
        ([2] * 10, [1] * 10, "warning: worse than", "keep serving old"),
        ([1, 2] * 5, [2, 1] * 5, "not clearly better or worse", "bench"),
        ([2], [1], "too few chats to tell", "bench"),
    ],
)
def test_a_fine_tuned_head_is_held_against_its_start(before, after, said, following):
    found = lines(texts(*after), "--from=old", before=texts(*before))
    assert found[1].startswith(said) and following in found[-1]


def test_a_worse_head_gets_a_learning_rate_to_try():
    found = lines(texts(*[1] * 10), "--from=old", "--learning-rate=3e-4", before=texts(*[2] * 10))
    assert found[-1].endswith("--learning-rate 0.0001")


def test_the_forecast_says_what_the_minutes_buy(monkeypatch):
    monkeypatch.setattr(estimate, "_usual_flops", lambda _: 1e15)
    monkeypatch.setattr(estimate, "_best_seconds", lambda _: 0.5)  # for each step of a batch
    target = estimate.TargetCost(4096, 2048, 8)
    load = estimate.Workload(texts=1000, tokens=400_000, answer_tokens=2e5, written_tokens=2e5)

    def forecast(*options):
        return Forecast.of(settings(*options), tiny.PLAN, Recipe(), target, load, 0, TrainGroup())

    # 108 seconds are 216 steps of 10 texts; without a limit, a batch has 100.
    short, whole = forecast("--minutes=4"), forecast()
    assert str(short) == "roughly 2 min, for about 2,200 answer tokens and 4 passes over them"
    assert str(whole) == "roughly 17 min, for about 200,000 answer tokens and 4 passes over them"
    assert "raise --minutes" in short.warning(settings()) and not whole.warning(settings())
    assert not short.warning(settings("--from=old"))


def test_a_head_that_learned_nothing_is_called_so(train, target, tmp_path, capsys):
    assert train(tmp_path / "head", "--epochs=1", "--learning-rate=1e-12") == 0
    said = capsys.readouterr().out
    assert "about 640 answer tokens" in said and "40 of 40 answers end at --max-new-tokens" in said
    *_, length, _, warning, following = said.splitlines()
    assert re.match(r"accept length 1\.0\d\d .*\(1\.0\d to 1\.\d\d at 95%, on 5 held-out", length)
    assert "no speed-up" in warning and following.endswith("more --prompts")
    report = check(str(target.folder), str(tmp_path / "head"))
    assert report.findings == () and report.plan.tree == Tree(1, 1, 2)
