"""--json-model-override-args. SGLang gives it to both models, but most of it is for the target."""

from typing import Any

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.checkpoint.config import ROPE_KEYS

# What a head was trained with or stored as, which no override of the target's changes.
_THE_HEADS_OWN = (
    *("architectures", "model_type", "text_config", "quantization_config", "tie_word_embeddings"),
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("sliding_window", "use_sliding_window", "layer_types", "rope_theta", "partial_rotary_factor"),
)


def overrides_for_the_head(overrides: dict[str, Any], found: Findings) -> dict[str, Any]:
    """A longer context and its scaling do reach the head, as in SGLang."""
    kept = _without_its_own(overrides)
    withheld = overrides.keys() - kept.keys() - {"text_config"}  # a head's class reads none
    for key in ROPE_KEYS:
        if isinstance(section := kept.pop(key, None), dict):
            kept[key] = _without_its_own(section)
            withheld |= section.keys() - kept[key].keys()
    if withheld:
        found.repaired(
            "override",
            f"applying the override of {', '.join(sorted(withheld))} to the target alone",
            "SGLang would give it to the head too, which was trained with its own",
            remedy="none needed; to change the head's, edit its config.json",
        )
    return kept


def _without_its_own(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _THE_HEADS_OWN}
