"""Finds why a server died in a log that is mostly other things."""

import re

_CAUSE = re.compile(
    r"""
      error\[[\w-]+\]:.*(?:\n\ \ .*)*                # one of our findings, with its details
    | ^[\w.]*(?:Error|Exception)(?::\ .*)?$          # the last line of a traceback
    | ^[\w. -]+:\ error:\ .*                         # a flag that argparse refused
    """,
    re.MULTILINE | re.VERBOSE,
)
_CAUSES_SHOWN = 3
_TAIL_LINES = 8
_LINE_LIMIT = 400  # SGLang logs all its arguments on one line


def cause_of_exit(log: str) -> str:
    """The last few distinct errors, since one often sets off others; failing that, the tail."""
    causes = list(dict.fromkeys(_CAUSE.findall(log)))[-_CAUSES_SHOWN:]
    lines = "\n".join(causes).splitlines() or log.splitlines()[-_TAIL_LINES:]
    return "\n".join(f"  {line[:_LINE_LIMIT]}" for line in lines or ["(its log is empty)"])
