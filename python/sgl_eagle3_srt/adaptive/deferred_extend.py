"""The head's keys and values while it does not draft, written for many tokens at once."""

from typing import Any

import torch
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.models.head import Eagle3Head

_MOST_TOKENS = 256


class DeferredDraftExtend:
    """Must be written before the head next runs."""

    def __init__(self, draft_runner: Any) -> None:
        self._runner, head = draft_runner, draft_runner.model
        is_plain_pool = not versions.translates_kv_slots(draft_runner)
        self.is_usable = isinstance(head, Eagle3Head) and head.can_write_draft_kv and is_plain_pool
        self._steps: list[list[Tensor]] = []
        self._requests = 0

    def add(self, batch: Any, result: Any, verified: Tensor | None) -> None:
        """The accepted tokens lie first among a request's nodes, and so among `verified` rows."""
        requests, nodes = len(batch.reqs), result.speculative_num_draft_tokens
        if requests != self._requests:  # a request has left, and its slots may have new owners
            self.write()
        self._requests = requests
        positions, slots = batch.seq_lens, batch.out_cache_loc
        if nodes > 1:
            depths = torch.arange(nodes, device=slots.device)
            positions = (positions[:, None] + depths).flatten()
            # The others go to slot 0, as padding does, lest they overwrite a later step's.
            slots = slots * (depths < result.accept_lens[:, None]).flatten()
        columns = result.logits_output.hidden_states, result.next_token_ids, positions, slots
        self._steps.append([c.clone() if verified is None else c[verified] for c in columns])
        if sum(len(taps) for taps, *_ in self._steps) >= _MOST_TOKENS:
            self.write()

    def write_prefill(self, batch: Any, taps: Tensor, first_tokens: Tensor) -> None:
        """The head pairs each position's state with the token after it."""
        prompts = batch.input_ids.split(batch.extend_lens)
        tails = stock._eagle_prefill_tail_tokens(batch, first_tokens).split(1)
        pairs = zip(prompts, tails, strict=True)
        tokens = torch.cat([part for prompt, tail in pairs for part in (prompt[1:], tail)])
        spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
        positions = torch.cat([torch.arange(at, at + n, device=taps.device) for at, n in spans])
        pool = self._runner.token_to_kv_pool
        self._runner.model.write_draft_kv(taps, tokens, positions, batch.out_cache_loc, pool)

    def write(self) -> None:
        if self._steps:
            columns = (torch.cat(column) for column in zip(*self._steps, strict=True))
            self._runner.model.write_draft_kv(*columns, self._runner.token_to_kv_pool)
            self._steps = []
