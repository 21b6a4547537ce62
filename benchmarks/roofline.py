"""Runs every family of operators at small, odd and large sizes, and lists those far from their roofline.

    python roofline.py TRUEXEC [--precision P] [--architecture SM] [--below SHARE] [--json FILE] [FAMILY ...]

An operator's least time is that of moving its inputs and outputs once, or of its FLOPs, at the rates
measured on this GPU, and no less than a launch. Its share is that over the time of all of its kernels. The
operators of a family are built as one model, and timed by `bench --profile`. Outputs are not checked here;
the test suites do that.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

import command

LAUNCH_MS = 0.002
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Size:
    image: tuple[int, int, int, int]
    rows: int
    length: int


SIZES = {
    "small": Size((1, 32, 20, 20), 4, 96),
    "odd": Size((3, 51, 97, 131), 37, 30011),
    "large": Size((16, 128, 112, 112), 16384, 1024),
}


@dataclass
class Case:
    """One node. A tuple is the shape of an input of floats, an array is a constant, and None is left out."""

    operator: str
    operands: list[Shape | np.ndarray | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1


def node(operator: str, *operands: Shape | np.ndarray | None, outputs: int = 1, **attributes: Any) -> Case:
    return Case(operator, list(operands), attributes, outputs)


def weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def indices(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, limit, shape)


def four_bit_matmul(rows: int, k: int, n: int) -> Case:
    blocks = -(-k // 32)
    codes, scales = indices(256, n, blocks, 16).astype(np.uint8), weights(n * blocks)
    return node("MatMulNBits", (rows, k), codes, scales, K=k, N=n, block_size=32, domain="com.microsoft")


def convolutions(size: Size) -> dict[str, Case]:
    x, (n, c, h, w) = size.image, size.image
    return {
        "1x1": node("Conv", x, weights(2 * c, c, 1, 1)),
        "3x3": node("Conv", x, weights(c, c, 3, 3), pads=[1] * 4),
        "dilated": node("Conv", x, weights(c, c, 3, 3), pads=[6] * 4, dilations=[6, 6]),
        "few outputs": node("Conv", x, weights(3, c, 3, 3), pads=[1] * 4),
        "first layer": node("Conv", (n, 3, 2 * h, 2 * w), weights(64, 3, 7, 7), pads=[3] * 4, strides=[2, 2]),
        "patches": node("Conv", (n, 3, 2 * h, 2 * w), weights(384, 3, 16, 16), strides=[16, 16]),
        "depthwise": node("Conv", x, weights(c, 1, 5, 5), pads=[2] * 4, group=c),
        "transposed": node("ConvTranspose", x, weights(c, c // 2, 4, 4), pads=[1] * 4, strides=[2, 2]),
    }


def matmuls(size: Size) -> dict[str, Case]:
    rows, length = size.rows, size.length
    return {
        "weights": node("MatMul", (rows, length), weights(length, 520)),
        "4-bit weights": four_bit_matmul(rows, length, 520),
        "one column": node("MatMul", (rows, length), weights(length, 1)),
        "long K": node("MatMul", (8, rows * length // 8), (rows * length // 8, 8)),
        "batched": node("MatMul", (rows, 17, 24), (rows, 24, 17)),
        "outer": node("MatMul", (rows, 1), (1, length)),
    }


def reductions(size: Size) -> dict[str, Case]:
    x, c, matrix = size.image, size.image[1], (size.rows, size.length)
    return {
        "softmax": node("Softmax", matrix),
        "softmax of columns": node("LogSoftmax", matrix, axis=0),
        "layer norm": node("LayerNormalization", matrix, weights(size.length)),
        "instance norm": node("InstanceNormalization", x, weights(c), weights(c)),
        "LRN": node("LRN", x, size=5),
        "sum of all": node("ReduceSum", matrix),
        "max of channels": node("ReduceMax", x, ints(1)),
        "mean of outer axes": node("ReduceMean", x, ints(0, 2)),
        "argmax": node("ArgMax", matrix, axis=1),
        "argmax of channels": node("ArgMax", x, axis=1),
        "max pool": node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        "max pool with indices": node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], outputs=2),
        "average pool": node("AveragePool", x, kernel_shape=[7, 7], pads=[3] * 4),
    }


def selections(size: Size) -> dict[str, Case]:
    rows, length, matrix = size.rows, size.length, (size.rows, size.length)
    return {
        "top 5": node("TopK", matrix, ints(5), outputs=2),
        "top of columns": node("TopK", matrix, ints(2), axis=0, outputs=2),
        "sort": node("TopK", matrix, ints(length), outputs=2),
        "cumsum": node("CumSum", matrix, np.array(1)),
        "cumsum of columns": node("CumSum", matrix, np.array(0)),
        "gather of rows": node("Gather", matrix, indices(rows, rows)),
        "gather of elements": node("GatherElements", matrix, indices(length, rows, length // 4), axis=1),
        "scatter of rows": node(
            "ScatterND", matrix, indices(rows, rows // 2, 1), (rows // 2, length), reduction="add"
        ),
        "scatter of elements": node("ScatterElements", matrix, indices(length, rows, 8), (rows, 8), axis=1),
    }


def movements(size: Size) -> dict[str, Case]:
    x, (n, c, h, w), doubled = size.image, size.image, np.array([1, 1, 2, 2], np.float32)
    return {
        "to NHWC": node("Transpose", x, perm=[0, 2, 3, 1]),
        "transpose": node("Transpose", (size.rows, size.length)),
        "concat": node("Concat", x, (n, c, h, 3), axis=3),
        "strided slice": node("Slice", x, ints(1, 0), ints(h, w), ints(2, 3), ints(2, 2)),
        "reflect pad": node("Pad", x, ints(0, 0, 3, 3, 0, 0, 3, 3), mode="reflect"),
        "tile": node("Tile", x, ints(1, 1, 1, 2)),
        "depth to space": node("DepthToSpace", (n, 4 * c, h, w), blocksize=2),
        "nearest": node("Resize", x, None, doubled),
        "bilinear": node("Resize", x, None, None, ints(n, c, h * 3 // 2, w * 3 // 2), mode="linear"),
        "antialiased": node("Resize", x, None, None, ints(n, c, h // 3, w // 3), mode="linear", antialias=1),
        "grid sample": node("GridSample", x, (n, h, w, 2)),
        "broadcast": node("Mul", x, (n, 1, h, 1)),
        "power": node("Pow", x, x),
    }


def sequences(size: Size) -> dict[str, Case]:
    batch, heads, length, width = size.image[0], 6, size.image[2] * 8, size.image[1]
    q, hidden = (batch, heads, length, width), 2 * width
    return {
        "attention": node("Attention", q, q, q),
        "causal attention": node("Attention", q, q, q, is_causal=1),
        "one query": node("Attention", (batch, heads, 1, width), q, q),
        "LSTM": node(
            "LSTM", (64, batch, width), weights(1, 4 * hidden, width), weights(1, 4 * hidden, hidden)
        ),
    }


FAMILIES: dict[str, Callable[[Size], dict[str, Case]]] = {
    family.__name__: family
    for family in (convolutions, matmuls, reductions, selections, movements, sequences)
}


def graph_of(name: str, case: Case) -> onnx.GraphProto:
    """The node with its own inputs and outputs, all in FP16."""
    names = ["" if operand is None else f"{name} {k}" for k, operand in enumerate(case.operands)]
    inputs, constants = [], []
    for own, operand in zip(names, case.operands, strict=True):
        if isinstance(operand, tuple):
            inputs.append(helper.make_tensor_value_info(own, onnx.TensorProto.FLOAT16, operand))
        elif operand is not None:
            is_weight = operand.dtype == np.float32 and case.operator != "Resize"
            constants.append(
                onnx.numpy_helper.from_array(operand.astype(np.float16) if is_weight else operand, own)
            )
    results = [f"{name} result {k}" for k in range(case.outputs)]
    call = helper.make_node(case.operator, names, results, name, **case.attributes)
    outputs = [helper.make_empty_tensor_value_info(result) for result in results]
    return helper.make_graph([call], name, inputs, outputs, constants)


def measure(truexec: command.Command, cases: dict[str, Case], options: list[str]) -> command.Row:
    whole, file = onnx.GraphProto(), truexec.folder / "model.onnx"
    for name, case in cases.items():
        whole.MergeFrom(graph_of(name, case))
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(whole, opset_imports=opsets)
    onnx.save(model, file)
    report = truexec.report(
        "bench", file, "--no-transfers", "--allow-non-finite", "--iterations", 3, "--profile", *options
    )
    rates, ports = report["profile"]["roofline"], [*report["plan"]["inputs"], *report["plan"]["outputs"]]
    rows = {}
    for name, case in cases.items():
        timed = zip(report["plan"]["kernels"], report["profile"]["kernels"], strict=True)
        own = [(kernel, timing["ms"]) for kernel, timing in timed if name in kernel["nodes"]]
        elements = sum(
            int(np.prod(port["shape"]))
            for port in ports
            if port["name"].rsplit(" ", 1)[0] in (name, f"{name} result")
        )
        constants = [operand for operand in case.operands if isinstance(operand, np.ndarray)]
        moved = 2 * elements + sum(constant.size * min(constant.itemsize, 2) for constant in constants)
        flops = sum(
            kernel["flops"] / rates["flops_per_second"][kernel["precision"]]
            for kernel, _ in own
            if kernel["flops"]
        )
        least_ms, ms = (
            max(LAUNCH_MS, 1e3 * moved / rates["bytes_per_second"], 1e3 * flops),
            sum(ms for _, ms in own),
        )
        kernels = "; ".join(f"{1e3 * ms:.0f} us {kernel['tactic']}" for kernel, ms in own)
        rows[name] = dict(share=least_ms / max(ms, LAUNCH_MS), ms=ms, kernels=kernels)
    return {"right": True, "operators": rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("truexec")
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--architecture", help="keep the kernels to these instructions, such as sm_80")
    parser.add_argument("--below", type=float, default=0.25, help="list the operators below this share")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_intermixed_args()
    options = ["--precision", arguments.precision]
    options += ["--architecture", arguments.architecture] if arguments.architecture else []

    rows: dict[str, command.Row] = {}
    all_ran = True
    for family in arguments.families:
        cases = {
            f"{name}, {key}": case
            for key, size in SIZES.items()
            for name, case in FAMILIES[family](size).items()
        }
        result = command.attempt(
            arguments.truexec, "cuda", functools.partial(measure, cases=cases, options=options)
        )
        rows |= result.get("operators", {})
        if not result["right"]:
            all_ran = False
            command.show(family, result)
    slow = sorted(
        (name for name in rows if rows[name]["share"] < arguments.below), key=lambda name: rows[name]["share"]
    )
    for name in slow:
        command.show(name, rows[name])
    print(f"{len(slow)} of {len(rows)} operators are below {arguments.below:.0%} of their roofline")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    return int(not all_ran)


if __name__ == "__main__":
    sys.exit(main())
