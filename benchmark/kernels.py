"""Times the linear layers of one SmolLM2-135M forward pass, by the number of rows.

Writes results/kernels.json.
"""

import statistics
import time

import torch
import torch.nn.functional as F
from machine import save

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
    medians = {
        name: {rows: round(statistics.median(times[name, rows]), 1) for rows in ROWS}
        for name in ("packed", "F.linear")
    }
    save("kernels", {"median_ms_by_rows": medians})
    print(*medians.items(), sep="\n")


if __name__ == "__main__":
    main()
