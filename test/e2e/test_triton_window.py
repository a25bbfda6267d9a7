"""GPT-OSS on SGLang's real triton backend, under Triton's interpreter, against transformers.

The tests named `stock` pin faults of SGLang's (docs/serving.md). One that fails may mean that
its fault has been fixed there.
"""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from support import eagle, tiny
from support.triton_interpreter import FLAGS, InterpreterLauncher

# The first prompt outgrows the window of 8 while it decodes; the second starts beyond it.
PROMPTS, NEW_TOKENS = tiny.prompts(5, 11), 7
# The head drafts three tokens, and the target may choose no other. This tree holds every pair of
# them, so each round accepts a node at depth 2, from a slot between 4 and 12.
CHOICES, CHAIN, FULL_TREE = 3, (2, 1, 3), (2, 3, 13)
EXACT, WRONG = 1e-4, 1e-2  # of a log-probability
STOCK = {"SGL_EAGLE3": "0"}
DETERMINISTIC = "--enable-deterministic-inference"


@dataclass
class Run:
    errors: torch.Tensor  # [prompts, new tokens]: the largest distance from transformers
    accept_length: float | None
    status: dict | None
    rounds: Counter  # by accepted drafts
    predicted_rounds: Counter  # of a chain, by the plain PyTorch head; without the last ones


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    with InterpreterLauncher(folder / "logs") as launch:
        # The interpreter's time goes by layers x heads.
        small = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
        target = tiny.Target(folder / "target", "gpt_oss", **small)
        sizes = {"target_layers": 4, "taps": (1, 2, 3), "heads": 2, "kv_heads": 1}
        head = tiny.TrainedHead(folder / "head", target, draft_vocab_size=CHOICES, **sizes)
        bias = torch.full((tiny.VOCAB,), -100.0).index_fill(0, head.ids, 0)

        def run(tree, *more, graphs=eagle.EAGER, env=None):
            flags = eagle.flags(target, tree and head, tree, graphs)
            with launch(*flags, *FLAGS, *more, env=env) as server:
                answers = generate(server, bias)
                status = server.info()["internal_states"][0].get("eagle3")
            pairs = zip(PROMPTS, answers, strict=True)
            errors = torch.tensor([distances(target, bias, *pair) for pair in pairs])
            print(f"distances from transformers:\n{errors}")
            rounds, predicted = Counter(), Counter()
            drafts = tree and not (status and status["plan"]["tree"]["steps"] == 0)
            for prompt, answer in zip(PROMPTS, answers if drafts else (), strict=False):
                rounds.update(eagle.histogram(answer))
                predicted.update(head.chain_rounds(prompt, answer["output_ids"], tree[0]))
            accept_length = eagle.accept_length(answers) if drafts else None
            return Run(errors, accept_length, status, rounds, predicted)

        yield run


def generate(server, bias):
    settings = {
        "temperature": 0,
        "max_new_tokens": NEW_TOKENS,
        "logit_bias": dict(enumerate(bias.tolist())),
    }
    return server.generate(
        input_ids=PROMPTS, sampling_params=settings, return_logprob=True, top_logprobs_num=CHOICES
    )


def distances(target, bias, prompt, answer):
    reference = target.logprobs(prompt + answer["output_ids"])[len(prompt) - 1 : -1]
    steps = zip(
        (reference + bias).log_softmax(-1), answer["meta_info"]["output_top_logprobs"], strict=True
    )
    return [max(abs(got - row[token].item()) for got, token, _ in top) for row, top in steps]


@pytest.mark.slow
def test_stock_plain_decoding_sees_one_key_too_few(run):
    short, long = run(None, env=STOCK).errors
    # Step 3 is the first whose window is full; step 0 is prefill.
    assert short[:3].max() < EXACT < short[3]
    assert long[0] < EXACT and long[1:].max() > WRONG


@pytest.mark.slow
def test_stock_places_a_trees_window_by_slot(run):
    stock = run(FULL_TREE, env=STOCK)
    assert stock.accept_length == 3
    # Prefill, and each round's root, whose slot is its depth, until a wrong key is in the cache.
    assert stock.errors[:, :2].max() < EXACT
    assert stock.errors[:, 2:4].max(1).values.min() > WRONG


@pytest.mark.slow
def test_a_chain_is_exact(run):
    chain = run(CHAIN)
    assert chain.errors.max() < EXACT
    assert max(chain.predicted_rounds) > 0 and chain.predicted_rounds <= chain.rounds


@pytest.mark.slow
def test_a_corrected_tree_is_exact(run):
    tree = run(FULL_TREE)
    assert tree.errors.max() < EXACT
    assert (tree.accept_length, tree.status["findings"]) == (3, [])


@pytest.mark.both_versions_when_slow
@pytest.mark.slow
def test_a_corrected_tree_is_exact_in_a_padded_graph(run):
    tree = run(FULL_TREE, graphs=("--cuda-graph-bs-decode", 3))
    assert tree.errors.max() < EXACT
    assert (tree.accept_length, tree.status["mode"]) == (3, "graph")


@pytest.mark.slow
def test_the_stock_deterministic_kernel_misreads_a_chain(run):
    chain = run(CHAIN, DETERMINISTIC, env=STOCK)
    assert chain.errors[:, 0].max() < EXACT and chain.errors[1].max() > WRONG


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), (DETERMINISTIC,)], ids=["a chain", "no drafts"])
def test_without_the_correction_we_draft_less_and_are_exact(run, flags):
    less = run(FULL_TREE, *flags, env={"SGL_EAGLE3_TREE_WINDOW": "0"})
    assert less.errors.max() < EXACT and (less.accept_length is None) == bool(flags)
    codes = [finding["code"] for finding in less.status["findings"]]
    assert codes == ["tree", "tree-window"][: 1 + len(flags)]


@pytest.mark.slow
def test_the_corrected_deterministic_kernel_is_exact(run):
    assert run(CHAIN, DETERMINISTIC).errors.max() < EXACT


@pytest.mark.both_versions_when_slow
@pytest.mark.slow
@pytest.mark.parametrize("graphs", [eagle.EAGER, ("--cuda-graph-bs-decode", 2)])
def test_after_a_fallback_plain_decoding_sees_its_whole_window(run, graphs):
    no_head = ("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", "/no/head")
    plain = run(None, *no_head, graphs=graphs)
    assert plain.errors.max() < EXACT and plain.status["mode"] == "plain"
