"""Checks the head while SGLang resolves its arguments, before any weights load."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from sgl_eagle3 import __version__
from sgl_eagle3.check import Finding, check
from sgl_eagle3.check.backends import changed_arguments, choose_backends
from sgl_eagle3.check.features import FEATURES, steers
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.reporting import log_findings, logger
from sgl_eagle3_srt.base.status import Status, attach
from sgl_eagle3_srt.compat.hooks import Resolution
from sgl_eagle3_srt.launch import fallback
from sgl_eagle3_srt.launch.arguments import declare, launch_is_eagle3, launch_of


@Resolution("srt.arg_groups.serving_hook.handle_missing_default_values")
def check_launch(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    args = resolving_view(server_args)
    algorithm = (args.speculative_algorithm or "").upper()
    might_be_eagle3 = algorithm in ("EAGLE", "NEXTN") and args.speculative_draft_model_path
    is_eagle3 = launch_is_eagle3(server_args)
    if not (is_eagle3 or might_be_eagle3 or algorithm and _asks_for_steering(server_args)):
        return
    try:
        _check(server_args, is_eagle3)
    except UserError:  # a variable that we cannot read, or --eagle3-on-fault error
        raise
    except Exception as error:
        finding = own_fault("leaving this launch to SGLang", error)
        log_findings([finding])
        if is_eagle3:
            attach(server_args, Status(None, [finding], fallback.stops_on_fault(server_args)))


def _asks_for_steering(server_args: Any) -> bool:
    return any(flags.choice(server_args, feature) == "on" for feature in FEATURES)


def _check(server_args: Any, is_eagle3: bool) -> None:
    args = resolving_view(server_args)
    launch = launch_of(server_args)
    report = check(args.model_path, args.speculative_draft_model_path, launch)
    is_unusable = report.verdict == "unusable"
    served = replace(launch, speculative_algorithm=report.plan.algorithm) if report.plan else launch
    is_blank = bool(report.plan and report.plan.blank)
    lookup, governor = (
        not is_unusable and steers(feature, served, is_blank=is_blank) for feature in FEATURES
    )
    # A draft of another kind, such as an MTP layer, is ours only to steer.
    if not (is_eagle3 or report.plan or is_unusable or lookup or governor):
        log_findings(report.findings)
        return

    logger.info("sgl-eagle3 %s: hooks applied", __version__)
    if is_blank:
        logger.info("sgl-eagle3: the head is blank, so for lookup and the governor, auto means on")
    status = Status(report.plan, list(report.findings), fallback.stops_on_fault(server_args))
    status.launch = launch
    status.lookup, status.governor = lookup, governor  # until resolved.py has seen more
    log_findings(report.findings)
    if is_unusable:
        fallback.stop_or_go_on(server_args, status, report.findings)
        fallback.set_plain(server_args, status)
    elif plan := report.plan:
        declare(
            server_args,
            speculative_algorithm=plan.algorithm,
            speculative_draft_model_quantization=plan.quantization,
            **changed_arguments(plan),
        )
        if plan.tree and args.speculative_eagle_topk:  # SGLang sizes pages by a topk that is given
            declare(server_args, speculative_eagle_topk=plan.tree.topk, speculative_adaptive=False)
    attach(server_args, status)


def choose_plain_backends(server_args: Any) -> None:
    """For the trainer's server, which has no head to check."""
    found = Findings()
    target = read_target(open_source(resolving_view(server_args).model_path))
    if not target.family.has_usual_backends:
        return
    # SGLang's default without speculation is its default for a chain.
    launch = replace(launch_of(server_args), speculative_eagle_topk=1)
    backends = choose_backends(
        launch, sinks=target.has_sinks, head_dim=target.head_dim, topk=1, found=found
    )
    log_findings(found)
    declare(server_args, **changed_arguments(backends))


def own_fault(consequence: str, error: Exception) -> Finding:
    """A fault of ours must not stop a launch that SGLang alone would serve."""
    logger.debug("the check failed", exc_info=error)
    cause = sanitized(f"{type(error).__name__}: {error}")
    message = f"{consequence}, because the check itself failed\n{cause}"
    return Finding("check-failed", "warning", message, "please report this, with your flags")
