"""One request and one reply for all our actions."""

from typing import Any

from sglang.srt.managers.io_struct import BaseReq, hook_custom_types


class Eagle3Request(BaseReq, kw_only=True):  # type: ignore[call-arg]
    action: str
    arguments: dict[str, Any]


class Eagle3Reply(BaseReq, kw_only=True):  # type: ignore[call-arg]
    # Each holds `result`, or the `findings` of a refusal.
    outcomes: list[dict[str, Any]]


def register() -> None:
    hook_custom_types(Eagle3Request, Eagle3Reply)
