"""A head that has learned nothing."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from sgl_eagle3.cli.demo import HEAD


def write_random_head(folder: Path, head: Path = HEAD) -> Path:
    """That head, with the entries of each matrix shuffled."""
    torch.manual_seed(0)
    tensors = load_file(head / "model.safetensors")
    for name, weight in tensors.items():
        if weight.ndim == 2:
            tensors[name] = weight.flatten()[torch.randperm(weight.numel())].view_as(weight)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(head / "config.json", folder)
    return folder
