"""The user's own command, in an ordinary process."""

import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import TARGET
from sgl_eagle3.prompts import builtin_prompts
from support import eagle


def test_the_bundled_head_serves_with_no_further_flag(launch):
    print_head = [Path(sys.executable).with_name("sgl-eagle3"), "demo", "--print-head"]
    head = subprocess.run(print_head, capture_output=True, text=True, check=True).stdout.strip()
    assert sum(file.stat().st_size for file in Path(head).iterdir()) <= 25e6
    # A folder, because SGLang's own download needs a file listing that not every mirror serves.
    command = (
        "--model-path",
        local_folder(TARGET),
        "--device",
        "cpu",
        "--speculative-algorithm",
        "EAGLE3",
    )
    defaults = {"SGL_EAGLE3_LOOKUP": "", "SGL_EAGLE3_GOVERNOR": ""}
    with launch(
        *command, "--speculative-draft-model-path", head, env=defaults, cold=True
    ) as server:
        prompts = [server.tokenize(conversation) for conversation in builtin_prompts()[:3]]
        answers = eagle.greedy(server, prompts, [64, 20, 40])
        status, log = eagle.status(server), server.log
    assert (status["mode"], status["findings"]) == ("graph", [])
    assert "hooks applied" in log and "plain torch" not in log
    assert status["lookup"] and status["governor"]
    assert eagle.accept_length(answers) > 1  # how much more is the governor's choice, by the clock
    model = AutoModelForCausalLM.from_pretrained(local_folder(TARGET), dtype=torch.float32)
    for prompt, answer in zip(prompts, answers, strict=True):
        eagle.assert_is_models(model, prompt, answer, tolerance=5e-4)
