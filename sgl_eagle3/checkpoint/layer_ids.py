"""The ways in which SGLang's model classes read `eagle_aux_hidden_state_layer_ids`.

A tap is the input of a layer, so the output of layer i is tap i + 1.
"""

from collections.abc import Sequence
from typing import Literal

# "outputs": the ids always name layers' outputs.
# "first-is-1": outputs if the first id is 1, else inputs (DeepSeek).
# "unless-last": outputs, unless the largest id is the number of layers (GPT-OSS).
IdRule = Literal["outputs", "first-is-1", "unless-last"]


def taps_of(ids: Sequence[int], rule: IdRule, layers: int) -> tuple[int, ...]:
    names_outputs = {
        "outputs": True,
        "first-is-1": ids[0] == 1,
        "unless-last": max(ids) != layers,
    }[rule]
    return tuple(sorted(layer + names_outputs for layer in ids))


def ids_for(taps: Sequence[int], rule: IdRule) -> list[int] | None:
    """Ids that `rule` reads as these ascending taps; None if there are none."""
    if rule != "first-is-1" or taps[0] == 2:
        return [tap - 1 for tap in taps]
    if taps[0] != 1:
        return list(taps)
    # States are captured in layer order, whatever the order of the ids.
    return [*taps[1:], 1] if len(taps) > 1 else None
