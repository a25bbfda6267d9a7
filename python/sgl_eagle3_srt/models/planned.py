"""What both classes of head take from the Plan: config, tensors in any dialect, and embedding."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_server_args, publish_role
from torch import Tensor
from transformers import DeepseekV3Config, LlamaConfig

from sgl_eagle3.checkpoint import canonical_name, required_tensors
from sgl_eagle3.checkpoint.export import sglang_config
from sgl_eagle3_srt.base.status import plan_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Resolution
from sgl_eagle3_srt.models.validate import BORROWABLE

Weights = Iterable[tuple[str, Tensor]]


if TYPE_CHECKING:
    from sglang.srt.models.llama_eagle3 import LlamaForCausalLMEagle3 as _StockHead
else:
    _StockHead = object
# get_config is told nothing but a path, and the launcher asks before it publishes its arguments.
_resolving: Any = None


class PlannedHead(_StockHead):
    """Stands before one of SGLang's heads among a class's bases."""

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        plan = plan_of(get_server_args())
        assert plan is not None
        self.plan = plan
        # Held back until the ranks vote: raising in the loader would strand peers at its barrier.
        self.load_error: Exception | None = None
        self._has_loaded = False

    def set_embed(self, embed: Tensor) -> None:
        if self.plan.embedding == "target":
            super().set_embed(embed)

    def set_embed_and_head(self, embed: Tensor, head: Tensor) -> None:
        own = self.model.embed_tokens.weight
        super().set_embed_and_head(own if self.plan.embedding == "head" else embed, head)

    def load_weights(self, weights: Weights) -> None:
        if self._has_loaded:
            super().load_weights(list(self._updated(weights)))  # all are checked before any loads
            return
        self._has_loaded = True
        missing = required_tensors(self.plan)
        try:
            super().load_weights(self._planned(weights, missing))
            if missing:
                raise ValueError(f"the head's files no longer hold {', '.join(missing)}")
        except Exception as error:
            self.load_error = error

    def _planned(self, weights: Weights, missing: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """The tensors that the Plan uses, under SGLang's names; struck from `missing` in turn."""
        plan, shapes = self.plan, required_tensors(self.plan)
        for stored_name, tensor in weights:
            name = canonical_name(stored_name)
            if name in ("d2t", "t2d"):
                if name != plan.token_map:
                    continue
                name, tensor = "d2t", tensor.long() if name == "d2t" else _offsets(tensor)
            elif stored_name in plan.unused_tensors or name not in shapes and not plan.quantization:
                continue
            if not plan.quantization and tensor.shape != shapes[name]:
                found, planned = list(tensor.shape), list(shapes[name])
                raise ValueError(f"{name} is {found} on disk, and {planned} in the Plan")
            missing.pop(name, None)
            if plan.quantization:  # packed weights go by other names
                missing.pop(f"{name.rpartition('.')[0]}.weight", None)
            yield name, tensor

    def _updated(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """An update while serving brings any subset, and may use SGLang's own fused names."""
        plan, shapes = self.plan, required_tensors(self.plan)
        for sent_name, tensor in weights:
            name = canonical_name(sent_name)
            if name == plan.token_map == "t2d":
                name, tensor = "d2t", _offsets(tensor)
            if name == "d2t":
                tensor = tensor.cpu()  # SGLang adds it to a range on the host
            elif sent_name in plan.unused_tensors or name in BORROWABLE and name not in shapes:
                continue
            if name in shapes and tensor.shape != shapes[name] and not plan.quantization:
                sent, served = list(tensor.shape), list(shapes[name])
                raise ValueError(f"{name} is {sent}, and the served head's is {served}")
            yield name, tensor


def _offsets(t2d: Tensor) -> Tensor:
    target_ids = t2d.nonzero().flatten()
    return target_ids - torch.arange(len(target_ids), device=t2d.device)


def norm_the_residual(_norm: object, inputs: tuple[Tensor, ...], normed: Tensor) -> None:
    """The layer has taken its input as the residual, so that is overwritten in place."""
    inputs[0].copy_(normed)


class _HeadConfig(LlamaConfig):
    def validate_architecture(self) -> None:
        """A head's width need not divide by its attention heads, since it states head_dim."""

    def validate(self) -> None:
        """The check has judged these values."""


class _MlaHeadConfig(DeepseekV3Config):
    def validate(self) -> None:
        """The check has judged these values."""


@Resolution("srt.arg_groups.speculative_hook.handle_speculative_decoding")
def resolve_draft(server_args: Any, step: Callable[[Any], None]) -> None:
    global _resolving
    _resolving = server_args
    step(server_args)


@Around(versions.GET_CONFIG, "model")
def read_config(original: Callable[..., Any], model: str, *args: Any, **kwargs: Any) -> Any:
    """From the Plan. The head's own config.json is never read here."""
    launch = get_server_args() if publish_role() == "scheduler" else _resolving
    plan = plan_of(launch)
    if plan is None or resolving_view(launch).speculative_draft_model_path != model:
        return original(model, *args, **kwargs)
    return (_MlaHeadConfig if plan.mla else _HeadConfig)(**copy.deepcopy(sglang_config(plan)))
