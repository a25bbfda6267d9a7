"""A new map from draft ids to target ids, for a worker whose graphs hold the present one."""

import torch
from torch import Tensor


def validate_token_map(new: Tensor, served: Tensor | None, vocab_size: int) -> None:
    """`served` is None where the head drafts in the target's own ids."""
    identity, new = torch.arange(vocab_size, device="cpu"), new.cpu()
    served = identity if served is None else served.cpu()
    if new.is_floating_point():
        raise ValueError(f"d2t is {new.dtype}, and must hold integers")
    if new.shape != served.shape:
        raise ValueError(f"d2t is {list(new.shape)}, and the served head's {list(served.shape)}")
    if torch.equal(new, served):
        return
    if torch.equal(served, identity):  # SGLang has left the mapping out of its graphs
        raise ValueError("d2t reorders the tokens, and the head was launched without such a map")
    least, most = (int(extreme) for extreme in new.aminmax())
    if least < 0 or most >= vocab_size:
        raise ValueError(f"d2t gives ids from {least} to {most}, for {vocab_size} target tokens")
    if len(new.unique()) < len(new):
        raise ValueError("d2t maps several draft tokens to one target token")
