"""Tells whoever keeps a copy derived from weights that they were changed behind SGLang's back."""

from collections.abc import Callable, Sequence

from torch import Tensor

Listener = Callable[[Sequence[Tensor]], None]

_listeners: list[Listener] = []


def on_weights_changed(listener: Listener) -> None:
    _listeners.append(listener)


def weights_changed(parameters: Sequence[Tensor]) -> None:
    for listener in _listeners:
        listener(parameters)
