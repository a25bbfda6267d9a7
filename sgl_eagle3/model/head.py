"""An EAGLE3 head. Its state dict has the canonical names; embedding and lm_head stay outside."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.export import layer_config

# (layer index, q, k, v), each [tokens, heads, head dim], to [queries, heads, head dim]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Rows: TypeAlias = Tensor | slice
ALL = slice(None)


class Head(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        if "norm_before_fc" in plan.switches:
            self.input_norm = _norm(plan, plan.fc_in)
        if "fc_norm" in plan.switches:
            self.fc_norm = nn.ModuleList(_norm(plan, plan.target_hidden_size) for _ in plan.taps)
        if plan.taps:
            self.fc = nn.Linear(plan.fc_in, plan.hidden_size, plan.fc_bias)
        self.layers = nn.ModuleList(_Layer(plan, index) for index in range(plan.layers))
        self.norm = _norm(plan, plan.hidden_size)
        self.rope = rotary_embedding(plan)

    def project(self, taps: Tensor) -> Tensor:
        """From the target's states [tokens, taps x target hidden] to the head's first state."""
        if "norm_before_fc" in self.plan.switches:
            taps = self.input_norm(taps)
        if "fc_norm" in self.plan.switches:
            parts = zip(self.fc_norm, taps.chunk(len(self.fc_norm), -1), strict=True)
            taps = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(taps) if self.plan.taps else taps

    def forward(
        self,
        state: Tensor,  # [tokens, hidden]: of the token before each embedded one
        embedded: Tensor,  # [tokens, hidden]
        positions: Tensor,  # [tokens]
        attend: Attend,
        rows: Rows = ALL,  # the others only give keys and values
    ) -> tuple[Tensor, Tensor]:
        """One draft step. Returns the lm_head's input and the next step's state, for `rows`."""
        cos, sin = (table[0, :, None] for table in self.rope(state, positions[None]))
        for layer in self.layers:
            wanted = rows if layer is self.layers[-1] else ALL
            state = layer(state, embedded, cos, sin, attend, wanted)
        output = self.norm(state)
        return output, output if "norm_output" in self.plan.switches else state


class _Layer(nn.Module):
    def __init__(self, plan: Plan, index: int) -> None:
        super().__init__()
        self.plan, self.index = plan, index
        hidden, inner = plan.hidden_size, plan.intermediate_size
        inputs = 2 * hidden if index == 0 else hidden
        if index == 0:
            self.input_layernorm = _norm(plan, hidden)
        self.hidden_norm = _norm(plan, hidden, learned=bool(plan.taps or index))
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(inputs, plan.heads * plan.head_dim, plan.qkv_bias),
                "k_proj": nn.Linear(inputs, plan.kv_heads * plan.head_dim, plan.qkv_bias),
                "v_proj": nn.Linear(inputs, plan.kv_heads * plan.head_dim, plan.qkv_bias),
                "o_proj": nn.Linear(plan.heads * plan.head_dim, hidden, plan.o_bias),
            }
        )
        for name in ("q_norm", "k_norm"):
            is_on = "qk_norm" in plan.switches
            self.self_attn[name] = _norm(plan, plan.head_dim) if is_on else nn.Identity()
        self.post_attention_layernorm = _norm(plan, hidden)
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": nn.Linear(hidden, inner, plan.mlp_bias),
                "up_proj": nn.Linear(hidden, inner, plan.mlp_bias),
                "down_proj": nn.Linear(inner, hidden, plan.mlp_bias),
            }
        )

    def forward(
        self, state: Tensor, embedded: Tensor, cos: Tensor, sin: Tensor, attend: Attend, rows: Rows
    ) -> Tensor:
        attention, mlp, heads = self.self_attn, self.mlp, (-1, self.plan.head_dim)
        x = self.hidden_norm(state)
        if self.index == 0:
            state = x if "norm_before_residual" in self.plan.switches else state
            x = torch.cat([self.input_layernorm(embedded), x], -1)
        q = attention.q_norm(attention.q_proj(x[rows]).unflatten(-1, heads))
        k = attention.k_norm(attention.k_proj(x).unflatten(-1, heads))
        v = attention.v_proj(x).unflatten(-1, heads)
        q, k = q * cos[rows] + rotate_half(q) * sin[rows], k * cos + rotate_half(k) * sin
        state = state[rows] + attention.o_proj(attend(self.index, q, k, v).flatten(1))
        x = self.post_attention_layernorm(state)
        return state + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def rotary_embedding(plan: Plan) -> nn.Module:
    sizes = layer_config(plan) | {"hidden_size": plan.heads * plan.head_dim}
    return LlamaRotaryEmbedding(LlamaConfig(**sizes))


def _norm(plan: Plan, width: int, learned: bool = True) -> nn.RMSNorm:
    return nn.RMSNorm(width, plan.rms_norm_eps, elementwise_affine=learned)
