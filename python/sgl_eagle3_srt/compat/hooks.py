"""Seams: the names of SGLang's that we hook or rely on. Each can be probed before any is applied.

SGLang's names are given without `sglang.`, and ours without `sgl_eagle3_srt.`.
"""

import functools
import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


def ours(name: str) -> Any:
    module, attribute = name.rsplit(".", 1)  # so that a failed import shows its own cause
    return getattr(importlib.import_module(f"sgl_eagle3_srt.{module}"), attribute)


def theirs(name: str) -> Any:
    return pkgutil.resolve_name(f"sglang.{name}")


@dataclass(frozen=True)
class Seam:
    target: str

    def probe(self) -> None:
        """Raises if SGLang lacks what this seam needs. Changes nothing."""
        theirs(self.target)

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
    """Methods and instance attributes of a class. The latter show only in its methods' code."""

    names: str

    def probe(self) -> None:
        cls = theirs(self.target)
        known = set(dir(cls))
        for base in cls.__mro__:
            known.update(vars(base).get("__annotations__", ()))
            for method in filter(inspect.isfunction, vars(base).values()):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                known.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        _require(self.names, known, "it no longer has")


@dataclass(frozen=True)
class _Hook(Seam):
    hook: str
    parameters: str = ""

    def probe(self) -> None:
        Requires(self.target, self.parameters).probe()
        ours(self.hook)


class Around(_Hook):
    """The hook takes the original first. On one target, a later tier's goes around an earlier's."""


class Replace(_Hook):
    def apply(self) -> None:
        _register(self.target, ours(self.hook), "replace")


class Supply(_Hook):
    """Sets one module's name, which is None on this device and so has no identity to trace."""

    def apply(self) -> None:
        owner, name = self.target.rsplit(".", 1)
        setattr(theirs(owner), name, ours(self.hook))


class Resolution(_Hook):
    """A step of argument resolution; the hook takes the arguments, then the step."""

    def probe(self) -> None:
        steps = theirs("srt.arg_groups.resolution_hooks._OVERRIDABLE_HOOKS")
        super().probe()
        if self._step not in steps:
            raise LookupError("it can no longer be hooked")

    def apply(self) -> None:
        register = theirs("srt.arg_groups.resolution_hooks.register_resolution_hook")
        register(self._step)(ours(self.hook))

    @property
    def _step(self) -> str:
        return self.target.rsplit(".", 1)[1]


class SetUp(_Hook):
    """Calls our function once, for what it registers with the target."""

    def apply(self) -> None:
        ours(self.hook)()


def apply(seams: Iterable[Seam]) -> None:
    """SGLang warns of two hooks around one target, so ours are nested here."""
    arounds: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)
    for seam in dict.fromkeys(seams):
        seam.apply()
        if isinstance(seam, Around):
            arounds[seam.target].append(ours(seam.hook))
    for target, hooks in arounds.items():
        _register(target, functools.reduce(_nested, hooks), "around")


def exists(target: str) -> bool:
    return first_broken([Seam(target)]) is None


def first_broken(seams: Iterable[Seam]) -> tuple[Seam, Exception] | None:
    for seam in seams:
        try:
            seam.probe()
        except Exception as error:
            return seam, error
    return None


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
