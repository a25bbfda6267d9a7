"""Rules on `d2t` and `t2d`, which say what target token each draft id stands for."""

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint.head import HeadSpec, ids_from_d2t, ids_from_t2d, is_readable_map
from sgl_eagle3.checkpoint.plan import TokenMap
from sgl_eagle3.checkpoint.target import TargetSpec

_EXPORT_AGAIN = "export the head again with the d2t and t2d that it was trained with"


def same_vocabulary(size: int, other: int) -> bool:
    """Releases of one tokenizer pad its table differently, by under 1%."""
    return abs(size - other) <= max(size, other) // 100


def check_token_map(
    head: HeadSpec, rows: int, target: TargetSpec, launch: Launch, found: Findings
) -> TokenMap | None:
    """`rows` is the size of the head's own lm_head."""
    by_d2t = ids_from_d2t(head) if is_readable_map(head, "d2t") else None
    by_t2d = ids_from_t2d(head) if is_readable_map(head, "t2d") else None
    t2d_sound = by_t2d is not None and _fault(by_t2d, rows, target) is None
    full = same_vocabulary(rows, target.vocab_size)
    if by_d2t is None:
        fault: str | None = (
            "d2t is no list of integers" if "d2t" in head.tensors else "it has no d2t"
        )
    else:
        fault = _fault(by_d2t, rows, target) or (_misuse(by_d2t, by_t2d) if t2d_sound else None)
    if by_d2t is not None and fault is None:
        _warn_of_doubts(by_d2t, by_t2d if t2d_sound else None, target, found)
        return "d2t"
    if t2d_sound and by_t2d != list(range(rows)):
        found.repaired("token-map", "rebuilding the head's d2t from its t2d", str(fault))
        return "t2d"
    if t2d_sound or (full and (by_d2t is None or _is_placeholder(by_d2t))):
        if "d2t" in head.tensors or not full:
            found.repaired("token-map", "taking draft ids as target ids, without d2t", str(fault))
        if rows > target.vocab_size:
            found.warning(
                "draft-vocabulary",
                f"the head can propose {rows} tokens, and the target has only {target.vocab_size}",
                remedy="cut the padding rows off its lm_head.weight",
            )
        return "none"
    facts, remedy = [f"{fault}, and no t2d can stand in"], _EXPORT_AGAIN
    if launch.speculative_token_map:
        facts.append("SGLang reads --speculative-token-map for EAGLE heads, and not for EAGLE3")
        remedy = "store that map's ids in the head's weights, as d2t[i] = ids[i] - i; drop the flag"
    found.error(
        "token-map",
        f"nothing says which of the target's {target.vocab_size} tokens the head's {rows} are",
        *facts,
        remedy=remedy,
    )
    return None


def _fault(ids: list[int], rows: int, target: TargetSpec) -> str | None:
    if len(ids) != rows:
        return f"d2t has {len(ids)} entries for the {rows} rows of lm_head.weight"
    if min(ids) < 0 or max(ids) >= target.vocab_size:
        return f"d2t gives ids from {min(ids)} to {max(ids)}"
    return None


def _misuse(by_d2t: list[int], by_t2d: list[int] | None) -> str | None:
    """Known ways to write a `d2t` that is in range and still wrong. `t2d` exposes them."""
    if by_d2t == by_t2d:
        return None
    if _is_placeholder(by_d2t):
        return "d2t was never filled in"
    if [token - i for i, token in enumerate(by_d2t)] == by_t2d:
        return "d2t holds target ids, where loaders expect offsets"
    return None


def _is_placeholder(ids: list[int]) -> bool:
    """From a `d2t` of zeros, or of 0, 1, 2, ..."""
    return ids in (list(range(len(ids))), list(range(0, 2 * len(ids), 2)))


def _warn_of_doubts(
    by_d2t: list[int], by_t2d: list[int] | None, target: TargetSpec, found: Findings
) -> None:
    distinct = set(by_d2t)
    doubts = []
    if len(distinct) < len(by_d2t):
        doubts.append(f"{len(by_d2t) - len(distinct)} draft ids repeat a token, which biases trees")
    if by_t2d is not None and distinct != set(by_t2d):
        doubts.append(f"{len(set(by_t2d) - distinct)} tokens of t2d are not in d2t")
    reduced = not same_vocabulary(len(by_d2t), target.vocab_size)
    if by_t2d is None and reduced and _is_placeholder(by_d2t):
        doubts.append("it looks as if it was never filled in")
    if doubts:
        found.warning("token-map", "using a d2t that may be wrong", *doubts, remedy=_EXPORT_AGAIN)
