"""The Markdown code fence that comes along when a file is copied from a chat or a README."""

import re

FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[ \t]*(\w*)[ \t]*(?=[\r\n]|\Z)")
_TABLE_FENCE = re.compile(r"[\r\n][ \t]*(?:`{3,}|~{3,})[ \t]*([ct]sv)[ \t]*[\r\n]", re.IGNORECASE)
_LONGEST_INTRODUCTION = 1000  # characters


def unfenced(text: str) -> tuple[str, str]:
    """The text within a fence around all of it, on the same lines; and the format that it names."""
    opening = FENCE.match(text)
    if not opening:
        # A table's reader passes over the lines before its header by itself.
        later = _TABLE_FENCE.search(text, 0, _LONGEST_INTRODUCTION)
        return text, later[1].lower() if later else ""
    inside = text[opening.end() :].rstrip()
    last_line = max(inside.rfind("\n"), inside.rfind("\r")) + 1
    if FENCE.fullmatch(inside, last_line):
        inside = inside[:last_line]
    return re.sub(r"[^\r\n]", "", opening[0]) + inside, opening[1].lower()
