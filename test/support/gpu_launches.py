"""Launches to put to SGLang on faked GPUs, and checkpoints for them."""

import functools
import itertools
import json
import random
from dataclasses import dataclass

from sgl_eagle3.cli.demo import HEAD
from support.checkpoints import TARGET, Pair

SHARED, DRAFT = "--attention-backend", "--speculative-draft-attention-backend"
PREFILL, DECODE = "--prefill-attention-backend", "--decode-attention-backend"
DETERMINISTIC, KV = "--enable-deterministic-inference", "--kv-cache-dtype"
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


@dataclass(frozen=True)
class Case:
    target: str = "llama"
    topk: int | None = 1  # None gives none of the tree's three flags
    page_size: int | None = None
    flags: tuple = ()
    head: str = "sound"  # or another that `_checkpoints` knows
    gpus: str = "9.0"  # one rank for each

    def given(self, flag):
        return self.flags[self.flags.index(flag) + 1] if flag in self.flags else None

    def command(self, root):
        target, head = _checkpoints(root, self.target, self.head)
        words = ["--model-path", target, "--speculative-draft-model-path", head]
        words += ["--speculative-algorithm", "EAGLE3", "--tp-size", len(self.gpus.split())]
        if self.topk:
            words += ["--speculative-num-steps", 3, "--speculative-eagle-topk", self.topk]
            words += ["--speculative-num-draft-tokens", 4]
        if self.page_size:
            words += ["--page-size", self.page_size]
        return [*words, "--random-seed", 0, *self.flags]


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
    if head == "long":
        pair.config["eagle_config"] = {"recommended_window": WINDOW}
    if head == "as bundled":
        bundled = json.loads((HEAD / "config.json").read_text())["eagle_config"]
        pair.config["eagle_config"] = {k: v for k, v in bundled.items() if "recommended" in k}
    if head == "older":
        tree = {"steps": 3, "topk": 4, "draft_tokens": 8}
        pair.config["eagle_config"] = {"recommended": tree, "recommended_window": WINDOW}
    architecture, family, head_dim = TARGETS[target]
    text = TARGET | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim}
    text |= {"model_type": family, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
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


def differences(ours, stock):
    return {k: (ours[k], stock[k]) for k in stock.arguments if ours[k] != stock[k]}
