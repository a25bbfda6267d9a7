"""Rules on the vocabulary, the token map, and who supplies the embedding and the lm_head."""

from dataclasses import dataclass

from sgl_eagle3.check.geometry import hidden_size
from sgl_eagle3.checkpoint.faults import NotUnderstood
from sgl_eagle3.checkpoint.head import HeadSpec, ids_from_d2t, ids_from_t2d, is_readable_map
from sgl_eagle3.checkpoint.plan import Supplier, TokenMap
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.findings import MEASURE, USE_ANOTHER_HEAD, Findings
from sgl_eagle3.launch.settings import Launch

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"

_EXPORT_THE_MAP = "export the head again with the d2t and t2d that it was trained with"


@dataclass(frozen=True)
class Vocabulary:
    vocab_size: int
    draft_vocab_size: int
    embedding: Supplier
    lm_head: Supplier
    token_map: TokenMap


def check_vocabulary(
    head: HeadSpec, target: TargetSpec, launch: Launch, found: Findings
) -> Vocabulary | None:
    same_tokens = _check_tokens(head, target, found)
    embedding = _embedding(head, target, found)
    rows = head.length(LM_HEAD)
    lm_head = _own_lm_head(head, rows, found) if rows else _borrowed_lm_head(head, target, found)
    if not (same_tokens and embedding and lm_head):
        return None
    token_map = _token_map(head, rows, target, launch, found) if rows else "none"
    if token_map is None:
        return None
    own_rows = head.length(EMBEDDING) if embedding == "head" else None
    vocab_size = own_rows or target.vocab_size
    return Vocabulary(vocab_size, rows or target.vocab_size, embedding, lm_head, token_map)


def _check_tokens(head: HeadSpec, target: TargetSpec, found: Findings) -> bool:
    claimed = head.claims.sizes.get("vocab_size")
    # Some trainers put the draft's size under this key; it then says nothing of the target's.
    mislabelled = "d2t" in head.tensors and claimed == head.length("d2t")
    witnesses = {
        EMBEDDING: head.length(EMBEDDING),
        "t2d": head.length("t2d"),
        "vocab_size": None if mislabelled else claimed,
    }
    witness, size = next(((w, size) for w, size in witnesses.items() if size), ("", None))
    if size and not same_vocabulary(size, target.vocab_size):
        found.error(
            "vocabulary",
            "this head was trained for another tokenizer",
            f"its {witness} covers {size} tokens; the target has {target.vocab_size}",
            remedy=USE_ANOTHER_HEAD,
        )
        return False
    if not claimed or not same_vocabulary(claimed, target.vocab_size):
        found.repaired(
            "vocabulary",
            f"taking the target's vocab_size, {target.vocab_size}",
            f"the head's config says {claimed or 'nothing'}",
        )
    return True


def _embedding(head: HeadSpec, target: TargetSpec, found: Findings) -> Supplier | None:
    width, stored = hidden_size(head), EMBEDDING in head.tensors
    fits = width in (None, target.hidden_size)
    if stored and (not fits or head.claims.relies_on_embedding):
        return "head"
    if stored:
        found.warning(
            "embedding-unused",
            f"using the target's embedding, as SGLang does, and not the head's {EMBEDDING}",
            "a stored one is mostly a copy or untrained, but a few heads need theirs",
            remedy=MEASURE,
        )
    if fits:
        return "target"
    found.error(
        "embedding-missing",
        f"the head has no {EMBEDDING}, and cannot borrow the target's",
        f"the head is {width} wide; the target's embedding is {target.hidden_size} wide",
        remedy="if the head is for this target, export it again with its embedding",
    )
    return None


def _own_lm_head(head: HeadSpec, rows: int, found: Findings) -> Supplier:
    claims = head.claims
    if claims.tied:
        found.repaired(
            "lm-head", f"using the stored {LM_HEAD}", "tie_word_embeddings: true would discard it"
        )
    claimed = claims.sizes.get("draft_vocab_size")
    if claimed != rows:
        found.repaired(
            "draft-vocabulary",
            f"taking draft_vocab_size from {LM_HEAD}",
            f"it has {rows} rows; the config says {claimed or 'nothing'}",
        )
    return "head"


def _borrowed_lm_head(head: HeadSpec, target: TargetSpec, found: Findings) -> Supplier | None:
    claimed = head.claims.sizes.get("draft_vocab_size")
    size, width = head.length("d2t") or claimed or target.vocab_size, hidden_size(head)
    full, fits = same_vocabulary(size, target.vocab_size), width in (None, target.hidden_size)
    if full and head.claims.tied and not (fits and target.tied):
        raise NotUnderstood("the head uses an embedding as its lm_head, and the target does not")
    if full and fits:
        if claimed and not head.claims.tied:
            found.repaired(
                "lm-head",
                f"borrowing the target's lm_head, since the head stores no {LM_HEAD}",
                "with draft_vocab_size set, SGLang would leave it uninitialised",
            )
        return "target"
    found.error(
        "tensor-missing",
        f"the head has no {LM_HEAD}, and cannot borrow the target's",
        f"it needs {size} x {width}; the target's is {target.vocab_size} x {target.hidden_size}",
        remedy="export the head again with all its weights",
    )
    return None


def same_vocabulary(size: int, other: int) -> bool:
    """Releases of one tokenizer pad its table differently, by under 1%."""
    return abs(size - other) <= max(size, other) // 100


def _token_map(
    head: HeadSpec, rows: int, target: TargetSpec, launch: Launch, found: Findings
) -> TokenMap | None:
    """Which of d2t and t2d says what each draft id stands for. The head's lm_head has `rows`."""
    by_d2t = ids_from_d2t(head) if is_readable_map(head, "d2t") else None
    by_t2d = ids_from_t2d(head) if is_readable_map(head, "t2d") else None
    t2d_sound = by_t2d is not None and _map_fault(by_t2d, rows, target) is None
    full = same_vocabulary(rows, target.vocab_size)
    if by_d2t is None:
        fault: str | None = (
            "d2t is no list of integers" if "d2t" in head.tensors else "it has no d2t"
        )
    else:
        fault = _map_fault(by_d2t, rows, target) or (_misuse(by_d2t, by_t2d) if t2d_sound else None)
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
    facts, remedy = [f"{fault}, and no t2d can stand in"], _EXPORT_THE_MAP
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


def _map_fault(ids: list[int], rows: int, target: TargetSpec) -> str | None:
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
        found.warning("token-map", "using a d2t that may be wrong", *doubts, remedy=_EXPORT_THE_MAP)
