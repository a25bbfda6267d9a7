"""Requests that SGLang's own verification answers wrongly get the plain server's answers."""

import random
import re

import pytest

from support import eagle, tiny
from support.eagle import CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE
from support.no_repeats import NoRepeats
from support.traffic import splitting_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.both_versions]

CONTEXT = 64
OVERLAP = {"TEST_OVERLAP": "1"}
MIXED = ("--enable-mixed-chunk", "--chunked-prefill-size", 16)
CRAMPED = ("--max-total-tokens", 160, "--schedule-conservativeness", 0.01)
# Whether a cramped pool fills depends on when the requests arrive.
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
LAUNCHES = {
    "overlap": (TREE, MIXED, OVERLAP),
    "retraction": (CHAIN, (*MIXED, *CRAMPED), OVERLAP | RETRACTING),
    "governor": (TREE, (*LOOKUP, *GOVERNOR), SWITCHING),
}


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    splitting_tokenizer().save_pretrained(folder)
    return (
        *("--tokenizer-path", folder, "--context-length", CONTEXT),
        *("--enable-custom-logit-processor", "--grammar-backend", "outlines"),
    )


@pytest.fixture(scope="module")
def plain(launch, target, common):
    with launch(*eagle.flags(target), *common) as server:
        yield server


@pytest.fixture(scope="module", params=LAUNCHES)
def ours(request, launch, target, head, common):
    tree, more, env = LAUNCHES[request.param]
    with launch(*eagle.flags(target, head, tree), *common, *more, env=env) as server:
        server.retracts = request.param == "retraction"
        yield server


@pytest.fixture(scope="module")
def prompts(target):
    return [target.training_text[row, : 6 + 2 * row].tolist() for row in range(12)]


def greedy(**more):
    return {"temperature": 0, "max_new_tokens": 30, **more}


def assert_same_answers(plain, ours, prompts, settings, **more):
    """With log-probabilities and without, which lets chunks mix. Returns our answers."""
    body = {"input_ids": prompts, "sampling_params": settings, **more}
    expected = plain.generate(**body, return_logprob=True)
    for with_logprobs in (True, False):
        answers = ours.generate(**body, return_logprob=with_logprobs)
        for answer, right in zip(answers, expected, strict=True):
            assert answer["output_ids"] == right["output_ids"]
            assert answer["meta_info"]["finish_reason"] == right["meta_info"]["finish_reason"]
            if with_logprobs:
                assert chosen(answer) == pytest.approx(chosen(right), abs=1e-4)
    return answers


def accepted(answers):
    return sum(answer["meta_info"].get("spec_num_correct_drafts", 0) for answer in answers)


def chosen(answer):
    return [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]


def test_penalties_count_every_token_and_keep_their_drafts(plain, ours, prompts):
    draw = random.Random(0)
    usual = plain.generate(input_ids=prompts, sampling_params=greedy(ignore_eos=True))
    kinds = (
        lambda tokens: {"frequency_penalty": draw.uniform(-0.5, 2)},
        lambda tokens: {"presence_penalty": 1.5, "repetition_penalty": draw.uniform(0.8, 2)},
        lambda tokens: {"min_new_tokens": draw.randint(4, 16), "stop_token_ids": tokens[2:20:2]},
        lambda tokens: {},
    )
    settings = [greedy(**kinds[at % 4](each["output_ids"])) for at, each in enumerate(usual)]
    answers = assert_same_answers(plain, ours, prompts, settings)
    assert all(accepted(answers[kind::4]) for kind in range(4))
    assert any(each["meta_info"]["num_retractions"] for each in answers) == ours.retracts


def test_a_logit_processor_sees_every_token(plain, ours, prompts):
    settings = [greedy(custom_params={"cost": 50}, ignore_eos=True) for _ in prompts]
    processors = [NoRepeats.to_str(), None] * (len(prompts) // 2)
    answers = assert_same_answers(plain, ours, prompts, settings, custom_logit_processor=processors)
    assert all(len(set(answer["output_ids"])) == 30 for answer in answers[::2])
    assert accepted(answers[1::2])


def test_with_outlines_a_grammar_takes_no_drafts(plain, ours, prompts):
    pattern = "[a-z]{5}-[A-Z]{4}"
    settings = [greedy(regex=pattern), greedy()] * (len(prompts) // 2)
    answers = assert_same_answers(plain, ours, prompts, settings)
    assert all(re.fullmatch(pattern, answer["text"]) for answer in answers[::2])
    assert accepted(answers[1::2]) > accepted(answers[::2]) == 0


def test_an_answer_reaches_the_end_of_the_context(plain, ours, target):
    prompts = [target.training_text[row, :20].tolist() * 3 for row in range(8)]
    prompts = [prompt[: CONTEXT - 7 - 2 * row] for row, prompt in enumerate(prompts)]
    answers = assert_same_answers(
        plain, ours, prompts, greedy(max_new_tokens=None, ignore_eos=True)
    )
    assert len(prompts[0]) + len(answers[0]["output_ids"]) >= CONTEXT - 2


@pytest.mark.parametrize(
    "wanted",
    [
        {"logprob_start_len": 0, "top_logprobs_num": 2},
        {"token_ids_logprob": [3, 5], "top_logprobs_num": 2},
        {},
    ],
    ids=["prompt", "tokens", "nothing"],
)
def test_a_request_for_no_tokens_only_scores(plain, ours, wanted):
    def scores(server):
        meta = server.generate(
            input_ids=tiny.prompts(9)[0],
            sampling_params={"max_new_tokens": 0, "temperature": 0.5},
            return_logprob=True,
            **wanted,
        )["meta_info"]
        return {name: value for name, value in meta.items() if "logprobs" in name}

    def about(value):
        if isinstance(value, list):
            return [about(each) for each in value]
        return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value

    expected = {name: about(value) for name, value in scores(plain).items()}
    assert scores(ours) == expected and expected["output_token_logprobs"] == []
