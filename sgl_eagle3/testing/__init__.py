"""For your own CI: tiny models in the shape of yours, on a real server, with no GPU."""

from sgl_eagle3.testing.lossless import assert_lossless
from sgl_eagle3.testing.miniatures import write_miniatures

__all__ = ["assert_lossless", "write_miniatures"]
