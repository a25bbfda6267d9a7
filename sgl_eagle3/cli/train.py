"""Train a head: the target answers the prompts, and the head learns from its hidden states."""

import argparse
import contextlib
from dataclasses import fields
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="the model: a folder or Hugging Face id")
    parser.add_argument(
        "--prompts", dest="prompt_files", type=Path, nargs="+", required=True, metavar="FILE"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where the head goes"
    )
    parser.add_argument("--minutes", type=_minutes, metavar="N", help="end after about this long")
    for flag, default, meaning in (
        ("--answer-tokens", 1_000_000, "stop answering once the target has written this many"),
        ("--max-prompt-tokens", 512, "skip longer prompts"),
        ("--max-new-tokens", 256, "cut each answer here"),
        ("--draft-vocab-size", 8192, "how many of the target's tokens the head can draft"),
        ("--epochs", 6, "passes over the answers"),
    ):
        help_text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=_count, default=default, metavar="N", help=help_text)


def run(args: argparse.Namespace) -> int:
    from sgl_eagle3.train.run import Settings, train

    train(Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)}), print)
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")
