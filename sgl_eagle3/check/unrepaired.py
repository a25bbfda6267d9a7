"""What becomes of the repairs that were found, once a launch is left to SGLang."""

from sgl_eagle3.check.exactness import CODES
from sgl_eagle3.check.findings import CONVERT, Finding, Findings, Level
from sgl_eagle3.check.launch import LONGER_CONTEXT, Launch
from sgl_eagle3.check.precision import needs_a_checkpoint
from sgl_eagle3.checkpoint.head import HeadSpec

_ALWAYS_FATAL = ("backend", "dtype", "fc-width", "geometry", "tap-final", "tree")
_OF_THE_FLAGS = ("algorithm", "backend", "backend-sinks", "tree")
_SERVE_A_COPY = "serve the copy that `sgl-eagle3 convert TARGET HEAD --out DIR` writes"
_REMEDIES = {
    "context": f"set {LONGER_CONTEXT}=1, or lower --context-length",
    "dtype": "launch with the target's dtype in --dtype",
    "quantization": "give the head's own format, or unquant, in "
    "--speculative-draft-model-quantization",
    "tree": "give --speculative-num-steps, --speculative-eagle-topk and "
    "--speculative-num-draft-tokens those values",
}


def withdraw_repairs(head: HeadSpec, launch: Launch, found: Findings, can_convert: bool) -> None:
    """Each becomes an error if SGLang alone cannot survive the fault, and else a warning."""
    correct = _SERVE_A_COPY if can_convert else "correct the head's config.json"
    found[:] = [each for each in found if each.code not in CODES]  # judged anew
    for at, finding in enumerate(found):
        if finding.level == "repaired":
            fatal = _stops_sglang(finding, head, launch)
            effect = "SGLang will fail without" if fatal else "this launch goes without"
            message = f"{effect} a repair that cannot be made here\n{finding.message}"
            level: Level = "error" if fatal else "warning"
            found[at] = Finding(finding.code, level, message, _remedy(finding, correct))


def _stops_sglang(finding: Finding, head: HeadSpec, launch: Launch) -> bool:
    if launch.decrypted_draft_config_file and finding.code not in _OF_THE_FLAGS:
        return False  # SGLang reads another config than the one that was judged
    asked = launch.speculative_draft_model_quantization or launch.quantization or ""
    depends = {
        "context": not launch.allows_longer_context,
        "dialect": not head.claims.stock_builds_it,
        "draft-vocabulary": "draft_vocab_size" in head.claims.sizes,
        "quantization": needs_a_checkpoint(asked),
    }
    return depends.get(finding.code, finding.code in _ALWAYS_FATAL)


def _remedy(finding: Finding, correct: str) -> str:
    if finding.code in _REMEDIES:
        return _REMEDIES[finding.code]
    if finding.code in _OF_THE_FLAGS or finding.remedy not in (CONVERT, "none needed"):
        return finding.remedy.replace("none needed; ", "").replace("does the same", "makes it")
    return correct
