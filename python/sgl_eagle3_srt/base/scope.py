"""Which servers a workaround applies to."""

from sglang.srt.runtime_context import get_server_args

from sgl_eagle3_srt.base.status import status_of


def speculates() -> bool:
    """Whether this launch is ours, and has not gone plain as far as this process knows."""
    status = status_of(get_server_args())
    return status is not None and not status.plain
