"""Tells whoever keeps a copy derived from weights that they were changed behind SGLang's back."""

from collections.abc import Callable

_listeners: list[Callable[[], None]] = []


def on_weights_changed(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def weights_changed() -> None:
    for listener in _listeners:
        listener()
