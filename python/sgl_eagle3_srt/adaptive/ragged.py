"""Verifies another number of nodes for each request, in SGLang's graphs that are keyed by tokens.

Only the target's forward is packed. Its outputs are spread out again, so that sampling, grammars,
log-probabilities and the draft extend see the usual batch.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as stock
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

from sgl_eagle3.drafting.budget import Packing
from sgl_eagle3.drafting.sizes import RaggedGraphs
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import patched

# Other backends of SGLang's claim ragged batches too, but only under DFlash's verify input.
_BACKENDS = ("FlashAttentionBackend", "CpuAttentionBackend")
# These read or write something for each row of the usual batch.
_DENSE_FLAGS = (
    "disable_cuda_graph_padding",
    "enable_return_indexer_topk",
    "enable_return_routed_experts",
    "enable_torch_compile",
    "enable_watermark",
)


def ragged_graphs_for(worker: Any) -> RaggedGraphs | None:
    """Those that this launch could have."""
    target = worker.target_worker.model_runner
    backend, dense, config = (
        target.attn_backend,
        target.decode_cuda_graph_runner,
        target.model_config,
    )
    if not (
        isinstance(dense, stock.DecodeCudaGraphRunner)
        and type(backend).__name__ in _BACKENDS
        and backend.supports_ragged_verify_graph
        and not (dense.require_gathered_buffer or dense.use_ngram_embedding)
        and not (config.model_is_mrope or config.attention_chunk_size or mambaish_config(config))
        and not versions.translates_kv_slots(target)
        and not any(getattr(worker.server_args, flag) for flag in _DENSE_FLAGS)
    ):
        return None
    # As many as a batch has without drafts or with all, and a few for a request alone.
    nodes = worker.speculative_num_draft_tokens
    counts = {batch * width for batch in dense.capture_bs for width in (1, nodes)}
    *tokens, _ = sorted(counts | {2**power for power in range(nodes.bit_length())})
    takes_trees = getattr(backend, "verifies_ragged_trees", False)
    return RaggedGraphs(tokens, worker.topk == 1 or takes_trees)


class _RaggedRunner:
    """Goes before the platform's runner of the target."""

    packing: Packing
    model_runner: Any
    speculative_num_draft_tokens: int

    def __init__(self, target: Any, backend: Any, tokens: list[int]) -> None:
        self._tokens = tokens
        with patched(stock, "ragged_verify_compact_graphs_enabled", lambda _: True):
            super().__init__(target, attn_backend=backend)  # type: ignore[call-arg]

    def _build_ragged_verify_token_buckets(self) -> list[int]:
        return self._tokens

    def _capture_one_stream(self, *args: Any, **kwargs: Any) -> None:
        """SGLang captures whole drafts only. As batches one token wide, any number will do."""
        with patched(self, "capture_bs", self._tokens), patched(self, "captured_req_width", 1):
            super()._capture_one_stream(*args, **kwargs)  # type: ignore[misc]

    def _capture_ragged_verify_layout(self, tokens: int) -> Any:
        with patched(self, "captured_req_width", self.speculative_num_draft_tokens):
            return super()._capture_ragged_verify_layout(tokens)  # type: ignore[misc]

    def get_spec_info(self, tokens: int, **options: Any) -> Any:
        spec_info = super().get_spec_info(tokens, **options)  # type: ignore[misc]
        spec_info.ragged_verify_layout = self._capture_ragged_verify_layout(tokens)
        return spec_info

    def can_run_graph(self, forward_batch: Any) -> bool:
        """It is in place only for a step whose budget is one of its graphs."""
        return True

    def load_batch(self, forward_batch: Any, *args: Any, **kwargs: Any) -> None:
        """SGLang calls this to plan the attention, and again to replay."""
        if versions.ragged_layout(forward_batch) is None:
            verify_lens, packed, _ = self.packing
            layout = RaggedVerifyLayout.from_verify_lens_device(
                verify_lens=verify_lens, graph_num_tokens=len(packed)
            )
            forward_batch.input_ids = forward_batch.input_ids[packed]
            forward_batch.positions = forward_batch.positions[packed]
            versions.make_ragged(forward_batch, self.model_runner, layout, packed)
        super().load_batch(forward_batch, *args, **kwargs)  # type: ignore[misc]

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        output = super().execute(*args, **kwargs)  # type: ignore[misc]
        rows = ("next_token_logits", "hidden_states", "last_hidden_states")
        packed = {name: each for name in rows if (each := getattr(output, name)) is not None}
        unpacked = {name: each[self.packing.unpacked] for name, each in packed.items()}
        return dataclasses.replace(output, **unpacked)


class RaggedVerifier:
    """An attention backend and a graph runner of the target, beside the launch's own."""

    def __init__(self, worker: Any, graphs: RaggedGraphs, topk: int) -> None:
        self._worker, self._topk = worker, topk
        self._target = target = worker.target_worker.model_runner
        with patched(target, "init_new_workspace", True):
            self.backend = target._get_attention_backend(init_new_workspace=True)
        bases = _RaggedRunner, type(target.decode_cuda_graph_runner)
        self.runner = type("RaggedRunner", bases, {})(target, self.backend, list(graphs.tokens))

    @contextlib.contextmanager
    def verifying(self, packing: Packing) -> Iterator[None]:
        self.runner.packing = packing
        with (
            patched(self._target, "attn_backend", self.backend),
            patched(self._target, "decode_cuda_graph_runner", self.runner),
            patched(self._worker, "topk", self._topk),
        ):
            yield
