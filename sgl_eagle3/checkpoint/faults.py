"""What the readers raise. The check turns each into a finding with the same code."""

from sgl_eagle3.errors import UserError

DOWNLOAD_AGAIN = "download the file again, or copy it anew from where it was trained"


class CheckpointError(UserError):
    """Files that nobody could load."""

    def __init__(self, code: str, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.args = (code, message, remedy)  # what pickling passes back to __init__
        self.code = code


class HubUnreachable(CheckpointError):
    """Files that could not be fetched, which says nothing about them."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__("hub-unreachable", message, remedy)
        self.args = (message, remedy)


class NotUnderstood(UserError):
    """Something that SGLang may well serve, but that we cannot judge."""

    def __init__(self, message: str, remedy: str = "none needed if SGLang serves it") -> None:
        super().__init__(message, remedy)


def damaged(file: str, cause: str) -> CheckpointError:
    return CheckpointError("file-damaged", f"{file} is damaged\n{cause}", DOWNLOAD_AGAIN)


def too_large(file: str, what: str, limit: int) -> CheckpointError:
    return CheckpointError(
        "file-too-large",
        f"{file} is larger than any head needs\nthe limit is {limit:,} {what}",
        "check that the path names an EAGLE3 head, and that the file is intact",
    )
