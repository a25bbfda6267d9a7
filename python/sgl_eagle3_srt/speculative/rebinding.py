"""SGLang's constructors name their parts through module globals, and take no argument for them."""

import contextlib
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def rebound(module: ModuleType, name: str, value: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
