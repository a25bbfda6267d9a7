"""Train a head: the target answers the prompts, and the head learns from its hidden states."""

import argparse
import functools
import time
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgl_eagle3.cli.numbers import amount, positive, positive_amount, positives, zero_or_from
from sgl_eagle3.errors import UserError

if TYPE_CHECKING:
    from sgl_eagle3.train.settings import Settings

TAKES_LAUNCH_FLAGS = True
_MAX_PROMPT_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="the model: a folder or Hugging Face id")
    add("--prompts", nargs="+", required=True, metavar="FILE", help="files or Hub datasets")
    add("--out", type=Path, required=True, metavar="DIR", help="where the head goes")
    add("--minutes", type=positive_amount, metavar="N", help="end within about this long")
    add("--from", dest="start_from", metavar="HEAD", help="fine-tune this head")
    add("--keep-answers", action="store_true", help="learn from the answers in the data")
    add(
        "--engine",
        choices=("transformers", "sglang"),
        default="transformers",
        help="what runs the target; sglang takes launch flags, such as --tp-size",
    )
    add(
        "--disk-gib",
        type=amount,
        default=64,
        metavar="N",
        help="store hidden states up to this size, and stream the rest (default: %(default)s)",
    )
    add(
        "--max-prompt-tokens",
        type=positive,
        metavar="N",
        help=f"skip longer prompts (default: {_MAX_PROMPT_TOKENS})",
    )
    for flag, default, meaning in (
        ("--answer-tokens", 1_000_000, "stop answering once there are this many"),
        ("--max-new-tokens", 256, "cut each answer here"),
        ("--epochs", 4, "passes over the answers"),
        ("--steps", 3, "drafts in a row to train and to measure"),
    ):
        add(
            flag,
            type=positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    add("--learning-rate", type=positive_amount, metavar="X", help="default: by the head's width")
    add_design_arguments(parser)


def add_design_arguments(parser: argparse.ArgumentParser, window: int | None = None) -> None:
    add = parser.add_argument
    add(
        "--draft-vocab-size",
        type=positive,
        metavar="N",
        help="tokens that the head can draft (default: 32000, or 8192 for a narrow target)",
    )
    add(
        "--taps",
        type=positives,
        metavar="N,...",
        help="the layers whose inputs the head reads (default: 2, the middle, and 3 from the end)",
    )
    add(
        "--window",
        type=zero_or_from(2),
        metavar="N",
        default=window,
        help="tokens that the head looks back over; 0 for all "
        f"(default: {window or 'by the lengths of the texts'})",
    )


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()  # importing torch counts against --minutes
    from sgl_eagle3.teacher.chat import flags_for_a_server
    from sgl_eagle3.train.run import train

    if args.engine != "sglang" and (unused := flags_for_a_server(args.launch_flags)):
        raise UserError(
            f"{unused[0]} is not an option of train",
            "see `sgl-eagle3 train --help`; for a launch flag, add --engine sglang",
        )
    if args.start_from and (args.taps or args.draft_vocab_size):
        raise UserError(
            "a head keeps its taps and its vocabulary when it is fine-tuned",
            "with --from, leave out --taps and --draft-vocab-size",
        )
    train(settings_from(args), functools.partial(print, flush=True), started=started)
    return 0


def settings_from(args: argparse.Namespace) -> "Settings":
    from sgl_eagle3.train.settings import Settings

    values: dict[str, Any] = vars(args) | {
        "out": args.out.expanduser(),
        "max_prompt_tokens": args.max_prompt_tokens or _MAX_PROMPT_TOKENS,
        "is_prompt_limit_given": args.max_prompt_tokens is not None,
    }
    return Settings(**{f.name: values[f.name] for f in fields(Settings) if f.name in values})
