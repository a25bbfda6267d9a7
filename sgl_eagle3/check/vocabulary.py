"""Rules on the vocabulary, and on who supplies the embedding and the lm_head."""

from dataclasses import dataclass

from sgl_eagle3.check.findings import MEASURE, USE_ANOTHER_HEAD, Findings
from sgl_eagle3.check.geometry import hidden_size
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.check.token_map import check_token_map, same_vocabulary
from sgl_eagle3.checkpoint.faults import NotUnderstood
from sgl_eagle3.checkpoint.head import HeadSpec
from sgl_eagle3.checkpoint.plan import Supplier, TokenMap
from sgl_eagle3.checkpoint.target import TargetSpec

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"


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
    token_map = check_token_map(head, rows, target, launch, found) if rows else "none"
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
