"""Hooks that can be tried before they are applied. SGLang would only log a failed one."""

import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any, Protocol


class Seam(Protocol):
    @property
    def target(self) -> str: ...

    def probe(self) -> None:
        """Raises if SGLang lacks what this seam needs. Changes nothing."""

    def apply(self) -> None: ...


def _ours(name: str) -> Any:
    module, attribute = name.rsplit(".", 1)  # so that a failed import shows its own cause
    return pkgutil.resolve_name(f"sgl_eagle3_srt.{module}:{attribute}")


def _owner_and_name(target: str) -> tuple[Any, str]:
    owner, name = f"sglang.{target}".rsplit(".", 1)
    return pkgutil.resolve_name(owner), name


@dataclass(frozen=True)
class Uses:
    """A name that we call, override or rebind later, with the parameters that we count on."""

    target: str
    parameters: str = ""

    def probe(self) -> None:
        found = getattr(*_owner_and_name(self.target))
        if self.parameters:
            offered = inspect.signature(found).parameters
            if missing := [name for name in self.parameters.split() if name not in offered]:
                raise TypeError(f"it no longer takes {', '.join(missing)}")

    def apply(self) -> None:
        """There is nothing to change."""


@dataclass(frozen=True)
class _Hook:
    target: str
    hook: str
    parameters: str = ""

    def probe(self) -> None:
        Uses(self.target, self.parameters).probe()
        _ours(self.hook)

    def _register(self, kind: str) -> None:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(f"sglang.{self.target}", _ours(self.hook), HookType(kind))


class Around(_Hook):
    """The hook takes the original first."""

    def apply(self) -> None:
        self._register("around")


class Replace(_Hook):
    def apply(self) -> None:
        self._register("replace")


class Supply(_Hook):
    """Sets one module's name, which is None on this device and so has no identity to trace."""

    def apply(self) -> None:
        setattr(*_owner_and_name(self.target), _ours(self.hook))


class Resolution(_Hook):
    """A step of argument resolution; the hook takes the arguments, then the step."""

    def apply(self) -> None:
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        register_resolution_hook(self._step)(_ours(self.hook))

    def probe(self) -> None:
        from sglang.srt.arg_groups.resolution_hooks import _OVERRIDABLE_HOOKS

        super().probe()
        if self._step not in _OVERRIDABLE_HOOKS:
            raise LookupError("it can no longer be hooked")

    @property
    def _step(self) -> str:
        return self.target.rsplit(".", 1)[1]


class AttentionBackend(_Hook):
    """Adds a backend, under the platform's name, to SGLang's registry."""

    def apply(self) -> None:
        from sglang.srt.server_args import add_attention_backend_choices

        name = _ours("cpu.activation.NAME")
        getattr(*_owner_and_name(self.target))(name)(_ours(self.hook))
        add_attention_backend_choices([name])


def exists(target: str) -> bool:
    return not broken([Uses(target)])


def broken(seams: list[Seam]) -> list[str]:
    """One line for each seam that does not hold."""
    problems = []
    for seam in seams:
        try:
            seam.probe()
        except Exception as error:
            problems.append(f"sglang.{seam.target}: {type(error).__name__}: {error}")
    return problems
