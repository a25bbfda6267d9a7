import pytest

from sgl_eagle3.bench.client import Completion
from sgl_eagle3.bench.figures import summarize
from sgl_eagle3.bench.flags import revisions, server_flags
from sgl_eagle3.bench.launch_log import cause_of_exit
from sgl_eagle3.bench.rounds import Round, Turn, batched
from sgl_eagle3.errors import UserError


def timed(batch, plain_seconds, eagle3_seconds, *, repeat=0, tokens=12, steps=4, token=0):
    plain = Turn([Completion([0] * tokens, 0)], plain_seconds)
    return Round(repeat, batch, plain, Turn([Completion([token] * tokens, steps)], eagle3_seconds))


def test_figures_are_pooled_not_averaged():
    figures = summarize(
        [timed(0, 3, 1, tokens=30, steps=10), timed(0, 1, 1, tokens=2, steps=2, repeat=1, token=7)]
    )
    assert (figures.plain_tokens_per_second, figures.eagle3_tokens_per_second) == (8, 16)
    assert (figures.speedup, figures.speedup_per_repeat) == (2, [3, 1])
    assert figures.accept_length == 32 / 12
    assert (figures.equal_outputs, figures.outputs) == (1, 2)


def test_no_accept_length_without_a_verification():
    assert summarize([timed(0, 1, 1, tokens=1, steps=0)]).accept_length is None


def test_interval_matches_the_normal_approximation():
    # The ratio is the mean of 100 values of 1 or 3: 2 +- 1.96 * 1 / 10.
    figures = summarize([timed(batch, 1 + 2 * (batch % 2), 1) for batch in range(100)])
    assert figures.speedup_interval == pytest.approx((1.804, 2.196), abs=0.025)


def test_noise_that_hits_both_servers_does_not_widen_the_interval():
    figures = summarize([timed(batch, 2 * (batch + 1), batch + 1) for batch in range(8)])
    assert figures.speedup_interval == pytest.approx((2, 2))


def test_repeats_of_few_prompts_give_no_interval():
    assert summarize([timed(0, 2, 1, repeat=n) for n in range(8)]).speedup_interval is None


def test_last_batch_is_filled_from_the_start():
    assert batched([[1], [2], [3]], 2) == [[[1], [2]], [[3], [1]]]


def test_speculative_flags_reach_the_eagle3_server_only():
    given = "--speculative-num-steps 3 --tp 2 --eagle3-on-fault=error --nice -1"
    plain, eagle3 = (" ".join(flags) for flags in server_flags("T", "H", given.split()))
    assert plain == "--model-path T --sleep-on-idle --tp 2 --nice -1"
    assert eagle3 == (
        f"{plain} --speculative-algorithm EAGLE3 --speculative-draft-model-path H "
        "--speculative-num-steps 3 --eagle3-on-fault=error"
    )


def test_revisions_are_read_from_the_flags():
    assert revisions(["--tp", "2", "--revision", "v1"]) == ("v1", None)
    assert revisions(["--speculative-draft-model-revision=v2"]) == (None, "v2")


def test_flags_that_would_change_what_is_measured_are_refused():
    with pytest.raises(UserError, match="--model-path cannot be used here"):
        server_flags("T", "H", ["--model-path=other"])


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "Traceback:\n  File x\ntorch.OutOfMemoryError: full\nbye\ntorch.OutOfMemoryError: full",
            "  torch.OutOfMemoryError: full",
        ),
        (
            "loading\n[12:00] error[fc-width]: wrong\n  remedy: swap\nbye\n",
            "  error[fc-width]: wrong\n    remedy: swap",
        ),
        ("usage: ...\nsglang serve: error: what?\n", "  sglang serve: error: what?"),
        ("x" * 1000 + "\nKilled\n", f"  {'x' * 400}\n  Killed"),
        ("", "  (its log is empty)"),
    ],
)
def test_cause_of_exit(log, cause):
    assert cause_of_exit(log) == cause
