"""Whether a server's greedy tokens are the target's, to within rounding."""

import math
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM

from gpu_kit.ledger import Facts, problems
from gpu_kit.rig import ON_CUDA
from sgl_eagle3.bench.turns import new_salt
from sgl_eagle3.servers.client import Client, TokenIds
from sgl_eagle3.testing.lossless import TOLERANCE, greedy, logprobs
from support import tiny

# Of a log-probability. A logit between 16 and 32 moves in steps of 0.125 in bfloat16.
TIE = 0.375 if ON_CUDA else TOLERANCE
_NOISE_ALLOWED = 3  # times that of a prefill


def prefill(server: Client, prompt: TokenIds, answer: TokenIds) -> torch.Tensor:
    """[answer, (its token's, the best token's)] log-probabilities. A prefill takes no drafts."""
    scores = server.generate(
        input_ids=prompt + answer,
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        logprob_start_len=len(prompt) - 1,
        top_logprobs_num=1,
        cache_salt=new_salt(),
    )["meta_info"]
    rows = zip(scores["input_token_logprobs"], scores["input_top_logprobs"], strict=True)
    return torch.tensor([(given[0], best[0][0]) for given, best in list(rows)[-len(answer) :]])


def widest_gap(server: Client, prompts: Sequence[TokenIds], answers: Sequence[TokenIds]) -> float:
    """How far any token is behind the first choice. This sees past a tie, where two texts part."""
    scores = [prefill(server, *pair) for pair in zip(prompts, answers, strict=True)]
    return torch.cat(scores).diff().nan_to_num(math.inf).max().item()


def against_transformers(server: Client, plain: Client, gpt_oss: str) -> Facts:
    """A wrong window or sink seldom changes a token, so this compares log-probabilities."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(gpt_oss, **options).requires_grad_(False)
    prompts = tiny.prompts(*[4] * 8)
    answers = greedy(server, prompts, [32] * len(prompts))
    texts = [(prompt, each["output_ids"]) for prompt, each in zip(prompts, answers, strict=True)]

    def reference() -> torch.Tensor:
        tokens = torch.tensor([prompt + answer for prompt, answer in texts])
        scores = model(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])
        return scores[:, len(prompts[0]) - 1 :].flatten()

    once = reference()
    # fa3 verifies a tree in two passes, but only in the layers that have no window.
    for layer, kind in zip(model.model.layers, model.config.layer_types, strict=True):
        layer.self_attn.sinks += math.log(2) * (kind == "full_attention")
    second_count = reference() - once
    error = torch.cat([logprobs(each) for each in answers]) - once
    noise = torch.cat([prefill(plain, *text)[:, 0] for text in texts]) - once
    # The share of a second count's effect that the error holds: rounding averages out of it.
    counted = 1 + (error @ second_count / second_count.square().sum()).item()
    error, noise = error.abs().mean().item(), noise.abs().mean().item()
    wrong = {
        "the sinks are counted twice": counted > 1.5,
        "the log-probabilities are off": not error <= _NOISE_ALLOWED * noise + TOLERANCE,
    }
    return {"sinks_counted": counted, "mean_error": error, "prefill_error": noise} | problems(wrong)
