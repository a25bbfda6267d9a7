"""The vocabulary, the token map, and who supplies the embedding and the lm_head."""

import pytest

from support.checkpoints import KEPT, Pair, Tensor, d2t, labels, only, read_target_ids, t2d


def target_ids(pair):
    return read_target_ids(pair.plan(), str(pair.head))


def test_d2t_holds_offsets(pair):
    assert (pair.plan().token_map, target_ids(pair)) == ("d2t", KEPT)


@pytest.mark.parametrize(
    "wrong",
    [None, d2t(KEPT), d2t([0] * 100), d2t(list(range(100))), d2t([0] * 99), Tensor((100,), "BF16")],
    ids=["absent", "absolute", "zeros", "counting", "short", "floats"],
)
def test_a_wrong_d2t_is_rebuilt_from_t2d(pair, wrong):
    pair.drop("d2t")
    if wrong:
        pair.tensors["d2t"] = wrong
    only(pair.report(), "repaired[token-map]")
    assert (pair.plan().token_map, target_ids(pair)) == ("t2d", KEPT)


@pytest.mark.parametrize("wrong", [None, d2t([901] * 100), d2t([-1] * 100), d2t([0] * 99)])
def test_without_t2d_a_wrong_d2t_is_refused(pair, wrong):
    pair.drop("d2t", "t2d")
    if wrong:
        pair.tensors["d2t"] = wrong
    assert "d2t" in only(pair.report(), "error[token-map]").message


def test_an_empty_t2d_does_not_matter(pair):
    pair.tensors["t2d"] = t2d([])
    assert (pair.report().findings, target_ids(pair)) == ((), KEPT)


def test_maps_that_disagree_keep_d2t_with_a_warning(pair):
    pair.tensors["t2d"] = t2d([*KEPT[:-1], 999])
    assert "1 tokens of t2d" in only(pair.report(), "warning[token-map]").message
    assert target_ids(pair) == KEPT


def test_repeated_tokens_get_a_warning(pair):
    pair.drop("t2d")
    pair.tensors["d2t"] = d2t([5, 4, *[7] * 98])
    assert "1 draft ids repeat" in only(pair.report(), "warning[token-map]").message


def test_a_counting_d2t_on_a_full_vocabulary_is_dropped(pair):
    pair.drop("t2d")
    pair.config["draft_vocab_size"] = 1000
    pair.tensors |= {"lm_head.weight": Tensor((1000, 32)), "d2t": d2t(list(range(1000)))}
    only(pair.report(), "repaired[token-map]")
    assert (target_ids(pair), pair.plan().unused_tensors) == (None, ("d2t",))


def test_another_tokenizer_is_refused(pair):
    pair.target["vocab_size"] = 1200
    assert "1000 tokens; the target has 1200" in only(pair.report(), "error[vocabulary]").message


def test_other_padding_is_the_same_tokenizer(pair):
    pair.target["vocab_size"] = 1008
    assert (pair.report().findings, pair.plan().vocab_size) == ((), 1008)


def test_the_tensors_overrule_a_wrong_vocab_size(pair):
    pair.config["vocab_size"] = 32000
    only(pair.report(), "repaired[vocabulary]")


def test_the_draft_vocabulary_comes_from_the_lm_head(pair):
    pair.drop("draft_vocab_size")
    only(pair.report(), "repaired[draft-vocabulary]")
    assert pair.plan().draft_vocab_size == 100


def test_a_stored_embedding_gives_way_to_the_targets_as_in_stock(pair):
    pair.tensors["embed_tokens.weight"] = Tensor((1000, 32))
    only(pair.report(), "warning[embedding-unused]")
    assert pair.plan().embedding == "target"
    assert "embed_tokens.weight" in pair.plan().unused_tensors


def test_a_speculators_head_keeps_its_embedding(pair):
    pair.as_speculators()
    assert pair.plan().embedding == "target"
    pair.tensors["embed_tokens.weight"] = Tensor((1000, 32))
    assert pair.plan().embedding == "head"


def test_a_narrow_head_needs_its_own_embedding(tmp_path):
    pair = Pair.sound(tmp_path, hidden=24)
    pair.config["target_hidden_size"] = 32
    assert "24 wide" in only(pair.report(), "error[embedding-missing]").message
    pair.tensors["embed_tokens.weight"] = Tensor((1000, 24))
    assert (pair.plan().embedding, pair.report().findings) == ("head", ())


def test_a_stored_lm_head_overrules_the_tied_flag(pair):
    pair.config["tie_word_embeddings"] = True
    only(pair.report(), "repaired[lm-head]")
    assert pair.plan().lm_head == "head"


@pytest.mark.parametrize(("declared", "expected"), [(None, []), (1000, ["repaired[lm-head]"])])
def test_a_full_vocabulary_head_borrows_the_lm_head(pair, declared, expected):
    pair.drop("lm_head.weight", "d2t", "t2d")
    pair.config["draft_vocab_size"] = declared
    assert labels(pair.report()) == expected
    assert (pair.plan().lm_head, pair.plan().draft_vocab_size) == ("target", 1000)


def test_a_reduced_head_cannot_borrow_the_lm_head(pair):
    pair.drop("lm_head.weight")
    assert "lm_head.weight" in only(pair.report(), "error[tensor-missing]").message
