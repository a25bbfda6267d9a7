"""A tiny chat model that repeats its last token, and a head that therefore always guesses right.

Every layer is zero, so the embedding reaches the output unchanged. That makes answers and accept
lengths known in advance, for tests of what measures them.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, LAYERS = 64, 8
ECHOED = ">"  # the chat template ends with it

_TOKENS = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
_EMBEDDING = np.random.default_rng(0).standard_normal((len(_TOKENS), HIDDEN))
_CONFIG = {
    "model_type": "llama",
    "vocab_size": len(_TOKENS),
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 0,
    "torch_dtype": "float32",
}


def write_echo_target(folder: Path) -> str:
    tensors = {
        "model.embed_tokens.weight": _EMBEDDING,
        "model.norm.weight": np.ones(HIDDEN),
        "lm_head.weight": _EMBEDDING,
    }
    for index in range(LAYERS):
        tensors |= _idle_layer(f"model.layers.{index}", inputs=HIDDEN)
    _write(folder, tensors, architectures=["LlamaForCausalLM"], num_hidden_layers=LAYERS)

    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _TOKENS[0],
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}" + ECHOED,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def write_echo_head(folder: Path, target_hidden: int = HIDDEN) -> str:
    tensors = _idle_layer("midlayer", inputs=2 * HIDDEN) | {
        "midlayer.hidden_norm.weight": np.ones(HIDDEN),
        "fc.weight": np.eye(HIDDEN, 3 * target_hidden),
        "norm.weight": np.ones(HIDDEN),
        "lm_head.weight": _EMBEDDING,
    }
    _write(
        folder,
        tensors,
        architectures=["LlamaForCausalLMEagle3"],
        num_hidden_layers=1,
        draft_vocab_size=len(_TOKENS),
    )
    return str(folder)


def _idle_layer(prefix: str, inputs: int) -> dict[str, np.ndarray]:
    square = ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    weights = {name: np.zeros((HIDDEN, HIDDEN)) for name in square}
    weights |= {f"self_attn.{name}_proj": np.zeros((HIDDEN, inputs)) for name in "qkv"}
    weights |= {f"{name}_layernorm": np.ones(HIDDEN) for name in ("input", "post_attention")}
    return {f"{prefix}.{name}.weight": weight for name, weight in weights.items()}


def _write(folder: Path, tensors: dict[str, np.ndarray], **config: object) -> None:
    (folder / "config.json").write_text(json.dumps(_CONFIG | config))
    float32 = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    save_file(float32, folder / "model.safetensors", {"format": "pt"})
