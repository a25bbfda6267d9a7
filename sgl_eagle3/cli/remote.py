"""The commands that talk to running servers: `status` and `swap`."""

import argparse
import json
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from sgl_eagle3.cli.numbers import positive_amount
from sgl_eagle3.errors import UserError, printable, sanitized
from sgl_eagle3.findings import Finding, Refusal, refusal
from sgl_eagle3.monitoring.advice import summarize
from sgl_eagle3.monitoring.screen import describe_head, render_status
from sgl_eagle3.servers.connection import AdminClient, key_from_environment
from sgl_eagle3.servers.fleet import (
    Failures,
    Fleet,
    Report,
    Seen,
    ask_all,
    by_target,
    cause_of,
    describe,
    require_one_target,
)
from sgl_eagle3.servers.rollout import REJECTED, Rollout, is_as_launched

_OTHER_ACTIONS = {
    "rollback": "restore the head that the last swap replaced",
    "pause": "decode without drafts",
    "resume": "draft again",
}
_ADDRESS = re.compile(r"https?://|[^/]+:\d+(/|$)")
_ACTION_SECONDS = 60


class ServerCommand:
    run_on: Callable[[Fleet, argparse.Namespace], int]

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("urls", nargs="+", metavar="URL", help="a server or a router, such as localhost:30000")
        default = "$SGL_EAGLE3_API_KEY, or $SGLANG_ADMIN_API_KEY"
        add("--api-key", metavar="KEY", help=f"the servers' key, or admin key (default: {default})")
        default = "$SGL_EAGLE3_ROUTER_KEY, or the servers' key"
        add("--router-key", metavar="KEY", help=f"a router's own key (default: {default})")
        add("--json", action="store_true", help="print the report as JSON")

    @classmethod
    def run(cls, args: argparse.Namespace) -> int:
        key = args.api_key or key_from_environment()
        router_key = args.router_key or os.environ.get("SGL_EAGLE3_ROUTER_KEY")
        try:
            return cls.run_on(Fleet(args.urls, key, router_key), args)
        except (Refusal, UserError) as error:
            if args.json:  # a failure is a report too
                why = error if isinstance(error, Refusal) else refusal(error.message, error.remedy)
                print_json({"success": False, "findings": [f.to_json() for f in why.findings]})
            raise


def print_json(report: dict[str, Any], indent: int | None = 2) -> None:
    print(json.dumps(report, indent=indent), flush=True)


class Status(ServerCommand):
    """Show what running servers' speculation earns, and what to do next."""

    @staticmethod
    def run_on(fleet: Fleet, args: argparse.Namespace) -> int:
        seen = fleet.look(any_key=True)
        report = summarize([each for reports in seen.values() for each in reports])
        if not fleet.is_one_server:
            report["servers"] = fleet.roster(seen)
            report["findings"] += [each.to_json() for each in _differences(seen)]
        if args.json:
            print_json(report)
        else:
            rows = "\n".join(map(describe, report.get("servers", ())))
            print(f"{rows}\n\n{render_status(report)}".lstrip())
        return int(report["state"] in ("plain", "failing") or bool(fleet.down))


def _differences(seen: Seen) -> list[Finding]:
    groups = ({seen[each][0]["head"]["id"] for each in servers} for servers in by_target(seen))
    remedy = "none during a trial; else use `sgl-eagle3 swap URL HEAD`, or `learn --watch`"
    return [
        Finding("heads-differ", "warning", f"servers of one target serve {len(ids)} heads", remedy)
        for ids in groups
        if len(ids) > 1
    ]


class Swap(ServerCommand):
    """Replace running servers' head, restore the one before, or pause drafting."""

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        add("head", nargs="?", metavar="HEAD", help="a folder as the servers see it, or a Hub id")
        add("--revision", help="of a HEAD on the Hub: a branch, a tag or a commit")
        meaning = "the longest wait for a trial in a fleet (default: %(default)s)"
        add("--minutes", type=positive_amount, default=10, metavar="N", help=meaning)
        parser.set_defaults(wrong_usage=parser.error)
        one_of = parser.add_mutually_exclusive_group()
        for action, meaning in _OTHER_ACTIONS.items():
            one_of.add_argument(
                f"--{action}", dest="action", action="store_const", const=action, help=meaning
            )

    @classmethod
    def run(cls, args: argparse.Namespace) -> int:
        if not args.head and len(args.urls) > 1 and not _ADDRESS.match(args.urls[-1]):
            args.head = args.urls.pop()  # argparse has taken it for one more URL
        if bool(args.head) == bool(args.action):
            args.wrong_usage("give either a HEAD, or one of --rollback, --pause and --resume")
        if args.revision and args.action:
            args.wrong_usage("--revision needs a HEAD")
        return super().run(args)

    @staticmethod
    def run_on(fleet: Fleet, args: argparse.Namespace) -> int:
        require_one_target(seen := fleet.look())
        if fleet.is_one_server:
            [server] = seen
            reply = server.act(args.action) if args.action else _swap(server, args)
            text = _render(reply, args.action)
        else:
            if args.action:
                reply = _act_on_all(fleet, seen, args.action)
            else:
                reply = _roll_out(fleet, seen, args)
            findings = (Finding(**each).render() for each in reply["findings"])
            text = "\n".join([*map(describe, reply["servers"]), *findings])
        if args.json:
            print_json(reply)
        else:
            print(text)
        return int(not reply["success"])


def _act_on_all(fleet: Fleet, seen: Seen, action: str) -> dict[str, Any]:
    servers = _changed_last(seen) if action == "rollback" else list(seen)
    _, failures = ask_all(servers, lambda server: server.act(action), _ACTION_SECONDS)
    failures |= fleet.down
    return _fleet_reply(failures, []) | {"servers": fleet.roster(fleet.look())}


def _changed_last(seen: Seen) -> list[AdminClient]:
    """A server that the last swap has not reached would go back one head too far."""
    before = {s: r["previous_head"]["id"] for s, (r, *_) in seen.items() if r.get("previous_head")}
    served = {server: seen[server][0]["head"]["id"] for server in before}
    replaced = {head for server, head in before.items() if head != served[server]}
    if servers := [server for server, head in served.items() if head not in replaced]:
        return servers
    raise refusal(
        "there is no one earlier head to go back to",
        "name the head that you want: `sgl-eagle3 swap URL HEAD`",
    )


def _roll_out(fleet: Fleet, seen: Seen, args: argparse.Namespace) -> dict[str, Any]:
    def give(server: AdminClient, _report: Report) -> dict[str, Any]:
        reply = _swap(server, args)
        if rollout.id not in (None, reply["head"]["id"]):
            if reply["pause_seconds"]:
                server.act("rollback")
            raise refusal("it has another head under that name", "give all servers the same files")
        return reply

    def wants(report: Report) -> bool:
        """Not if another swap has come since this one began."""
        return is_as_launched(report) or report["head"]["id"] in earlier

    earlier = {report["head"]["id"] for report, *_ in seen.values()}
    rollout = Rollout(fleet, give, wants, lambda line: print(line, file=sys.stderr))
    rollout.run(fleet.look, time.monotonic() + 60 * args.minutes)
    found = [Finding(**each) for reply in rollout.replies.values() for each in reply["findings"]]
    if rollout.trial in REJECTED:
        message = f"head {rollout.id} was {rollout.trial.replace('_', ' ')}, which ends the rollout"
        found += [Finding("rolled-back", "error", message, "see `sgl-eagle3 status URL`")]
    elif rollout.seen.keys() - {*rollout.holders, *rollout.failures}:
        message = f"not all servers have head {rollout.id}; its trial is {rollout.trial}"
        found += [Finding("heads-differ", "error", message, "run this command again to go on")]
    outcome = {"head": rollout.head.to_json(), "trial": rollout.trial} | rollout.to_json()
    return _fleet_reply(rollout.failures | fleet.down, found) | outcome


def _fleet_reply(failures: Failures, found: list[Finding]) -> dict[str, Any]:
    for server, why in failures.items():
        message = f"{sanitized(server.url)} is left out\n{cause_of(why)}"
        found.append(Finding("refused", "error", message, "mend that, and run this command again"))
    findings = [each.to_json() for each in dict.fromkeys(found)]
    return {"success": all(each.level != "error" for each in found), "findings": findings}


def _swap(server: AdminClient, args: argparse.Namespace) -> dict[str, Any]:
    head, revision = args.head, args.revision
    try:
        return server.act("swap", head=head, **({"revision": revision} if revision else {}))
    except Refusal as refused:
        is_only_here = os.path.isdir(head) and refused.findings[0].code == "not-found"
        if not is_only_here or os.path.isabs(head):
            raise
        raise refusal(
            f"the server finds no {sanitized(head)} from its own working directory",
            f"give the whole path; here it is {sanitized(os.path.abspath(head))}",
        ) from None


def _render(reply: dict[str, Any], action: str | None) -> str:
    if action in ("pause", "resume"):
        return f"Drafting has {action}d."
    lines = [Finding(**each).render() + "\n" for each in reply["findings"]]
    if not reply["pause_seconds"]:
        return printable(f"Head {describe_head(reply['head'])} is being served already.")
    lines += [
        printable(f"Serving head {describe_head(reply['head'])}."),
        f"Decoding stood still for {1000 * reply['pause_seconds']:.0f} ms.",
    ]
    if action is None:
        lines += ["It is on trial: if it does clearly worse, the one before it is restored."]
    return "\n".join(lines)
