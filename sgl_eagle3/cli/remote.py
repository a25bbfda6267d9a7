"""What the commands that talk to a running server share."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from sgl_eagle3.check.findings import Refusal, refusal
from sgl_eagle3.errors import UserError
from sgl_eagle3.servers.admin import AdminClient
from sgl_eagle3.servers.client import key_from_environment


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server, such as http://localhost:30000")
    default = "$SGL_EAGLE3_API_KEY, or $SGLANG_ADMIN_API_KEY"
    add("--api-key", metavar="KEY", help=f"its key, or admin key (default: {default})")
    add("--json", action="store_true", help="print the report as JSON")


def with_server(args: argparse.Namespace, command: Callable[[AdminClient], int]) -> int:
    """Under --json, a failure is a report too."""
    try:
        return command(AdminClient(args.url, args.api_key or key_from_environment()))
    except (Refusal, UserError) as error:
        if args.json:
            refused = error if isinstance(error, Refusal) else refusal(error.message, error.remedy)
            print_json({"success": False, "findings": [f.to_json() for f in refused.findings]})
        raise


def print_json(report: dict[str, Any], indent: int | None = 2) -> None:
    print(json.dumps(report, indent=indent), flush=True)
