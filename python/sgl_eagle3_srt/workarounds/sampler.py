"""Gives each request the token that plain decoding would, where SGLang's verification does not.

A request that cannot be verified takes no drafts, and the plain sampler draws its one token.
Penalties can be, once they are counted anew: 0.5.23 counts one token for each step, a step late
under the overlap scheduler, and starts over after a retraction. Other batches run none of this.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.layers import sampler as plain
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.speculative import eagle_utils
from sglang.srt.speculative import eagle_worker_common as stock
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from sgl_eagle3.drafting.budget import cut_paths
from sgl_eagle3.drafting.device import to_device
from sgl_eagle3_srt.base.scope import grammars_roll_back, needs_plain_sampler, speculates
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Batch, Request, Scheduler
from sgl_eagle3_srt.workarounds.penalties import penalize

_SCHEDULER = "srt.managers.scheduler.Scheduler"


@Around(f"{_SCHEDULER}.run_batch", "batch")
def run_batch(
    original: Callable[..., Any], scheduler: Scheduler, batch: Batch, *args: Any, **kw: Any
) -> Any:
    if not (batch.reqs and speculates()):
        return original(scheduler, batch, *args, **kw)
    info, runner = batch.sampling_info, scheduler.tp_worker.model_runner
    is_plain = [needs_plain_sampler(request) for request in batch.reqs]
    is_penalized = versions.HAS_OLD_SAMPLER and info.penalizer_orchestrator.is_required
    only_scores = all(request.sampling_params.max_new_tokens == 0 for request in batch.reqs)
    if not (is_penalized or only_scores or any(is_plain)):
        return original(scheduler, batch, *args, **kw)
    step = _Step(scheduler, runner, batch.reqs, is_plain, only_scores)
    with (
        patched(runner, "sample", functools.partial(step.sample, runner.sample)),
        patched(stock, "eagle_sample", functools.partial(step.verify, stock.eagle_sample)),
    ):
        return original(scheduler, batch, *args, **kw)


@Around(versions.TRAVERSE_TREE, "retrieve_next_token retrieve_next_sibling")
def mask_root_alone(original: Callable[..., None], children: Tensor, *args: Any, **kw: Any) -> None:
    """Around the walk of a request's grammar through its tree."""
    if not grammars_roll_back() and speculates():
        children = torch.full_like(children, -1)
    original(children, *args, **kw)


@dataclass
class _Step:
    scheduler: Scheduler
    runner: Any
    requests: list[Request]
    is_plain: list[bool]
    only_scores: bool

    def sample(self, original: Callable[..., Any], output: Any, batch: Any, **kwargs: Any) -> Any:
        """After a prefill, which retracted requests and those of a mixed chunk also take."""
        with self._up_to_date(output, batch.sampling_info):
            if not (self.only_scores and batch.return_logprob):
                return original(output, batch, **kwargs)
            # A plain server samples nothing here, so the token's log-probability is left out.
            unreported = replace(output, next_token_logits=output.next_token_logits.clone())
            self.runner.compute_logprobs_only(output, batch)
            return original(unreported, batch, **kwargs)

    def verify(
        self,
        original: Callable[..., Any],
        trees: Any,
        batch: Batch,
        output: Any,
        *args: Any,
        **kw: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        with self._up_to_date(output, batch.sampling_info, trees):
            tokens, counts, paths = original(trees, batch, output, *args, **kw)
            if not any(self.is_plain):
                return tokens, counts, paths
            nodes, (logits, info) = (
                trees.draft_token_num,
                versions.verified_with(batch, output, *args),
            )
            drawn = self._draw(logits[::nodes], info, batch.seq_lens)
        is_plain = to_device(self.is_plain, tokens.device)
        tokens[::nodes] = torch.where(is_plain, drawn, tokens[::nodes])
        paths, counts = cut_paths(paths, torch.where(is_plain, 1, nodes), nodes)
        return tokens, counts, paths

    def _draw(self, logits: Tensor, info: Any, positions: Tensor) -> Any:
        """The sampler gets a copy to overwrite, since log-probabilities are taken later."""
        if versions.HAS_OLD_SAMPLER and info.has_custom_logit_processor:
            plain.apply_custom_logit_processor(logits, info)
            info = replace(info, has_custom_logit_processor=False)
        own = LogitsProcessorOutput(logits.clone(memory_format=torch.contiguous_format))
        return self.runner.sampler(own, info, False, None, None, positions)

    @contextlib.contextmanager
    def _up_to_date(self, output: Any, info: Any, trees: Any = None) -> Iterator[None]:
        """Penalties and logit processors see each request's whole output, as they do on 1.0.1."""
        is_penalized = versions.HAS_OLD_SAMPLER and info.acc_additive_penalties is not None
        with contextlib.ExitStack() as patches:
            if is_penalized or (versions.HAS_OLD_SAMPLER and info.has_custom_logit_processor):
                for request, tokens in self._queued_tokens():
                    patches.enter_context(
                        patched(request, "output_ids", copy.copy(request.output_ids))
                    )
                    request.output_ids.extend(tokens)
            if is_penalized:
                penalize(output.next_token_logits, self.requests, trees)
                patches.enter_context(patched(info, "acc_additive_penalties", None))
                patches.enter_context(patched(info, "acc_scaling_penalties", None))
            yield

    def _queued_tokens(self) -> Iterator[tuple[Request, list[int]]]:
        """What the overlap scheduler has yet to append to the outputs.

        This step's forward is already launched, so the device works while the last is waited for.
        """
        running = set(self.requests)
        for batch, result in getattr(self.scheduler, "result_queue", ()):
            if result.next_token_ids is None or running.isdisjoint(batch.reqs):
                continue
            result.copy_done.synchronize()
            rows = result.next_token_ids.view(len(batch.reqs), -1).tolist()
            counts = [1] * len(rows) if result.accept_lens is None else result.accept_lens.tolist()
            for request, row, count in zip(batch.reqs, rows, counts, strict=True):
                if request in running and request.inflight_middle_chunks <= 0:
                    yield request, row[:count]


@Around(
    "srt.speculative.eagle_utils.eagle_sample", "verify_input batch", when=versions.HAS_OLD_SAMPLER
)
def filter_jointly(
    original: Callable[..., Any], trees: Any, batch: Batch, *args: Any, **kwargs: Any
) -> Any:
    """Applies top_k, top_p and min_p to the same distribution, as the plain sampler does.

    0.5.23 verifies with top_k first and renormalises, so top_p then cuts too much, and it ignores
    min_p. Ranks and ratios survive renormalising, so all three are exact if top_p comes first.
    """
    info = batch.sampling_info
    is_wrong = info is not None and (
        info.need_min_p_sampling or (info.need_top_k_sampling and info.need_top_p_sampling)
    )
    if not (is_wrong and speculates()):
        return original(trees, batch, *args, **kwargs)
    softmax, has_top_p = eagle_utils.sampling_softmax, info.need_top_p_sampling
    nodes = trees.draft_token_num

    def all_but_top_k(*args: Any, **kwargs: Any) -> Tensor:
        probs: Tensor = softmax(*args, **kwargs)
        if has_top_p:
            probs = eagle_utils.top_p_renorm_prob(probs, info.top_ps.repeat_interleave(nodes))
        if info.need_min_p_sampling:
            floor = probs.amax(1) * info.min_ps.repeat_interleave(nodes)
            probs = probs * (probs >= floor[:, None])
            probs /= probs.sum(1, keepdim=True)
        return probs

    with (
        patched(eagle_utils, "sampling_softmax", all_but_top_k),
        patched(info, "need_top_p_sampling", False),
    ):
        return original(trees, batch, *args, **kwargs)


@Around(f"{_SCHEDULER}._handle_generate_request", "recv_req", when=not versions.HAS_OLD_SAMPLER)
def admit_min_p(
    original: Callable[..., Any], scheduler: Scheduler, recv_req: Any, *args: Any, **kwargs: Any
) -> Any:
    """1.0.1 applies it in verification, but refuses it. Only a sampling mask does lack it."""
    is_refused = recv_req.sampling_params.min_p > 0 and not recv_req.return_sampling_mask
    if not (is_refused and speculates()):
        return original(scheduler, recv_req, *args, **kwargs)
    with patched(scheduler, "spec_algorithm", SpeculativeAlgorithm.NONE):
        return original(scheduler, recv_req, *args, **kwargs)


@Around("srt.speculative.eagle_worker_v2.EAGLEWorkerV2._build_trivial_verify_input")
def with_int64_candidates(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A step without drafts verifies the last token, which 0.5.23 keeps in int32.

    CUDA's verify kernels refuse that type. Only the overlap scheduler converts it.
    """
    verify_input = original(*args, **kwargs)
    verify_input.draft_token = verify_input.draft_token.long()
    return verify_input
