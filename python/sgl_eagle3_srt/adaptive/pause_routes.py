"""The routes that pause and resume drafting."""

from collections.abc import Callable
from typing import Any

from sgl_eagle3_srt.control.routes import control_of


def add_routes(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    if (control := control_of(manager)) is None:
        return

    async def pause() -> dict[str, Any]:
        """Decode without drafts."""
        await control.ask("set_paused", is_paused=True)
        return {"success": True, "findings": []}

    async def resume() -> dict[str, Any]:
        """Draft again."""
        await control.ask("set_paused", is_paused=False)
        return {"success": True, "findings": []}

    control.route("POST", "pause", pause)
    control.route("POST", "resume", resume)
