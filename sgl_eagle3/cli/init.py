"""Write a blank head, which serves at once and which `learn` then grows from the traffic."""

import argparse
import shlex
from pathlib import Path

from sgl_eagle3.cli.train import add_design_arguments
from sgl_eagle3.errors import printable, sanitized

_WINDOW = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="the model: a folder or Hugging Face id")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add_design_arguments(parser, _WINDOW)


def run(args: argparse.Namespace) -> int:
    from sgl_eagle3.checkpoint.convert import require_new
    from sgl_eagle3.train.blank import write_blank_head
    from sgl_eagle3.train.design import plan_new_head

    out = args.out.expanduser()
    require_new(out, args.target)
    plan = plan_new_head(args.target, args.draft_vocab_size, args.taps)
    write_blank_head(plan, args.window or None, out)
    launch = (
        f"python -m sglang.launch_server --model-path {shlex.quote(args.target)} \\",
        "    --speculative-algorithm EAGLE3 "
        f"--speculative-draft-model-path {shlex.quote(str(out))} \\",
        "    --eagle3-lookup on --eagle3-governor on --eagle3-record memory",
    )
    print(f"wrote a blank head to {sanitized(out)}; export a SGLANG_ADMIN_API_KEY, and launch:\n")
    print(printable("\n".join(launch)))
    print("\nthen, with the same key, let it learn from the traffic:\n")
    print("sgl-eagle3 learn localhost:30000 --out heads --watch")
    return 0
