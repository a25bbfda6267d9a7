"""Real servers on CUDA: a tiny pair, and published heads if the machine has room for them."""

import importlib.util
import os

import pytest
import torch

from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.servers.server import start_server, wait_until_ready

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("sglang")),
    reason="no SGLang on CUDA",
)

DRAFTING = {"head alone": [], "adaptive": ["--eagle3-lookup=on", "--eagle3-governor=on"]}
# With the GiB that all GPUs together need.
PUBLISHED = [
    ("meta-llama/Llama-3.3-70B-Instruct", "lmsys/sglang-EAGLE3-LLaMA3.3-Instruct-70B", 155),
    ("openai/gpt-oss-120b", "lmsys/EAGLE3-gpt-oss-120b-bf16", 130),
    ("openai/gpt-oss-20b", "RedHatAI/gpt-oss-20b-speculator.eagle3", 40),
]
TIE = 0.5  # of a log-probability: SGLang's own bound between decode and prefill in bfloat16


def assert_speculates_losslessly(folder, flags, prompts_of, least_accept_length):
    """Each token ties with the first choice of a prefill, which takes no drafts."""
    flags = [*map(str, flags), "--speculative-algorithm=EAGLE3", "--eagle3-on-fault=error"]
    with start_server("EAGLE3", flags, folder / "server.log") as server:
        wait_until_ready(server, timeout=7200)
        status = server.info()["internal_states"][0]["eagle3"]
        assert status["mode"] == "graph"
        assert status["lookup"] or "--eagle3-lookup=on" not in flags  # its kernels compiled
        prompts = prompts_of(server)
        answers = server.complete(prompts, 64)
        for prompt, answer in zip(prompts, answers, strict=True):
            scores = server.generate(
                input_ids=prompt + answer.token_ids,
                sampling_params={"max_new_tokens": 0},
                return_logprob=True,
                logprob_start_len=0,
                top_logprobs_num=1,
            )["meta_info"]
            given, best = scores["input_token_logprobs"], scores["input_top_logprobs"]
            assert all(best[at][0][0] - given[at][0] < TIE for at in range(len(prompt), len(given)))
    assert accept_length(answers) > least_accept_length


@pytest.mark.parametrize("drafting", DRAFTING)
@pytest.mark.parametrize("topk", [1, 4])
def test_a_tiny_pair(tmp_path, topk, drafting):
    from support import eagle, tiny

    target = tiny.Target(tmp_path / "target", head_dim=64)
    head = tiny.TrainedHead(tmp_path / "head", target, head_dim=64)
    flags = eagle.flags(target, head, eagle.TREE if topk > 1 else eagle.CHAIN)
    prompts = tiny.prompts(5, 21, 9)
    assert_speculates_losslessly(tmp_path, flags + DRAFTING[drafting], lambda _: prompts, 1)


@pytest.mark.parametrize(("target", "head", "gib"), PUBLISHED)
def test_a_published_head(tmp_path, target, head, gib):
    if not os.environ.get("TEST_PUBLISHED"):
        pytest.skip("downloads up to 140 GB; set TEST_PUBLISHED=1")
    each = torch.cuda.get_device_properties(0).total_memory / 2**30
    sizes = [n for n in (1, 2, 4, 8) if n <= torch.cuda.device_count() and n * each >= gib]
    if not sizes:
        pytest.skip(f"needs {gib} GiB on up to 8 GPUs")
    flags = ["--model-path", target, "--speculative-draft-model-path", head, "--tp-size", sizes[0]]

    def prompts_of(server):
        return [server.tokenize(conversation) for conversation in builtin_prompts()]

    assert_speculates_losslessly(tmp_path, flags, prompts_of, 1.5)
