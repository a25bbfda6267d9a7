"""What came of one round of learning."""

from dataclasses import dataclass
from typing import Any, Literal

from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.errors import shown
from sgl_eagle3.train.judge import Comparison


@dataclass(frozen=True)
class Outcome:
    result: Literal["swapped", "kept", "too-little-data"]
    head: HeadIdentity  # that serves now
    prompts: int  # different ones in the recording
    more_prompts: int | None = None  # that are needed
    traffic: Comparison | None = None
    general: Comparison | None = None
    trial: str | None = None  # of the new head, as the server last reported it

    def to_json(self) -> dict[str, Any]:
        return {
            "success": self.result != "too-little-data",
            "result": self.result,
            "head": self.head.to_json(),
            "prompts": self.prompts,
            "more_prompts": self.more_prompts,
            "traffic": self.traffic and self.traffic.to_json(),
            "general": self.general and self.general.to_json(),
            "trial": self.trial,
        }

    def render(self) -> str:
        if self.result == "too-little-data":
            return (
                f"Too little data: {self.prompts:,} usable requests with different prompts. "
                f"About {self.more_prompts:,} more are needed, from different chats."
            )
        lines = [
            f"held-out traffic  {self.traffic}",
            f"general prompts   {self.general or 'not measured: the target has no chat template'}",
        ]
        if self.result == "swapped":
            lines += [f"Swapped in head {self.head.id}, which is in {shown(self.head.path)}."]
            lines += [
                "It has passed its trial."
                if self.trial == "passed"
                else "The link `current` stays as it is until `learn` sees it pass its trial. "
                "To restart with it before that, launch with its own folder."
            ]
        elif self.trial:
            lines += [f"The new head was rolled back, so head {self.head.id} serves on."]
        else:
            lines += [f"That is no clear gain, so head {self.head.id} serves on."]
        if self.more_prompts:
            lines += [f"About {self.more_prompts:,} more requests would settle it."]
        return "\n".join(lines)
