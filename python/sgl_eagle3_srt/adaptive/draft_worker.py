"""The draft worker with lookup or the governor: it scores its nodes, and can leave the head out."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.drafting.budget import Packing
from sgl_eagle3.drafting.tree import Beam
from sgl_eagle3_srt.adaptive.governor import Governor
from sgl_eagle3_srt.adaptive.merger import Draft, DraftMerger
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import patched
from sgl_eagle3_srt.compat.protocols import Batch, StepResult
from sgl_eagle3_srt.models.head import Eagle3Head
from sgl_eagle3_srt.speculative.worker import Eagle3DraftWorker

_MOST_TOKENS = 256


class DeferredDraftExtend:
    """The head's KV while it rests, written for many tokens at once before it next runs."""

    def __init__(self, draft_runner: Any) -> None:
        self._runner, head = draft_runner, draft_runner.model
        is_plain_pool = not versions.translates_kv_slots(draft_runner)
        self.is_usable = isinstance(head, Eagle3Head) and head.can_write_draft_kv and is_plain_pool
        self._steps: list[list[Tensor]] = []
        self._requests = 0

    def add(self, batch: Batch, result: StepResult, verified: Tensor | None) -> None:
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

    def write_prefill(self, batch: Batch, taps: Tensor, first_tokens: Tensor) -> None:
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


class AdaptiveDraftWorker(Eagle3DraftWorker):
    worker: Any  # that verifies these drafts
    merger: DraftMerger
    governor: Governor | None = None
    # Of the decode step under way: its contexts, and its rows if only some are verified.
    step: contextlib.ExitStack
    packing: Packing | None = None

    def draft_forward(self, forward_batch: Any, **options: Any) -> Any:
        """Runs in the draft graph, which the scores leave in rejection sampling's place."""
        draft = functools.partial(super().draft_forward, forward_batch, **options)
        return self._scored_chain(draft, forward_batch) if self.topk == 1 else _ranked_tree(draft)

    def draft(self, batch: Batch, **options: Any) -> Any:
        build = stock.build_eagle_verify_input
        if short := self.short_draft(batch):
            return self._verify_input(build, batch, short)

        def merge_and_build(*drafted: Any, **_: Any) -> Any:
            return self._verify_input(build, batch, self.draft_of(*drafted[2:]))

        with patched(stock, "build_eagle_verify_input", merge_and_build):
            return super().draft(batch, **options)

    def draft_of(self, expanded: Any, kept: Any, tokens: Tensor, scores: Tensor | None) -> Draft:
        """From what `draft_forward` returns."""
        if scores is None:
            scores = torch.ones_like(tokens, dtype=torch.float32)
        return Draft(tokens, scores, Beam(expanded, kept, self.topk) if self.topk > 1 else None)

    def short_draft(self, batch: Batch) -> Draft | None:
        """For a size of one step or none: a chain of the first choice, with room for lookup."""
        if not (self.governor and self.governor.drafts_short):
            return None
        state, (steps, nodes) = batch.spec_info, self.governor.size
        tokens = self.in_target_vocabulary(state.topk_index[:, :steps])
        padding = (0, nodes - 1 - steps)
        return Draft(F.pad(tokens, padding), F.pad(state.topk_p[:, :steps], padding))

    def in_target_vocabulary(self, tokens: Tensor) -> Tensor:
        return tokens if self.hot_token_id is None else self.hot_token_id[tokens]

    def merge(self, batch: Batch, draft: Draft) -> tuple[Tensor, Beam | None]:
        """Adds lookup's nodes, and settles which nodes are verified."""
        governor = self.governor
        merged = self.merger.merge(batch, draft, has_head=not governor or governor.size.steps > 0)
        if governor and (lens := governor.spend(batch, self.merger.chances(draft))) is not None:
            self.packing = Packing.of(lens, governor.size.nodes, governor.tokens)
        return merged

    def _draft_extend_for_prefill(
        self,
        batch: Batch,
        taps: Tensor,
        tokens: Tensor,
        images: Tensor | None = None,
        **options: Any,
    ) -> Any:
        self._deferred.write()
        if images is not None or not self._rests:
            return super()._draft_extend_for_prefill(batch, taps, tokens, images, **options)
        if not self._is_blank:
            self._deferred.write_prefill(batch, taps, tokens)
        state = stock.EagleDraftInput(
            bonus_tokens=tokens, num_tokens_per_req=1, num_tokens_for_logprob_per_req=1
        )
        self.worker._stub_skipped_draft_extend(batch, SimpleNamespace(next_draft_input=state))
        return state

    def _draft_extend_for_decode(
        self, batch: Batch, batch_result: StepResult, **options: Any
    ) -> None:
        extend = functools.partial(super()._draft_extend_for_decode, **options)
        # For a chain, SGLang takes the first choice without its probability.
        topk, state = self.topk, batch_result.next_draft_input
        with patched(self, "topk", max(2, topk)):
            self.extend_or_postpone(extend, batch, batch_result)
        state.topk_p = state.topk_p[:, :topk].contiguous()
        state.topk_index = state.topk_index[:, :topk].contiguous()

    def extend_or_postpone(
        self, extend: Callable[..., None], batch: Batch, result: StepResult
    ) -> None:
        if self._rests:
            if not self._is_blank:
                self._deferred.add(batch, result, self.packing and self.packing.packed)
            self.worker._stub_skipped_draft_extend(batch, result)
        else:
            self._deferred.write()
            extend(batch, result)

    def _verify_input(self, build: Callable[..., Any], batch: Batch, draft: Draft) -> Any:
        tokens, beam = self.merge(batch, draft)
        if self.packing and self.governor and (ragged := self.governor.states.ragged):
            self.step.enter_context(ragged.verifying(self.packing))
        requests, drafts = tokens.shape
        beam = beam or _chains(requests, drafts, tokens.device)
        verify_input = build(
            *(batch, batch.spec_info, beam.expanded, beam.kept, tokens, None),
            target_worker=self.target_worker,
            topk=beam.topk,
            num_steps=drafts,
            num_draft_tokens=drafts + 1,
            tree_mask_mode=self.tree_mask_mode,
            device=self.device,
        )
        verify_input.topk = self.worker.topk
        return verify_input

    def _scored_chain(self, draft: Callable[[], Any], forward_batch: Any) -> Any:
        if getattr(forward_batch, "draft_step_fold", None):  # a megakernel, which keeps no logits
            return draft()
        forward, probabilities = self.draft_runner.forward, [forward_batch.spec_info.topk_p]

        def forward_and_score(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            logits = output.logits_output.next_token_logits
            probabilities.append(logits.softmax(-1).amax(-1, keepdim=True))
            return output

        with patched(self.draft_runner, "forward", forward_and_score):
            *chain, _ = draft()
        return *chain, torch.cat(probabilities, 1).cumprod(1)

    @property
    def _rests(self) -> bool:
        """Whether the next step leaves the head out, whose KV is useless or is written alone."""
        rests = self.governor and self.governor.head_rests
        return bool(rests and (self._is_blank or self._deferred.is_usable))

    @property
    def _is_blank(self) -> bool:
        return bool(self.governor and self.governor.policy.is_blank)

    @functools.cached_property
    def _deferred(self) -> DeferredDraftExtend:
        return DeferredDraftExtend(self.draft_runner)


def _ranked_tree(draft: Callable[[], Any]) -> Any:
    kept_scores: list[Tensor] = []

    def rank(scores: Any, tokens: Any, expanded: Any, nodes: int) -> tuple[Tensor, ...]:
        # Stable, so a child as likely as its parent comes after it.
        best, kept = torch.cat(scores, 1).flatten(1).sort(descending=True, stable=True)
        kept = kept[:, : nodes - 1]
        kept_scores.append(best[:, : nodes - 1])
        return torch.cat(expanded, 1), kept, torch.cat(tokens, 1).gather(1, kept)

    with patched(stock, "organize_draft_results", rank):
        *tree, _ = draft()
    return *tree, kept_scores[0]


@functools.lru_cache(256)
def _chains(requests: int, drafts: int, device: torch.device) -> Beam:
    nodes = torch.arange(drafts, device=device).repeat(requests, 1)
    return Beam(nodes - 1, nodes, 1)
