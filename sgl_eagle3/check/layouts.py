"""Rules on the parallel layout, which hold for any EAGLE3 head."""

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch


def check_layout(launch: Launch, found: Findings) -> None:
    if launch.pp_size > 1:
        found.error(
            "layout",
            "SGLang refuses EAGLE3 with pipeline parallelism",
            f"this launch has {launch.pp_size} stages",
            remedy="spread the target with --tp-size instead, or serve without speculation",
        )
