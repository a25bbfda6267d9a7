"""Show what a running server's speculation earns, and what to do next."""

import argparse

from sgl_eagle3.cli.remote import add_server_arguments, print_json, with_server
from sgl_eagle3.monitoring.advice import summarize
from sgl_eagle3.monitoring.screen import render_status
from sgl_eagle3.servers.admin import AdminClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    def show(server: AdminClient) -> int:
        report = summarize(server.replicas())
        if args.json:
            print_json(report)
        else:
            print(render_status(report))
        return int(report["state"] in ("plain", "failing"))

    return with_server(args, show)
