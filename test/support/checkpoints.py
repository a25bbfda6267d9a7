"""Small checkpoints in any dialect, written without torch and without the product's own writer."""

import json
import math
import pickle
import struct
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgl_eagle3.check import Finding, Launch, Plan, Report, check
from sgl_eagle3.checkpoint.head import planned_ids, read_head
from sgl_eagle3.checkpoint.source import Folder

IDS = "eagle_aux_hidden_state_layer_ids"
ITEM_BYTES = {"BOOL": 1, "U8": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2, "I32": 4, "F32": 4, "I64": 8}
KEPT = [3 * i + i % 2 for i in range(100)]  # the target ids of the draft vocabulary

TARGET = {
    "model_type": "qwen3",
    "hidden_size": 32,
    "num_hidden_layers": 12,
    "vocab_size": 1000,
    "max_position_embeddings": 512,
    "rope_theta": 500000,
    "torch_dtype": "bfloat16",
}


@dataclass
class Tensor:
    shape: tuple[int, ...]
    dtype: str = "BF16"
    data: bytes | None = None

    def content(self, name: str) -> bytes:
        """Unless given, bytes that tell this tensor from the others."""
        size = math.prod(self.shape) * ITEM_BYTES[self.dtype]
        return (name.encode() * (size // len(name) + 1))[:size] if self.data is None else self.data


def d2t(offsets: list[int]) -> Tensor:
    return Tensor((len(offsets),), "I64", struct.pack(f"<{len(offsets)}q", *offsets))


def t2d(ids: list[int], vocab: int = 1000) -> Tensor:
    return Tensor((vocab,), "BOOL", bytes(token in set(ids) for token in range(vocab)))


def layer(prefix: str, hidden: int, inputs: int, heads: int = 4) -> dict[str, Tensor]:
    shapes = {
        "self_attn.q_proj": (heads * 16, inputs),
        "self_attn.k_proj": (32, inputs),
        "self_attn.v_proj": (32, inputs),
        "self_attn.o_proj": (hidden, heads * 16),
        "mlp.gate_proj": (48, hidden),
        "mlp.up_proj": (48, hidden),
        "mlp.down_proj": (hidden, 48),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    return {f"{prefix}.{name}.weight": Tensor(shape) for name, shape in shapes.items()}


@dataclass
class Pair:
    """A target and a sound SpecForge head for it, to be spoilt by a test."""

    root: Path
    target: dict[str, Any] = field(default_factory=lambda: dict(TARGET))
    config: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def sound(
        cls, root: Path, *, hidden: int = 32, fc_in: int = 96, prefix: str = "midlayer"
    ) -> "Pair":
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "hidden_size": hidden,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "vocab_size": 1000,
            "draft_vocab_size": 100,
            "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5,
            "torch_dtype": "bfloat16",
        }
        tensors = layer(prefix, hidden, 2 * hidden) | {
            f"{prefix}.hidden_norm.weight": Tensor((hidden,)),
            "fc.weight": Tensor((hidden, fc_in)),
            "norm.weight": Tensor((hidden,)),
            "lm_head.weight": Tensor((100, hidden)),
            "d2t": d2t([token - i for i, token in enumerate(KEPT)]),
            "t2d": t2d(KEPT),
        }
        return cls(root, config=config, tensors=tensors)

    def with_head_dim(self, size: int) -> "Pair":
        self.config["head_dim"] = size
        hidden = self.config["hidden_size"]
        kv = (2 * size, 2 * hidden)
        shapes = {"q": (4 * size, 2 * hidden), "k": kv, "v": kv, "o": (hidden, 4 * size)}
        for name, shape in shapes.items():
            self.tensors[f"midlayer.self_attn.{name}_proj.weight"] = Tensor(shape)
        return self

    @property
    def head(self) -> Path:
        return self.root / "head"

    @property
    def paths(self) -> tuple[str, str]:
        return str(self.root / "target"), str(self.head)

    def drop(self, *names: str) -> None:
        for name in names:
            del (self.tensors if name in self.tensors else self.config)[name]

    def as_speculators(self, **more: Any) -> None:
        self.config = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "draft_vocab_size": self.config.pop("draft_vocab_size"),
            "torch_dtype": self.config.pop("torch_dtype"),
            "norm_before_residual": False,
            "transformer_layer_config": self.config,
        } | more

    def write(self, weights: str = "model.safetensors") -> "Pair":
        for folder, config in zip(self.paths, (self.target, self.config), strict=True):
            Path(folder).mkdir(parents=True, exist_ok=True)
            (Path(folder) / "config.json").write_text(json.dumps(config, indent=2))
        if weights.endswith(".safetensors"):
            (self.head / weights).write_bytes(safetensors_bytes(self.tensors))
        elif weights:
            write_torch_file(self.head / weights, self.tensors)
        return self

    def check(self, **flags: Any) -> Report:
        """Check the files as they are."""
        return check(*self.paths, Launch(**flags))

    def report(self, **flags: Any) -> Report:
        return self.write().check(**flags)

    def plan(self, **flags: Any) -> Plan:
        report = self.report(**flags)
        assert report.plan is not None, report.findings
        return report.plan


def read_target_ids(plan: Plan, head: str) -> list[int] | None:
    return planned_ids(plan, read_head(Folder(Path(head))))


def labels(report: Report) -> list[str]:
    return [f"{finding.level}[{finding.code}]" for finding in report.findings]


def only(report: Report, label: str) -> Finding:
    assert labels(report) == [label], report.findings
    return report.findings[0]


def safetensors_bytes(tensors: dict[str, Tensor]) -> bytes:
    header, body = {}, b""
    for name, tensor in tensors.items():
        data = tensor.content(name)
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def write_torch_file(path: Path, tensors: dict[str, Tensor], index: bytes | None = None) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", state_dict_pickle(tensors) if index is None else index)
        for key, (name, tensor) in enumerate(tensors.items()):
            archive.writestr(f"archive/data/{key}", tensor.content(name))


def state_dict_pickle(tensors: dict[str, Tensor]) -> bytes:
    def value(thing: object) -> bytes:
        return pickle.dumps(thing, protocol=2)[2:-1]

    storages = {"BF16": "BFloat16", "I64": "Long", "BOOL": "Bool"}
    data = b"\x80\x02ccollections\nOrderedDict\n)R("
    for key, (name, tensor) in enumerate(tensors.items()):
        strides = tuple(math.prod(tensor.shape[i + 1 :]) for i in range(len(tensor.shape)))
        kind = f"ctorch\n{storages[tensor.dtype]}Storage\n".encode()
        storage = value("storage") + kind + value(str(key)) + value("cpu")
        storage += value(math.prod(tensor.shape))
        data += value(name) + b"ctorch._utils\n_rebuild_tensor_v2\n((" + storage + b"tQ"
        data += value(0) + value(tensor.shape) + value(strides) + value(False) + b"}tR"
    return data + b"u."
