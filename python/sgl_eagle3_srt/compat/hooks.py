"""Seams: the names of SGLang's that we hook or rely on. Each can be probed before any is applied.

A hook is declared by its decorator, and applied only with its tier. SGLang's names are given
without `sglang.`, and ours without `sgl_eagle3_srt.`.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_declared: defaultdict[str, list["Seam"]] = defaultdict(list)  # by our module


def theirs(name: str) -> Any:
    return pkgutil.resolve_name(f"sglang.{name}")


@dataclass(frozen=True)
class Seam:
    target: str

    def probe(self) -> None:
        """Raises if SGLang lacks what this seam needs. Changes nothing."""
        theirs(self.target)

    def holds(self) -> bool:
        with contextlib.suppress(Exception):
            self.probe()
            return True
        return False

    def apply(self) -> None:
        """Most seams only rely on a name, and change nothing."""


@dataclass(frozen=True)
class Requires(Seam):
    """A name that we call, override or patch later, with the parameters that we count on."""

    parameters: str = ""

    def probe(self) -> None:
        found = theirs(self.target)
        if self.parameters:
            _require(self.parameters, inspect.signature(found).parameters, "it no longer takes")


@dataclass(frozen=True)
class Attributes(Seam):
    """Members of a module or a class. Instance attributes show only in its methods' code."""

    names: str

    @classmethod
    def of(cls, target: str, protocol: type) -> Self:
        """Those that the protocol itself declares, without its bases'."""
        methods = [name for name in vars(protocol) if not name.startswith("_")]
        return cls(target, " ".join([*inspect.get_annotations(protocol), *methods]))

    def probe(self) -> None:
        owner = theirs(self.target)
        known = set(dir(owner))
        for base in getattr(owner, "__mro__", ()):
            known.update(vars(base).get("__annotations__", ()))
            for method in filter(inspect.isfunction, vars(base).values()):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                known.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        _require(self.names, known, "it no longer has")


@dataclass(frozen=True)
class _Hook(Requires):
    when: bool = field(default=True, kw_only=True)  # whether the installed SGLang needs it
    hook: str = field(default="", kw_only=True)

    def __call__(self, function: _Function) -> _Function:
        if self.when:
            module = function.__module__
            _declared[module].append(replace(self, hook=f"{module}.{function.__name__}"))
        return function

    @property
    def function(self) -> Any:
        return pkgutil.resolve_name(self.hook)


class Around(_Hook):
    """The hook takes the original first. On one target, a later one goes around an earlier."""


class Replace(_Hook):
    def apply(self) -> None:
        _register(self.target, self.function, "replace")


class Supply(_Hook):
    """Sets one module's name, which is None on this device and so has no identity to trace."""

    def apply(self) -> None:
        owner, name = self.target.rsplit(".", 1)
        setattr(theirs(owner), name, self.function)


class Resolution(_Hook):
    """A step of argument resolution; the hook takes the arguments, then the step."""

    def probe(self) -> None:
        super().probe()
        if self._step not in theirs("srt.arg_groups.resolution_hooks._OVERRIDABLE_HOOKS"):
            raise LookupError("it can no longer be hooked")

    def apply(self) -> None:
        register = theirs("srt.arg_groups.resolution_hooks.register_resolution_hook")
        register(self._step)(self.function)

    @property
    def _step(self) -> str:
        return self.target.rsplit(".", 1)[1]


class SetUp(_Hook):
    """Calls our function once, for what it registers with the target."""

    def apply(self) -> None:
        self.function()


def declared_in(module: str) -> list[Seam]:
    return _declared[importlib.import_module(f"sgl_eagle3_srt.{module}").__name__]


def apply(seams: Iterable[Seam]) -> None:
    """SGLang warns of two hooks around one target, so ours are nested here."""
    arounds: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)
    for seam in dict.fromkeys(seams):
        seam.apply()
        if isinstance(seam, Around):
            arounds[seam.target].append(seam.function)
    for target, hooks in arounds.items():
        _register(target, functools.reduce(_nested, hooks), "around")


def _nested(inner: Callable[..., Any], outer: Callable[..., Any]) -> Callable[..., Any]:
    def both(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return outer(functools.partial(inner, original), *args, **kwargs)

    return both


def _register(target: str, hook: Callable[..., Any], kind: str) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"sglang.{target}", hook, HookType(kind))


def _require(names: str, offered: Iterable[str], otherwise: str) -> None:
    if missing := [name for name in names.split() if name not in offered]:
        raise TypeError(f"{otherwise} {', '.join(missing)}")


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """For a while only: SGLang finds many of its parts by name, and takes no argument."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
