"""Generated launches, and an oracle for their exactness that shares no code with the rules."""

import random

from support.gpu_launches import DECODE, DETERMINISTIC, DRAFT, PREFILL, SHARED, Case

WINDOWED = ("gpt_oss", "gemma3", "gemma4")
CORRECTION, SIMULATION = "SGL_EAGLE3_TREE_WINDOW", "SGLANG_SIMULATE_ACC_LEN"
THRESHOLDS = ("--speculative-accept-threshold-single", "--speculative-accept-threshold-acc")
_BACKENDS = ("triton", "triton", "fa3", "fa4", "flashinfer", "trtllm_mha", "aiter")
# Each with its chance.
_FLAGS = {
    (DETERMINISTIC,): 0.3,
    ("--rl-on-policy-target", "fsdp"): 0.05,
    ("--enable-mixed-chunk",): 0.3,
    ("--speculative-adaptive",): 0.15,
    ("--grammar-backend", "outlines"): 0.1,
    ("--speculative-use-rejection-sampling",): 0.1,
    ("--eagle3-governor", "on"): 0.1,
    **{(flag, 0.5): 0.04 for flag in THRESHOLDS},
    ("--load-format", "dummy"): 0.12,  # no Plan
    ("--enable-multi-layer-eagle",): 0.06,
}
_VARIABLES = {(CORRECTION, "1"): 0.3, (SIMULATION, "2.5"): 0.04, ("SGLANG_RUST_SERVER", "1"): 0.02}


def generated_cases(count, gpus, seed=0):
    rng = random.Random(seed)

    def some(chances):
        return [each for each, chance in chances.items() if rng.random() < chance]

    def case():
        roles = some({SHARED: 0.4, PREFILL: 0.1, DECODE: 0.1, DRAFT: 0.05})
        flags = [*some(_FLAGS), *((role, rng.choice(_BACKENDS)) for role in roles)]
        return Case(
            target=rng.choice((*WINDOWED, "gpt_oss", "llama", "qwen3_moe")),
            topk=rng.choice((None, 1, 4, 4)),
            flags=tuple(word for flag in flags for word in flag),
            head=rng.choice(("sound", "recommending", "whole vocabulary")),
            gpus=rng.choice(gpus),
            variables=tuple(some(_VARIABLES)),
        )

    return [case() for _ in range(count)]


def changes_replies_by_choice(case):
    return SIMULATION in dict(case.variables) or any(flag in case.flags for flag in THRESHOLDS)


def faults(case, served, version, *, has_our_worker):
    """SGLang's known faults that a speculating server with the arguments `served` would meet."""
    variables, is_old = dict(case.variables), version < (1, 0, 1)
    shared = served["attention_backend"]
    backends = {served[f"{phase}_attention_backend"] or shared for phase in ("prefill", "decode")}
    if CORRECTION in variables and has_our_worker:
        backends.discard("triton")
    is_seeded = DETERMINISTIC in case.flags or "--rl-on-policy-target" in case.flags
    drafts = served["speculative_adaptive"] or served["speculative_num_steps"] != 0
    in_window = case.target in WINDOWED and drafts and backends
    known = {
        "a tree in a window": in_window and (served["speculative_eagle_topk"] or 1) > 1,
        "flashinfer's mask": in_window and is_old and "flashinfer" in backends,
        "triton's deterministic mask": (
            in_window and is_old and is_seeded and backends & {"triton", None}
        ),
        "seeds in mixed chunks": is_old and is_seeded and served["enable_mixed_chunk"],
        "uncorrected requests": not has_our_worker,
        "uncorrected streams": "SGLANG_RUST_SERVER" in variables,
    }
    return [name for name, is_met in known.items() if is_met]
