"""What a prefill server asks of a device."""

from collections.abc import Callable
from typing import Any


def without_events(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some senders have KV slots copied to the host behind a CUDA event. They are there already."""
    cls = original(*args, **kwargs)
    if hasattr(cls, "supports_host_tensor_indices"):
        cls.supports_host_tensor_indices = False
    return cls
