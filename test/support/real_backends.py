"""Jobs for support/fake_gpus.py, which construct SGLang's real attention backends for a draft.

The runner is a stand-in with the draft's real config, and its buffers are on the host. Of the
backends, only flashinfer's wrappers are replaced, since they need a driver.
"""

import importlib
import traceback
from unittest import mock

from support import sglang_gates

_WRAPPERS = (
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
)


def build_all(launches):
    """For each list of flags: the classes that were built, and the error that stopped that."""
    flashinfer = importlib.import_module("sglang.srt.layers.attention.flashinfer_backend")
    for name in _WRAPPERS:
        setattr(flashinfer, name, mock.MagicMock())  # the process ends with this job
    return [_build(flags) for flags in launches]


def _build(flags):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.runtime_context import get_spec, publish, reset_context
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    reset_context()
    server_args = sglang_gates.parse(flags)
    server_args.resolve_once()
    publish(server_args, role="scheduler")
    spec = get_spec()
    runner = _draft_runner(server_args)
    factory = DraftBackendFactory(runner, spec.speculative_eagle_topk, spec.speculative_num_steps)
    try:
        built = (
            ATTENTION_BACKENDS[runner.prefill_attention_backend_str](runner),
            factory.create_decode_backend(),
            factory.create_draft_extend_backend(),
        )
    except Exception as error:
        return (), "".join(traceback.format_exception(error, limit=-2))
    return tuple(type(backend).__name__ for backend in built), None


def _draft_runner(server_args):
    import torch
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.runtime_context import attention_backends, get_schedule, get_spec
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from sgl_eagle3_srt.base.status import plan_of
    from sgl_eagle3_srt.models.head import window_of

    spec, plan = get_spec(), plan_of(server_args)
    flag = spec.speculative_draft_window_size
    config = ModelConfig.from_server_args(
        server_args, model_path=spec.speculative_draft_model_path, is_draft_model=True
    )
    own = spec.speculative_draft_attention_backend
    prefill, decode = (own, own) if own else attention_backends()
    runner = mock.MagicMock(
        server_args=server_args,
        model_config=config,
        device="cpu",
        gpu_id=0,
        max_running_requests=4,
        dtype=config.dtype,
        kv_cache_dtype=config.dtype,
        page_size=get_schedule().page_size,
        sliding_window_size=window_of(plan, flag) if plan else flag,
        attention_chunk_size=None,
        is_draft_worker=True,
        is_hybrid_swa=False,
        prefill_aware_swa=False,
        use_mla_backend=False,
        init_new_workspace=False,
        spec_algorithm=SpeculativeAlgorithm.EAGLE3,
        draft_attention_backend=own,
        prefill_attention_backend_str=prefill,
        decode_attention_backend_str=decode,
    )
    runner.decode_num_tokens_per_req.return_value = spec.speculative_num_draft_tokens
    runner.req_to_token_pool.size = 4
    runner.req_to_token_pool.req_to_token = torch.zeros(4, config.context_len, dtype=torch.int32)
    runner.token_to_kv_pool = MHATokenToKVPool(
        size=256,
        page_size=runner.page_size,
        dtype=config.dtype,
        head_num=config.get_total_num_kv_heads(),
        head_dim=config.head_dim,
        layer_num=1,
        device="cpu",
        enable_memory_saver=False,
        enable_alt_stream=False,
    )
    return runner
