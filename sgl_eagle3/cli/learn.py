"""`sgl-eagle3 learn`."""

import argparse
import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from sgl_eagle3.cli.numbers import amount, positive_amount
from sgl_eagle3.cli.remote import ServerCommand, print_json
from sgl_eagle3.errors import UserError, printable, sanitized
from sgl_eagle3.servers.connection import Overloaded, Unreachable
from sgl_eagle3.servers.fleet import Fleet

_NICENESS = 10  # a server may share this machine


class Learn(ServerCommand):
    """Fit the served head to the recorded traffic, and swap it in if it is better."""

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
        add("--dry-run", action="store_true", help="learn and judge, but change no server")
        add(
            "--device",
            default="cpu",
            help="where the head is trained, such as cuda:7 (default: cpu)",
        )
        add(
            "--disk-gib",
            type=amount,
            default=16,
            metavar="N",
            help="the most hidden states to hold in DIR during a round; "
            "0 holds them in memory (default: %(default)s)",
        )

    @staticmethod
    def run_on(fleet: Fleet, args: argparse.Namespace) -> int:
        def say(line: str) -> None:
            print(printable(line), file=sys.stderr if args.json else sys.stdout, flush=True)

        started, out = time.monotonic(), args.out.expanduser().absolute()
        try:
            fleet.look()  # a wrong address or key shows before torch is imported
        except (Unreachable, Overloaded):
            if not args.watch:  # which waits for servers that are still starting
                raise
        os.nice(_NICENESS)
        with _explaining_the_disk(out):
            from sgl_eagle3.learn.run import Settings
            from sgl_eagle3.learn.watch import learn_rounds

            disk_bytes = math.ceil(args.disk_gib * 2**30)
            settings = Settings(
                out, 60 * args.minutes, args.device, disk_bytes, args.watch, args.dry_run
            )
            for outcome in learn_rounds(fleet, settings, say, started):
                say(outcome.render())
                if args.json:
                    print_json(outcome.to_json(), indent=None if args.watch else 2)
        return int(outcome.is_declined)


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
