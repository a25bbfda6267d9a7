"""SGLang's constructors name their parts through module globals, and take no argument for them."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def rebound(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
