"""A tiny DeepSeek-V3 whose checkpoint holds a trained MTP layer, as the published one does."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from sgl_eagle3.testing.models import HIDDEN, SIZES, TinyTarget
from support import mla, tiny

# SGLang gives the MTP layer experts, however dense the target's own layers are.
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
_LAYERS = 3


def target(folder, updates=150):
    layers = {"num_hidden_layers": _LAYERS, "first_k_dense_replace": _LAYERS}
    made = TinyTarget(folder, {"model_type": "deepseek_v3"} | SIZES | mla.LATENT | EXPERTS | layers)
    layer = MtpLayer(made)
    layer.fit(updates)
    weights, config = folder / "model.safetensors", folder / "config.json"
    stored = {f"model.layers.{_LAYERS}.{name}": t for name, t in layer.stored().items()}
    save_file(load_file(weights) | stored, weights, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 1}))
    return made


class MtpLayer(nn.Module):
    def __init__(self, target):
        super().__init__()
        torch.manual_seed(1)
        self.target = target
        sizes = SIZES | mla.LATENT | EXPERTS | {"first_k_dense_replace": 0}
        config = DeepseekV3Config(**sizes, attn_implementation="eager")
        self.decoder = deepseek.DeepseekV3DecoderLayer(config, 0)
        for weight in (*self.decoder.mlp.experts.parameters(), self.decoder.mlp.gate.weight):
            nn.init.normal_(weight, std=0.05)
        norms = (nn.RMSNorm(HIDDEN, config.rms_norm_eps) for _ in range(3))
        self.enorm, self.hnorm, self.norm = norms
        self.eh_proj = nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
        self.rope = deepseek.DeepseekV3RotaryEmbedding(config)

    def forward(self, tokens, states):
        """The first draft step's logits; `states` are the target's, one position earlier."""
        model, length = self.target.model, tokens.shape[1]
        embedded = model.model.embed_tokens(tokens)
        state = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], -1))
        state = self.decoder(
            state,
            attention_mask=torch.full((length, length), -torch.inf).triu(1),
            position_embeddings=self.rope(state, torch.arange(length)[None]),
        )
        return model.lm_head(self.norm(state))

    def fit(self, updates):
        text = torch.tensor(tiny.prompts(*[24] * 256, seed=7))
        states, logits = self.target.states(text, ())
        optimizer = torch.optim.Adam(self.parameters(), 5e-3)
        for _ in range(updates):
            rows = torch.randint(len(text), (16,))
            guessed = self(text[rows, 1:], states[rows, :-1]).flatten(0, 1)
            F.cross_entropy(guessed, logits[rows, 1:].flatten(0, 1).softmax(-1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def stored(self):
        tensors = {name.removeprefix("decoder."): t for name, t in self.state_dict().items()}
        tensors["shared_head.norm.weight"] = tensors.pop("norm.weight")
        gate, up = tensors.pop("mlp.experts.gate_up_proj").chunk(2, 1)
        projections = {"gate": gate, "up": up, "down": tensors.pop("mlp.experts.down_proj")}
        return tensors | {
            f"mlp.experts.{expert}.{name}_proj.weight": weight.clone()
            for name, weights in projections.items()
            for expert, weight in enumerate(weights)
        }
