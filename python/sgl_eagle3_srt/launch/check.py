"""Checks the head while SGLang resolves its arguments, before any weights load."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from sgl_eagle3 import __version__
from sgl_eagle3.check import Finding, Launch, Plan, Report, check
from sgl_eagle3.check.backends import choose_backends
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import USUAL_KERNELS, tree_window_switch
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.errors import UserError
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.reporting import SERVING_PLAIN, log_findings, logger
from sgl_eagle3_srt.base.status import NO_SPECULATION, Status, attach
from sgl_eagle3_srt.compat.tier import is_live
from sgl_eagle3_srt.compat.versions import was_given
from sgl_eagle3_srt.launch.gpus import local_gpus
from sgl_eagle3_srt.launch.unguarded import without_head_repairs

_SOURCE = "sgl_eagle3"
_TARGET_BACKENDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def check_launch(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    args = resolving_view(server_args)
    algorithm = (args.speculative_algorithm or "").upper()
    might_be_eagle3 = algorithm in ("EAGLE", "NEXTN") and args.speculative_draft_model_path
    if algorithm != "EAGLE3" and not might_be_eagle3:
        return
    if feature := Launch.from_server_args(args).feature_left_to_sglang:
        if algorithm == "EAGLE3":
            logger.warning("sgl-eagle3: EAGLE3 with %s is left to SGLang, unchecked", feature)
        return
    report = _check(server_args)
    if might_be_eagle3 and not (report.plan and report.plan.algorithm == "EAGLE3"):
        return

    logger.info("sgl-eagle3 %s: hooks applied", __version__)
    if not is_live("speculative"):
        report = without_head_repairs(report)
    stops_on_fault = flags.choice(server_args, "on_fault") == "error"
    status = Status(report.plan, list(report.findings), stops_on_fault)
    if report.verdict != "unusable":
        status.lookup = _adapts(server_args, "lookup", status)
        status.governor = _adapts(server_args, "governor", status)
    log_findings(status.findings)
    if report.verdict == "unusable":
        if status.stops_on_fault:
            _stop(server_args, report)
        logger.error(SERVING_PLAIN)
        status.plain = True
        declare_resolution(server_args, _SOURCE, **NO_SPECULATION)
    elif report.plan:
        declare_resolution(server_args, _SOURCE, **_arguments(report.plan))
    attach(server_args, status)


def _adapts(server_args: Any, feature: str, status: Status) -> bool:
    """Lookup and the governor change the decode loop, and have run only on a CPU."""
    args, choice = resolving_view(server_args), flags.choice(server_args, feature)
    tree = status.plan and status.plan.tree
    obstacles = {
        "this version of SGLang": not is_live("adaptive"),
        "--speculative-use-rejection-sampling": args.speculative_use_rejection_sampling,
        "--speculative-num-steps 0": (tree.steps if tree else args.speculative_num_steps) == 0,
        "--speculative-adaptive": feature == "governor" and args.speculative_adaptive,
        "--enable-two-batch-overlap": feature == "governor" and args.enable_two_batch_overlap,
        "--enable-pdmux": feature == "governor" and was_given(args, "enable_pdmux"),
    }
    obstacle = next((flag for flag, is_given in obstacles.items() if is_given), None)
    is_wanted = choice == "on" or choice == "auto" and args.device == "cpu"
    if obstacle and choice == "on":
        message = f"--eagle3-{feature} stays off, since it cannot work with {obstacle}"
        status.findings.append(Finding("not-steered", "warning", message, "drop one of the two"))
    return is_wanted and not obstacle


def choose_plain_backends(server_args: Any) -> None:
    """For the trainer's server, which has no head to check."""
    found = Findings()
    target = read_target(open_source(resolving_view(server_args).model_path))
    backends = choose_backends(_launch(server_args), sinks=target.has_sinks, topk=1, found=found)
    log_findings(tuple(found))
    chosen = {name: getattr(backends, name) for name in _TARGET_BACKENDS}
    declare_resolution(server_args, _SOURCE, **{k: v for k, v in chosen.items() if v is not None})


def _check(server_args: Any) -> Report:
    args = resolving_view(server_args)
    return check(args.model_path, args.speculative_draft_model_path, _launch(server_args))


def _launch(server_args: Any) -> Launch:
    args = resolving_view(server_args)
    return Launch.from_server_args(
        args,
        gpus=local_gpus(args),
        kernels=frozenset(name for name in USUAL_KERNELS if find_spec(name)),
        corrects_tree_window=tree_window_switch(args.device),
        # As typed: by now SGLang has copied --quantization over it.
        speculative_draft_model_quantization=server_args.speculative_draft_model_quantization,
    )


def _arguments(plan: Plan) -> dict[str, Any]:
    chosen = {name: getattr(plan, name) for name in _TARGET_BACKENDS}
    chosen["speculative_draft_attention_backend"] = plan.draft_attention_backend
    if plan.tree:
        chosen["speculative_num_steps"] = plan.tree.steps
        chosen["speculative_eagle_topk"] = plan.tree.topk
        chosen["speculative_num_draft_tokens"] = plan.tree.draft_tokens
    return {name: value for name, value in chosen.items() if value is not None} | {
        "speculative_algorithm": plan.algorithm,
        "speculative_draft_model_quantization": plan.quantization,
    }


def _stop(server_args: Any, report: Report) -> None:
    if flags.from_command_line(server_args):
        raise SystemExit(1)  # the findings are in the log, and a traceback would bury them
    first = next(finding for finding in report.findings if finding.level == "error")
    raise UserError(first.message, first.remedy)
