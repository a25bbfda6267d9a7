"""An SGLang plugin for tests, which changes no result unless one of its variables is set.

TEST_FAULT=NAME:RANK  that rank, or `all`, fails as `FAULTS[NAME]` says
TEST_SPY=FOLDER       each eager forward of the head is saved there
TEST_OVERLAP=1        the overlap scheduler runs, as it does on CUDA
TEST_DRAFT_SIZES=0,3,...    the governor chooses these sizes, by index, over and over
TEST_BUDGETS=-1,0,...       and these of a size's budgets, by default the whole draft
TEST_TRITON_CALLS=FILE      notes the mode of each of the triton backend's calls there
TEST_RAGGED=chains|none     what the backend verifies in ragged batches, as fa3 or as triton
TEST_TEXTS_STARTED=FILE  the length of each text that lookup hashes anew is noted there
TEST_FUSED_LOOKUP=1   lookup takes its Triton kernels, which need TRITON_INTERPRET=1 here
TEST_BREAK_TIERS=A,B  SGLang lacks a name that each of these tiers needs

It always makes the CPU's operators refuse what CUDA's would; see cuda_contracts.py.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import cuda_contracts
import fp8_hardware
import rl_hardware
import torch
import torch.distributed as dist
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.models import llama, llama_eagle3
from sglang.srt.plugins import hook_registry
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import eagle_worker_v2

from sgl_eagle3_srt import plugin
from sgl_eagle3_srt.base import watchdog
from sgl_eagle3_srt.compat.hooks import Requires
from sgl_eagle3_srt.compat.versions import ragged_layout
from sgl_eagle3_srt.cpu.attention import CpuAttentionBackend
from sgl_eagle3_srt.live import hidden_states

HEAD = "sglang.srt.models.llama_eagle3.LlamaForCausalLMEagle3"
MLA_HEAD = "sglang.srt.models.kimi_k25_eagle3.Eagle3DeepseekV2ForCausalLM"
WORKER = "sglang.srt.speculative.eagle_worker_v2.EagleDraftWorker"
BUILD_STATE = "sglang.srt.speculative.eagle_worker_v2.EAGLEWorkerV2.build_adaptive_runtime_state"
SHARE_BUFFERS = "sglang.srt.model_executor.input_buffers.ForwardInputBuffers.share_buffers"
AUTOTUNE = (
    "sglang.srt.model_executor.runner.flashinfer_autotune"
    ".maybe_flashinfer_autotune_speculative_draft"
)
PLAN_ATTENTION = "sgl_eagle3_srt.cpu.attention.CpuDraftBackend.init_forward_metadata_out_graph"
CAPTURE_ONE = "sgl_eagle3_srt.cpu.graph_backend.CpuGraphBackend.capture_one"
PATIENCE_SECONDS = 2  # of the watchdog, with a collective or a device

cuda_contracts.enforce()


def fail(original, *args, **kwargs):
    raise RuntimeError("sabotaged")


def run_out_of_memory(original, *args, **kwargs):
    raise torch.OutOfMemoryError("sabotaged")


def fail_while_a_peer_is_slow(original, *args, **kwargs):
    if dist.get_rank() == 1:
        fail(None)
    time.sleep(2 * PATIENCE_SECONDS)
    original(*args, **kwargs)


def fill_the_device(original, *args, **kwargs):
    eagle_worker_v2.get_available_gpu_memory = lambda *_: 0.01
    return original(*args, **kwargs)


def fail_for_the_draft(original, runner, *args, **kwargs):
    (fail if runner.model_runner.is_draft_worker else original)(runner, *args, **kwargs)


def die(original, *args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


def poison_device(original, *args, **kwargs):
    torch.cpu.synchronize = lambda device=None: fail(None)
    fail(None)


def load_nan(original, head, weights):
    original(head, weights)
    head.model.layers[0].mlp.down_proj.weight.data[3, 5] = torch.nan


def fail_in_a_swap(original, head, weights):
    """After the new weights are in."""
    original(head, weights)
    if isinstance(weights, list):  # at the launch they are streamed
        fail(None)


def load_other_fc(original, head, weights):
    original(head, weights)
    head.model.fc = torch.nn.Linear(100, head.model.fc.out_features, bias=False)


def draft_buffers_out_of_memory(original, buffers, **kwargs):
    if type(buffers).__name__ == "EagleDraftInputBuffers":
        raise torch.OutOfMemoryError("sabotaged")
    original(buffers, **kwargs)


def narrow_extend_buffer(original, buffers, **kwargs):
    original(buffers, **kwargs)
    if type(buffers).__name__ == "EagleDraftExtendInputBuffers":
        buffers.hidden_states = buffers.hidden_states[:, :144].contiguous()


def failing_recording(runner_module, failure=fail):
    """Warm-up passes, and the recording of the last batch size breaks off at its end."""

    def capture_one(original, backend, key, forward, **options):
        calls = itertools.count()

        def forward_then_fail():
            result = forward()
            return failure(None) if next(calls) == 1 else result

        source = getattr(forward, "func", forward).__module__  # 1.0.1 passes a partial
        is_chosen = source.endswith(runner_module) and key.size == 1
        original(backend, key, forward_then_fail if is_chosen else forward, **options)

    return capture_one


def failing_prefill_capture(original, worker):
    """A CPU has no prefill graphs, so SGLang is told that they are on."""
    is_on = eagle_worker_v2.check_cuda_graph_backend
    eagle_worker_v2.check_cuda_graph_backend = lambda phase, backend: (
        phase == "prefill" or is_on(phase, backend)
    )
    worker.draft_runner.init_prefill_cuda_graph = lambda **_: fail(None)
    original(worker)


def queue_endless_collective(original, *args, **kwargs):
    """As on a GPU, the healthy rank goes on, and only its device waits for the one that failed."""
    original(*args, **kwargs)
    if dist.get_rank() == 0:
        torch.cpu.synchronize = lambda device=None: time.sleep(600)
    else:
        fail(None)


FAULTS = {
    "prefill-capture": (f"{WORKER}.init_attention_backend", failing_prefill_capture),
    "queued": (f"{WORKER}.init_attention_backend", queue_endless_collective),
    "construct": (f"{HEAD}.__init__", fail),
    "load": (f"{HEAD}.load_weights", fail),
    "nan": (f"{HEAD}.load_weights", load_nan),
    "swap": (f"{HEAD}.load_weights", fail_in_a_swap),
    "other-fc": (f"{HEAD}.load_weights", load_other_fc),
    "pool": (f"{WORKER}.init_lm_head", fail),
    "backends": (f"{WORKER}.init_attention_backend", fail),
    "buffers": (SHARE_BUFFERS, draft_buffers_out_of_memory),
    "narrow-buffer": (SHARE_BUFFERS, narrow_extend_buffer),
    "warm-up": (f"{WORKER}.draft_forward", fail),
    "draft-capture": (CAPTURE_ONE, failing_recording("eagle_draft_cuda_graph_runner")),
    "extend-capture": (CAPTURE_ONE, failing_recording("eagle_draft_extend_cuda_graph_runner")),
    "smaller-sizes": (BUILD_STATE, fail),
    "capture-memory": (
        CAPTURE_ONE,
        failing_recording("eagle_draft_cuda_graph_runner", run_out_of_memory),
    ),
    "autotune": (AUTOTUNE, fail_for_the_draft),
    "planning": (PLAN_ATTENTION, fail),
    "slow-peer": (f"{WORKER}.init_attention_backend", fail_while_a_peer_is_slow),
    "no-room-for-sizes": (BUILD_STATE, fill_the_device),
    "lookup-tables": ("sgl_eagle3.drafting.ngram.NgramProposer.__init__", run_out_of_memory),
    "lookup-kernels": ("sgl_eagle3.drafting.ngram_drafter.NgramDrafter.compile", fail),
    "counters": ("sgl_eagle3.monitoring.counters.DraftCounters.add", fail),
    "death": (f"{WORKER}.draft_forward", die),
    "sticky": (f"{WORKER}.draft_forward", poison_device),
}


def inject(name, rank):
    target, fault = FAULTS[name]
    watchdog.PATIENCE_SECONDS = PATIENCE_SECONDS

    def on_one_rank(original, *args, **kwargs):
        if rank in ("all", str(dist.get_rank())):
            return fault(original, *args, **kwargs)
        return original(*args, **kwargs)

    HookRegistry.register(target, on_one_rank, HookType.AROUND)


def spy(folder):
    numbers = itertools.count()

    def forward(original, head, input_ids, positions, batch, *args, **kwargs):
        seen = {"tokens": input_ids.clone(), "states": batch.spec_info.hidden_states.clone()}
        output = original(head, input_ids, positions, batch, *args, **kwargs)
        torch.save(seen | {"logits": output.next_token_logits}, folder / f"{next(numbers):05}.pt")
        return output

    for head in (HEAD, MLA_HEAD):
        HookRegistry.register(f"{head}.forward", forward, HookType.AROUND)
    # CUDA's prefill graphs call a decoder's `forward` directly, past any module hook.
    for decoder in (llama.LlamaModel, llama_eagle3.LlamaModel):
        decoder.__call__ = lambda self, *args, **kwargs: self.forward(*args, **kwargs)


def overlap(server_args, step):
    step(server_args)
    declare_resolution(server_args, "saboteur", disable_overlap_schedule=False)


def gather_rows(indices, *buffers):
    """The one Triton kernel that only the overlap scheduler launches."""
    return tuple(buffer[indices] for buffer in buffers)


def switch_through(sizes, budgets):
    sizes, budgets = (itertools.cycle(map(int, each.split(","))) for each in (sizes, budgets))

    def at(values, index):
        return values[max(-len(values), min(index, len(values) - 1))]

    def choose(original, policy, requests):
        choice, size = original(policy, requests), at(policy.ladder.sizes, next(sizes))
        tokens = at(policy.ladder.budgets(size, requests), next(budgets))
        return choice._replace(size=size, tokens=tokens)

    def budget(original, policy, choice, chances):
        original(policy, choice, chances)
        return choice.tokens

    for hook in (choose, budget):
        target = f"sgl_eagle3.drafting.policy.AdaptivePolicy.{hook.__name__}"
        HookRegistry.register(target, hook, HookType.AROUND)


def limit_ragged_batches(kind):
    """As on a GPU, a target's backend is built for chains or for trees, which are slower.

    It verifies with a prefill kernel, so a step without drafts must decode instead.
    """
    CpuAttentionBackend.verifies_ragged_trees = False
    CpuAttentionBackend.supports_ragged_verify_graph = kind == "chains"
    build, plan = CpuAttentionBackend.__init__, CpuAttentionBackend.init_forward_metadata_out_graph

    def build_for_topk(backend, *args):
        build(backend, *args)
        backend.topk = get_spec().speculative_eagle_topk

    def check_and_plan(backend, batch, in_capture=False):
        if batch.forward_mode.is_target_verify():
            trees = batch.spec_info
            assert trees.topk == backend.topk and trees.draft_token_num > 1
            assert backend.topk == 1 or trees.draft_token_num > 2 and not ragged_layout(batch)
            if backend.topk == 1:
                backend.verify_mask.buffer.view(-1, *[trees.draft_token_num] * 2).fill_(1).tril_()
        plan(backend, batch, in_capture)

    CpuAttentionBackend.__init__ = build_for_topk
    CpuAttentionBackend.init_forward_metadata_out_graph = check_and_plan


def note_triton_calls(path):
    def forward(original, backend, q, k, v, layer, forward_batch, *args, **kwargs):
        mode, trees = forward_batch.forward_mode, forward_batch.spec_info
        with open(path, "a") as file:
            print(mode.name, *[trees.draft_token_num] if mode.is_target_verify() else [], file=file)
        return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)

    for name in ("forward_decode", "forward_extend"):
        target = f"sglang.srt.layers.attention.triton_backend.TritonAttnBackend.{name}"
        HookRegistry.register(target, forward, HookType.AROUND)


def note_started_texts(path):
    def start(original, drafter, rows, texts):
        with open(path, "a") as file:
            print(*map(len, texts), file=file)
        original(drafter, rows, texts)

    target = "sgl_eagle3.drafting.ngram_drafter.NgramDrafter.start"
    HookRegistry.register(target, start, HookType.AROUND)


def fuse_lookup():
    """The torch drafter is made to fail, so that it cannot stand in unseen."""

    def allocate(original, worker):
        from sgl_eagle3.drafting.fused.drafter import FusedNgramDrafter, NgramDrafter

        NgramDrafter.tree = NgramDrafter.chain = NgramDrafter.accept = fail
        worker.new_ngram_drafter = FusedNgramDrafter
        return original(worker)

    allocation = "sgl_eagle3_srt.adaptive.worker.AdaptiveWorker._allocate_lookup"
    HookRegistry.register(allocation, allocate, HookType.AROUND)


def break_tiers(names):
    """This plugin lies earlier on the path than ours, and so is loaded first."""
    for tier in plugin.TIERS:
        if tier.name in names:
            object.__setattr__(
                tier, "relies_on", [*tier.relies_on, Requires("srt.server_args.renamed")]
            )


def propagate_patch(original, wrapped, _source):
    """SGLang's own searches all 9,000 modules for each hook, which is half of a forked launch."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("sglang", "sgl_eagle3")):
            for key in [key for key, value in vars(module).items() if value is original]:
                setattr(module, key, wrapped)


def stagger_control_messages():
    """So that the replicas meet each in different steps."""
    from sglang.srt.managers.data_parallel_controller import DataParallelController
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper

    IdleSleeper.maybe_sleep = lambda _: None  # idle replicas step too, as on a GPU

    class Staggered(list):
        def __getitem__(self, index):
            time.sleep(0.2)
            return super().__getitem__(index)

    send = DataParallelController.send_control_message

    def slowly(controller, message):
        workers, controller.workers = controller.workers, Staggered(controller.workers)
        send(controller, message)
        controller.workers = workers

    DataParallelController.send_control_message = slowly


def install():
    hook_registry._propagate_patch = propagate_patch
    rl_hardware.install()
    fp8_hardware.install()
    hidden_states._PORTION_BYTES = 1 << 16  # so that a tiny model's take several
    if names := os.environ.get("TEST_BREAK_TIERS"):
        break_tiers(names.split(","))
    if path := os.environ.get("TEST_TEXTS_STARTED"):
        note_started_texts(path)
    if os.environ.get("TEST_STAGGERED_CONTROL"):
        stagger_control_messages()
    if os.environ.get("TEST_FUSED_LOOKUP"):
        fuse_lookup()
    if sizes := os.environ.get("TEST_DRAFT_SIZES"):
        switch_through(sizes, os.environ.get("TEST_BUDGETS", "-1"))
    if path := os.environ.get("TEST_TRITON_CALLS"):
        note_triton_calls(path)
    if kind := os.environ.get("TEST_RAGGED"):
        limit_ragged_batches(kind)
    if fault := os.environ.get("TEST_FAULT"):
        name, rank = fault.split(":")
        inject(name, rank)
    if folder := os.environ.get("TEST_SPY"):
        spy(Path(folder))
    if os.environ.get("TEST_OVERLAP"):
        register_resolution_hook("handle_speculative_decoding")(overlap)
        gather = "sglang.kernels.ops.speculative.gather_spec_extras.gather_spec_extras"
        HookRegistry.register(gather, gather_rows, HookType.REPLACE)
