"""Check a head against its target and a launch, before any weights load. Imports no torch."""

from sgl_eagle3.check.findings import Finding, Report, Skipped
from sgl_eagle3.check.gate import check
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint import Plan, Tree

__all__ = ["Finding", "Launch", "Plan", "Report", "Skipped", "Tree", "check"]
