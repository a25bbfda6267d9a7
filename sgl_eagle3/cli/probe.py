"""Measure a head's acceptance, and find the settings that its config got wrong."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from sgl_eagle3.cli.numbers import positive, zero_or_from
from sgl_eagle3.errors import UserError, sanitized

TAKES_LAUNCH_FLAGS = True

Counter = Callable[[], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="the model: a folder or Hugging Face id")
    add("head", metavar="HEAD", help="its EAGLE3 head: a folder or Hugging Face id")
    add("--prompts", metavar="FILE", help="a file or a Hub dataset (default: a built-in set)")
    add("--out", type=Path, metavar="DIR", help="a new folder for the corrected head")
    add(
        "--engine",
        choices=("transformers", "sglang"),
        help="what runs the target (default: sglang if it is quantized or has launch flags)",
    )
    add("--steps", type=positive, default=3, metavar="N", help="drafts in a row (default: 3)")
    add(
        "--long-context",
        type=zero_or_from(2048),
        default=8192,
        metavar="N",
        help="tokens of the chat that windows are tried on; 0 tries none (default: %(default)s)",
    )
    add("--seed", type=int, default=0, help="picks the prompts, and the half that confirms")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from sgl_eagle3.checkpoint.convert import require_new
    from sgl_eagle3.checkpoint.export import stock_gaps
    from sgl_eagle3.devices import default_device
    from sgl_eagle3.probe.diagnosis import diagnose, render
    from sgl_eagle3.probe.run import long_chat, recorded_texts
    from sgl_eagle3.probe.subject import Subject
    from sgl_eagle3.probe.texts import LongChat
    from sgl_eagle3.prompts import builtin_prompts, read_prompts
    from sgl_eagle3.servers.flags import local_head, local_target
    from sgl_eagle3.teacher.chat import flags_for_a_server
    from sgl_eagle3.teacher.engines import Engine
    from sgl_eagle3.teacher.in_sglang import require_recordable

    conversations = builtin_prompts() if args.prompts is None else read_prompts(args.prompts)
    require_recordable(args.launch_flags)
    target = local_target(args.target, args.launch_flags)
    head = local_head(args.head, args.launch_flags)
    out = args.out and args.out.expanduser()
    if out:
        require_new(out, str(target), str(head))
    subject = Subject.read(target, head)
    needs_sglang = bool(flags_for_a_server(args.launch_flags) or subject.target.quantization)
    if needs_sglang and args.engine == "transformers":
        raise UserError("launch flags and quantized targets need SGLang", "leave out --engine")
    engine: Engine = args.engine or ("sglang" if needs_sglang else "transformers")
    device = default_device()

    with _counting() as count:
        answered = count("The target answers", "prompts")
        how = (engine, args.launch_flags, device)
        with recorded_texts(subject, conversations, *how, args.seed, answered) as texts:

            def read_long(taps: tuple[int, ...]) -> LongChat:
                return long_chat(subject, conversations, texts, taps, args.long_context, *how)

            scorer, tried = subject.scorer(device), count("The head drafts", "trials")
            reader = read_long if args.long_context else None
            found = diagnose(subject, scorer, texts, args.steps, tried, reader)

    report = dataclasses.asdict(found) | {"target": args.target, "head": args.head}
    print(json.dumps(report, indent=2) if args.json else render(found, bool(out)))
    if out and found.verdict != "unrelated":
        gaps = stock_gaps(subject.write(found.reading, out))
        needs = f"; serving it needs this plugin, since it has {'; '.join(gaps)}" if gaps else ""
        print(f"wrote {sanitized(out)}{needs}", file=sys.stderr)
    return int(found.verdict == "unrelated")


@contextlib.contextmanager
def _counting() -> Iterator[Callable[[str, str], Counter]]:
    """Counters on standard error, for work whose length is not known ahead."""
    console = Console(stderr=True)
    columns = ("  {task.completed:.0f} {task.description}", TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:

        def count(stage: str, unit: str) -> Counter:
            console.print(f"{stage}.")  # which a log keeps, too
            for earlier in progress.task_ids:
                progress.remove_task(earlier)
            task = progress.add_task(unit, total=None)
            return lambda: progress.advance(task)

        yield count
