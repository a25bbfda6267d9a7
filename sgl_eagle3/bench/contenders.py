"""The servers that a comparison launches for one target: plain, stock EAGLE3 and ours."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from sgl_eagle3.bench.shapes import ADAPTIVE, Shape, shape_flags, stock_shapes
from sgl_eagle3.check import Finding, Tree, check
from sgl_eagle3.check.flags import parse_launch_flags
from sgl_eagle3.errors import UserError
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.flags import server_flags, without_shape
from sgl_eagle3.servers.server import Server, ServerFailed, Spawn, signals_unwind, start_server

PLAIN, STOCK, OURS = "plain", "stock EAGLE3", "sgl-eagle3"
OTHER = "other head"  # served as ours is


@dataclass(frozen=True)
class Contender:
    name: str
    flags: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    may_fail: bool = False  # the comparison goes on without it
    shape: str | None = None  # of its drafts, if known

    def with_shape(self, shape: Shape) -> "Contender":
        flags = [*without_shape(self.flags), *shape_flags(shape)]
        return replace(self, flags=flags, shape=str(shape))

    def with_tree(self, tree: Tree | None) -> "Contender":
        return self.with_shape(tree) if tree else self


@dataclass(frozen=True)
class Lineup:
    plain: Contender
    stock: Contender  # with our tree
    ours: Contender
    tree: Tree | None  # the one that the check expects ours to draft
    shapes: Sequence[Shape]  # worth trying on stock; none if the flags fix its shape

    @classmethod
    def of(cls, target: str, head: str, launch_flags: Sequence[str] = ()) -> "Lineup":
        plain, eagle3 = server_flags(target, head, launch_flags)
        launch = parse_launch_flags(launch_flags)
        plan = check(target, head, launch).plan
        tree = plan.tree if plan else None
        shape = str(tree) if tree else ADAPTIVE if plan and launch.speculative_adaptive else None
        ours = Contender(OURS, eagle3, shape=shape)
        # Stock SGLang reads no recommendation from the head, and refuses some heads that we serve.
        stock = replace(ours, name=STOCK, env={"SGL_EAGLE3": "0"}, may_fail=True).with_tree(tree)
        shapes = stock_shapes(launch, tree, plan.recommended_largest if plan else None)
        return cls(Contender(PLAIN, plain), stock, ours, tree, shapes)

    def stock_candidates(self, shapes: Sequence[Shape] | None = None) -> list[Contender]:
        return [self.stock.with_shape(shape) for shape in shapes or self.shapes] or [self.stock]


@contextlib.contextmanager
def started(contenders: Sequence[Contender], spawn: Spawn) -> Iterator[list[Server]]:
    """Starts them all at once, and does not wait."""
    with signals_unwind(), _log_folder() as logs, contextlib.ExitStack() as running:
        yield [
            running.enter_context(
                start_server(each.name, each.flags, logs / f"{number}.log", each.env, spawn)
            )
            for number, each in enumerate(contenders, 1)
        ]


def speculation(server: Client) -> dict[str, Any] | None:
    """What our plugin reports, if it runs there. Raises if it has fallen back to plain decoding."""
    state: dict[str, Any] | None = server.info()["internal_states"][0].get("eagle3")
    if state and state["mode"] == "plain":
        cause = f"the {server.name} server fell back to plain decoding, so it has no figures"
        raise UserError(
            "\n".join([cause, *map(describe_finding, state["findings"])]),
            "resolve the findings above; `sgl-eagle3 check TARGET HEAD` repeats the check",
        )
    return state


def served_tree(state: dict[str, Any] | None) -> Tree | None:
    sizes = ((state or {}).get("plan") or {}).get("tree")
    return Tree(**sizes) if sizes else None


def describe_finding(finding: dict[str, Any]) -> str:
    return Finding(**{field.name: finding[field.name] for field in fields(Finding)}).render()


@contextlib.contextmanager
def _log_folder() -> Iterator[Path]:
    """A temporary folder that stays only when an error message points into it."""
    folder = Path(tempfile.mkdtemp(prefix="sgl-eagle3-"))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            yield folder
        except ServerFailed:
            cleanup.pop_all()
            raise
