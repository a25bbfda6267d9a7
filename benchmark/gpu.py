"""Says what the plugin is worth on a GPU: exactness, recovery, speed, swaps and training.

Each finished case is saved at once in results/gpu.json, and the same command goes on from there.
"""

import argparse
import contextlib
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The checkout is what is measured, with the tests' tiny models and launcher.
sys.path[:1] = map(str, (ROOT, ROOT / "python", ROOT / "test"))
sys.path.append(str(ROOT / "benchmark"))  # last, or its kernels.py would hide transformers' own


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--list", action="store_true", help="show the stages and what is known, and run nothing")
    add("--stage", nargs="+", metavar="NAME", help="only these; a * stands for any text")
    add("--retry", action="store_true", help="run failed cases again")
    add("--minutes", type=float, default=8, help="the limit of each stage (default: 8)")
    add("--small-target", metavar="MODEL", help="for exactness (default: the demo's)")
    add("--small-head", metavar="HEAD", help="its head (default: the demo's)")
    add("--target", metavar="MODEL", help="for speed, swaps and training (default: the small one)")
    add("--head", help="its head")
    add("--prompts", metavar="FILE", help="chat prompts (default: the built-in ones)")
    add("--code", metavar="FILE", help="functions to quote (default: from Python's library)")
    add(
        "--other-sglang",
        type=Path,
        default=ROOT / ".venv" / "sglang-1.0.1",
        metavar="FOLDER",
        help="holds a second version of SGLang (default: that of `make test`)",
    )
    add("--published", action="store_true", help="download and serve Llama-3.3-70B and gpt-oss")
    add("--rehearse", action="store_true", help="fewer cases on tiny models, which a CPU can run")
    args = parser.parse_args()
    if bool(args.target) != bool(args.head):
        parser.error("--target and --head go together")
    return args


def main() -> int:
    args = parse_arguments()
    # These take seconds to import, which --help need not wait for.
    from gpu_kit import exactness, operating, speed, summary, without_servers
    from gpu_kit.ledger import Ledger, chosen
    from gpu_kit.rig import ON_CUDA, Rig

    from sgl_eagle3.servers.server import signals_unwind

    rig = Rig(args)
    first_speed, *more_speed = speed.stages(rig)
    stages = [
        *(exactness.exact(rig), first_speed, exactness.launches(rig), exactness.faults(rig)),
        *(exactness.exact_on_other_sglang(rig), without_servers.stage(rig), speed.costs(rig)),
        *more_speed,
        *operating.stages(rig),
        *([exactness.published(rig)] if args.published or args.rehearse else []),
    ]
    ledger, to_run = Ledger(rig.name, rig.inputs), chosen(stages, args.stage or ["*"])
    if not (args.list or args.rehearse or ON_CUDA):
        sys.exit("torch finds no CUDA device; --rehearse runs the stages small on a CPU")
    packages = filter(find_spec, ("torch", "triton", "transformers", "sglang"))
    versions = {name: version(name) for name in packages}
    with signals_unwind(), contextlib.closing(rig):
        for stage in [] if args.list else to_run:
            if not ledger.run(stage, 60 * args.minutes, args.retry):
                rig.drop_launchers()
            targets = summary.targets(ledger.outcomes, speed.peers(rig))
            ledger.save(versions=versions, targets=targets)
    summary.show(ledger, stages)
    return int(not args.list and not all(map(ledger.has_passed, to_run)))


if __name__ == "__main__":
    sys.exit(main())
