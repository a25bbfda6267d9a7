"""Corrections of faults in SGLang. Each is a tier of its own."""
