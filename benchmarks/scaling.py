"""Checks that the time of a build grows linearly with the nodes, and its memory with the weights.

    python scaling.py TRUEXEC [--device cpu|cuda] [--nodes 10000] [--megabytes 1000] [--repeats 3]
                      [--instructions] [KIND ...]

Each kind of graph is built with a tenth of `--nodes` and with all of them. The figure is the least processor
time of `--repeats` builds, which other programs disturb less than they do the clock. `--instructions` counts
instructions with Valgrind instead, which nothing disturbs. Each kind of weights is built in FP32 and in FP16,
and the figure is the peak resident memory, the mapped file included. The status is 1 if a figure is beyond
its limit.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

MAX_GROWTH = 12
SPARE_BYTES = 500e6


class Sketch:
    """A graph under construction. `sketch.Add(a, b)` appends a node and returns the name of its result."""

    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="scaling")
        self.random = np.random.default_rng(0)

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def append(*inputs: str, **attributes: Any) -> str:
            name = f"n{len(self.graph.node)}"
            self.graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
            return name

        return append

    def input(self, *shape: int, dtype: int = TensorProto.FLOAT) -> str:
        name = f"x{len(self.graph.input)}"
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def constant(self, values: ArrayLike) -> str:
        name = f"w{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.random(shape, np.float32) / 64)

    def until(self, nodes: int) -> Iterator[None]:
        while len(self.graph.node) < nodes:
            yield

    def save(self, outputs: list[str], path: Path) -> None:
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        onnx.save(helper.make_model(self.graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def elementwise_chain(g: Sketch, nodes: int) -> list[str]:
    x = g.input(4, 64)
    for _ in g.until(nodes):
        x = g.Tanh(g.Add(g.Mul(x, g.weight(64)), g.weight(64)))
    return [x]


def view_chain(g: Sketch, nodes: int) -> list[str]:
    x, second, end = g.input(nodes + 8), g.constant([1]), g.constant([2**31])
    for _ in g.until(nodes):
        x = g.Slice(x, second, end)
    return [x]


def residual_blocks(g: Sketch, nodes: int) -> list[str]:
    x = g.input(1, 16, 8, 8)
    for _ in g.until(nodes):
        inner = g.Relu(g.Conv(x, g.weight(16, 16, 3, 3), g.weight(16), pads=[1] * 4))
        x = g.Relu(g.Add(x, g.Conv(inner, g.weight(16, 16, 1, 1), g.weight(16))))
    return [x]


def transformer_layers(g: Sketch, nodes: int) -> list[str]:
    def linear(x: str) -> str:
        return g.Add(g.MatMul(x, g.weight(32, 32)), g.weight(32))

    def heads(x: str, order: list[int]) -> str:
        target = g.Concat(g.Shape(x, end=2), g.constant([2, 16]), axis=0)
        return g.Transpose(g.Reshape(linear(x), target), perm=order)

    x, mask = g.input(1, 8, 32), g.input(1, 1, 1, 8)
    for _ in g.until(nodes):
        scores = g.Add(g.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1])), mask)
        mixed = g.Transpose(g.MatMul(g.Softmax(scores), heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = g.LayerNormalization(g.Add(x, linear(g.Reshape(mixed, g.Shape(x)))), g.weight(32))
        x = g.LayerNormalization(g.Add(x, linear(g.Relu(linear(x)))), g.weight(32))
    return [x]


def fan_out(g: Sketch, nodes: int) -> list[str]:
    x = g.Relu(g.input(4, 32))
    return [g.Concat(*(g.Relu(g.MatMul(x, g.weight(32, 32))) for _ in g.until(nodes)), axis=1)]


def growing_concatenation(g: Sketch, nodes: int) -> list[str]:
    x = joined = g.input(4, 32)
    for _ in g.until(nodes):
        x = g.MatMul(x, g.weight(32, 32))
        joined = g.Concat(joined, x, axis=0)
    return [g.Relu(joined)]


def many_inputs(g: Sketch, nodes: int) -> list[str]:
    total = g.input(4, 8)
    for _ in g.until(nodes):
        total = g.Add(total, g.Reshape(g.input(32), g.constant([4, 8])))
    return [total]


def many_outputs(g: Sketch, nodes: int) -> list[str]:
    x = g.input(4, 8)
    return [g.Add(x, g.weight(8)) for _ in g.until(nodes)]


def recurrent_steps(g: Sketch, nodes: int) -> list[str]:
    steps = nodes // 20
    return [g.LSTM(g.input(steps, 1, 16), g.weight(1, 64, 16), g.weight(1, 64, 16), hidden_size=16)]


def matrices(g: Sketch, elements: int) -> list[str]:
    x = g.input(8, 2048)
    for _ in range(elements // 2048**2):
        x = g.MatMul(x, g.weight(2048, 2048))
    return [x]


def one_matrix(g: Sketch, elements: int) -> list[str]:
    return [g.MatMul(g.input(8, 2048), g.weight(2048, elements // 2048))]


def filters(g: Sketch, elements: int) -> list[str]:
    x = g.input(1, 512, 8, 8)
    for _ in range(elements // (512 * 512 * 9)):
        x = g.Conv(x, g.weight(512, 512, 3, 3), pads=[1] * 4)
    return [x]


def tied_table(g: Sketch, elements: int) -> list[str]:
    """A language model's embeddings, which are also the weights of its last layer."""
    table = g.weight(elements // 2048, 2048)
    return [g.MatMul(g.Gather(table, g.input(8, dtype=TensorProto.INT64)), g.Transpose(table))]


Kind = Callable[[Sketch, int], list[str]]
GRAPHS: list[Kind] = [
    elementwise_chain,
    view_chain,
    residual_blocks,
    transformer_layers,
    fan_out,
    growing_concatenation,
    many_inputs,
    many_outputs,
    recurrent_steps,
]
WEIGHTS: list[Kind] = [matrices, one_matrix, filters, tied_table]


def draw(kind: Kind, size: int, path: Path) -> None:
    sketch = Sketch()
    sketch.save(kind(sketch, size), path)


def write(kind: Kind, size: int, path: Path) -> Path:
    """In a process of its own, because a child's peak memory starts at that of its parent."""
    with multiprocessing.Pool(1) as pool:
        pool.apply(draw, (kind, size, path))
    return path


def build(
    options: argparse.Namespace, model: Path, precision: str, prefix: Sequence[str] = ()
) -> tuple[float, int]:
    """The processor's seconds and the peak bytes of one build."""
    words: list[str | Path] = ["build", model, "-o", model.with_suffix(".engine"), "--precision", precision]
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            [*prefix, options.truexec, *words, "--device", options.device], stdout=log, stderr=log
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        log.seek(0)
        if child.returncode:
            sys.exit(log.read()[-2000:] or f"the build ended with the status {child.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def instructions(options: argparse.Namespace, model: Path) -> int:
    counts = model.with_suffix(".counts")
    counter = ["valgrind", "--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={counts}"]
    build(options, model, "fp16", counter)
    return int(counts.read_text().rsplit("summary:", 1)[1])


def check_time(options: argparse.Namespace, kind: Kind, folder: Path) -> bool:
    models = [write(kind, size, folder / f"{size}.onnx") for size in (options.nodes // 10, options.nodes)]
    if options.instructions:
        unit, (small, large) = "G", (instructions(options, model) / 1e9 for model in models)
    else:
        rounds = [[build(options, model, "fp16")[0] for model in models] for _ in range(options.repeats)]
        unit, (small, large) = "s", np.min(rounds, axis=0)
    print(f"{kind.__name__:24}{small:8.3f} {unit}{large:8.3f} {unit}{large / small:7.1f} times", flush=True)
    return large <= MAX_GROWTH * small


def check_memory(options: argparse.Namespace, kind: Kind, folder: Path) -> bool:
    model = write(kind, options.megabytes * 10**6 // 4, folder / "weights.onnx")
    weights = model.stat().st_size
    peaks = {precision: build(options, model, precision)[1] for precision in ("fp32", "fp16")}
    shown = "".join(f"{peak / 1e6:8.0f} MB in {precision}" for precision, peak in peaks.items())
    print(f"{kind.__name__:24}{weights / 1e6:8.0f} MB of weights{shown}", flush=True)
    return max(peaks.values()) <= 2 * weights + SPARE_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("truexec")
    parser.add_argument("kinds", nargs="*", metavar="KIND")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--instructions", action="store_true")
    options = parser.parse_intermixed_args()
    kinds = {kind.__name__: kind for kind in GRAPHS + WEIGHTS}
    if unknown := set(options.kinds) - set(kinds):
        parser.error(f"there is no kind {', '.join(unknown)}; choose from {', '.join(kinds)}")
    beyond = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.kinds or kinds:
            check = check_time if kinds[name] in GRAPHS else check_memory
            if not check(options, kinds[name], Path(folder)):
                beyond.append(name)
    sys.exit(f"beyond the limit: {', '.join(beyond)}" if beyond else 0)


if __name__ == "__main__":
    main()
