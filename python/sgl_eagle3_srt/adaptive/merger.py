"""Stands between the head's draft and SGLang's tree builder, and adds lookup's nodes to it."""

from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3.drafting.scoring import COST_UNITS
from sgl_eagle3.drafting.tree import Beam
from sgl_eagle3_srt.base.draft_trace import trace_of
from sgl_eagle3_srt.compat.protocols import Batch, StepResult


class Draft(NamedTuple):
    """[requests, drafts], the likeliest node first."""

    tokens: Tensor
    scores: Tensor  # the head's probability of each node's path
    beam: Beam | None = None  # a chain has none


class DraftMerger:
    def __init__(self, drafter: NgramDrafter | None) -> None:
        self._drafter = drafter
        self._has_merged = False
        self._first_choices: Tensor | None = None  # the head's, in the step under way

    def start_texts(self, batch: Batch, first_tokens: Tensor) -> None:
        """After a prefill. The host has each whole text, of which the prefix cache skips a part."""
        if self._drafter is None:
            return
        decoding = set(batch.decoding_reqs or ())  # in a mixed batch; their texts only grow
        if texts := {
            request.kv.req_pool_idx: request.get_fill_ids()
            for request in batch.reqs
            if request.extend_end >= len(request.full_untruncated_fill_ids)
            and request not in decoding
        }:
            self._drafter.start(list(texts), list(texts.values()))
        rows, lengths = _texts(batch)
        self._drafter.accept(rows, lengths - 1, first_tokens[:, None], torch.ones_like(lengths))

    def merge(
        self, batch: Batch, draft: Draft, has_head: bool = True
    ) -> tuple[Tensor, Beam | None]:
        """As many nodes, the likeliest of the head's and of lookup's."""
        tokens, scores, beam = draft
        self._has_merged = True
        # A copy, since the verify graph may reuse the draft graph's memory.
        self._first_choices = tokens[:, 0].clone() if has_head else None
        if self._drafter is None:
            return tokens, beam and Beam.with_parents(beam.parents())
        if beam is None:
            return self._drafter.chain(*_texts(batch), tokens, scores), None
        return self._drafter.beam(*_texts(batch), tokens, beam, scores)

    def chances(self, draft: Draft) -> Tensor:
        """That each node of the latest merge is accepted: as measured, or else as the head says."""
        if self._drafter is None:
            return draft.scores.nan_to_num(0).clamp_(0, 1)
        return (self._drafter.costs / -COST_UNITS).exp_()

    def note_accepted(self, batch: Batch, result: StepResult) -> None:
        if self._drafter:
            tokens = result.next_token_ids.view(len(batch.reqs), -1)
            self._drafter.accept(*_texts(batch), tokens, result.accept_lens)
        if self._has_merged:
            self._has_merged, trace = False, trace_of(result)
            trace.first_choices = self._first_choices
            if self._drafter:
                trace.looked_up, trace.paths = self._drafter.looked_up, result.accept_index


def _texts(batch: Batch) -> tuple[Tensor, Tensor]:
    """A text's last token comes right after its KV cache."""
    return batch.req_pool_indices, batch.seq_lens


def ngram_drafter_for(proposer: NgramProposer, device: str) -> NgramDrafter:
    if device == "cuda" and find_spec("triton"):  # ROCm goes by that name too
        from sgl_eagle3.drafting.fused.drafter import FusedNgramDrafter

        return FusedNgramDrafter(proposer, device)
    return NgramDrafter(proposer, device)
