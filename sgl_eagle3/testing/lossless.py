"""Holds a real server's greedy answers to transformers."""

import argparse
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from sgl_eagle3.bench import figures
from sgl_eagle3.bench.contenders import Contender, started
from sgl_eagle3.servers.client import Client, Completion
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready
from sgl_eagle3.testing.models import prompts

TOLERANCE = 1e-4  # of a log-probability in float32

_ABOVE_CHANCE = 1.1  # an accept length
_FLAGS = "--speculative-algorithm EAGLE3 --max-total-tokens 4096 --cuda-graph-bs-decode 1 2 4"
# These round the target's numbers on purpose. The values are those that do not.
_LOSSY_FLAGS = {
    "--dtype": ("auto", "float", "float32"),
    "--kv-cache-dtype": ("auto",),
    "--quantization": (),
    "--torchao-config": (),
}
_ENV = {
    "SGLANG_PLATFORM": "sgl_eagle3_cpu",
    "SGL_EAGLE3_GOVERNOR": "off",  # drafting never pays on a tiny model
    "SGL_EAGLE3_LOOKUP": "off",  # its drafts would hide a useless head
    "OMP_NUM_THREADS": "1",
}


def assert_lossless(target: str | Path, head: str | Path, *launch_flags: str) -> None:
    """Launches on the CPU. The server must speculate, and give transformers' greedy tokens."""
    model = AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )
    pair = ["--model-path", str(target), "--speculative-draft-model-path", str(head)]
    ours = Contender("EAGLE3", (*pair, *_FLAGS.split(), *_exact_flags(launch_flags)), _ENV)
    texts = prompts(5, 21, 9)
    with quickest_spawn() as spawn, started([ours], spawn) as [server]:
        wait_until_ready(server)
        status = server.info()["internal_states"][0].get("eagle3")
        if not status or status["mode"] == "plain":
            raise AssertionError(f"the server is not speculating through this plugin: {status}")
        answers = greedy(server, texts, lengths=(60, 9, 40))
    for prompt, answer in zip(texts, answers, strict=True):
        assert_is_models(model, prompt, answer)
    if (length := accept_length(answers)) < _ABOVE_CHANCE:
        raise AssertionError(f"the head drafts no better than chance: accept length {length:.2f}")


def _exact_flags(launch_flags: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in _LOSSY_FLAGS:
        parser.add_argument(flag, dest=flag)
    given, kept = parser.parse_known_args(launch_flags)
    for flag, value in vars(given).items():
        if value is not None and value not in _LOSSY_FLAGS[flag]:
            message = f"{flag} {value} is set aside: it is lossy by design, with or without a head"
            warnings.warn(message, stacklevel=3)
    return kept


def greedy(server: Client, texts: Sequence[list[int]], lengths: Sequence[int]) -> Any:
    settings = [{"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in lengths]
    return server.generate(input_ids=texts, sampling_params=settings, return_logprob=True)


def logprobs(answer: Mapping[str, Any]) -> Tensor:
    return torch.tensor([entry[0] for entry in answer["meta_info"]["output_token_logprobs"]])


def assert_is_models(
    model: Any, prompt: list[int], answer: Mapping[str, Any], tolerance: float = TOLERANCE
) -> None:
    """Each token is transformers' first choice, or ties with it, at the same log-probability."""
    chosen = assert_first_choices(model, prompt, answer["output_ids"], tolerance)
    torch.testing.assert_close(logprobs(answer), chosen, atol=tolerance, rtol=0)


@torch.no_grad()
def assert_first_choices(
    model: Any, prompt: list[int], tokens: list[int], tolerance: float = TOLERANCE
) -> Tensor:
    """Returns transformers' log-probability of each token."""
    reference = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    reference = reference.log_softmax(-1)
    chosen: Tensor = reference[range(len(tokens)), tokens]
    torch.testing.assert_close(chosen, reference.max(-1).values, atol=tolerance, rtol=0)
    return chosen


def accept_length(answers: Sequence[dict[str, Any]]) -> float:
    length = figures.accept_length([Completion.from_reply(answer) for answer in answers])
    if length is None:
        raise AssertionError("no answer was drafted for")
    return length
