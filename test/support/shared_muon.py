"""`shared_muon.py FOLDER COUNT...` steps on that many gloo ranks, each resuming from the last."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.train.muon import Muon

SHAPES = [(8, 24), (40, 8), (2, 16), (8, 8)]


def start(ranks):
    torch.manual_seed(0)
    matrices = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    return matrices, Muon(matrices, 0.1, ranks)


def take_steps(optimizer, matrices, stage):
    torch.manual_seed(1 + stage)
    optimizer.param_groups[0]["lr"] = 0.1
    for _ in range(2):
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        optimizer.step()


def run_rank(rank, count, stage, folder):
    dist.init_process_group("gloo", f"file://{folder}/{stage}", rank=rank, world_size=count)
    matrices, optimizer = start(TrainGroup(rank, count))
    if stage:
        weights, state = torch.load(folder / f"checkpoint-{stage - 1}.pt")
        for matrix, weight in zip(matrices, weights, strict=True):
            matrix.data.copy_(weight)
        optimizer.load_state_dict(state)
    take_steps(optimizer, matrices, stage)
    state = optimizer.state_dict()
    if rank == 0:
        torch.save((matrices, state), folder / f"checkpoint-{stage}.pt")
    held = [matrix in optimizer.state for matrix in matrices]
    torch.save((matrices, held), folder / f"{stage}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    start(TrainGroup())  # an optimizer's imports take seconds, so the ranks inherit them
    for stage, count in enumerate(map(int, sys.argv[2:])):
        arguments = (count, stage, Path(sys.argv[1]))
        torch.multiprocessing.start_processes(run_rank, arguments, count, start_method="fork")
