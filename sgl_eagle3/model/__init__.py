"""The head in plain PyTorch: what `train` fits, and what the tests hold the server to."""

from sgl_eagle3.model.attention import UnrolledAttention
from sgl_eagle3.model.head import Head

__all__ = ["Head", "UnrolledAttention"]
