"""Keeps a vision target's embeddings from a head of another width, which they would crash."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3_srt.models.validate import is_known_head


def with_fitting_embeddings(
    original: Callable[..., Any],
    worker: Any,
    batch: Any,
    target_hidden_states: Tensor,
    next_token_ids: Tensor,
    mm_input_embeds: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    head = worker.draft_runner.model
    if (
        mm_input_embeds is not None
        and is_known_head(head)
        and mm_input_embeds.shape[-1] != head.config.hidden_size
    ):
        # An image's ids are hashes, far above the vocabulary.
        with torch.no_grad():
            mm_input_embeds = head.model.embed_tokens(
                batch.input_ids.clamp(0, head.config.vocab_size - 1)
            )
    inputs = (batch, target_hidden_states, next_token_ids, mm_input_embeds)
    return original(worker, *inputs, *args, **kwargs)
