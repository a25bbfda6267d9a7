"""Counters on standard error, for work whose length is not known ahead."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

Counter = Callable[[], None]


@contextlib.contextmanager
def counting() -> Iterator[Callable[[str, str], Counter]]:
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
