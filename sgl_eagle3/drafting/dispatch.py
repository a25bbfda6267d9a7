"""Chooses the form of lookup for a device."""

from importlib.util import find_spec

from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter


def ngram_drafter_for(proposer: NgramProposer, device: str) -> NgramDrafter:
    if device == "cuda" and find_spec("triton"):  # ROCm goes by that name too
        from sgl_eagle3.drafting.fused.drafter import FusedNgramDrafter

        return FusedNgramDrafter(proposer, device)
    return NgramDrafter(proposer, device)
