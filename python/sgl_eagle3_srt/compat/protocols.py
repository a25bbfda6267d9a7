"""What we use of SGLang's request, batch, step result and scheduler.

seams.py probes these members in the installed SGLang. Those that only one tier uses stand in a base
class of their own, so that losing one costs no other tier.
"""

from collections.abc import Sized
from typing import Any, Protocol

from torch import Tensor


class LookedUpRequest(Protocol):
    kv: Any
    extend_end: int
    full_untruncated_fill_ids: Sized

    def get_fill_ids(self) -> list[int]: ...


class WatchedRequest(Protocol):
    spec_verify_ct: int
    origin_input_ids: list[int]
    output_ids_through_stop: list[int]
    finished_reason: Any
    lora_id: str | None
    extra_key: str | None
    multimodal_inputs: object
    input_embeds: object
    positional_embed_overrides: object
    skip_radix_cache_insert: bool


class PenalizedRequest(Protocol):
    """Only the correction of 0.5.23's sampler reads these."""

    eos_token_ids: set[int] | None
    inflight_middle_chunks: int


class Request(LookedUpRequest, WatchedRequest, PenalizedRequest, Protocol):
    rid: str
    sampling_params: Any
    tokenizer: Any
    grammar: object
    custom_logit_processor: str | None
    return_sampling_mask: bool
    stream: bool
    output_ids: list[int]
    reasoning_tokens: int
    finished_len: int | None
    is_retracted: bool

    def finished(self) -> bool: ...

    def tail_str(self) -> str: ...


class Batch(Protocol):
    reqs: list[Request]
    decoding_reqs: list[Request] | None  # in a prefill of mixed chunks
    forward_mode: Any
    sampling_info: Any
    spec_info: Any
    input_ids: Tensor
    seq_lens: Tensor
    req_pool_indices: Tensor
    out_cache_loc: Tensor
    prefix_lens: list[int]
    extend_lens: list[int]
    return_logprob: bool
    return_hidden_states: bool
    has_grammar: bool


class StepResult(Protocol):
    logits_output: Any
    next_token_ids: Tensor
    next_draft_input: Any
    accept_lens: Tensor
    accept_index: Tensor
    cap_lens: Tensor
    num_correct_drafts_per_req_cpu: list[int]
    speculative_num_draft_tokens: int
    can_run_cuda_graph: bool


class WatchedScheduler(Protocol):
    _request_dispatcher: Any
    metrics_collector_context: Any
    model_config: Any
    session_controller: Any
    weight_updater: Any
    waiting_queue: Sized
    max_running_requests: int
    max_req_input_len: int

    def is_fully_idle(self) -> bool: ...


class Scheduler(WatchedScheduler, Protocol):
    server_args: Any
    tp_worker: Any
    draft_worker: Any
    spec_algorithm: Any
    external_corpus_manager: object
    enable_overlap: bool

    def init_all_attention_backends(self) -> None: ...
