"""Reads a launch of SGLang as people have it, into a `Launch`. Imports no torch, and runs nothing.

A script goes through `shell`, its words through `command_line`, and their flags through `flags`.
"""
