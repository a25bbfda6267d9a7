"""Write the repaired head for an engine that runs without this plugin."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="the model: a folder or Hugging Face id")
    parser.add_argument("head", metavar="HEAD", help="the head: a folder or Hugging Face id")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--to",
        choices=("sglang", "speculators"),
        default="sglang",
        help="stock SGLang (the default), or the format of speculators and vLLM",
    )
    parser.add_argument(
        "--target-embedding",
        action="store_true",
        help="leave out the head's embedding, if it is a copy of the target's",
    )


def run(args: argparse.Namespace) -> int:
    from sgl_eagle3.check import check
    from sgl_eagle3.checkpoint.convert import convert, with_target_embedding
    from sgl_eagle3.checkpoint.head import read_head
    from sgl_eagle3.checkpoint.locate import open_source
    from sgl_eagle3.checkpoint.target import read_target
    from sgl_eagle3.errors import UserError, sanitized

    report = check(args.target, args.head)
    for finding in report.findings:
        print(finding.render(), end="\n\n", file=sys.stderr)
    plan = report.plan
    if plan is None:
        raise UserError(
            "nothing was written: only a head that the check can serve is converted",
            "see the findings above",
        )
    target = read_target(open_source(args.target))
    if args.target_embedding:
        plan = with_target_embedding(plan, target)
    convert(plan, read_head(open_source(args.head)), target, args.out.expanduser(), args.to)
    print(f"wrote {sanitized(args.out)}")
    if args.to == "sglang" and plan.sliding_window:
        # SGLang's count leaves out the token's own key.
        print(f"launch it with --speculative-draft-window-size {plan.sliding_window - 1}")
    if window := plan.recommended_window:
        flag = f" (--speculative-draft-window-size {window - 1})" if args.to == "sglang" else ""
        print(f"after long prompts it drafts best with a window of {window}{flag}")
    return 0
