"""Exports architectures with both of PyTorch's exporters, and checks truexec on each against ONNX Runtime.

    python exports.py TRUEXEC [--device cuda|cpu] [--precision fp32,fp16] [--exporter torchscript,dynamo]
                      [--time] [ARCHITECTURE ...]

A result is right if each output is within ALLOWED of ONNX Runtime's, relative to that output's spread.
Detections are compared as sets, since close scores may change places. `--time` also times each engine
beside PyTorch in FP16, replayed as one CUDA graph. Exports and references are kept between runs.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import peers
from architectures import ARCHITECTURES
from workloads import SCRATCH

warnings.filterwarnings("ignore")
torch._C._jit_onnx_log = lambda *_: None  # a failed export would print its whole graph
torch.backends.mha.set_fastpath_enabled(False)  # its fused operator does not export
ALLOWED = {"fp32": 1e-3, "fp16": 0.05}


def export(name: str, exporter: str) -> Path:
    """The folder with the model, its inputs and ONNX Runtime's outputs."""
    folder = SCRATCH / f"{name}-{exporter}"
    if not (folder / "reference.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        net, inputs = ARCHITECTURES[name].network(), ARCHITECTURES[name].sample()
        options = {"dynamo": True} if exporter == "dynamo" else {"dynamo": False, "opset_version": 17}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            torch.onnx.export(
                net, tuple(inputs.values()), folder / "model.onnx", input_names=list(inputs), **options
            )
        np.savez(folder / "inputs.npz", **inputs)
        session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
        outputs = session.run(None, dict(np.load(folder / "inputs.npz")))
        np.savez(
            folder / "reference.npz",
            **{info.name: y for info, y in zip(session.get_outputs(), outputs, strict=True)},
        )
    return folder


def missed_detections(outputs: list[torch.Tensor], references: list[torch.Tensor], tolerance: float) -> float:
    """The share of the reference's better half that has no counterpart of its class, place and score."""
    (boxes, scores, labels), half = outputs, (len(references[1]) + 1) // 2
    found = [
        bool(
            (
                (labels == label)
                & ((scores - score).abs() < tolerance)
                & ((boxes - box).abs().amax(1) < 100 * tolerance)
            ).any()
        )
        for box, score, label in zip(*(reference[:half] for reference in references), strict=True)
    ]
    return 1 - sum(found) / len(found)


@functools.cache
@torch.no_grad()
def peer_ms(name: str) -> float:
    torch.backends.cudnn.benchmark = True
    net = ARCHITECTURES[name].network().cuda().half().to(memory_format=torch.channels_last)
    inputs = [
        x.cuda().half() if x.is_floating_point() else x.cuda() for x in ARCHITECTURES[name].sample().values()
    ]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
    return peers.replay_ms(functools.partial(net, *inputs))


def check(arguments: argparse.Namespace, name: str, folder: Path, precision: str, scratch: Path) -> bool:
    def call(*words: object) -> str:
        command = [arguments.truexec, *map(str, words), "--device", arguments.device]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=True).stdout

    engine, data = scratch / "engine", ("--inputs", folder / "inputs.npz")
    call("build", folder / "model.onnx", "-o", engine, "--precision", precision, *data)
    call("run", engine, *data, "--outputs", scratch / "outputs.npz")
    wanted, found = np.load(folder / "reference.npz"), np.load(scratch / "outputs.npz")
    outputs, references = (
        [torch.from_numpy(arrays[key]) for key in wanted.files] for arrays in (found, wanted)
    )
    is_fixed = ARCHITECTURES[name].has_fixed_outputs
    error = (
        peers.error(outputs, references)
        if is_fixed
        else missed_detections(outputs, references, ALLOWED[precision])
    )
    is_right = error <= ALLOWED[precision]
    line = f"{folder.name:28} {precision} {'right' if is_right else 'WRONG'} error={error:.2g}"
    if arguments.time:
        report = json.loads(call("bench", engine, *data, "--no-transfers", "--duration", 1, "--json", "-"))
        ms = report["compute_ms"]["median"]
        line += f" ms={ms:.4g}"
        if is_fixed and precision == "fp16" and arguments.device == "cuda":
            try:
                line += f" peer_ms={peer_ms(name):.4g} speedup={peer_ms(name) / ms:.2f}"
            except RuntimeError as failure:
                line += f" peer failed: {failure!s:.100}"
    print(line, flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("truexec")
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", default="fp32,fp16")
    parser.add_argument("--exporter", default="torchscript,dynamo")
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_intermixed_args()
    verdicts = []
    for name in arguments.names:
        for exporter in arguments.exporter.split(","):
            try:
                folder = export(name, exporter)
            except Exception as failure:  # that is PyTorch's or ONNX Runtime's, and not ours
                print(f"{name}-{exporter} is skipped, since it does not export: {failure!r:.200}", flush=True)
                continue
            for precision in arguments.precision.split(","):
                try:
                    with tempfile.TemporaryDirectory() as scratch:
                        verdicts.append(check(arguments, name, folder, precision, Path(scratch)))
                except subprocess.CalledProcessError as failure:
                    print(f"{folder.name:28} {precision} FAILED {failure.stderr.strip()[-600:]}", flush=True)
                    verdicts.append(False)
    print(f"{sum(verdicts)} of {len(verdicts)} right")
    return int(not verdicts or not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
