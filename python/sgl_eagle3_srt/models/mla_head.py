"""SGLang's EAGLE3 head with latent attention (MLA), built and loaded from the Plan."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from sglang.srt.models.kimi_k25_eagle3 import Eagle3DeepseekV2ForCausalLM
from torch import Tensor

from sgl_eagle3_srt.base.weight_events import on_weights_changed
from sgl_eagle3_srt.models.planned import PlannedHead, Weights, norm_the_residual

_FUSED = ("layers.0.self_attn.q_a_proj.weight", "layers.0.self_attn.kv_a_proj_with_mqa.weight")


class Eagle3MlaHead(PlannedHead, Eagle3DeepseekV2ForCausalLM):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        if "norm_before_residual" in self.plan.switches:
            self.model.midlayer.hidden_norm.register_forward_hook(norm_the_residual)
        # Weakly, so that a fallback frees this head.
        on_weights_changed(functools.partial(_derive_again, weakref.ref(self)))

    def post_load_weights(self) -> None:
        """SGLang derives two tensors from kv_b_proj anew, and graphs would keep the old ones."""
        attention = self.model.midlayer.self_attn
        keys, values = attention.w_kc, attention.w_vc
        super().post_load_weights()
        if keys is not None:
            attention.w_kc = keys.detach().copy_(attention.w_kc.detach())
            attention.w_vc = values.detach().copy_(attention.w_vc.detach())

    def _updated(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """SGLang fuses two projections, and drops either if the same update lacks the other."""
        assert self.plan.mla is not None
        sent = dict(PlannedHead._updated(self, weights))
        given = [sent[name] for name in _FUSED if name in sent]
        if len(given) == 1:
            fused = self.model.midlayer.self_attn.fused_qkv_a_proj_with_mqa.weight.data
            halves = fused.to(given[0]).split(
                [self.plan.mla.q_lora_rank, self.plan.mla.cached_width]
            )
            sent = dict(zip(_FUSED, halves, strict=True)) | sent
        yield from sent.items()


def _derive_again(reference: "weakref.ref[Eagle3MlaHead]", _changed: object) -> None:
    if (head := reference()) is not None:
        head.post_load_weights()
