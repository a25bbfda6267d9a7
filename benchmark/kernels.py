"""Times the linear layers of one SmolLM2-135M forward pass, by the number of rows.

python benchmark/kernels.py
"""

import statistics
import time

import torch
import torch.nn.functional as F

from sgl_eagle3_srt.cpu.kernels.graph import Graph
from sgl_eagle3_srt.cpu.kernels.linear import linear

SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30 + [(49152, 576)]
ROWS = (1, 4, 6, 8, 16, 32)
REPEATS = 15


def main() -> None:
    weights = [torch.randn(shape).bfloat16().float() for shape in SHAPES]
    passes = {}
    for rows in ROWS:
        inputs = {width: torch.randn(rows, width) for _, width in SHAPES}

        def forward(multiply=linear, inputs=inputs):
            for weight in weights:
                multiply(inputs[weight.shape[1]], weight)

        forward()
        graph = Graph()
        graph.record(forward)
        passes["packed", rows] = graph.replay
        passes["F.linear", rows] = lambda forward=forward: forward(F.linear)

    times = {case: [] for case in passes}
    for _ in range(REPEATS):  # in turn, so that a noisy moment hits all alike
        for case, run in passes.items():
            start = time.perf_counter()
            run()
            times[case].append(1000 * (time.perf_counter() - start))
    print(f"{'ms, median':12}", *(f"{rows:7}" for rows in ROWS))
    for name in ("packed", "F.linear"):
        print(f"{name:12}", *(f"{statistics.median(times[name, rows]):7.1f}" for rows in ROWS))


if __name__ == "__main__":
    main()
