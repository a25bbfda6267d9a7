"""Jobs for support/fake_gpus.py, which put launches to the installed SGLang's own gates."""

import argparse
import ast
import contextlib
import functools
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest

from sgl_eagle3_srt.base.status import Status, status_of

# Building a backend needs a device. The gates before that are in SGLang's factories.
_BACKEND_MODULES = [
    f"sglang.srt.layers.attention.{name}_backend"
    for name in (
        *("aiter", "flashattention", "flashinfer", "intel_amx"),
        *("torch_native", "triton", "trtllm_mha", "xpu"),
    )
] + ["sglang.srt.hardware_backend.npu.attention.ascend_backend"]
# With these, the launch is not one that the check judges.
_NOT_SETTINGS = (
    *("help", "speculative_algorithm", "elastic_ep_backend"),
    *("load_format", "speculative_draft_load_format"),
)


@dataclass(frozen=True)
class Outcome:
    arguments: dict[str, Any]  # every field of ServerArgs, as far as resolution got
    refusal: str | None
    status: Status | None

    def __getitem__(self, name):
        return self.arguments[name]

    @property
    def backends(self):
        """Those that prefill, decode and draft."""
        shared = self["attention_backend"]
        prefill, decode = (self[f"{phase}_attention_backend"] for phase in ("prefill", "decode"))
        draft = self["speculative_draft_attention_backend"]
        return prefill or shared, decode or shared, draft or decode or shared

    @property
    def findings(self):
        findings = self.status.findings if self.status else ()
        return [f"{each.level}[{each.code}]" for each in findings]


def backend_names():
    from sglang.srt.server_args import ATTENTION_BACKEND_CHOICES

    return ATTENTION_BACKEND_CHOICES


def speculative_flags():
    """Each --speculative-* flag of this SGLang, with a value that is not its default."""
    flags = []
    for action in _parser()._actions:
        if action.dest.startswith("speculative_") and action.dest != "speculative_algorithm":
            others = [choice for choice in action.choices or [2] if choice != action.default]
            flags.append((action.option_strings[0], *(others[:1] if action.nargs != 0 else ())))
    return flags


def flag_settings():
    """Each flag alone: on, with each of its choices, or with the number 2."""
    settings = []
    for action in _parser()._actions:
        name = action.option_strings[0]
        if action.dest in _NOT_SETTINGS or getattr(action, "error_message", None):
            continue
        if action.nargs == 0:
            settings.append((name,))
        elif action.choices or action.type is int:
            settings += [(name, each) for each in action.choices or [2] if each != action.default]
    return settings


def flags_beside_speculation():
    """Those of them that decide over a refusal, in a step that reads the algorithm."""
    from sglang.srt import arg_groups

    def attributes(node):
        return {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}

    def guards(function):
        for node in ast.walk(function):
            ends = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise | ast.Return)
            if ends or isinstance(node, ast.Assert):
                yield from attributes(node.test)

    fields = set()
    for path in Path(arg_groups.__file__).parent.glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and "speculative_algorithm" in attributes(node):
                fields.update(guards(node))
    # One value of a flag with many is enough here.
    first = {each[0]: each for each in reversed(flag_settings())}
    return [each for name, each in first.items() if name[2:].replace("-", "_") in fields]


def validated(launches, missing=None):
    """As `outcomes`, for flags with variables, and up to SGLang's last check of its arguments."""
    from sgl_eagle3_srt.compat import tier

    tier.states[missing] = False
    found = []
    for flags, variables in launches:
        with mock.patch.dict(os.environ, variables):
            found.append(_outcome(parse(flags), validates=True))
    return found


def outcomes(launches, broken=None):
    """For each list of flags: what SGLang resolves them to, or why it refuses them.

    `broken` names a function of ours that is to raise.
    """
    with mock.patch(broken, side_effect=KeyError("ours")) if broken else contextlib.nullcontext():
        return [_outcome(parse(flags)) for flags in launches]


def _outcome(server_args, validates=False):
    from sglang.srt.arg_groups.overrides import attention_backends_of, resolved_view

    refusal = None
    try:
        with mock.patch.dict(os.environ):  # resolution sets variables
            server_args.resolve_once()
            if validates:
                server_args.check_server_args()
        args = resolved_view(server_args)
        draft, topk = args.speculative_draft_attention_backend, args.speculative_eagle_topk
        if not validates:
            _build_backends(*attention_backends_of(args), draft, topk)
    except (AssertionError, ImportError, RuntimeError, ValueError, SystemExit) as error:
        refusal = repr(error)
    args = resolved_view(server_args)
    arguments = {name: getattr(args, name) for name in server_args.__struct_fields__}
    # The test's own process has not imported SGLang's classes.
    plain = str | int | float | None
    arguments = {k: v if isinstance(v, plain) else repr(v) for k, v in arguments.items()}
    return Outcome(arguments, refusal, status_of(server_args))


def parse(flags):
    from sglang.srt.server_args import ServerArgs

    return ServerArgs.from_cli_args(_parser().parse_args([str(flag) for flag in flags]))


@functools.cache
def _parser():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


@functools.cache
def _build_backends(prefill, decode, draft, topk):
    """The gates that a launch meets after its weights have loaded, on every rank."""
    import torch
    from sglang.srt.layers.attention import attention_registry as registry
    from sglang.srt.speculative import draft_utils

    runner = mock.MagicMock(use_mla_backend=False, draft_attention_backend=draft)
    runner.model_config.is_encoder_decoder = False
    spec = SimpleNamespace(speculative_algorithm="EAGLE3", speculative_attention_mode="prefill")
    with pytest.MonkeyPatch.context() as patch:
        for name in _BACKEND_MODULES:
            patch.setitem(sys.modules, name, mock.MagicMock())
        patch.setattr(draft_utils, "attention_backends", lambda: (prefill, decode))
        for module in (registry, draft_utils):
            patch.setattr(module, "get_spec", lambda: spec)
        for rank in range(torch.cuda.device_count()):
            capability = functools.partial(torch.cuda.get_device_capability, rank)
            patch.setattr(registry, "get_device_capability", capability)
            for name in {prefill, decode, draft} - {None}:
                registry.ATTENTION_BACKENDS[name](runner)
        if topk:
            factory = draft_utils.DraftBackendFactory(runner, topk, speculative_num_steps=3)
            factory.create_decode_backend()
            factory.create_draft_extend_backend()
    if topk and (draft or prefill) == "aiter":
        from sglang.srt.layers.attention.aiter_backend import AiterAttnBackend

        AiterAttnBackend._ensure_spec_v2_topk_supported(SimpleNamespace(topk=topk))


def gpus_without_cuda():
    import torch

    from sgl_eagle3_srt.launch.arguments import local_gpus

    placement = {"tp_size": 2, "dp_size": 1, "nnodes": 1, "base_gpu_id": 0, "gpu_id_step": 1}
    with mock.patch.object(torch.cuda, "get_device_properties", side_effect=AssertionError):
        return local_gpus(SimpleNamespace(device="cuda", **placement))


def tree_window(flags, switch, is_live):
    """The launch's findings and topk, and whether its triton backend is corrected."""
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

    from sgl_eagle3_srt.compat import tier
    from sgl_eagle3_srt.workarounds.triton_window import correct_backend

    os.environ["SGL_EAGLE3_TREE_WINDOW"] = switch
    tier.states["triton_window"] = is_live
    server_args = parse(flags)
    outcome = _outcome(server_args)
    topk = outcome["speculative_eagle_topk"]
    backend = mock.MagicMock(topk=topk, enable_deterministic=False, sliding_window_size=127)
    stock = backend.forward_extend = TritonAttnBackend.forward_extend
    runner = SimpleNamespace(server_args=server_args, device="cuda", is_draft_worker=False)
    runner.model_config = SimpleNamespace(hf_text_config=SimpleNamespace(sliding_window=128))
    correct_backend(lambda *_: None, backend, runner)
    return outcome.findings[-1], topk, backend.forward_extend is not stock


def classes_built(flags):
    """The platform, workers and graph runners of a launch. Nothing is loaded or captured."""
    import torch
    from sglang.srt.platforms import current_platform
    from sglang.srt.runtime_context import publish
    from sglang.srt.speculative import eagle_worker_v2 as eagle

    from sgl_eagle3_srt.speculative import startup

    server_args = parse(flags)
    server_args.resolve_once()
    publish(server_args, role="scheduler")

    def load_nothing(worker, *_):
        worker.target_worker = mock.MagicMock(device="cuda")
        worker.draft_runner = mock.MagicMock()
        worker.draft_attn_backend = None
        worker.draft_extend_attn_backend = object.__new__(eagle.TritonAttnBackend)
        worker.device, worker.gpu_id, worker.topk = "cuda", 0, 4
        worker.speculative_num_steps, worker.speculative_num_draft_tokens = 3, 4
        eagle.EagleDraftWorkerBase.__init__(worker)

    ranks = mock.MagicMock(sync_errors=lambda stage: contextlib.nullcontext())
    stand_ins = [
        (eagle.EagleDraftWorker, "__init__", load_nothing),
        (eagle.EAGLEDraftCudaGraphRunner, "__init__", lambda *_: None),
        (eagle.EAGLEDraftExtendCudaGraphRunner, "__init__", lambda *_: None),
        (eagle, "get_parallel", mock.MagicMock()),
        (eagle, "get_batch_sizes_to_capture", lambda _: ([1], [])),
        (eagle, "get_available_gpu_memory", lambda *_: 80.0),
        (startup, "current", lambda: (ranks, status_of(server_args))),
    ]
    for owner, name, value in stand_ins:
        setattr(owner, name, value)  # the process ends with this job
    with (
        mock.patch("sgl_eagle3_srt.speculative.worker.validate_head"),
        mock.patch.object(torch, "empty"),
    ):
        worker_cls = eagle.SpeculativeAlgorithm.EAGLE3.create_worker(server_args)
        worker = worker_cls(server_args, 0, 0, target_worker=None)
    draft = worker.draft_worker
    draft._capture_cuda_graphs()
    runners = draft.cuda_graph_runner, draft.cuda_graph_runner_for_draft_extend
    return [type(built).__name__ for built in (current_platform, worker, draft, *runners)]


def length_limits(flags, context):
    """The tokens that the tokenizer reserves, and the scheduler's limit on a request's length."""
    from sglang.srt.managers import tp_worker, utils
    from sglang.srt.runtime_context import publish

    server_args = parse(flags)
    server_args.resolve_once()
    publish(server_args, role="scheduler")
    worker = mock.MagicMock(device="cuda", dllm_algorithm=None)
    worker.model_config.context_len = context
    worker.model_runner.effective_logical_max_total_num_tokens = 4 * context
    with mock.patch.object(tp_worker, "page_interleave_shard_size", return_value=1):
        limits = tp_worker.TpModelWorker.get_worker_info(worker)
    return utils.compute_num_reserved_tokens(), limits[4]


def pickled_arguments(flags):
    server_args = parse(flags)
    server_args.resolve_once()
    return pickle.dumps(server_args)


def worker_for(pickled):
    """As Ray's actors and tokenizer workers get their arguments: no plugin has been loaded."""
    from sglang.srt.runtime_context import publish
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    server_args = pickle.loads(pickled)
    publish(server_args, role="scheduler")
    return SpeculativeAlgorithm.EAGLE3.create_worker(server_args).__name__
