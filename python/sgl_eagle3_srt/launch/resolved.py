"""What has to wait for SGLang: the tree, until it has chosen backends; the rest, until the end."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

from sgl_eagle3.check import Launch, Plan, Tree
from sgl_eagle3.check.backends import DECODE, DRAFT, PREFILL, SHARED
from sgl_eagle3.check.draft_attention import with_draft_backend, with_draft_window
from sgl_eagle3.check.exactness import exact_arguments
from sgl_eagle3.check.features import steers
from sgl_eagle3.check.tree import tree_arguments, with_chain_if_better
from sgl_eagle3.checkpoint.config import Config
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.checkpoint.target import has_window
from sgl_eagle3.findings import Findings, Refusal
from sgl_eagle3.launch.settings import RECOMMENDED_WINDOW
from sgl_eagle3.variables import is_off
from sgl_eagle3_srt.base.reporting import log_findings
from sgl_eagle3_srt.base.status import Status, attach, status_of
from sgl_eagle3_srt.compat.hooks import Around, Resolution
from sgl_eagle3_srt.launch.arguments import declare, launch_is_eagle3, launch_of
from sgl_eagle3_srt.launch.check import own_fault


@Resolution("srt.arg_groups.speculative_hook.handle_speculative_decoding")
def fill_in_tree(server_args: Any, step: Callable[[Any], None]) -> None:
    """Where SGLang fills in its own. Any earlier, and the tree would change its default backend."""
    status = status_of(server_args)
    if status and not status.plain:
        with reporting(status) as found:
            _steer(status, server_args, found)
            if status.plan:
                status.plan = _with_final_tree(status.plan, server_args, status.governor, found)
        if _is_ours(status, server_args):
            # Without lookup and the governor, another kind of draft is SGLang's alone.
            with reporting(status, is_needed=launch_is_eagle3(server_args)) as found:
                _keep_exact(status, server_args, found)
        if status.plan and status.plan.tree:
            declare(server_args, **tree_arguments(status.plan.tree))
    step(server_args)


@Around("srt.arg_groups.pipeline.run_resolution_pipeline", "server_args")
def finish(original: Callable[[Any], None], server_args: Any) -> None:
    """SGLang turns some flags on for others, and some models' defaults differ from the table's."""
    original(server_args)
    status = status_of(server_args)
    if status is None:
        return
    if status.plain:
        if Launch.from_server_args(resolving_view(server_args)).feature_left_to_sglang:
            attach(server_args, None)  # its ranks cannot vote
        return
    with reporting(status) as found:
        status.plan = status.plan and _with_resolved_backends(status.plan, server_args, found)
        status.plan = status.plan and _with_recommended_window(status.plan, server_args, found)
        _steer(status, server_args, found)
    if not _is_ours(status, server_args):
        attach(server_args, None)


def _is_ours(status: Status, server_args: Any) -> bool:
    """With another draft and nothing to steer, the launch is SGLang's alone."""
    return launch_is_eagle3(server_args) or status.lookup or status.governor


def _keep_exact(status: Status, server_args: Any, found: Findings) -> None:
    """By SGLang's reading of the target, which it has even where the check has none."""
    config = Config(model_config_of(server_args).hf_config.to_dict(), CONFIG)
    changes = exact_arguments(status.plan, launch_of(server_args), has_window(config), found)
    declare(server_args, **changes)
    if status.plan and "speculative_eagle_topk" in changes:  # it has become a chain
        status.plan = replace(status.plan, tree=Tree.chain(changes["speculative_num_steps"]))


def _steer(status: Status, server_args: Any, found: Findings) -> None:
    """What is off stays off."""
    if not (status.lookup or status.governor):
        return
    launch = launch_of(server_args)
    if launch.algorithm != "EAGLE3":
        architecture = model_config_of(server_args).hf_config.architectures[0]
        launch = replace(launch, mtp_architecture=architecture)
    is_blank = bool(status.plan and status.plan.blank)
    status.lookup = status.lookup and steers("lookup", launch, found, is_blank)
    status.governor = status.governor and steers("governor", launch, found, is_blank)


@contextlib.contextmanager
def reporting(status: Status, is_needed: bool = False) -> Iterator[Findings]:
    """Logs what is found, and ends this resolution on an error.

    A fault of ours is an error only in a step that is needed for exact replies.
    """
    found = Findings()
    try:
        yield found
    except Exception as error:
        status.lookup = status.governor = False
        status.withdraw("check-failed")
        if is_needed:
            found.append(replace(own_fault("drafts may change the replies", error), level="error"))
        else:
            found.append(own_fault("going on without lookup and the governor", error))
    if found.fatal:
        raise Refusal(*(finding for finding in found if finding.level == "error"))
    log_findings(status.add(found))


def _with_final_tree(plan: Plan, server_args: Any, is_governed: bool, found: Findings) -> Plan:
    # The check has guessed the draft's backend; one that it has changed is in the arguments.
    final = replace(_with_targets_backends(plan, server_args), draft_attention_backend=None)
    chosen = with_chain_if_better(final, _windowed_launch(server_args), is_governed, found)
    return replace(plan, tree=chosen.tree)


def _with_recommended_window(plan: Plan, server_args: Any, found: Findings) -> Plan:
    """No argument changes, so SGLang decides as without."""
    if not plan.recommended_window:
        return plan
    final, launch = _with_targets_backends(plan, server_args), _windowed_launch(server_args)
    return replace(plan, draft_window=with_draft_window(final, launch, found).draft_window)


def _windowed_launch(server_args: Any) -> Launch:
    takes_it = not is_off(RECOMMENDED_WINDOW)
    return replace(launch_of(server_args), takes_recommended_window=takes_it)


def _with_targets_backends(plan: Plan, server_args: Any) -> Plan:
    args = resolving_view(server_args)
    return replace(plan, **{name: getattr(args, name) for name in (SHARED, PREFILL, DECODE)})


def _with_resolved_backends(plan: Plan, server_args: Any, found: Findings) -> Plan:
    if resolving_view(server_args).device != "cuda":
        return plan
    plan = _with_targets_backends(plan, server_args)
    if plan.involves_mla:
        return plan
    plan = with_draft_backend(plan, launch_of(server_args), found)
    if DRAFT in plan.changed_backends:
        declare(server_args, speculative_draft_attention_backend=plan.draft_attention_backend)
    return plan
