"""A head as its files describe it: the tensors are the authority, the config is a claim."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import compress, count
from typing import Any

from sgl_eagle3.checkpoint.config import Config
from sgl_eagle3.checkpoint.dialects import Claims, read_claims
from sgl_eagle3.checkpoint.faults import CheckpointError, too_large
from sgl_eagle3.checkpoint.names import by_canonical_name
from sgl_eagle3.checkpoint.plan import Plan
from sgl_eagle3.checkpoint.source import CONFIG, Source, read_json
from sgl_eagle3.checkpoint.tensors import PLAIN_FLOATS, StoredTensor, TensorBytes
from sgl_eagle3.checkpoint.weights import INDEXES, read_chunks, read_index, weight_files

MODELOPT_FILE = "hf_quant_config.json"
PACKED_SUFFIXES = (".qweight", ".weight_packed")

MAX_TOKENS = 1 << 19
_INTEGERS = {"BOOL": "B", "U8": "B", "I8": "b", "I16": "h", "I32": "i", "I64": "q"}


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


def _kind(config: Config, tensors: Mapping[str, StoredTensor]) -> Kind:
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
    queries = _matrix(tensors, "layers.0.self_attn.q_proj")
    output = _matrix(tensors, "layers.0.self_attn.o_proj")
    if has_hidden_norm or (queries and output and queries[1] == 2 * output[0]):
        return Kind.EAGLE3
    fc = _matrix(tensors, "fc")
    if fc:
        return Kind.EAGLE if fc[1] == 2 * fc[0] else Kind.EAGLE3
    if "eagle" in labels or "draft_vocab_size" in config.values:
        return Kind.EAGLE3 if stores("layers.0.") else Kind.UNKNOWN
    return Kind.LANGUAGE_MODEL if stores("embed_tokens") and stores("layers.") else Kind.UNKNOWN


def _matrix(tensors: Mapping[str, StoredTensor], module: str) -> tuple[int, int] | None:
    """(outputs, inputs) of a linear layer; None if it is absent, empty or packed into integers."""
    tensor = tensors.get(f"{module}.weight")
    if tensor is None or len(tensor.shape) != 2 or 0 in tensor.shape:
        return None
    return (tensor.shape[0], tensor.shape[1]) if "F" in tensor.dtype else None


@dataclass(frozen=True)
class HeadSpec:
    source: Source
    kind: Kind
    claims: Claims
    tensors: dict[str, StoredTensor]  # by canonical name
    shadowed: tuple[str, ...]  # stored names that lost their canonical name to another tensor
    quantization_config: dict[str, Any] | None  # with `quant_method`

    @property
    def quantized_tensor(self) -> StoredTensor | None:
        """The first of them, if there are any."""
        return next((t for name, t in self.tensors.items() if _is_quantized(name, t)), None)

    @property
    def quantized_fc(self) -> StoredTensor | None:
        parts = ((name, t) for name, t in self.tensors.items() if name.startswith("fc."))
        return next((tensor for name, tensor in parts if _is_quantized(name, tensor)), None)

    def matrix(self, module: str) -> tuple[int, int] | None:
        return _matrix(self.tensors, module)

    def length(self, name: str) -> int | None:
        """The size of a tensor's first axis."""
        tensor = self.tensors.get(name)
        return (tensor.shape[0] or None) if tensor and tensor.shape else None


def read_head(source: Source, overrides: dict[str, Any] | None = None) -> HeadSpec:
    config = read_json(source, CONFIG).overridden(overrides or {})
    stored = read_index(source)
    tensors = by_canonical_name(stored)
    kind = _kind(config, tensors)
    return HeadSpec(
        source=source,
        kind=kind,
        claims=read_claims(config, is_mla=kind is Kind.EAGLE3_MLA),
        tensors=tensors,
        shadowed=tuple(sorted(stored.keys() - {tensor.name for tensor in tensors.values()})),
        quantization_config=_quantization_config(source, config),
    )


def head_files(source: Source) -> list[str]:
    """All that `read_head` reads, and nothing else that lies beside it."""
    return [*filter(source.has, (CONFIG, MODELOPT_FILE, *INDEXES)), *weight_files(source)]


def holds_a_head(source: Source) -> bool:
    """By its tensors alone, since a target's config may describe a draft that ships with it."""
    kind = _kind(Config({}, CONFIG), by_canonical_name(read_index(source)))
    return kind not in (Kind.LANGUAGE_MODEL, Kind.MTP, Kind.UNKNOWN)


def _is_quantized(name: str, tensor: StoredTensor) -> bool:
    if not name.startswith(("layers.", "fc.", "lm_head.")):
        return False  # a stray, which is never loaded
    is_projection = name.endswith(("_proj.weight", "_proj_with_mqa.weight", "fc.weight"))
    return name.endswith(PACKED_SUFFIXES) or (is_projection and tensor.dtype not in PLAIN_FLOATS)


def _quantization_config(source: Source, config: Config) -> dict[str, Any] | None:
    """None also for ModelOpt's empty template, which names no algorithm."""
    settings = config.section("quantization_config")
    method = settings.text("quant_method")
    if method and not method.startswith("modelopt"):
        return settings.values
    candidates = [settings, settings.section("quantization")]
    if MODELOPT_FILE in source.files():
        candidates.append(read_json(source, MODELOPT_FILE).section("quantization"))
    for candidate in candidates:
        if algorithm := candidate.text("quant_algo"):
            method = "modelopt_fp4" if "FP4" in algorithm else "modelopt"
            method = "modelopt_fp8" if algorithm == "FP8" else method
            return candidate.values | {"quant_method": method}
    return None


def ids_from_d2t(head: HeadSpec) -> list[int]:
    """The target id of each draft id. The maps are the only values that the check reads."""
    return [draft_id + offset for draft_id, offset in enumerate(_integers(head, "d2t"))]


def ids_from_t2d(head: HeadSpec) -> list[int]:
    return list(compress(count(), _integers(head, "t2d")))


def planned_ids(plan: Plan, head: HeadSpec) -> list[int] | None:
    if plan.token_map == "none":
        return None
    return ids_from_d2t(head) if plan.token_map == "d2t" else ids_from_t2d(head)


def is_readable_map(head: HeadSpec, name: str) -> bool:
    tensor = head.tensors.get(name)
    return tensor is not None and tensor.dtype in _INTEGERS and len(tensor.shape) == 1


def map_tensors(ids: list[int], vocab_size: int) -> dict[str, TensorBytes]:
    """`d2t`, and `t2d` where it can say the same: a mask cannot hold another order."""
    offsets = struct.pack(f"<{len(ids)}q", *(token - i for i, token in enumerate(ids)))
    tensors = {"d2t": TensorBytes("I64", (len(ids),), lambda: [offsets])}
    if ids == sorted(set(ids)) and ids[-1] < vocab_size:
        mask = bytearray(vocab_size)
        for token in ids:
            mask[token] = 1
        tensors["t2d"] = TensorBytes("BOOL", (vocab_size,), lambda: [bytes(mask)])
    return tensors


def _integers(head: HeadSpec, name: str) -> tuple[int, ...]:
    if not is_readable_map(head, name):
        message = f"the head stores no {name} that is a list of integers"
        raise CheckpointError("token-map", message, "run `sgl-eagle3 check` on it again")
    tensor = head.tensors[name]
    if tensor.shape[0] > MAX_TOKENS:
        raise too_large(name, "tokens", MAX_TOKENS)
    data = b"".join(read_chunks(head.source, tensor))
    return struct.unpack(f"<{tensor.shape[0]}{_INTEGERS[tensor.dtype]}", data)
