"""The user's own command, in an ordinary process."""

import collections
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM

from sgl_eagle3.check import check
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.model import acceptance
from sgl_eagle3.model.drafter import TargetWeights, load_drafter
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.samples import Sample
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from support import eagle

COMMON = list(map(str, range(3, 2000)))  # token ids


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
        # Without log-probabilities, the lm_head is screened wherever only its argmax counts.
        greedy = {"temperature": 0, "max_new_tokens": 20}
        screened = server.generate(input_ids=prompts, sampling_params=greedy)
        for settings in ({"logit_bias": dict.fromkeys(COMMON, -99)}, {"repetition_penalty": 2}):
            asked = {"input_ids": prompts[1], "sampling_params": greedy | settings}
            exact = server.generate(**asked, return_logprob=True)["output_ids"]
            assert server.generate(**asked)["output_ids"] == exact != screened[1]["output_ids"]
    assert [each["output_ids"] for each in screened] == [a["output_ids"][:20] for a in answers]
    assert (status["mode"], status["findings"]) == ("graph", [])
    assert "hooks applied" in log and "plain torch" not in log
    assert status["lookup"] and status["governor"]
    assert status["plan"]["tree"] == status["plan"]["recommended_largest"]
    model = AutoModelForCausalLM.from_pretrained(local_folder(TARGET), dtype=torch.float32)
    for prompt, answer in zip(prompts, answers, strict=True):
        eagle.assert_is_models(model, prompt, answer, tolerance=5e-4)


def test_the_bundled_head_alone_is_accepted_as_in_plain_pytorch(launch):
    folder, steps = local_folder(TARGET), 3
    plan = check(str(folder), str(HEAD)).plan
    drafter = load_drafter(plan, read_head(Folder(HEAD)), TargetWeights.load(folder))
    teacher = TransformersTeacher(folder, plan.taps, (), torch.device("cpu"))
    graph = ("--cuda-graph-bs-decode", 1)
    flags = eagle.flags(SimpleNamespace(folder=folder), HEAD, (steps, 1, steps + 1), graph)
    with launch(*flags, "--skip-server-warmup", env={"SGL_EAGLE3_CPU_8BIT": "0"}) as server:
        prompt = server.tokenize(builtin_prompts()[0])
        [longer] = eagle.greedy(server, [prompt], [48])
        tokens = torch.tensor(prompt + longer["output_ids"])
        sample = Sample(tokens, teacher.read([tokens[:-1]])[0], len(prompt))
        [rounds] = acceptance.rounds(drafter, [sample], steps)
        accepted = [each.accepted for each in rounds if each.left > steps]
        [answer] = eagle.greedy(server, [prompt], [1 + len(accepted) + sum(accepted)])
    assert eagle.histogram(answer) == collections.Counter(accepted)
    assert eagle.accept_length([answer]) > 1.5
