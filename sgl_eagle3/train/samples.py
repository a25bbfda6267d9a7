"""Answered prompts with the target's hidden states, and the shards that store them."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from sgl_eagle3.errors import UserError

FORMAT = {"format": "sgl-eagle3-features", "version": "1"}


@dataclass(frozen=True)
class Sample:
    tokens: Tensor  # [length]: the prompt, then the answer
    states: Tensor  # [length - 1, (taps + 1) x hidden]: the taps, then the final normed state
    prompt_length: int

    @property
    def answer(self) -> Tensor:
        return self.tokens[self.prompt_length :]


def write_shard(path: Path, samples: list[Sample]) -> None:
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "states": torch.cat([sample.states for sample in samples]),
        "lengths": torch.tensor([len(sample.tokens) for sample in samples]),
        "prompt_lengths": torch.tensor([sample.prompt_length for sample in samples]),
    }
    partial = path.with_suffix(".partial")
    save_file(tensors, partial, FORMAT)
    partial.replace(path)


def read_shard(path: Path) -> list[Sample]:
    with safe_open(path, "pt") as shard:
        if shard.metadata() != FORMAT:
            raise UserError(
                f"{path} is marked {shard.metadata()}, and this release reads {FORMAT}",
                "upgrade sgl-eagle3, or train into another folder",
            )
        lengths = shard.get_tensor("lengths").tolist()
        tokens = shard.get_tensor("tokens").split(lengths)
        states = shard.get_tensor("states").split([length - 1 for length in lengths])
        prompt_lengths = shard.get_tensor("prompt_lengths").tolist()
    return [Sample(*fields) for fields in zip(tokens, states, prompt_lengths, strict=True)]
