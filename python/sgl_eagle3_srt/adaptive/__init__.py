"""Lookup and the governor: what is drafted, and how much, is decided at run time."""
