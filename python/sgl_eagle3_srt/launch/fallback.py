"""A launch that cannot speculate is resolved anew without. SGLang itself judges both."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from sgl_eagle3.check import Finding
from sgl_eagle3.check.features import refused_by_sglang
from sgl_eagle3.errors import UserError, printable, without_credentials
from sgl_eagle3.findings import Refusal
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.reporting import NO_FALLBACK_ALONE, SERVING_PLAIN, log_findings, logger
from sgl_eagle3_srt.base.status import Status, attach, no_speculation, status_of
from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.launch.arguments import declare, launch_is_eagle3

Step = Callable[[Any], None]

# How SGLang refuses arguments. A fault of the network or of a file is an OSError, and no refusal.
_REFUSALS = (AssertionError, RuntimeError, ValueError)


@Around("srt.arg_groups.pipeline.run_resolution_pipeline", "server_args")
def resolve(original: Step, server_args: Any) -> None:
    # A resolution leaves the fields as they are, and writes only to these attributes.
    server_args._eagle3_unresolved = dict(vars(server_args))
    _or_plain(original, server_args, resolve_again=original)


@Around("srt.server_args.ServerArgs.check_server_args")
def validate(original: Step, server_args: Any) -> None:
    """SGLang's last word on the arguments, which comes after their resolution."""

    def again(server_args: Any) -> None:
        server_args.resolve_once()
        original(server_args)

    _or_plain(original, server_args, resolve_again=again)


def _or_plain(step: Step, server_args: Any, resolve_again: Step) -> None:
    try:
        return step(server_args)
    except Refusal as refusal:
        cause: Exception = refusal
        errors = list(refusal.findings)
    except _REFUSALS as refusal:
        if not launch_is_eagle3(server_args):
            raise
        cause, reason = refusal, " ".join(str(refusal).split()) or type(refusal).__name__
        errors = [refused_by_sglang(printable(without_credentials(reason)))]

    status = status_of(server_args) or Status(None, [], stops_on_fault(server_args))
    unresolved = dict(server_args._eagle3_unresolved)
    vars(server_args).clear()
    vars(server_args).update(unresolved)
    server_args._resolved_overrides = list(unresolved.get("_resolved_overrides", ()))
    set_plain(server_args, status)
    try:
        resolve_again(server_args)
    except _REFUSALS:
        if isinstance(cause, Refusal):
            raise
        raise cause from None  # not for speculation's sake, so SGLang speaks as it would without us
    status.findings += errors
    log_findings(errors)
    stop_or_go_on(server_args, status, errors)


def stops_on_fault(server_args: Any) -> bool:
    is_disaggregated: bool = resolving_view(server_args).disaggregation_mode != "null"
    return is_disaggregated or flags.choice(server_args, "on_fault") == "error"


def set_plain(server_args: Any, status: Status) -> None:
    status.go_plain()
    status.withdraw("replies-differ")
    declare(server_args, **no_speculation(server_args))
    attach(server_args, status)


def stop_or_go_on(server_args: Any, status: Status, findings: Sequence[Finding]) -> None:
    """The findings are in the log."""
    if resolving_view(server_args).disaggregation_mode != "null":
        logger.error(NO_FALLBACK_ALONE)
    if status.stops_on_fault:
        if flags.from_command_line(server_args):
            raise SystemExit(1)  # a traceback would bury the findings
        first = next(finding for finding in findings if finding.level == "error")
        raise UserError(first.message, first.remedy)
    logger.error(SERVING_PLAIN)
