"""Rules on the device and the parallel layout, which hold for any EAGLE3 head."""

from sgl_eagle3.check.cpu_flags import repair_cpu_flags
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch

_MOST_SENT = 16  # the width of SGLang's buffer for the head's first candidates


def check_layout(launch: Launch, found: Findings) -> None:
    if launch.pp_size > 1:
        found.error(
            "layout",
            "SGLang refuses EAGLE3 with pipeline parallelism",
            f"this launch has {launch.pp_size} stages",
            remedy="spread the target with --tp-size instead, or serve without speculation",
        )
    topk = launch.speculative_eagle_topk or 1
    if launch.is_disaggregated and topk > _MOST_SENT:
        found.error(
            "layout",
            f"disaggregation sends at most {_MOST_SENT} candidates from prefill to decode",
            f"this launch has topk {topk}",
            remedy=f"launch both sides with --speculative-eagle-topk {_MOST_SENT} or less",
        )
    if launch.tp_size % launch.attention_groups:
        found.error(
            "layout",
            f"{launch.tp_size} ranks do not divide into {launch.attention_groups} attention groups",
            remedy="make --tp-size a multiple of the data-parallel size of attention",
        )
    if launch.device == "cpu":
        repair_cpu_flags(launch, drafts=True, found=found)
