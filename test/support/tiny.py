"""The tests' families of tiny targets, their heads, and what each should answer."""

import dataclasses
import json

import torch
from safetensors.torch import load_file, save_file

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.testing.miniatures import GEMMA4
from sgl_eagle3.testing.models import HIDDEN, SIZES, VOCAB, TinyHead, TinyTarget
from sgl_eagle3.testing.models import byte_tokenizer as byte_tokenizer
from sgl_eagle3.testing.models import prompts as prompts

# At these sizes threads only wait for each other, and on a busy machine they wait for minutes.
torch.set_num_threads(1)

LAYERS, CONTEXT = 8, 512
GPT_OSS_WINDOW = 8

_SIZES = SIZES | {"num_hidden_layers": LAYERS, "head_dim": 32, "max_position_embeddings": CONTEXT}
_GEMMA = {"sliding_window": 8, "tie_word_embeddings": True}
_FAMILIES = {
    "deepseek_v3": {
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 32),
        **dict.fromkeys(("head_dim", "qk_rope_head_dim"), 8),
        **dict.fromkeys(("qk_nope_head_dim", "v_head_dim"), 16),
        **dict.fromkeys(("num_key_value_heads", "n_routed_experts"), 4),
        **dict.fromkeys(("n_group", "topk_group", "moe_layer_freq"), 1),
        "num_experts_per_tok": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_parameters": {  # on a CPU, SGLang has no other for this family
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": CONTEXT // 4,
            **dict.fromkeys(("mscale", "mscale_all_dim"), 1.0),
        },
    },
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 32},
    "gemma4_text": _GEMMA | GEMMA4,
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96},
    "qwen3_5_text": {
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
    "llama": {},
    "qwen2": {"head_dim": 16},  # hidden / heads, which SGLang assumes for this family on a CPU
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "experts_per_token": 2,
        "swiglu_limit": 7.0,
        "sliding_window": GPT_OSS_WINDOW,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": CONTEXT // 4,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
    },
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
# Targets that read images: the family of the text part, and the vision tower's config.
_NESTED = {
    "gemma3": ("gemma3_text", _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}),
    "qwen3_5": ("qwen3_5_text", _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": HIDDEN}),
}
PLAN = Plan(
    hidden_size=HIDDEN,
    intermediate_size=96,
    heads=4,
    kv_heads=2,
    head_dim=32,
    vocab_size=VOCAB,
    draft_vocab_size=224,
    token_map="d2t",
    target_hidden_size=HIDDEN,
    target_layers=LAYERS,
    taps=(2, 4, 5),
    max_positions=CONTEXT,
    dtype="float32",
)


class Target(TinyTarget):
    def __init__(self, folder, family="llama", seed=0, **sizes):
        text_family, tower = _NESTED.get(family, (family, None))
        config = _SIZES | _FAMILIES[text_family] | sizes
        if tower:
            tied = config["tie_word_embeddings"]
            config = {"text_config": config, "vision_config": tower, "tie_word_embeddings": tied}
        super().__init__(folder, {"model_type": family} | config, seed)

    def logprobs(self, tokens):
        """[tokens, vocabulary]: of what follows each token."""
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)


class TrainedHead(TinyHead):
    def __init__(self, folder, target, updates=100, **changes):
        super().__init__(folder, target, dataclasses.replace(PLAN, **changes), updates)

    @torch.no_grad()
    def chain_rounds(self, prompt, answer, steps):
        """Drafts accepted in each round, for the rounds that end well within `answer`."""
        text = torch.tensor([prompt + answer])
        states, _ = self.target.states(text, self.plan.taps)
        guesses = self.ids[self.unroll(states, text, steps)[:, 0].argmax(-1)].tolist()
        tokens, at, rounds = prompt + answer, len(prompt) - 1, []
        while at + 2 + steps <= len(tokens):
            right = [guesses[step][at] == tokens[at + 2 + step] for step in range(steps)]
            rounds.append([*right, False].index(False))
            at += rounds[-1] + 1
        return rounds


def edited_copy(source, folder, config=lambda values: values, tensors=lambda values: values):
    """A copy of a head with its config and its tensors passed through the two functions."""
    folder.mkdir(parents=True)
    values = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config(values)))
    weights = tensors(load_file(source / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}
