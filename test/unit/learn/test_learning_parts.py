"""Which texts `learn` takes, how it judges, and the draft vocabulary."""

import random
from types import SimpleNamespace

import pytest
import torch

from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.learn.outcome import Lineage, Outcome
from sgl_eagle3.learn.served import Deployment
from sgl_eagle3.learn.texts import refresh_vocabulary, split_traffic
from sgl_eagle3.model.acceptance import Comparison, Round
from sgl_eagle3.samples import Sample
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.traffic.segments import Exchange


def texts_of(pairs, longest=20, window=None):
    served = SimpleNamespace(longest_text=longest, vocab_size=1000, window=window)
    return split_traffic([Exchange(0, *pair) for pair in pairs][::-1], served)


def tokens_at(position, recorded):
    return [each.text.prompt[position] for each in recorded]


def test_no_states_are_read_from_a_server_with_other_taps():
    def report(head, taps):
        plan = {"taps": taps, "mla": None, "tree": None, "vocab_size": 9}
        target = {"is_on_disk": True, "longest_prompt": 9}
        usual = {"can_swap": True, "recording": {"written": 1}, "on_trial": False}
        return [usual | {"head": {"id": head}, "plan": plan, "target": target}]

    servers, said = [AdminClient(f"http://{name}.invalid:1", None) for name in "abcd"], []
    reports = [report("odd", [1, 2, 4]), *(report(head, [1, 2, 3]) for head in "xxy")]
    assert (
        list(Deployment.of(dict(zip(servers, reports, strict=True)), said.append).servers)
        == servers[1:]
    )
    assert said == [
        "going on without http://a.invalid:1: its head reads other layers of the target"
    ]


def test_a_prompt_keeps_its_side_as_the_recording_grows():
    pairs = [([prompt, 1], [answer, 2, 3]) for answer in (7, 8, 8) for prompt in range(300)]
    early, late = texts_of(pairs[:150]), texts_of(pairs)
    judged = set(tokens_at(0, late.held_out))
    assert len(judged) == len(late.held_out) > 30 and late.missing_prompts == 0
    assert not judged & set(tokens_at(0, early.training + late.training))
    assert len(late.training) == 2 * (300 - len(judged))  # each different answer once


def chat(name, turns):
    history = [*range(500, 540)]  # a system prompt
    for turn in range(turns):
        history = [*history, name, turn, 999]
        yield history, [turn, 998]
        history = [*history, turn, 998]


def test_chats_are_held_out_whole_and_keep_their_side_as_they_go_on():
    early, late = (
        texts_of([pair for name in range(120) for pair in chat(name, turns)], 99)
        for turns in (2, 4)
    )
    judged = tokens_at(40, late.held_out)
    assert not set(judged) & set(tokens_at(40, early.training + late.training))
    assert late.missing_prompts == 0 and len(set(judged[:10])) == 10
    assert len(judged) == 4 * len({each.chat for each in late.held_out})


def test_one_long_chat_is_too_little():
    texts = texts_of(chat(0, 110), 999)
    assert (
        texts.prompts == 110 and texts.missing_prompts and not (texts.training and texts.held_out)
    )


def test_what_teaches_nothing_is_left_out_and_the_shortfall_is_counted():
    useless = [([1] * 19, [2, 3]), ([1], [2]), ([1], [2, 1000]), ([-1], [2, 3])]
    texts = texts_of([*useless, *(([n], [2] * 30) for n in range(40))])
    assert (texts.left_out, texts.prompts, texts.missing_prompts) == (4, 40, 60)
    assert {len(each.text.tokens) for each in texts.training} == {20}


def test_only_a_head_without_a_window_leaves_long_texts_out():
    long = [([1] * 9000, [2, 3])]
    assert [texts_of(long, 10_000, window).left_out for window in (None, 512)] == [1, 0]


def test_wherever_reading_ends_there_is_enough_to_judge_by_and_most_is_learned():
    texts = texts_of(([prompt, 1], [2, 3]) for prompt in range(900))
    order = texts.in_reading_order()
    assert len(order) == 900 and all(each.is_held_out for each in order[:10])
    for count in (74, 300, 600):
        assert 0.12 < sum(each.is_held_out for each in order[:count]) / count < 0.2
    assert tokens_at(0, order[10:14]) == sorted(tokens_at(0, texts.training))[:-5:-1]


def test_a_line_of_heads_counts_each_request_once():
    def child(parent, times):
        outcome = Outcome("kept", parent, 0, traffic=Comparison(9, 9, 1, 2.5, (1, 2)))
        return HeadIdentity("id", None, Lineage(parent).provenance(outcome, times, 99))

    blank = HeadIdentity("blank", None, {"version": "1", "blank": True, "history": []})
    grown = child(child(child(blank, [1, 2, 3]), [1, 2, 3, 4]), [4, 5, 6]).provenance
    assert [each["requests"] for each in grown["history"]] == [3, 4, 6]
    assert grown["from_blank"] and "blank" not in grown
    for odd in (None, {"history": 5, "data": []}, {"history": [None], "data": {"to": 1}}):
        tuned = child(HeadIdentity("other", None, odd), [1]).provenance
        assert tuned["history"] == [{"requests": 1, "accept_length": 2.5}]
        assert not tuned["from_blank"]


def rounds(rng, chance, tokens=60):
    found = []
    while tokens > 0:
        accepted = next((at for at in range(3) if rng.random() > chance), 3)
        found.append(Round(0, accepted, tokens))
        tokens -= accepted + 1
    return found


def compared(rng, better_by, texts=30):
    ease = [rng.uniform(0.2, 0.6) for _ in range(texts)]
    old, new = ([rounds(rng, each + more) for each in ease] for more in (0, better_by))
    return Comparison.of(old, new, range(texts))


def test_only_a_real_gain_is_clear_and_the_interval_holds_the_truth():
    rng = random.Random(0)
    equals = [compared(rng, 0) for _ in range(100)]
    assert sum(each.is_a_clear_gain for each in equals) <= 3
    assert sum(each.interval[0] < 0 < each.interval[1] for each in equals) >= 88
    assert all(compared(rng, 0.15).is_a_clear_gain for _ in range(20))


def test_the_turns_of_one_chat_are_no_more_evidence_than_the_chat():
    rng = random.Random(0)
    old, new = ([rounds(rng, 0.4) for _ in range(12)] for _ in range(2))
    once = Comparison.of(old, new, range(12))
    repeated = Comparison.of(old * 9, new * 9, [*range(12)] * 9)
    assert (repeated.texts, repeated.chats) == (108, 12)
    assert repeated.interval == pytest.approx(once.interval)


def test_an_unclear_gain_says_how_much_more_would_settle_it():
    assert Comparison(10, 10, 2.0, 2.1, (-0.03, 0.13)).more_data_needed == pytest.approx(3)
    assert Comparison(10, 10, 2.0, 1.9, (-0.1, 0.02)).more_data_needed is None


def test_the_traffics_tokens_replace_unused_ones_where_the_target_has_their_rows():
    target = SimpleNamespace(lm_head=torch.randn(100, 4))
    answers = ([50, 7, 60], [50, 7, 70], [50, 90, 90])
    texts = [Sample(torch.tensor([99, *answer]), None, 1) for answer in answers]
    drafter = SimpleNamespace(target_ids=torch.arange(8), lm_head=target.lm_head[:8] + 1)
    assert refresh_vocabulary(drafter, target, texts) == 0  # it was trained, and has no such rows
    drafter.lm_head = target.lm_head[:8]
    assert refresh_vocabulary(drafter, target, texts) == 1
    assert drafter.target_ids.tolist() == [0, 1, 2, 3, 4, 5, 7, 50]
    assert drafter.lm_head.equal(target.lm_head[drafter.target_ids])
