"""Stands between the head's draft and SGLang's tree builder: ranks the nodes, and adds lookup's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.drafting.lookup import Lookup
from sgl_eagle3.drafting.merging import Candidates, Merger
from sgl_eagle3.drafting.tree import Trees
from sgl_eagle3_srt.rebinding import rebound

Drafted = tuple[Tensor, Tensor, Tensor, Tensor | None]


def draft_ranked(draft_forward: Callable[[Any], Drafted], forward_batch: Any) -> Drafted:
    """A tree with its likeliest node first. Runs inside the draft graph.

    The nodes' scores leave the graph in the place of rejection sampling's probabilities.
    """
    kept_scores: list[Tensor] = []

    def rank(scores: Any, tokens: Any, expanded: Any, nodes: int) -> tuple[Tensor, ...]:
        # Stable, so a child as likely as its parent comes after it.
        best, kept = torch.cat(scores, 1).flatten(1).sort(descending=True, stable=True)
        kept = kept[:, : nodes - 1]
        kept_scores.append(best[:, : nodes - 1])
        return torch.cat(expanded, 1), kept, torch.cat(tokens, 1).gather(1, kept)

    with rebound(stock, "organize_draft_results", rank):
        expanded, kept, tokens, _ = draft_forward(forward_batch)
    return expanded, kept, tokens, kept_scores[0]


class Grafter:
    def __init__(self, lookup: Lookup | None, device: str) -> None:
        self._lookup, self._merger = lookup, Merger(device)
        self._candidates: Candidates | None = None

    def start_texts(self, batch: Any, first_tokens: Tensor) -> None:
        """After a prefill. The host has each whole text, of which the prefix cache skips a part."""
        if self._lookup is None:
            return
        for request in batch.reqs:
            if request.extend_end >= len(request.full_untruncated_fill_ids):  # its last chunk
                self._lookup.start(request.kv.req_pool_idx, request.get_fill_ids())
        ones = torch.ones_like(batch.seq_lens)
        self._lookup.append(batch.req_pool_indices, batch.seq_lens, first_tokens[:, None], ones)

    def build_verify_input(
        self,
        build: Callable[..., Any],
        batch: Any,
        draft_input: Any,
        expanded: Tensor,
        kept: Tensor,
        tokens: Tensor,
        scores: Tensor | None,
        **options: Any,
    ) -> Any:
        topk, drafts = options["topk"], tokens.shape[1]
        if topk == 1:
            if self._lookup is not None:  # SGLang keeps no probabilities for a chain
                certain = torch.ones_like(tokens, dtype=torch.float32)
                tokens = self._merger.best_chain(self._offer(batch, Trees.chains(tokens), certain))
            return build(batch, draft_input, expanded, kept, tokens, None, **options)

        assert scores is not None
        trees = Trees.linked(tokens, kept, expanded.gather(1, kept // topk), options["num_steps"])
        if self._lookup is not None:
            of_parents = F.pad(scores, (1, 0), value=1).gather(1, trees.parents())
            trees = self._merger.best_tree(self._offer(batch, trees, scores / of_parents))
        # To the builder, candidate c is a child of expanded[c // topk]. With a topk and a depth
        # as large as the tree, that can spell any shape.
        kept = trees.parents() * drafts + torch.arange(drafts, device=kept.device)
        expanded = F.pad(kept, (1, drafts * (drafts - 2) if drafts > 1 else 0), value=-1)
        any_shape = options | {"topk": drafts, "num_steps": drafts}
        verify_input = build(batch, draft_input, expanded, kept, trees.tokens, None, **any_shape)
        verify_input.topk = topk
        return verify_input

    def note_accepted(self, batch: Any, result: Any) -> None:
        if self._lookup is None:
            return
        tokens, counts = result.next_token_ids.view(len(batch.seq_lens), -1), result.accept_lens
        self._lookup.append(batch.req_pool_indices, batch.seq_lens + 1, tokens, counts)
        if self._candidates is not None:
            self._merger.learn(self._candidates, tokens, counts)
            self._candidates = None

    def _offer(self, batch: Any, head: Trees, probabilities: Tensor) -> Candidates:
        assert self._lookup is not None
        # A text is one token longer than its KV cache.
        rows, lengths = batch.req_pool_indices, batch.seq_lens + 1
        found = self._lookup.continuation(rows, lengths, head.tokens.shape[1])
        self._candidates = self._merger.candidates(head, probabilities, found)
        return self._candidates
