"""Checks that a trained ResNet-18's 8-bit engines are as accurate as their Q/DQ files in ONNX Runtime.

    python engine_accuracy.py prepare FOLDER
    python engine_accuracy.py run TRUEXEC FOLDER [--device cuda|cpu] [--precision int8,fp8] [--no-best]

`prepare` needs torch, timm and a network, and writes 25 MB: the model with its weights rounded to FP16,
and the photographs that scikit-image and scikit-learn ship. `run` needs only onnx and onnxruntime.

Both errors are measured against the float model in ONNX Runtime, on crops that the calibration has not
seen. An engine passes if its error is at most 1.1 times the file's, and `verify` passes it too. Last,
`--precision best` must meet a budget that plain INT8 misses.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

SAMPLES, SIDE, MARGIN = 32, 224, 1.1
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def with_weights_as(model: onnx.ModelProto, dtype: type[np.floating]) -> onnx.ModelProto:
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    return model


def prepare(folder: Path) -> None:
    import skimage.data
    from sklearn.datasets import load_sample_images

    import accuracy

    folder.mkdir(parents=True, exist_ok=True)
    accuracy.SCRATCH.mkdir(exist_ok=True)
    model = with_weights_as(onnx.load(accuracy.fetch("timm:resnet18.a1_in1k")[0]), np.float16)
    np.savez_compressed(folder / "resnet18.npz", np.frombuffer(model.SerializeToString(), np.uint8))
    photographs = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    np.savez_compressed(folder / "photographs.npz", *photographs, *load_sample_images().images)


def crops(photographs: list[np.ndarray], seed: int) -> np.ndarray:
    """Squares of any size and place, scaled to the model's size and normalized."""
    random, images = np.random.default_rng(seed), []
    for number in range(SAMPLES):
        photograph = photographs[number % len(photographs)]
        side = random.integers(SIDE, min(photograph.shape[:2]))
        steps = np.arange(SIDE) * side // SIDE
        rows, columns = (random.integers(size - side) + steps for size in photograph.shape[:2])
        images.append((photograph[rows][:, columns] / 255 - MEAN) / DEVIATION)
    return np.ascontiguousarray(np.transpose(images, (0, 3, 1, 2)), np.float32)


def in_onnx_runtime(model: Path, images: np.ndarray) -> np.ndarray:
    """Its optimizer is off, because it drops ReLUs from FP8 models."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(None, {"images": images})[0])


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    def call(*words: object) -> str:
        command = [arguments.truexec.resolve(), *map(str, words), "--device", arguments.device]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{words[0]} exited {done.returncode}:\n{done.stdout}{done.stderr}")
        return f"{done.stdout}({words[0]} took {time.perf_counter() - started:.1f} s)"

    def in_engine(engine: str) -> np.ndarray:
        call("run", engine, "--inputs", "test.npz", "--outputs", f"{engine}.npz")
        (logits,) = np.load(scratch / f"{engine}.npz").values()
        return np.asarray(logits)

    def error(logits: np.ndarray) -> float:
        return float(np.linalg.norm(logits - exact) / np.linalg.norm(exact - exact.mean()))

    def describe(logits: np.ndarray) -> str:
        return (
            f"error {error(logits):.4f}, top-1 agreement {(logits.argmax(1) == exact.argmax(1)).mean():.0%}"
        )

    def judge(precision: str) -> tuple[bool, float]:
        file, engine, options = f"{precision}.onnx", f"{precision}.engine", ("--precision", precision)
        log = [call("quantize", "float.onnx", "-o", file, *options, "--calib", "calib.npz")]
        log.append(call("build", file, "-o", engine, *options, "--inputs", "test.npz"))
        ours, theirs = in_engine(engine), in_onnx_runtime(scratch / file, images)
        log.append(call("verify", engine, "--inputs", "test.npz", "--reference", "float.onnx"))
        log.append(f"{precision}: engine {describe(ours)}; file in ONNX Runtime {describe(theirs)}\n")
        print(*log, sep="\n", flush=True)
        return error(ours) <= MARGIN * error(theirs), error(theirs)

    packed = onnx.load_from_string(np.load(arguments.folder / "resnet18.npz")["arr_0"].tobytes())
    onnx.save(with_weights_as(packed, np.float32), scratch / "float.onnx")
    photographs = list(np.load(arguments.folder / "photographs.npz").values())
    images = crops(photographs, seed=1)
    np.savez(scratch / "calib.npz", images=crops(photographs, seed=0))
    np.savez(scratch / "test.npz", images=images)
    exact = in_onnx_runtime(scratch / "float.onnx", images)

    with ThreadPoolExecutor() as pool:  # nothing here is timed, so the precisions run side by side
        verdicts, errors = zip(*pool.map(judge, arguments.precision.split(",")), strict=True)
    if arguments.no_best:
        return all(verdicts)
    budget = round(0.75 * min(errors), 3)
    search = ("--precision", "best", "--calib", "calib.npz", "--max-error", budget)
    print(call("build", "float.onnx", "-o", "best.engine", *search, "--inputs", "test.npz"))
    logits = in_engine("best.engine")
    print(f"best for a budget of {budget}: {describe(logits)}")
    # The search saw only eight held-out crops, and these are others.
    return all(verdicts) and error(logits) <= 1.25 * budget


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prepare").add_argument("folder", type=Path)
    running = commands.add_parser("run")
    running.add_argument("truexec", type=Path)
    running.add_argument("folder", type=Path)
    running.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    running.add_argument("--precision", default="int8,fp8")
    running.add_argument("--no-best", action="store_true")
    arguments = parser.parse_args()
    if arguments.command == "prepare":
        prepare(arguments.folder)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        passed = run(arguments, Path(scratch))
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
