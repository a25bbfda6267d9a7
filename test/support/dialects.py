"""One of our heads, saved again as each other trainer would have saved the same weights."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from sgl_eagle3.check import Plan
from support.tiny import without

IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass
class Original:
    folder: Path
    plan: Plan
    target: str
    embedding: torch.Tensor  # the one that it was trained with

    def tensors(self, first_layer="layers.0"):
        stored = load_file(self.folder / "model.safetensors")
        return {name.replace("layers.0", first_layer): value for name, value in stored.items()}

    def layer(self):
        plan = self.plan
        return {
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": plan.hidden_size,
            "intermediate_size": plan.intermediate_size,
            "num_hidden_layers": plan.layers,
            "num_attention_heads": plan.heads,
            "num_key_value_heads": plan.kv_heads,
            "head_dim": plan.head_dim,
            "vocab_size": plan.vocab_size,
            "rms_norm_eps": plan.rms_norm_eps,
            "rope_theta": plan.rope_theta,
            "max_position_embeddings": 2048,
        }

    def config(self, architecture):
        return self.layer() | {
            "architectures": [architecture],
            "draft_vocab_size": self.plan.draft_vocab_size,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }

    @property
    def tapped_outputs(self):
        return [tap - 1 for tap in self.plan.taps]


def safeailab(head, folder):
    config = without(head.config("LlamaForCausalLM"), "head_dim") | {"torch_dtype": "float16"}
    _save(folder, config, as_float16(head.tensors("midlayer")), pickled=True)


def specforge(head, folder):
    config = head.config("LlamaForCausalLMEagle3") | {
        "eagle_config": {IDS: head.tapped_outputs},
        "sliding_window": 4,
        "use_sliding_window": False,
    }
    _save(folder, config, head.tensors("midlayer"))


def speculators(head, folder):
    rope = {"rope_type": "default", "rope_theta": head.plan.rope_theta}
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": head.target},
        },
        "transformer_layer_config": without(head.layer(), "rope_theta") | {"rope_parameters": rope},
        "draft_vocab_size": head.plan.draft_vocab_size,
        "target_hidden_size": None,
        IDS: list(head.plan.taps),
        "norm_before_residual": False,
    }
    tensors = head.tensors() | {"embed_tokens.weight": head.embedding}
    for index in range(1, head.plan.layers):
        norm = tensors.pop(f"layers.{index}.hidden_norm.weight")
        tensors[f"layers.{index}.input_layernorm.weight"] = norm
    _save(folder, config | dict.fromkeys(head.plan.switches, True), tensors)


def modelopt(head, folder):
    eagle_config = {
        IDS: head.tapped_outputs,
        "use_aux_hidden_state": True,
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
        "parallel_draft_step": 1,
    }
    unknown = dict.fromkeys(("rope_scaling", "attention_bias", "mlp_bias", "tie_word_embeddings"))
    config = head.config("LlamaForCausalLMEagle3") | unknown | {"eagle_config": eagle_config}
    _save(folder, config, without(head.tensors(), "t2d"))
    unquantized = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": None}}
    (folder / "hf_quant_config.json").write_text(json.dumps(unquantized))


def angelslim(head, folder):
    config = head.config("Eagle3LlamaForCausalLM") | {"tie_word_embeddings": True}
    _save(folder, config, head.tensors("midlayer"), pickled=True)


def deepspec(head, folder):
    """Two more taps, which `fc` ignores. No weights could make up for q/k norms, so it has none."""
    low, middle, high = head.tapped_outputs
    config = head.config("Qwen3Eagle3Model") | {
        "model_type": "qwen3",
        "target_layer_ids": [low, (low + middle) // 2, middle, (middle + high) // 2, high],
        "target_model_name_or_path": head.target,
        "ttt_length": 7,
    }
    tensors = head.tensors()
    first, second, third = tensors["fc.weight"].chunk(3, 1)
    ignored = torch.zeros_like(first)
    tensors["fc.weight"] = torch.cat([first, ignored, second, ignored, third], 1)
    _save(folder, config, tensors)


WRITERS = (safeailab, specforge, speculators, modelopt, angelslim, deepspec)


def as_float16(tensors):
    return {name: t.half() if t.is_floating_point() else t for name, t in tensors.items()}


def _save(folder, config, tensors, pickled=False):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
