"""A head as its files describe it: the tensors are the authority, the config is a claim."""

from dataclasses import dataclass
from typing import Any

from sgl_eagle3.checkpoint.config import Config
from sgl_eagle3.checkpoint.dialects import Claims, read_claims
from sgl_eagle3.checkpoint.kinds import Kind, head_kind, matrix
from sgl_eagle3.checkpoint.names import canonical_names
from sgl_eagle3.checkpoint.source import CONFIG, Source, read_json
from sgl_eagle3.checkpoint.tensors import PLAIN_FLOATS, StoredTensor
from sgl_eagle3.checkpoint.weights import read_index

MODELOPT_FILE = "hf_quant_config.json"
PACKED_SUFFIXES = (".qweight", ".weight_packed")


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
        return matrix(self.tensors, module)

    def length(self, name: str) -> int | None:
        """The size of a tensor's first axis."""
        tensor = self.tensors.get(name)
        return (tensor.shape[0] or None) if tensor and tensor.shape else None


def read_head(source: Source, overrides: dict[str, Any] | None = None) -> HeadSpec:
    config = read_json(source, CONFIG).overridden(overrides or {})
    stored = read_index(source)
    names = canonical_names(stored)
    tensors = {name: stored[stored_name] for name, stored_name in names.items()}
    kind = head_kind(config, tensors)
    return HeadSpec(
        source=source,
        kind=kind,
        claims=read_claims(config, is_mla=kind is Kind.EAGLE3_MLA),
        tensors=tensors,
        shadowed=tuple(sorted(stored.keys() - set(names.values()))),
        quantization_config=_quantization_config(source, config),
    )


def holds_a_head(source: Source) -> bool:
    """By its tensors alone, since a target's config may describe a draft that ships with it."""
    stored = read_index(source)
    tensors = {name: stored[stored_name] for name, stored_name in canonical_names(stored).items()}
    kind = head_kind(Config({}, CONFIG), tensors)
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
