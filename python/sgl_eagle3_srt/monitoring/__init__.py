"""Counts what speculation earns, from the results that the scheduler has on the host anyway."""
