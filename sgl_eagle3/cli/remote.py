"""The commands that talk to a running server: `status` and `swap`."""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any

from sgl_eagle3.errors import UserError, printable, sanitized
from sgl_eagle3.findings import Finding, Refusal, refusal
from sgl_eagle3.monitoring.advice import summarize
from sgl_eagle3.monitoring.screen import describe_head, render_status
from sgl_eagle3.servers.connection import AdminClient, key_from_environment

_OTHER_ACTIONS = {
    "rollback": "restore the head that the last swap replaced",
    "pause": "decode without drafts",
    "resume": "draft again",
}


class ServerCommand:
    run_on: Callable[[AdminClient, argparse.Namespace], int]

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("url", metavar="URL", help="the server, such as http://localhost:30000")
        default = "$SGL_EAGLE3_API_KEY, or $SGLANG_ADMIN_API_KEY"
        add("--api-key", metavar="KEY", help=f"its key, or admin key (default: {default})")
        add("--json", action="store_true", help="print the report as JSON")

    @classmethod
    def run(cls, args: argparse.Namespace) -> int:
        try:
            return cls.run_on(AdminClient(args.url, args.api_key or key_from_environment()), args)
        except (Refusal, UserError) as error:
            if args.json:  # a failure is a report too
                why = error if isinstance(error, Refusal) else refusal(error.message, error.remedy)
                print_json({"success": False, "findings": [f.to_json() for f in why.findings]})
            raise


def print_json(report: dict[str, Any], indent: int | None = 2) -> None:
    print(json.dumps(report, indent=indent), flush=True)


class Status(ServerCommand):
    """Show what a running server's speculation earns, and what to do next."""

    @staticmethod
    def run_on(server: AdminClient, args: argparse.Namespace) -> int:
        report = summarize(server.replicas())
        if args.json:
            print_json(report)
        else:
            print(render_status(report))
        return int(report["state"] in ("plain", "failing"))


class Swap(ServerCommand):
    """Replace a running server's head, restore the one before, or pause drafting."""

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--revision", help="of a HEAD on the Hub: a branch, a tag or a commit")
        parser.set_defaults(wrong_usage=parser.error)
        one_of = parser.add_mutually_exclusive_group(required=True)
        one_of.add_argument(
            "head", nargs="?", metavar="HEAD", help="a folder as the server sees it, or a Hub id"
        )
        for action, meaning in _OTHER_ACTIONS.items():
            one_of.add_argument(
                f"--{action}", dest="action", action="store_const", const=action, help=meaning
            )

    @staticmethod
    def run_on(server: AdminClient, args: argparse.Namespace) -> int:
        if args.revision and args.action:
            args.wrong_usage("--revision needs a HEAD")
        reply = server.act(args.action) if args.action else _swap(server, args.head, args.revision)
        if args.json:
            print_json(reply)
        else:
            print(_render(reply, args.action))
        return 0


def _swap(server: AdminClient, head: str, revision: str | None) -> dict[str, Any]:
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
