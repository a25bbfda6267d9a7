"""Tell an EAGLE3 head from the other drafts that people mistake for one."""

from collections.abc import Mapping
from enum import Enum

from sgl_eagle3.checkpoint.config import Config
from sgl_eagle3.checkpoint.tensors import StoredTensor


class Kind(Enum):
    EAGLE3 = "an EAGLE3 head"
    EAGLE3_MLA = "an EAGLE3 head with MLA attention"
    EAGLE = "an EAGLE-1 or EAGLE-2 head"
    P_EAGLE = "a P-EAGLE head"
    DFLASH = "a DFlash head"
    DSPARK = "a DSpark head"
    MTP = "a multi-token-prediction head"
    LANGUAGE_MODEL = "a whole language model"
    UNKNOWN = "not a draft head of any known kind"


def head_kind(config: Config, tensors: Mapping[str, StoredTensor]) -> Kind:
    """`tensors` go by canonical name. The config speaks only where kinds share their tensors."""
    labels = " ".join([*config.texts("architectures"), config.text("speculators_model_type") or ""])
    labels = labels.lower()

    def stores(*parts: str) -> bool:
        return any(part in name for name in tensors for part in parts)

    if "dspark" in labels or "markov_rank" in config:
        return Kind.DSPARK
    if "dflash" in labels or "dflash_config" in config:
        return Kind.DFLASH
    if "peagle" in labels or "mask_hidden" in tensors or "ptd_token_id" in config:
        return Kind.P_EAGLE
    if stores("eh_proj", ".enorm.", "mtp."):
        return Kind.MTP
    has_hidden_norm = "layers.0.hidden_norm.weight" in tensors
    if stores("kv_a_proj_with_mqa"):
        return Kind.EAGLE3_MLA if has_hidden_norm else Kind.MTP
    # A head's config may have this key from its target's.
    if config.values.get("num_nextn_predict_layers") and not has_hidden_norm:
        return Kind.MTP
    queries = matrix(tensors, "layers.0.self_attn.q_proj")
    output = matrix(tensors, "layers.0.self_attn.o_proj")
    if has_hidden_norm or (queries and output and queries[1] == 2 * output[0]):
        return Kind.EAGLE3
    fc = matrix(tensors, "fc")
    if fc:
        return Kind.EAGLE if fc[1] == 2 * fc[0] else Kind.EAGLE3
    if "eagle" in labels or "draft_vocab_size" in config.values:
        return Kind.EAGLE3 if stores("layers.0.") else Kind.UNKNOWN
    return Kind.LANGUAGE_MODEL if stores("embed_tokens") and stores("layers.") else Kind.UNKNOWN


def matrix(tensors: Mapping[str, StoredTensor], module: str) -> tuple[int, int] | None:
    """(outputs, inputs) of a linear layer; None if it is absent, empty or packed into integers."""
    tensor = tensors.get(f"{module}.weight")
    if tensor is None or len(tensor.shape) != 2 or 0 in tensor.shape:
        return None
    return (tensor.shape[0], tensor.shape[1]) if "F" in tensor.dtype else None
