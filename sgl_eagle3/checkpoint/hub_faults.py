"""Failed requests to the Hub: which are tried again, and what the user is told.

Each major version of the client has another HTTP library, so errors are told apart by status.
"""

import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

from sgl_eagle3.checkpoint.faults import CheckpointError, HubUnreachable
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.errors import shown

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20
_PAUSE_SECONDS = (1, 2, 4, 8)
# A client that has spent this long has retried by itself. One timeout stays below it.
_PATIENCE_SECONDS = 22
_RATE_LIMIT_SECONDS = 620  # two of the Hub's windows

T = TypeVar("T")


def retried(request: Callable[[], T]) -> T:
    start = time.monotonic()
    for pause in _PAUSE_SECONDS:
        try:
            return request()
        except Exception as error:
            asked = _asked_pause(error)
            patience = _RATE_LIMIT_SECONDS - asked if asked else _PATIENCE_SECONDS
            if not is_transient(error) or time.monotonic() - start > patience:
                raise
        if asked:
            logger.warning("the Hub's rate limit is reached; trying again in %d s", asked)
        time.sleep(asked or pause)
    return request()


def _asked_pause(error: BaseException) -> int:
    """The seconds after which a rate limit ends, or 0 if the reply does not say."""
    if status(error) != 429:
        return 0
    headers = root_cause(error).response.headers  # type: ignore[attr-defined]
    seconds = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    seconds = seconds or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    return int(seconds[1]) + 1 if seconds else 0


def is_transient(error: BaseException) -> bool:
    from huggingface_hub import constants, utils

    if code := status(error):
        return code in (408, 429) or code >= 500
    lasting = isinstance(root_cause(error), utils.HFValidationError | PermissionError)
    return not lasting and not constants.HF_HUB_OFFLINE


def is_refusal(error: BaseException) -> bool:
    """The Hub was reached, and its answer is no."""
    from huggingface_hub import utils

    return status(error) in (401, 403, 404) or isinstance(error, utils.HFValidationError)


def root_cause(error: BaseException) -> BaseException:
    """The client wraps whatever kept it from the Hub in "not in the cache"."""
    from huggingface_hub import utils

    return isinstance(error, utils.LocalEntryNotFoundError) and error.__cause__ or error


def status(error: BaseException) -> int | None:
    return getattr(getattr(root_cause(error), "response", None), "status_code", None)


def explain(error: Exception, name: str, revision: str | None, file: str) -> CheckpointError:
    from huggingface_hub import constants, utils

    name, file, cause = shown(name), shown(file), root_cause(error)
    if not is_refusal(error):
        return unreachable(error, name, file, f"hf download {name}")
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(cause, utils.GatedRepoError):
        remedy = f"accept its terms at {constants.ENDPOINT}/{name}, then {log_in}"
        return CheckpointError("hub-gated", f"{name} is gated, and you have no access yet", remedy)
    if isinstance(cause, utils.RevisionNotFoundError):
        message = f"{name} has no revision {shown(revision)}"
        return CheckpointError("not-found", message, "give a branch, tag or commit that it has")
    if isinstance(cause, utils.EntryNotFoundError):
        remedy = "give the id of a repository that holds a transformers model or an EAGLE3 head"
        return CheckpointError("not-found", f"{name} has no {file}", remedy)
    if file != CONFIG and status(cause) != 401:
        message = f"{constants.ENDPOINT} does not serve {file} of {name}"
        remedy = "try another HF_ENDPOINT, or give a local folder"
        return CheckpointError("not-found", message, remedy)
    message = f"{name} is neither a folder nor a repository that you can see"
    return CheckpointError("not-found", message, f"check the name; if it is private, {log_in}")


def unreachable(error: Exception, name: str, what: str, download: str) -> HubUnreachable:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return HubUnreachable(
            f"the files of {name} are not in the cache, and HF_HUB_OFFLINE is set",
            f"unset HF_HUB_OFFLINE, or run `{download}` while online",
        )
    return HubUnreachable(
        f"cannot fetch {what} of {name} from {constants.ENDPOINT}\n{shown(root_cause(error))}",
        "check the network, the proxy and HF_ENDPOINT, or give a local path",
    )
