"""Checks on a GPU that the Rust and the Python examples run an engine as fast as `truexec bench` does.

    python deployed.py TRUEXEC ON_STREAM ON_TORCH MODEL [BUILD_OPTION...]

ON_STREAM is the built Rust example, and ON_TORCH the Python one. Each times whole calls on the host, with
its tensors on the GPU, and so does `bench --serial --no-transfers`. The three take turns, and an example
passes if its median is within 5% or 15 microseconds of the bench's latency.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 3


def output(*words: object) -> str:
    return subprocess.check_output([str(word) for word in words], text=True)


def main(truexec: str, on_stream: str, on_torch: str, model: str, *options: str) -> int:
    times: dict[str, list[float]] = {"bench": [], "rust": [], "python": []}
    with tempfile.TemporaryDirectory() as folder:
        engine = Path(folder) / "engine"
        output(truexec, "build", model, "-o", engine, "--device", "cuda", *options)
        bench = [truexec, "bench", engine, "--device", "cuda", "--serial", "--no-transfers", "--duration", 2]
        for _ in range(ROUNDS):
            times["bench"].append(json.loads(output(*bench, "--json", "-"))["latency_ms"]["median"])
            times["rust"].append(float(output(on_stream, engine).split()[0]))
            times["python"].append(float(output(sys.executable, on_torch, engine).split()[0]))
    medians = {name: statistics.median(values) for name, values in times.items()}
    limit = medians["bench"] + max(0.05 * medians["bench"], 0.015)
    for name, median in medians.items():
        over = 1e3 * (median - medians["bench"])
        print(f"{name:7}{median:9.4f} ms {over:+7.1f} us  {'ok' if median <= limit else 'TOO SLOW'}")
    return int(max(medians.values()) > limit)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 4 else __doc__)
