"""Check a head against its target and a launch, before any weights load. Imports no torch.

`verdict` reads both models, `planner` runs the rules, and `report` holds the result.
A rule goes in the module of its subject:

- the head: `kind`, `head_config`, `geometry`, `taps`, `vocabulary` or `tensors`;
- the launch: `tree`, `backends`, `draft_attention`, `exactness` or `features`.
"""

from sgl_eagle3.check.report import Report, Skipped
from sgl_eagle3.check.verdict import check
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.findings import Finding
from sgl_eagle3.launch.settings import Launch

__all__ = ["Finding", "Launch", "Plan", "Report", "Skipped", "Tree", "check"]
