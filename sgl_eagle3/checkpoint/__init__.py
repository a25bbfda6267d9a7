"""Files and dialects in, one description out; and the way back to files. Imports no torch."""

from sgl_eagle3.checkpoint.locate import local_folder
from sgl_eagle3.checkpoint.names import canonical_name, required_tensors
from sgl_eagle3.checkpoint.plan import SWITCHES, Memory, Plan, Tree

__all__ = [
    "SWITCHES",
    "Memory",
    "Plan",
    "Tree",
    "canonical_name",
    "local_folder",
    "required_tensors",
]
