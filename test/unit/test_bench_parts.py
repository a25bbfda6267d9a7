from dataclasses import replace

import pytest

from sgl_eagle3.bench.contenders import ADAPTIVE, Contender, stock_shapes
from sgl_eagle3.bench.context import builtin_text
from sgl_eagle3.bench.figures import head_difference, summarize
from sgl_eagle3.bench.search import climb
from sgl_eagle3.bench.turns import Load, Request, Turn, loops
from sgl_eagle3.check import Tree
from sgl_eagle3.errors import UserError
from sgl_eagle3.launch.flags import parse_launch_flags
from sgl_eagle3.servers.client import Answer
from sgl_eagle3.servers.flags import server_flags
from sgl_eagle3.servers.server import cause_of_exit


def timed(group, plain_seconds, seconds, *, repeat=0, tokens=12, steps=(1, 3), token=0):
    plain = Answer([0] * tokens, 0, [], 0, plain_seconds)
    ours = Answer([token] * tokens, sum(steps), list(steps), seconds / 2, seconds)
    return Turn("ours", repeat, group, [ours], seconds), Turn(
        "plain", repeat, group, [plain], plain_seconds
    )


def figures_of(pairs):
    return summarize(*zip(*pairs, strict=True), "ordinary", 1)


def test_figures_are_pooled_not_averaged():
    long = timed(0, 3, 1, tokens=21, steps=(2, 6, 2))
    figures = figures_of([long, timed(0, 1, 1, tokens=3, steps=(2,), repeat=1, token=7)])
    assert (figures.tokens_per_second, figures.speedup, figures.speedup_per_repeat) == (
        12,
        2,
        [3, 1],
    )
    assert (figures.accept_length, figures.acceptance_by_position) == (22 / 12, [8 / 12, 2 / 8])
    assert (figures.first_token_ms, figures.per_token_ms) == (500, 137.5)
    assert (figures.equal_outputs, figures.outputs) == (1, 2)


def test_one_token_gives_no_accept_length_and_no_latency():
    figures = figures_of([timed(0, 1, 1, tokens=1, steps=())])
    assert figures.accept_length is figures.per_token_ms is figures.decode is None


def test_decode_speed_leaves_out_the_first_token_and_the_wait_for_it():
    decode = figures_of([timed(0, 4, 2, tokens=11)]).decode
    assert (decode.tokens_per_second, decode.speedup) == (10, 4)


def test_one_slow_pass_does_not_move_the_median():
    figures = figures_of(timed(0, 4, seconds, repeat=n) for n, seconds in enumerate([1, 12, 2]))
    assert figures.tokens_per_second_per_repeat == [12, 1, 6]
    assert (figures.median_tokens_per_second, figures.median_speedup) == (6, 2)


def test_two_heads_are_compared_prompt_by_prompt():
    def turn(name, steps):
        answers = [Answer([0] * 25, each, [], 0, 1) for each in steps]
        return Turn(name, 0, 0, answers, sum(steps))

    # Prompts differ far more than the heads do, and all are in one timed group.
    steps = [6, 12, 18, 22] * 5
    head, other = turn("head", steps), turn("other", [each + 1 for each in steps])
    found = head_difference([head], [other], "ordinary", 16)
    assert (found.accept_length.head, found.accept_length.other) == (480 / 290, 480 / 310)
    low, high = found.accept_length.interval
    assert 0 < low < found.accept_length.difference < high < 0.2
    assert found.tokens_per_second.interval is None

    heads = [replace(head, group=n, seconds=50) for n in range(4)]
    others = [replace(other, group=n, seconds=125) for n in range(4)]
    assert head_difference(heads, others, "ordinary", 16).tokens_per_second.interval == (6, 6)


def test_interval_matches_the_normal_approximation():
    # The ratio is the mean of 100 values of 1 or 3: 2 +- 1.96 * 1 / 10.
    figures = figures_of(timed(group, 1 + 2 * (group % 2), 1) for group in range(100))
    assert figures.speedup_interval == pytest.approx((1.804, 2.196), abs=0.025)


def test_noise_that_hits_both_servers_does_not_widen_the_interval():
    figures = figures_of(timed(group, 2 * (group + 1), group + 1) for group in range(8))
    assert figures.speedup_interval == pytest.approx((2, 2))


def test_repeats_of_few_prompts_give_no_interval():
    assert figures_of(timed(0, 2, 1, repeat=n) for n in range(8)).speedup_interval is None


@pytest.mark.parametrize(
    ("concurrency", "groups"),
    [(1, "a b c d e f g h i"), (2, "abcd efghi"), (5, "abcdefghi"), (11, "abcdefghiab")],
)
def test_each_turn_fills_the_places_in_flight(concurrency, groups):
    load = Load(list(map(Request, "abcdefghi")), concurrency)
    assert " ".join("".join(each.prompt for each in group) for group in load.groups) == groups


def test_an_answer_loops_when_it_repeats_more_than_a_phrase():
    fresh = list(range(90))
    assert loops(fresh + [100, 101, 102] * 14)
    assert not loops(fresh + fresh[:12]) and not loops([1])


@pytest.mark.parametrize("start", [Tree(3, 1, 4), Tree(2, 8, 32)])
def test_the_search_climbs_to_the_fastest_tree_past_failed_launches(start):
    def speedup(tree):
        assert tree.steps < tree.draft_tokens <= 1 + tree.topk + (tree.steps - 1) * tree.topk**2
        if tree.topk < 16:
            return (
                9 - abs(tree.steps - 4) - abs(tree.topk - 4) / 4 - abs(tree.draft_tokens - 13) / 9
            )

    tried = climb(start, speedup(start), speedup, launches=60)
    best = max(tried, key=lambda tree: tried[tree] or 0)
    assert (best.steps, best.topk) == (4, 4) and 11 <= best.draft_tokens <= 15
    assert len(climb(start, speedup(start), speedup, launches=2)) == 3


@pytest.mark.parametrize(
    ("flags", "tree", "expected"),
    [
        ("", Tree(3, 4, 8), "3/1/4 2/1/3 1/1/2 3/4/8 adaptive"),
        ("--tp 2", Tree(3, 1, 4), "3/1/4 2/1/3 1/1/2 adaptive"),
        ("--speculative-num-steps 5", Tree(5, 4, 8), ""),
        ("--speculative-adaptive", None, ""),
    ],
)
def test_stock_tries_several_shapes_unless_the_flags_fix_one(flags, tree, expected):
    assert " ".join(map(str, stock_shapes(parse_launch_flags(flags.split()), tree))) == expected


def test_a_shape_replaces_the_one_in_the_flags():
    # Beside a topk above 1, SGLang would drop --speculative-adaptive.
    given = Contender(
        "stock", ["--speculative-eagle-topk", "4", "--tp", "2", "--speculative-num-steps=3"]
    )
    assert given.with_shape(ADAPTIVE).flags == ["--tp", "2", "--speculative-adaptive"]


def test_the_built_in_context_is_long_and_repeats_no_phrase():
    paragraphs = [each.split() for each in builtin_text().split("\n\n")]
    phrases = [tuple(each[at : at + 8]) for each in paragraphs for at in range(len(each) - 7)]
    assert len(set(phrases)) == len(phrases) > 12_000


def test_speculative_flags_reach_the_eagle3_server_only():
    given = "--speculative-num-steps 3 --tp 2 --eagle3-on-fault=error --nice -1"
    plain, eagle3 = (" ".join(flags) for flags in server_flags("T", "H", given.split()))
    assert plain == "--model-path T --sleep-on-idle --tp 2 --nice -1"
    assert eagle3 == (
        f"{plain} --speculative-algorithm EAGLE3 --speculative-draft-model-path H "
        "--speculative-num-steps 3 --eagle3-on-fault=error"
    )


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
