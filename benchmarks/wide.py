"""Builds, checks and times the network families of families.py on a GPU, beside PyTorch.

    python wide.py TRUEXEC [--json FILE] [--precision fp16|int8|fp8] [--architecture SM] [--device cpu]
                   [NAME ...]

The peer is the faster of eager and compiled PyTorch in FP16, each replayed as one CUDA graph, with
channels-last inputs for free. Exports and the peer's figures stay in a scratch folder, so a long table can
take several runs on one machine. On the CPU it takes one sample in FP32, in turns with ONNX Runtime.

A time counts only if the output is as near to PyTorch's FP32 result as 0.005 or twice the error of
PyTorch's own FP16, and 85% of the arithmetic ran in FP16. In 8 bits the error may be 0.25, attention is
left out of the share since it stays in FP16, and the inputs are the calibration data. Every build starts from
an empty cache.
"""

from __future__ import annotations

import copy
import functools
import json
import statistics
import sys
from collections.abc import Callable
from multiprocessing.synchronize import Barrier

import numpy as np
import torch
from torch import Tensor, nn

import command
import peers
from families import CASES
from workloads import SCRATCH

CPU_ROUNDS = 5
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def network(name: str, device: str) -> tuple[nn.Module, dict[str, Tensor]]:
    """The same weights and inputs on every call, with batch-norm statistics fitted to such inputs."""
    torch.manual_seed(0)
    make, draw = CASES[name]
    net, inputs = make().eval().requires_grad_(False), draw()
    norms = [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = None
        norm.weight.fill_(0.3)  # mostly linear units do not amplify rounding noise
        norm.bias.fill_(0.3)
    for module in net.modules():  # a zero bias would hide a dropped one
        if isinstance(module, nn.Linear | nn.LayerNorm | nn.GroupNorm) and module.bias is not None:
            module.bias.normal_(std=0.02)
    net, inputs = net.to(device), {key: x.to(device) for key, x in inputs.items()}
    if norms:
        net(*inputs.values())
    return net.eval(), inputs


def in_fp16(net: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    """Converts the network, and returns the converted inputs."""
    net.half()
    inputs = [x.half() if x.is_floating_point() else x for x in inputs]
    if layout := CHANNELS_LAST.get(inputs[0].ndim):
        for weight in net.parameters():
            if weight.ndim == inputs[0].ndim:
                weight.data = weight.data.contiguous(memory_format=layout)
        inputs[0] = inputs[0].contiguous(memory_format=layout)
    return inputs


@torch.no_grad()
def prepare(name: str, everyone: Barrier) -> None:
    """Writes the ONNX file, the inputs, the reference and the peer's figures."""
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    net, inputs = network(name, "cuda")
    reference = net(*inputs.values()).cpu()
    np.savez(SCRATCH / f"{name}.inputs.npz", **{key: x.cpu() for key, x in inputs.items()})
    np.save(SCRATCH / f"{name}.reference.npy", reference)
    model, values = SCRATCH / f"{name}.onnx", tuple(inputs.values())
    torch.onnx.export(net, values, model, input_names=list(inputs), opset_version=17, dynamo=False)
    halves = in_fp16(net, list(values))
    torch.cuda.empty_cache()
    everyone.wait()  # cuDNN chooses its algorithms by timing them

    torch.backends.cudnn.benchmark = True
    with peers.gpu_alone():
        row = {"error": peers.error([net(*halves)], [reference])}
        torch.cuda.empty_cache()
    steps: dict[str, Callable[..., object]] = {"eager": net}
    if not any(
        isinstance(module, nn.RNNBase) for module in net.modules()
    ):  # torch.compile leaves them to cuDNN
        steps["compiled"] = peers.compiled(copy.deepcopy(net))
        steps["compiled"](*halves)
    everyone.wait()
    for peer, step in steps.items():
        with peers.gpu_alone():
            row[f"{peer}_ms"] = peers.replay_ms(functools.partial(step, *halves))
    (SCRATCH / f"{name}.peer.json").write_text(json.dumps(row))


def share_in(precision: str, kernels: list[command.Row]) -> float:
    """The share of the FLOPs that ran in `precision`, among those that can."""
    able = [kernel for kernel in kernels if precision == "fp16" or kernel["kind"] != "attention"]
    flops = sum(kernel["flops"] for kernel in able if kernel["precision"] == precision)
    return float(flops / sum(kernel["flops"] for kernel in able))


def measure(truexec: command.Command, name: str, precision: str, options: list[str]) -> command.Row:
    peer = json.loads((SCRATCH / f"{name}.peer.json").read_text())
    peer_ms = min(ms for key, ms in peer.items() if key.endswith("_ms"))
    model, inputs = SCRATCH / f"{name}.onnx", SCRATCH / f"{name}.inputs.npz"
    engine, outputs = truexec.folder / "engine", truexec.folder / "y.npz"
    allowed = max(0.005, 2 * peer["error"]) if precision == "fp16" else 0.25
    if precision != "fp16":
        source, model = model, truexec.folder / "quantized.onnx"
        truexec.seconds("quantize", source, "-o", model, "--precision", precision, "--calib", inputs)
    build_s = truexec.seconds("build", model, "-o", engine, "--precision", precision, *options)
    truexec.seconds("run", engine, "--inputs", inputs, "--outputs", outputs)
    report = truexec.report("bench", engine, "--inputs", inputs, "--no-transfers", "--duration", 0.6)
    [got], wanted = np.load(outputs).values(), np.load(SCRATCH / f"{name}.reference.npy")
    error = peers.error([torch.from_numpy(got)], [torch.from_numpy(wanted)])
    ms, share = report["compute_ms"]["median"], share_in(precision, report["plan"]["kernels"])
    row = dict(speedup=peer_ms / ms, peer_ms=peer_ms, ms=ms, error=error, share=share, build_s=build_s)
    return row | {"right": error <= allowed and share >= 0.85}


@torch.no_grad()
def measure_on_cpu(truexec: command.Command, name: str) -> command.Row:
    net, batch = network(name, "cpu")
    inputs, model = {key: x[:1] for key, x in batch.items()}, truexec.folder / "model.onnx"
    torch.onnx.export(
        net, (*inputs.values(),), model, input_names=list(inputs), opset_version=17, dynamo=False
    )
    np.savez(data := truexec.folder / "x.npz", **inputs)
    truexec.seconds("run", model, "--inputs", data, "--outputs", outputs := truexec.folder / "y.npz")
    [got] = np.load(outputs).values()
    error, ours, theirs = peers.error([torch.from_numpy(got)], [net(*inputs.values())]), [], []
    for _ in range(CPU_ROUNDS):
        ours.append(truexec.report("bench", model, "--inputs", data, "--duration", 1)["compute_ms"]["median"])
        theirs.append(peers.onnxruntime_ms(model, dict(np.load(data))))
    ms, peer_ms = statistics.median(ours), statistics.median(theirs)
    return dict(speedup=peer_ms / ms, peer_ms=peer_ms, ms=ms, error=error, right=error <= 1e-4)


def main() -> int:
    parser = command.parser(__doc__, CASES, SCRATCH / "wide.json")
    parser.add_argument("--precision", choices=["fp16", "int8", "fp8"], default="fp16")
    parser.add_argument("--architecture", help="keep the kernels to these instructions, such as sm_80")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_intermixed_args()
    options = ["--architecture", arguments.architecture] if arguments.architecture else []

    if arguments.device == "cpu":
        if arguments.precision != "fp16" or options:
            parser.error("the CPU is measured in FP32; leave out --precision and --architecture")
        return int(not command.table(arguments, "cpu", measure_on_cpu, "cpu"))
    peers.side_by_side(
        prepare, [name for name in arguments.names if not (SCRATCH / f"{name}.peer.json").exists()]
    )
    measured = functools.partial(measure, precision=arguments.precision, options=options)
    return int(not command.table(arguments, torch.cuda.get_device_name(), measured))


if __name__ == "__main__":
    sys.exit(main())
