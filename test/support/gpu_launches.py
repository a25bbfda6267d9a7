"""Launches to put to SGLang on faked GPUs, and checkpoints for them."""

import functools
import itertools
import json
import random
from dataclasses import dataclass

import pytest

from sgl_eagle3.cli.demo import HEAD
from sgl_eagle3.launch.flags import HEAD as HEAD_PATH
from sgl_eagle3.launch.flags import TARGET as TARGET_PATH
from sgl_eagle3.launch.flags import read_flags
from support.checkpoints import TARGET, Pair, Tensor

SHARED, DRAFT = "--attention-backend", "--speculative-draft-attention-backend"
PREFILL, DECODE = "--prefill-attention-backend", "--decode-attention-backend"
DETERMINISTIC, KV = "--enable-deterministic-inference", "--kv-cache-dtype"
BLOCKS, REJECTION = "--speculative-use-block-verification", "--speculative-use-rejection-sampling"
ON_POLICY = ("--rl-on-policy-target", "fsdp")
TREE = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")
WINDOW = 16  # of a windowed head
GOVERNOR = ("--eagle3-governor", "on")
BOTH_ON = ("--eagle3-lookup", "on", *GOVERNOR)
PATHS = {"model_path", "tokenizer_path", "served_model_name", "speculative_draft_model_path"}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}

# The architecture, model type and head size of each target.
TARGETS = {
    "gpt_oss": ("GptOssForCausalLM", "gpt_oss", 64),
    "llama": ("LlamaForCausalLM", "llama", 128),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "qwen3_moe", 128),
    "phi3": ("Phi3ForCausalLM", "phi3", 96),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", "qwen3_vl", 128),
}
# SGLang chooses these ones' backends by rules that the table does not, or not always, follow.
OTHER_TARGETS = {
    "gemma3": ("Gemma3ForCausalLM", "gemma3_text", 128),
    "gemma4": ("Gemma4ForCausalLM", "gemma4_text", 256),
    "deepseek": ("DeepseekV3ForCausalLM", "deepseek_v3", 64),
}


@dataclass(frozen=True)
class Case:
    target: str = "llama"
    topk: int | None = 1  # None gives none of the tree's three flags
    page_size: int | None = None
    flags: tuple = ()
    head: str = "sound"  # or another that `_checkpoints` knows
    gpus: str = "9.0"  # one rank for each
    variables: tuple = ()  # pairs of a name and a value

    def given(self, flag):
        return self.flags[self.flags.index(flag) + 1] if flag in self.flags else None

    def as_checked(self, root, version):
        """The target, the head and the Launch that `sgl-eagle3 check` reads from the command."""
        reading = read_flags(
            [str(word) for word in self.command(root)], [".".join(map(str, version))]
        )
        gpus = tuple(self.gpus.split())
        launch = reading.launch(dict(self.variables), gpus=gpus, sglang_version=version)
        return reading.values[TARGET_PATH], reading.values[HEAD_PATH], launch

    def command(self, root, speculates=True):
        target, head = _checkpoints(root, self.target, self.head)
        words = ["--model-path", target, "--speculative-draft-model-path", head]
        words += ["--speculative-algorithm", "EAGLE3", "--tp-size", len(self.gpus.split()) or 1]
        if self.topk:
            words += ["--speculative-num-steps", 3, "--speculative-eagle-topk", self.topk]
            words += ["--speculative-num-draft-tokens", 4]
        if self.page_size:
            words += ["--page-size", self.page_size]
        words += ["--random-seed", 0, *self.flags]
        if speculates:
            return words
        flags = itertools.accumulate(words, lambda last, word: word if _is_flag(word) else last)
        pairs = zip(flags, words, strict=True)
        return [word for flag, word in pairs if not flag.startswith("--speculative")]


def _is_flag(word):
    return str(word).startswith("--")


@functools.cache
def _checkpoints(root, target, head):
    folder = root / f"{target} {head}"
    folder.mkdir()
    pair = Pair.sound(folder, fc_in=100 if head == "misfit" else 96)
    pair.with_head_dim(96 if head == "96 wide" else 64)
    if head == "windowed":
        pair.config |= {"sliding_window": WINDOW, "use_sliding_window": True}
    if head == "recommending":
        pair.config["eagle_config"] = {"recommended": {"steps": 4, "topk": 2, "draft_tokens": 6}}
    if head == "whole vocabulary":
        pair.config["draft_vocab_size"] = TARGET["vocab_size"]
        pair.tensors["lm_head.weight"] = Tensor((TARGET["vocab_size"], TARGET["hidden_size"]))
        del pair.tensors["d2t"], pair.tensors["t2d"]
    if head == "long":
        pair.config["eagle_config"] = {"recommended_window": WINDOW}
    if head == "as bundled":
        bundled = json.loads((HEAD / "config.json").read_text())["eagle_config"]
        pair.config["eagle_config"] = {k: v for k, v in bundled.items() if "recommended" in k}
    if head == "older":
        tree = {"steps": 3, "topk": 4, "draft_tokens": 8}
        pair.config["eagle_config"] = {"recommended": tree, "recommended_window": WINDOW}
    architecture, family, head_dim = (TARGETS | OTHER_TARGETS)[target]
    text = TARGET | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim}
    text |= {"model_type": family, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family == "deepseek_v3":
        text |= LATENT
    if family == "qwen3_vl":
        nested = text | {"model_type": "qwen3_vl_text"}
        text = {"model_type": family, "text_config": nested, "vision_config": {}}
    pair.target = text | {"architectures": [architecture]}
    return pair.write().paths


def every_case(**values):
    return [
        Case(**dict(zip(values, row, strict=True))) for row in itertools.product(*values.values())
    ]


def pairwise_cases(**values):
    """A few cases, among which every two values of different fields meet."""
    rng, cases = random.Random(0), []

    def pairs(row):
        return set(itertools.combinations(row.items(), 2))

    unmet = {
        pair
        for a, b in itertools.combinations(values, 2)
        for pair in itertools.product(*([(name, v) for v in values[name]] for name in (a, b)))
    }
    for pair in sorted(unmet, key=repr):
        if pair in unmet:
            tries = ({k: rng.choice(v) for k, v in values.items()} | dict(pair) for _ in range(30))
            row = max(tries, key=lambda row: len(pairs(row) & unmet))
            unmet -= pairs(row)
            cases.append(Case(**row))
    return cases


sampled_and_whole = pytest.mark.parametrize(
    "cases", [pairwise_cases, pytest.param(every_case, marks=pytest.mark.slow)]
)


def differences(ours, stock):
    return {k: (ours[k], stock[k]) for k in stock.arguments if ours[k] != stock[k]}
