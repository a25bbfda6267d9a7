"""Failures that the user can put right, and safe quoting of text that came from a file."""

import re

QUOTE_LIMIT = 200
HIDDEN = "***"
# A URL's user and password, and its query, which may sign it.
_CREDENTIALS = re.compile(
    r"(://)\S{1,2000}(?=@)|(://[^\s?@]{1,2000}\?|@[^\s?@]{1,2000}\?)[^\s'\"]+"
)


class UserError(Exception):
    """A failure with a cause and a remedy. The command line prints both, without a traceback."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return printable(f"{self.message}\n  remedy: {self.remedy}")


def printable(text: str) -> str:
    """Escape everything that a terminal would act on, except line breaks."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(rf"\1\2{HIDDEN}", text) if "://" in text else text


def sanitized(value: object) -> str:
    """One short, inert line for a value from a checkpoint, so that it cannot forge a log entry."""
    text = without_credentials(str(value))
    if len(text) > QUOTE_LIMIT:
        text = f"{text[: QUOTE_LIMIT // 2]}...{text[-QUOTE_LIMIT // 2 :]}"
    return printable(text).replace("\n", "\\n")


def first_few(lines: list[str], limit: int, more: str) -> list[str]:
    """At most `limit` of them, and then a line that counts the rest."""
    rest = len(lines) - limit
    return [*lines[:limit], f"and {rest} {more}"] if rest > 0 else lines
