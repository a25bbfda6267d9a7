"""Corrections of faults in SGLang."""
