"""Runs an engine on PyTorch's tensors and stream, without a copy, and prints the median latency.

python on_torch.py ENGINE
"""

import statistics
import sys
import time

import torch

import truexec


def main(path: str) -> None:
    engine = truexec.load(path, device="cuda")
    inputs = {name: torch.from_numpy(array).cuda() for name, array in engine.generate_inputs().items()}
    # Binding checks the tensors once. A server would fill `inputs`, and read `bound.outputs`.
    bound = engine.context().bind(inputs)

    started, latencies = time.perf_counter(), []
    while (submitted := time.perf_counter()) < started + 2:
        bound.run()
        latencies.append(time.perf_counter() - submitted)
    print(f"{statistics.median(latencies) * 1e3:.4f} ms")


if __name__ == "__main__":
    main(sys.argv[1])
