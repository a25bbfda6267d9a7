"""Stands between the head's draft and SGLang's tree builder: ranks the nodes, and adds lookup's."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3.drafting.tree import Beam
from sgl_eagle3_srt.base.draft_trace import to_host, trace_of
from sgl_eagle3_srt.compat.patching import patched

Drafted = tuple[Tensor, Tensor, Tensor, Tensor | None]


def draft_ranked(draft_forward: Callable[[], Drafted]) -> Drafted:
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

    with patched(stock, "organize_draft_results", rank):
        expanded, kept, tokens, _ = draft_forward()
    return expanded, kept, tokens, kept_scores[0]


def parents_of(expanded: Tensor, kept: Tensor, topk: int) -> Tensor:
    """By node, where 0 is the root."""
    return Beam(expanded, kept, topk).parents()


class DraftMerger:
    def __init__(self, drafter: NgramDrafter | None) -> None:
        self._drafter = drafter
        self._first_choices: Tensor | None = None  # the head's, in the step under way

    def start_texts(self, batch: Any, first_tokens: Tensor) -> None:
        """After a prefill. The host has each whole text, of which the prefix cache skips a part."""
        if self._drafter is None:
            return
        decoding = set(batch.decoding_reqs or ())  # in a mixed batch; their texts only grow
        for request in batch.reqs:
            is_last_chunk = request.extend_end >= len(request.full_untruncated_fill_ids)
            if is_last_chunk and request not in decoding:
                self._drafter.proposer.start(request.kv.req_pool_idx, request.get_fill_ids())
        rows, lengths = batch.req_pool_indices, batch.seq_lens
        self._drafter.accept(rows, lengths - 1, first_tokens[:, None], torch.ones_like(lengths))

    def merge(
        self, batch: Any, tokens: Tensor, parents: Tensor, scores: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The draft with lookup's nodes merged in. A chain has no scores, and keeps its shape."""
        if self._drafter is None:
            return tokens, parents
        self._keep_first_choices(tokens)
        if scores is None:
            return self._drafter.chain(*_texts(batch), tokens), parents
        return self._drafter.tree(*_texts(batch), tokens, parents, scores)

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
        topk = options["topk"]
        if topk == 1:
            tokens, _ = self.merge(batch, tokens, kept, None)
            return build(batch, draft_input, expanded, kept, tokens, None, **options)

        beam = Beam(expanded, kept, topk)
        if self._drafter is None:
            beam = Beam.with_parents(beam.parents())
        else:
            self._keep_first_choices(tokens)
            tokens, beam = self._drafter.beam(*_texts(batch), tokens, beam, scores)
        options |= {"topk": beam.topk, "num_steps": beam.topk}
        verify_input = build(batch, draft_input, beam.expanded, beam.kept, tokens, None, **options)
        verify_input.topk = topk
        return verify_input

    def note_accepted(self, batch: Any, result: Any) -> None:
        if self._drafter:
            tokens = result.next_token_ids.view(len(batch.reqs), -1)
            self._drafter.accept(*_texts(batch), tokens, result.accept_lens)
            if self._first_choices is not None:
                trace = trace_of(result)
                trace.first_choices, self._first_choices = self._first_choices, None
                trace.looked_up = to_host(self._drafter.looked_up)
                trace.paths = to_host(result.accept_index)

    def _keep_first_choices(self, tokens: Tensor) -> None:
        # To copy a column alone, a GPU would first launch a kernel that packs it.
        self._first_choices = to_host(tokens)[:, 0]


def _texts(batch: Any) -> tuple[Tensor, Tensor]:
    """A text's last token comes right after its KV cache."""
    return batch.req_pool_indices, batch.seq_lens
