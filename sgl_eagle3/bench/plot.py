"""Draws a report: speedup by concurrency, and acceptance by position."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from sgl_eagle3.bench.figures import Figures
from sgl_eagle3.bench.report import Report


def plot(report: Report, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    speed, acceptance = figure.subplots(1, 2)
    servers = dict.fromkeys(figures.server for figures in report.results)
    ticks = {row.concurrency: _tick(row, report) for row in report.headline(next(iter(servers)))}
    for number, server in enumerate(servers):
        rows = report.headline(server)
        # A dollar sign would start mathematics.
        style = {"color": f"C{number}", "marker": "o", "label": server.replace("$", r"\$")}
        levels = [ticks[row.concurrency] for row in rows]
        speedups, spreads = zip(*(_point(row, report) for row in rows), strict=True)
        speed.plot(levels, speedups, **style)
        speed.vlines(levels, [*map(min, spreads)], [*map(max, spreads)], color=f"C{number}")
        if rates := rows[0].acceptance_by_position:
            acceptance.plot([str(position + 1) for position in range(len(rates))], rates, **style)
    speed.set(
        xlabel="requests in flight (the baseline's tokens/s)", ylabel="speedup", ylim=(0, None)
    )
    acceptance.set(xlabel="draft position", ylabel="accepted, if all before were", ylim=(0, 1.02))
    speed.legend(frameon=False)
    for axes in (speed, acceptance):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def _tick(baseline: Figures, report: Report) -> str:
    speed = baseline.median_tokens_per_second if report.has_medians else baseline.tokens_per_second
    return f"{baseline.concurrency}\n({speed:.0f})"


def _point(row: Figures, report: Report) -> tuple[float, Sequence[float]]:
    if report.has_medians:
        return row.median_speedup, row.speedup_per_repeat
    return row.speedup, row.speedup_interval or row.speedup_per_repeat
