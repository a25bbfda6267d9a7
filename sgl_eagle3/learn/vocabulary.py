"""Makes room in the draft vocabulary for the tokens that the traffic uses and the head lacks."""

from collections.abc import Sequence

import torch

from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.model.loading import TargetWeights
from sgl_eagle3.samples import Sample

_FEWEST_ANSWERS = 2  # that use a token
_MOST_REPLACED = 0.25  # of the vocabulary


def refresh_vocabulary(drafter: Drafter, target: TargetWeights, texts: Sequence[Sample]) -> int:
    """Only where the head's lm_head is rows of the target's, which then has a row for any token.

    Returns how many tokens it has replaced.
    """
    ids, rows = drafter.target_ids, drafter.lm_head
    is_reduced = len(ids) < len(target.lm_head)
    if not (is_reduced and torch.equal(rows, target.lm_head[ids].to(rows.dtype))):
        return 0
    uses = torch.zeros(len(target.lm_head), dtype=torch.long)
    for text in texts:
        uses[text.answer.unique()] += 1
    # Tokenizers number tokens roughly by frequency, so the unused with the highest ids go first.
    spare = ids[uses[ids] == 0].sort(descending=True).values[: int(_MOST_REPLACED * len(ids))]
    counts, wanted = uses.index_fill(0, ids, 0).topk(len(spare))
    wanted = wanted[counts >= _FEWEST_ANSWERS]
    kept = ids[~torch.isin(ids, spare[: len(wanted)])]
    drafter.target_ids = torch.cat([kept, wanted]).sort().values
    drafter.lm_head = target.lm_head[drafter.target_ids]
    return len(wanted)
