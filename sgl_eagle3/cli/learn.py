"""`sgl-eagle3 learn`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from sgl_eagle3.cli.numbers import positive_amount
from sgl_eagle3.cli.remote import ServerCommand, print_json
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.servers.connection import AdminClient

_NICENESS = 10  # a server may share this machine


class Learn(ServerCommand):
    """Fine-tune a running server's head on its recorded traffic, and swap it in if it is better."""

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        add("--out", type=Path, required=True, metavar="DIR", help="where the learned heads go")
        add(
            "--minutes",
            type=positive_amount,
            default=10,
            metavar="N",
            help="end a round within about this long (default: %(default)s)",
        )
        add("--watch", action="store_true", help="learn again whenever enough new traffic has come")
        add(
            "--device",
            default="cpu",
            help="where the head is trained, such as cuda:7 (default: cpu)",
        )
        add(
            "--disk-gib",
            type=positive_amount,
            default=16,
            metavar="N",
            help="the most hidden states to hold in DIR during a round (default: %(default)s)",
        )

    @staticmethod
    def run_on(server: AdminClient, args: argparse.Namespace) -> int:
        from sgl_eagle3.learn.heads import look_and_prune

        def say(line: str) -> None:
            print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

        out = args.out.expanduser().absolute()
        look_and_prune(server, out)  # a wrong address or key shows before torch is imported
        os.nice(_NICENESS)
        with _explaining_the_disk(out):
            from sgl_eagle3.learn.run import Settings, learn_rounds

            settings = Settings(out, 60 * args.minutes, args.device, int(args.disk_gib * 2**30))
            for outcome in learn_rounds(server, settings, say, args.watch):
                say(outcome.render())
                if args.json:
                    print_json(outcome.to_json(), indent=None if args.watch else 2)
        return int(outcome.result == "too-little-data")


@contextlib.contextmanager
def _explaining_the_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"cannot use {sanitized(error.filename or out)}: {error.strerror or sanitized(error)}",
            "choose an --out and a TMPDIR that you may write to, with free space and inodes",
        ) from error
