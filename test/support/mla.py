"""A tiny DeepSeek target, and an MLA head for it, built from transformers' own layers."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from sgl_eagle3.testing.models import HIDDEN, SIZES, VOCAB, TinyTarget
from support import tiny

LATENT = {
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": tiny.CONTEXT,
}
# As DeepSeek's and Kimi's configs have it: the two mscales also change the softmax's scale.
YARN = {
    "type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": tiny.CONTEXT // 4,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def target(folder):
    dense = {"num_hidden_layers": tiny.LAYERS, "first_k_dense_replace": tiny.LAYERS}
    config = {"model_type": "deepseek_v3", "moe_layer_freq": 1}
    return TinyTarget(folder, config | SIZES | LATENT | dense)


class MlaHead(nn.Module):
    """Saved as the published heads are. It is trained on `taps`, and its config lists `ids`."""

    def __init__(self, folder, target, ids, taps, updates=100, **more):
        super().__init__()
        torch.manual_seed(1)
        self.folder, self.target, self.taps = folder, target, taps
        values = SIZES | LATENT | more
        values |= {
            "architectures": ["Eagle3DeepseekV2ForCausalLM"],
            "num_hidden_layers": 1,
            "draft_vocab_size": VOCAB,
            "rope_theta": 500.0,
            "rope_scaling": dict(YARN),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": ids},
        }
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(values | {"model_type": "kimi_k2"}))
        config = DeepseekV3Config(**values, attn_implementation="eager")
        layer = deepseek.DeepseekV3DecoderLayer(config, 0)
        for name in ("q_a_proj", "kv_a_proj_with_mqa"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * HIDDEN, outputs, bias=False))
        layer.hidden_norm = nn.RMSNorm(HIDDEN, config.rms_norm_eps)
        self.layers, self.norm = nn.ModuleList([layer]), nn.RMSNorm(HIDDEN, config.rms_norm_eps)
        self.fc = nn.Linear(len(taps) * HIDDEN, HIDDEN, bias=False)
        self.rope = deepseek.DeepseekV3RotaryEmbedding(config)
        self.norm_before_residual = more.get("norm_before_residual")
        self._fit(updates)
        lm_head = {"lm_head.weight": target.model.lm_head.weight}
        save_file(self.state_dict() | lm_head, folder / "model.safetensors", {"format": "pt"})

    def forward(self, tokens):
        """The first draft step's logits [sequences, length - 1, vocabulary]."""
        [layer], length = self.layers, tokens.shape[1] - 1
        state = self.fc(self.target.states(tokens[:, :-1], self.taps)[0])
        embedded = layer.input_layernorm(self.target.model.model.embed_tokens(tokens[:, 1:]))
        normed = layer.hidden_norm(state)
        angles = self.rope(state, torch.arange(length)[None])
        mask = torch.full((length, length), -torch.inf).triu(1)
        attended, _ = layer.self_attn(torch.cat([embedded, normed], -1), angles, mask)
        state = (normed if self.norm_before_residual else state) + attended
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        return self.target.model.lm_head(self.norm(state))

    def _fit(self, updates):
        optimizer = torch.optim.Adam(self.parameters(), 5e-3)
        for _ in range(updates):
            text = self.target.training_text
            rows = text[torch.randint(len(text), (8,))]
            F.cross_entropy(self(rows)[:, 2:-1].flatten(0, 1), rows[:, 4:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
