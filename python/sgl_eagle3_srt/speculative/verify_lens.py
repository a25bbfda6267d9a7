"""Holds each request to its first few nodes: to none of its drafts, unless it wants them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.speculative import eagle_worker_common as stock
from torch import Tensor

from sgl_eagle3.drafting.budget import cut_paths
from sgl_eagle3.drafting.device import to_device
from sgl_eagle3_srt.base.requests import wants_drafts
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.patching import patched


def requested_lens(batch: Any, nodes: int) -> Tensor | None:
    """None, and no work for the device, if all requests want drafts."""
    if all(map(wants_drafts, batch.reqs)):
        return None
    lens = [nodes if wants_drafts(request) else 1 for request in batch.reqs]
    return to_device(lens, batch.seq_lens.device)


@contextlib.contextmanager
def accepting_within(verify_lens: Tensor, worker: Any) -> Iterator[None]:
    """After sampling, since SGLang's fused kernels accept a chain without reading its links."""
    sample = stock.eagle_sample

    def sample_and_cut(trees: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        tokens, _, paths = sample(trees, *args, **kwargs)
        paths, counts = cut_paths(paths, verify_lens, trees.draft_token_num)
        return tokens, counts, paths

    with patched(stock, "eagle_sample", sample_and_cut), versions.sampling_eagerly(worker):
        yield
