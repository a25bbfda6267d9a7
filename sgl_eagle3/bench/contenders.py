"""The servers that a comparison launches for one target: plain, stock EAGLE3 and ours."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Final, Literal

from sgl_eagle3.check import Finding, Launch, Tree, check
from sgl_eagle3.errors import UserError
from sgl_eagle3.launch.flags import parse_launch_flags
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.flags import server_flags, tree_flags, without_shape
from sgl_eagle3.servers.fork_server import has_accelerator
from sgl_eagle3.servers.server import Server, ServerFailed, Spawn, signals_unwind, start_server

Shape = Tree | Literal["adaptive"]
ADAPTIVE: Final = "adaptive"  # SGLang's own choice of steps, by batch size and acceptance

# Short chains win wherever verifying a token costs time: on a CPU, and under load.
_CHAINS = (Tree(3, 1, 4), Tree(2, 1, 3), Tree(1, 1, 2))

PLAIN, STOCK, OURS = "plain", "stock EAGLE3", "sgl-eagle3"
OTHER = "other head"  # served as ours is

_BYTES_BESIDE_WEIGHTS = 3 << 30
_COPIES_OF_WEIGHTS = 3  # a CPU server holds 16-bit weights in float32, and again packed


def stock_shapes(launch: Launch, *ours: Tree | None) -> list[Shape]:
    """Empty if the launch flags fix the shape."""
    given = (
        launch.speculative_num_steps,
        launch.speculative_eagle_topk,
        launch.speculative_num_draft_tokens,
    )
    if launch.speculative_adaptive or any(count is not None for count in given):
        return []
    shapes: list[Shape] = [*_CHAINS, *filter(None, ours), ADAPTIVE]
    return list(dict.fromkeys(shapes))


def shape_flags(shape: Shape) -> list[str]:
    return tree_flags(shape) if isinstance(shape, Tree) else ["--speculative-adaptive"]


def parse_shape(text: str) -> Shape:
    """The inverse of `str`. Refuses a tree that SGLang would change, since its name would lie."""
    if text == ADAPTIVE:
        return ADAPTIVE
    if not re.fullmatch(r"[1-9]\d{0,3}(/[1-9]\d{0,3}){2}", text):
        raise ValueError(f"expected STEPS/TOPK/TOKENS, as in 2/1/3, or {ADAPTIVE}; found {text!r}")
    tree = Tree(*map(int, text.split("/")))
    if tree != (nearest := feasible(tree.steps, tree.topk, tree.draft_tokens)):
        raise ValueError(f"the draft tokens of {tree} do not fit its steps and topk; try {nearest}")
    return tree


def feasible(steps: int, topk: int, tokens: int) -> Tree:
    most = 1 + topk + (steps - 1) * topk**2
    return Tree(steps, topk, min(max(tokens, steps + 1), most))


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
        stock = replace(ours, name=STOCK, env={"SGL_EAGLE3": "0"}, may_fail=True)
        stock = stock.with_shape(tree) if tree else stock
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


def room_for_servers(target: Path) -> int:
    """On an accelerator, each server takes all the memory for its KV cache."""
    if has_accelerator():
        return 1
    weights = sum(file.stat().st_size for file in target.glob("*.safetensors"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, memory // (_BYTES_BESIDE_WEIGHTS + _COPIES_OF_WEIGHTS * weights))
