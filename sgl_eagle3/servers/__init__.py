"""Launching SGLang servers and talking to them, for every command that needs one."""
