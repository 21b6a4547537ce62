"""Runs the truexec binary as a user would, and ONNX Runtime as its reference."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

BINARY = Path(os.environ.get("TRUEXEC", Path(__file__).parents[1] / "target/debug/truexec")).resolve()
DEVICE = os.environ.get("TRUEXEC_TEST_DEVICE", "cpu")
COMMANDS_WITH_DEVICE = {"bench", "build", "generate", "quantize", "run", "sweep", "verify"}
# A slow machine logs such lines, and a quick one does not.
STAGES = (
    "Calibrating|Compiling|Importing|Loading|Looking|Packing|Planning|Preparing|Proving|Running|Saving|Tuning"
)
PROGRESS = re.compile(rf"^({STAGES})[\w ,/]*\n", re.MULTILINE)


class Truexec:
    """The binary, run in a folder of its own on the device under test."""

    def __init__(self, folder, cache):
        self.folder = folder
        self.environment = {**os.environ, "TRUEXEC_CACHE": str(cache), "RUST_BACKTRACE": "0"}

    def __call__(self, *words, status=0):
        """Runs one command, which must not panic, and must end with `status` unless that is None."""
        words = [str(word) for word in words]
        if words and words[0] in COMMANDS_WITH_DEVICE and "--device" not in words:
            words += ["--device", DEVICE]
        done = subprocess.run(
            [BINARY, *words],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert status in (done.returncode, None) and "panicked" not in done.stderr, done.stdout + done.stderr
        done.stderr = PROGRESS.sub("", done.stderr)
        return done

    def fails(self, *words, saying, status=1):
        """Runs a command that must fail with each of the phrases `saying` in its message."""
        done = self(*words, status=status)
        for phrase in saying:
            assert phrase in done.stderr, done.stderr
        return done

    def json(self, *words, status=0):
        return json.loads(self(*words, "--json", "-", status=status).stdout)

    def save(self, model, name="model.onnx"):
        onnx.save(model, self.folder / name)
        return self.folder / name

    def save_arrays(self, arrays, name="inputs.npz"):
        np.savez(self.folder / name, **arrays)
        return self.folder / name

    def run(self, model, inputs, *words):
        """The outputs by name. `inputs` is arrays by name, or the text of `--inputs`."""
        inputs = self.save_arrays(inputs) if isinstance(inputs, dict) else inputs
        self("run", model, "--inputs", inputs, "--outputs", "outputs.npz", *words)
        return dict(np.load(self.folder / "outputs.npz"))


def reference(model, inputs):
    """ONNX Runtime's outputs by name. Its optimizer is off, because it drops ReLUs from FP8 models."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def error(outputs, references):
    """The worst output's distance from its reference, relative to the reference's spread."""
    assert outputs.keys() == references.keys()
    errors = []
    for name, expected in references.items():
        assert (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype), name
        expected = expected.astype(np.float64)
        errors.append(np.linalg.norm(outputs[name] - expected) / np.linalg.norm(expected - expected.mean()))
    return float(np.nan_to_num(errors, nan=np.inf).max())
