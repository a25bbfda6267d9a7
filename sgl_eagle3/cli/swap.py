"""Replace a running server's head, restore the one before, or pause drafting."""

import argparse
import os
from typing import Any

from sgl_eagle3.check.findings import Finding, Refusal, refusal
from sgl_eagle3.cli.remote import add_server_arguments, print_json, with_server
from sgl_eagle3.errors import printable, shown
from sgl_eagle3.monitoring.screen import describe_head
from sgl_eagle3.servers.admin import AdminClient

_OTHER_ACTIONS = {
    "rollback": "restore the head that the last swap replaced",
    "pause": "decode without drafts",
    "resume": "draft again",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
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


def run(args: argparse.Namespace) -> int:
    if args.revision and args.action:
        args.wrong_usage("--revision needs a HEAD")

    def act(server: AdminClient) -> int:
        reply = server.act(args.action) if args.action else _swap(server, args.head, args.revision)
        if args.json:
            print_json(reply)
        else:
            print(_render(reply, args.action))
        return 0

    return with_server(args, act)


def _swap(server: AdminClient, head: str, revision: str | None) -> dict[str, Any]:
    try:
        return server.act("swap", head=head, **({"revision": revision} if revision else {}))
    except Refusal as refused:
        is_only_here = os.path.isdir(head) and refused.findings[0].code == "not-found"
        if not is_only_here or os.path.isabs(head):
            raise
        raise refusal(
            f"the server finds no {shown(head)} from its own working directory",
            f"give the whole path; here it is {shown(os.path.abspath(head))}",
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
