"""Reproduces puzzling benchmark reports on a real device, and checks that truexec names each one's cause.

    diagnose.py --truexec BINARY --out FOLDER [CASE...]

Each command's terminal output and report is saved in FOLDER; docs/diagnosing.md quotes them. It needs no
network. The `events` case also needs the example `own_loop` of truexec-bench. With `--device cpu` the
networks get small shapes, and only the commands are tried: what a GPU would show is not judged.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

import workloads

FRAME_SECONDS = 1 / 60
BERT_INPUTS = ("input_ids", "input_mask", "segment_ids")


def write_models(network: str, folder: Path) -> None:
    """Exports a network, and the variant of it that a case needs."""
    path = folder / f"{network}.onnx"
    if not path.exists():
        workloads.export(network, path)
    if network == "bert-base":
        onnx.save(in_fp16(onnx.load(path)), folder / "bert-base-fp16.onnx")
    if network == "resnet50":
        onnx.save(with_batch_baked_in(onnx.load(path)), folder / "resnet50-b1.onnx")


def in_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """As an exporter writes a network that was converted with `.half()`."""
    attributes = [(node, attribute) for node in model.graph.node for attribute in node.attribute]
    for tensor in [*model.graph.initializer, *(attribute.t for _, attribute in attributes)]:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
            )
    for node, attribute in attributes:
        if node.op_type == "Cast" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def with_batch_baked_in(model: onnx.ModelProto) -> onnx.ModelProto:
    """As in the model zoo: a batch of 1, which is also a constant of the last Reshape."""
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 3, 224, 224), strict=True):
        dim.dim_value = size
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    flatten = next(node for node in model.graph.node if node.op_type == "Flatten")
    flatten.CopyFrom(helper.make_node("Reshape", [flatten.input[0], "row"], list(flatten.output), "/Reshape"))
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, -1]), "row"))
    return model


def draw_frames(device: str, start: Event, running: Event) -> None:
    """Stands for a display: a burst of work sixty times a second. It takes the device only when told."""
    start.wait()
    picture = torch.randn((2560, 2560) if device == "cuda" else (256, 256), device=device)
    next_frame = time.monotonic()
    while True:
        (picture @ picture)[0, 0].item()
        running.set()
        next_frame = max(next_frame + FRAME_SECONDS, time.monotonic())
        time.sleep(max(0.0, next_frame - time.monotonic()))


class Lab:
    """Runs commands in the models' folder, saves what they print, and keeps the verdicts."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.binary, self.out = arguments.truexec.resolve(), arguments.out.resolve()
        self.models, self.device = arguments.models, arguments.device
        self.own_loop = (arguments.own_loop or self.binary.parent / "examples/own_loop").resolve()
        self.on_gpu = self.device == "cuda"
        self.text = self.tokens(8, 128) if self.on_gpu else self.tokens(1, 8)
        self.verdicts: list[tuple[str, bool]] = []
        # Started now, so that its imports are done by the time that it is needed.
        processes = multiprocessing.get_context("spawn")
        self.start_display, self.display_runs = processes.Event(), processes.Event()
        signals = (self.device, self.start_display, self.display_runs)
        self.display = processes.Process(target=draw_frames, args=signals, daemon=True)
        self.display.start()

    @staticmethod
    def tokens(batch: int, length: int) -> str:
        return ",".join(f"{name}:{batch}x{length}" for name in BERT_INPUTS)

    def images(self, batch: int, height: int, width: int) -> str:
        return f"images:{batch}x3x{height}x{width}" if self.on_gpu else f"images:{batch}x3x64x64"

    def run(self, name: str, command: str, *more: str) -> subprocess.CompletedProcess[str]:
        words = command.split()
        if words[0] in ("bench", "build", "compare", "sweep"):
            more = (*more, "--device", self.device)
        done = subprocess.run([self.binary, *words, *more], cwd=self.models, capture_output=True, text=True)
        transcript = f"$ truexec {command}\n{done.stderr}{done.stdout}[exit status {done.returncode}]\n"
        (self.out / f"{name}.txt").write_text(transcript)
        return done

    def report(self, name: str, command: str) -> dict[str, Any]:
        path = self.out / f"{name}.json"
        path.unlink(missing_ok=True)
        done = self.run(name, command, "--json", str(path), "--html", str(path.with_suffix(".html")))
        if not path.exists():
            raise RuntimeError(f"`truexec {command}` failed: {done.stderr}")
        return dict(json.loads(path.read_text()))

    def expect(self, claim: str, holds: bool, needs_gpu: bool = True) -> None:
        if needs_gpu and not self.on_gpu:
            print(f"  not judged  {claim}")
            return
        self.verdicts.append((claim, holds))
        print(f"  {'ok' if holds else 'WRONG':10}  {claim}", flush=True)

    @contextmanager
    def beside_a_display(self) -> Iterator[None]:
        self.start_display.set()
        try:
            if not self.display_runs.wait(timeout=60):
                raise RuntimeError("the second process did not start")
            yield
        finally:
            self.display.terminate()
            self.display.join()


def codes(report: dict[str, Any]) -> list[str]:
    return [finding["code"] for finding in report["findings"]]


def upgrade(lab: Lab) -> None:
    """The same command on a new export, which has lost its FP16 types."""
    result = lab.report("upgrade", "compare before.engine after.engine --profile")
    lab.expect(f"the new export is slower ({result['ratio']:.2f}x)", result["verdict"] == "slower")
    lab.expect("FP32 is named as the cause", "precision-fallback" in codes(result), needs_gpu=False)
    for engine in ("before", "after"):
        lab.report(f"upgrade-{engine}", f"bench {engine}.engine --profile --duration 0.2")


def batch(lab: Lab) -> None:
    """`--batch=1000` on a batch-1 engine, and then the right way to a larger batch."""
    done = lab.run("batch-refused", "--loadEngine=resnet50-b1.engine --batch=1000")
    is_refused = done.returncode == 1 and "rebatch" in done.stderr and "Throughput" not in done.stdout
    lab.expect("--batch=1000 is refused, with the remedy", is_refused, needs_gpu=False)
    size = 32 if lab.on_gpu else 2
    command = f"sweep resnet50-b1.onnx --batch 1,{size} --precision fp16 --no-transfers --duration 0.3"
    one, many = lab.report("batch", command)["points"]
    gain = many["samples_per_second"] / one["samples_per_second"]
    lab.expect(f"batch {size} does {gain:.1f}x the samples/s in fewer batches/s", 1 < gain < size)


def display(lab: Lab) -> None:
    """Slow iterations now and then, with a second process on the GPU and without."""
    command = f"bench retinanet.engine --no-transfers --iterations {800 if lab.on_gpu else 5}"
    with lab.beside_a_display():
        shared = lab.report("display-shared", command)
    alone = lab.report("display-alone", command)
    blamed = any("another process" in finding["message"] for finding in shared["findings"])
    lab.expect(f"another process is blamed: {codes(shared)}", blamed and "gpu-shared" in codes(shared))
    lab.expect(f"alone, it is not: {codes(alone)}", not {"gpu-shared", "bimodal"} & set(codes(alone)))


def saturation(lab: Lab) -> None:
    """A time that grows in step with the batch."""
    sizes = ",".join(map(str, yolo_batches(lab)))
    shapes = lab.images(1, 640, 640)
    command = (
        f"sweep yolov7.onnx --batch {sizes} --shapes {shapes} --precision fp16 --no-transfers --duration 0.4"
    )
    found = codes(lab.report("saturation", command))
    lab.expect(f"the GPU is called full: {found}", "saturated" in found)


def yolo_batches(lab: Lab) -> list[int]:
    return [1, 4, 8, 16] if lab.on_gpu else [1, 2]


def events(lab: Lab) -> None:
    """`bench` beside an application's own events around the same engine."""
    for engine in ("before", "resnet50-b1") if lab.on_gpu else ("resnet50-b1",):
        done = subprocess.run(
            [lab.own_loop, f"{engine}.engine"], cwd=lab.models, capture_output=True, text=True
        )
        (lab.out / f"events-{engine}.txt").write_text(done.stderr + done.stdout)
        done.check_returncode()
        ratio = json.loads(done.stdout)["ratio"]
        lab.expect(f"bench takes {ratio:.4f}x the own loop's time on {engine}", abs(ratio - 1) <= 0.02)


def itself(lab: Lab) -> None:
    """An engine, compared with itself ten times."""
    command = "compare resnet50-b1.engine resnet50-b1.engine --no-transfers --warm-up 0.05"
    results = [lab.report("itself", command) for _ in range(10 if lab.on_gpu else 1)]
    ratios = " ".join(f"{result['ratio']:.3f}" for result in results)
    lab.expect(f"no alarm: {ratios}", all(result["verdict"] == "same" for result in results))


def loads(lab: Lab) -> None:
    """A healthy run, and loads that have a finding or must not have one."""
    bench = "bench resnet50-b1.engine --duration 0.3"
    found = codes(lab.report("healthy", f"{bench} --profile"))
    lab.expect(f"a healthy run has no findings: {found}", not found)
    found = codes(lab.report("overloaded", f"{bench} --rate 20000 --poisson"))
    lab.expect(f"too high a rate saturates: {found}", "saturated" in found)
    for name, flags in [
        ("launches", "--no-cuda-graph"),
        ("streams", "--streams 4"),
        ("cold", "--cold-cache --serial"),
        ("paced", "--rate 30 --warm-up 0.5 --pageable"),
    ]:
        found = codes(lab.report(name, f"{bench} {flags}"))
        lab.expect(f"{flags} blames no other process: {found}", "gpu-shared" not in found)


def trtexec(lab: Lab) -> None:
    """A trtexec script that builds for a range of shapes and then measures."""
    shapes = f"--minShapes={lab.tokens(1, 8)} --optShapes={lab.text} --maxShapes={lab.tokens(32, 384)}"
    build = f"--onnx=bert-base.onnx --fp16 --saveEngine=bert.trt {shapes}"
    build += " --memPoolSize=workspace:10000 --device=0"
    measure = f"--loadEngine=bert.trt --useCudaGraph --shapes={lab.text}"
    for name, command in [("trtexec-build", build), ("trtexec-load", measure)]:
        log = lab.run(name, f"{command} --duration=0.5").stdout
        median = re.search(r"GPU Compute Time: .* median = ([0-9.]+) ms", log)
        lab.expect(f"{name} passes, at {median and median[1]} ms", "&&&& PASSED" in log, needs_gpu=False)


CASES: dict[str, Callable[[Lab], None]] = {
    case.__name__: case for case in (upgrade, batch, display, saturation, events, itself, loads, trtexec)
}


def builds(lab: Lab) -> dict[str, list[tuple[str, str]]]:
    """For each network, its engines' names and the words that build them. Some only warm the cache."""
    half = "--precision fp16 --shapes"
    return {
        "resnet50": [
            ("resnet50-b1", "resnet50-b1.onnx --precision fp16"),
            ("resnet50-b32", f"resnet50.onnx {half} {lab.images(32, 224, 224)}"),
        ],
        "yolov7": [
            (f"yolo{size}", f"yolov7.onnx {half} {lab.images(size, 640, 640)}") for size in yolo_batches(lab)
        ],
        "retinanet": [("retinanet", f"retinanet.onnx {half} {lab.images(1, 480, 640)}")],
        "bert-base": [
            ("before", f"bert-base-fp16.onnx --shapes {lab.text}"),
            ("after", f"bert-base.onnx --shapes {lab.text}"),
        ],
    }


def prepare(lab: Lab, builders: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=spawn) as exporters, ThreadPoolExecutor(builders) as pool:
        exports = {network: exporters.submit(write_models, network, lab.models) for network in builds(lab)}
        started = []
        for network, engines in builds(lab).items():
            exports[network].result()
            started += [
                pool.submit(lab.run, f"build-{name}", f"build {words} -o {name}.engine")
                for name, words in engines
            ]
        for build in started:
            print(build.result().stderr if build.result().returncode else "", end="")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--truexec", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--own-loop", type=Path, help="by default examples/own_loop beside the binary")
    parser.add_argument(
        "--models", type=Path, default=workloads.SCRATCH, help="where exports and engines are kept"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--builders", type=int, default=3, help="builds at a time; 1 tunes best, 0 reuses the engines"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    for folder in (arguments.out, arguments.models):
        folder.mkdir(parents=True, exist_ok=True)

    lab, began = Lab(arguments), time.monotonic()
    if arguments.builders:
        prepare(lab, arguments.builders)
    for name in arguments.cases or CASES:
        print(f"{name} (at {time.monotonic() - began:.0f} s)", flush=True)
        try:
            CASES[name](lab)
        except (RuntimeError, OSError, TypeError, subprocess.CalledProcessError) as error:
            lab.expect(f"{name} runs: {error}", False, needs_gpu=False)
    right = sum(holds for _, holds in lab.verdicts)
    print(f"{right} of {len(lab.verdicts)} hold, in {time.monotonic() - began:.0f} s")
    (lab.out / "verdicts.json").write_text(json.dumps(dict(lab.verdicts), indent=1))
    return int(right < len(lab.verdicts))


if __name__ == "__main__":
    sys.exit(main())
