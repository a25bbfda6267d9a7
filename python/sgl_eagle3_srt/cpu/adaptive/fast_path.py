"""A decode step that fills the graphs' buffers itself.

Streaming the weights empties the caches, so SGLang's general step, which builds three batches and
checks for every feature, costs a CPU milliseconds. It is the reference, and takes other batches.
"""

import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_schedule, get_server_args, get_spec
from sglang.srt.speculative.eagle_info import EagleDraftInput
from torch import Tensor

from sgl_eagle3.drafting.tree import Beam
from sgl_eagle3_srt.adaptive.merger import Draft
from sgl_eagle3_srt.adaptive.worker import AdaptiveWorker
from sgl_eagle3_srt.base.draft_trace import trace_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import SetUp
from sgl_eagle3_srt.compat.protocols import Batch, StepResult
from sgl_eagle3_srt.cpu.adaptive.ngram_drafter import fastest_ngram_drafter
from sgl_eagle3_srt.cpu.attention import CpuAttentionBackend
from sgl_eagle3_srt.cpu.graph_backend import Array, RunnerGraphs, as_array
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.rowwise import Filters, sample

Draw = Callable[[list[int]], list[int]]  # the target's token after each of these nodes


@SetUp("srt.speculative.eagle_worker_v2.EAGLEWorkerV2")
def register() -> None:
    AdaptiveWorker.fast_path_cls = CpuFastPath
    AdaptiveWorker.new_ngram_drafter = staticmethod(fastest_ngram_drafter)


class CpuFastPath:
    """Belongs to the draft size that the worker was in when it was made."""

    @classmethod
    def of(cls, worker: Any) -> Self | None:
        return cls(worker) if _is_plain_launch(worker) and _has_all_graphs(worker) else None

    def __init__(self, worker: Any) -> None:
        draft, target = worker.draft_worker, worker.target_worker.model_runner
        self._steps, self._topk = worker.speculative_num_steps, draft.topk
        self._nodes = nodes = worker.speculative_num_draft_tokens
        self._worker, self._draft_worker = worker, draft
        self._draft = RunnerGraphs(draft.cuda_graph_runner) if self._steps > 1 else None
        self._verify = RunnerGraphs(target.decode_cuda_graph_runner)
        self._extend = RunnerGraphs(draft.cuda_graph_runner_for_draft_extend)
        self._pool, self._dtype = target.token_to_kv_pool, target.dtype
        self._table = worker.req_to_token_pool.req_to_token.numpy()
        self._masks = _masks_of(target.attn_backend, nodes)
        self._decodes = bool(draft.governor and draft.governor.states.decodes)
        self._one_token_extend = None
        if self._steps and draft.governor and (ragged := draft.governor.states.ragged):
            self._ragged = RunnerGraphs(ragged.runner)
            self._ragged_masks = _masks_of(ragged.backend, nodes)
            self._ragged_starts = ragged.backend.ragged_starts.numpy()
            self._one_token_extend = RunnerGraphs(draft.governor.states.one_token_extend)
        self._columns = np.arange(max(nodes, self._topk * self._steps))
        graphs = filter(None, (self._draft, self._verify, self._extend))
        self._most_requests = min(each.most_requests for each in graphs)

    def takes(self, batch: Batch) -> bool:
        wants_more = batch.return_logprob or batch.return_hidden_states or batch.has_grammar
        return (
            0 < len(batch.reqs) <= self._most_requests
            and versions.samples_plainly(batch.sampling_info)
            and get_spec().speculative_accept_threshold_single == 1
            and get_spec().speculative_accept_threshold_acc == 1
            and not wants_more
            and not any(request.return_sampling_mask for request in batch.reqs)
        )

    def draft_and_verify(self, batch: Batch) -> Any:
        """As in SGLang's step, each request's accepted path ends up at the front of its block."""
        rows, lengths, nodes = batch.req_pool_indices.numpy(), batch.seq_lens.numpy(), self._nodes
        slots = self._table[rows[:, None], lengths[:, None] + self._columns].astype(np.int64)
        tokens, parents = np.zeros((2, len(rows), nodes), np.int64)
        tokens[:, 0] = batch.spec_info.bonus_tokens.numpy()
        if self._steps:
            draft = self._draft_worker.short_draft(batch) or self._drafted(batch, slots)
            drafted, beam = self._draft_worker.merge(batch, draft)
            tokens[:, 1:] = drafted.numpy()
            parents[:, 1:] = beam.kept.numpy() // beam.topk if beam else self._columns[: nodes - 1]
        slots, packing = slots[:, :nodes].ravel(), self._draft_worker.packing
        depths = _write_masks(self._ragged_masks if packing else self._masks, parents)
        of_requests = {"req_pool_indices": rows, "seq_lens": lengths + self._decodes}
        of_nodes = {
            "input_ids": tokens.ravel(),
            "positions": (lengths[:, None] + depths).ravel(),
            "out_cache_loc": slots,
        }
        if packing:
            lens, packed, output_rows = (each.numpy() for each in packing)
            of_nodes = {name: values[packed] for name, values in of_nodes.items()}
            output = self._ragged.replay_ragged(
                self._ragged_starts, lens, **of_requests, **of_nodes
            )
        else:
            output_rows = np.arange(tokens.size)
            output = self._verify.replay(**of_requests, **of_nodes)

        if (verify_lens := self._worker.verify_lens(batch)) is not None:
            tokens[self._columns[:nodes] >= verify_lens.numpy()[:, None]] = -1
        draw = _sampler(output.next_token_logits, output_rows, nodes, batch.sampling_info)
        paths, accepted = _walk(tokens, parents, draw)
        counts = (paths >= 0).sum(1, dtype=np.int32)
        taps = self._as_states(as_array(output.hidden_states)[output_rows[paths.ravel()]])
        sources = paths.ravel()
        if (moved := np.flatnonzero((sources >= 0) & (sources != np.arange(len(sources))))).size:
            self._pool.move_kv_cache(*map(torch.from_numpy, (slots[moved], slots[sources[moved]])))
        batch.out_cache_loc = torch.from_numpy(slots)
        last = accepted[np.arange(len(rows)), counts - 1]
        result = GenerationBatchResult(
            logits_output=LogitsProcessorOutput(None, hidden_states=taps),
            next_token_ids=torch.from_numpy(accepted.ravel()),
            can_run_cuda_graph=True,
            speculative_num_draft_tokens=nodes,
            next_draft_input=EagleDraftInput(bonus_tokens=torch.from_numpy(last)),
            accept_lens=torch.from_numpy(counts),
            accept_index=torch.from_numpy(paths),
            new_seq_lens=torch.from_numpy(lengths + counts),
        )
        if self._steps:
            trace = trace_of(result)
            trace.positions, trace.verify_lens = depths, verify_lens
        return result

    def extend(self, batch: Batch, result: StepResult) -> None:
        """Runs the head over the accepted tokens, which gives the next draft's first step."""
        lengths, counts = batch.seq_lens.numpy(), result.accept_lens.numpy()
        rows, nodes = batch.req_pool_indices.numpy(), self._nodes
        of_nodes = {
            "input_ids": result.next_token_ids.numpy(),
            "hidden_states": as_array(result.logits_output.hidden_states),
            "positions": (lengths[:, None] + self._columns[:nodes]).ravel(),
            "out_cache_loc": batch.out_cache_loc.numpy(),
        }
        accepted = np.flatnonzero(self._columns[:nodes] < counts[:, None])
        is_sparse = len(accepted) <= min(len(rows) * nodes // 2, self._most_requests)
        if is_sparse and self._one_token_extend:
            # Most nodes were not accepted, so each of the others goes as a request of its own.
            of_nodes = {name: values[accepted] for name, values in of_nodes.items()}
            output = self._one_token_extend.replay(
                req_pool_indices=rows.repeat(counts),
                seq_lens=of_nodes["positions"] + 1,
                select_index=np.arange(len(accepted)),
                **of_nodes,
            )
            last = counts.cumsum() - 1
        else:
            last = np.arange(len(rows))
            output = self._extend.replay(
                req_pool_indices=rows,
                seq_lens=lengths + nodes,
                select_index=last * nodes + counts - 1,
                **of_nodes,
            )
        state, logits = result.next_draft_input, output.next_token_logits.numpy()[last]
        state.topk_p, state.topk_index = torch.from_numpy(logits).softmax(-1).topk(self._topk)
        state.hidden_states = self._as_states(as_array(output.hidden_states)[last])

    def _drafted(self, batch: Batch, slots: Array) -> Draft:
        state, lengths, topk = batch.spec_info, batch.seq_lens.numpy(), self._topk
        if self._draft is None:  # one step, whose guesses the draft extend has made
            tokens, scores = (x[:, : self._nodes - 1] for x in (state.topk_index, state.topk_p))
            siblings = Beam.with_parents(torch.zeros_like(tokens)) if topk > 1 else None
            return Draft(self._draft_worker.in_target_vocabulary(tokens), scores, siblings)
        drafted = self._draft.replay(
            req_pool_indices=batch.req_pool_indices.numpy(),
            seq_lens=lengths,
            topk_p=state.topk_p.numpy(),
            topk_index=state.topk_index.numpy(),
            hidden_states=as_array(state.hidden_states),
            positions=lengths.repeat(topk),
            out_cache_loc=slots[:, : topk * self._steps].ravel(),
        )
        return self._draft_worker.draft_of(*(each[: len(lengths)] for each in drafted))

    def _as_states(self, bits: Array) -> Tensor:
        return torch.from_numpy(bits).view(self._dtype)


def _masks_of(backend: Any, nodes: int) -> Array:
    masks: Array = backend.verify_mask.buffer.numpy().reshape(-1, nodes, nodes)
    return masks


def _write_masks(masks: Array, parents: Array) -> Array:
    """Lets each node see itself and its ancestors, and returns its depth."""
    masks, requests, nodes = masks[: len(parents)], np.arange(len(parents)), parents.shape[1]
    masks[:] = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        masks[:, node] |= masks[requests, parents[:, node]]
    depths: Array = masks.sum(2) - 1
    return depths


def _sampler(logits: Tensor, rows: Array, nodes: int, sampling: Any) -> Draw:
    """`rows` are those of the batch's nodes among the logits."""
    filters = Filters(sampling.top_ks, sampling.top_ps, sampling.min_ps)

    def draw(at: list[int]) -> list[int]:
        chosen, owners = torch.from_numpy(rows[at]), torch.tensor([node // nodes for node in at])
        return list(sample(logits, chosen, filters, sampling.temperatures, owners).tolist())

    return draw


def _walk(tokens: Array, parents: Array, draw: Draw) -> tuple[Array, Array]:
    """Each request's accepted nodes, as rows of the batch or -1, and the target's token at each.

    Every token is drawn from the target alone. The draft only decides whether the next is at hand.
    """
    nodes = tokens.shape[1]
    paths, accepted = np.full(tokens.shape, -1, np.int32), np.zeros(tokens.shape, np.int32)
    links = zip(parents.ravel().tolist(), tokens.ravel().tolist(), strict=True)
    children = {
        (row - row % nodes + parent, token): row
        for row, (parent, token) in enumerate(links)
        if row % nodes
    }
    rows, depth = list(range(0, tokens.size, nodes)), 0
    while rows:
        steps = list(zip(rows, draw(rows), strict=True))
        for row, token in steps:
            paths[row // nodes, depth], accepted[row // nodes, depth] = row, token
        rows, depth = [children[step] for step in steps if step in children], depth + 1
    return paths, accepted


def _is_plain_launch(worker: Any) -> bool:
    """Whether SGLang's step would do nothing that this one leaves out."""
    args, target = get_server_args(), worker.target_worker.model_runner
    backends = (target.attn_backend, worker.draft_worker.draft_extend_attn_backend)
    return (
        versions.is_tested()
        and library() is not None
        and worker.status.plan is not None
        and get_schedule().disable_overlap_schedule
        and worker.adaptive_controller is None
        and all(type(backend) is CpuAttentionBackend for backend in backends)
        and target.dtype == worker.draft_worker.draft_runner.dtype
        and args.tp_size == args.pp_size == target.page_size == 1
        and not (target.model_config.model_is_mrope or versions.translates_kv_slots(target))
        and not (args.enable_lora or args.lora_paths or args.enable_return_routed_experts)
        and not getattr(args, "enable_prefill_weight_versions", False)  # not in every version
        and not {"SGLANG_SIMULATE_ACC_LEN", "SGLANG_SANITIZE_NAN_LOGITS"} & os.environ.keys()
    )


def _has_all_graphs(worker: Any) -> bool:
    draft, target = worker.draft_worker, worker.target_worker.model_runner
    runners = [target.decode_cuda_graph_runner, draft.cuda_graph_runner_for_draft_extend]
    runners += [draft.cuda_graph_runner] * (worker.speculative_num_steps > 1)
    return all(map(RunnerGraphs.can_replay, runners))
