"""Files that a release wrote, which every later one must open. They are never made again."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from driver import DEVICE, error, reference

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
# Written on an H100, so the engines hold that release's Hopper tactics and cubins.
RELEASED = FORMAT_1.with_name("release-0.1.0")
X = np.arange(-48, 48, dtype=np.float32).reshape(3, 32)


def test_the_engine_runs(truexec):
    assert np.array_equal(truexec.run(FORMAT_1 / "model.engine", {"x": X})["y"], np.maximum(2 * X, 0))
    assert "fp16" in truexec("inspect", FORMAT_1 / "model.engine").stdout


def test_the_report_is_explained_and_compared(truexec):
    report = FORMAT_1 / "report.json"
    assert truexec.json("explain", report)["compute_ms"]["median"] > 0
    assert truexec.json("compare", report, report)["ratio"] == 1


def test_the_calibration_cache_gives_its_scales(truexec):
    calibration = ["--calib", FORMAT_1 / "calibration.cache", "--include", "layer"]
    truexec("quantize", FORMAT_1 / "model.onnx", "-o", "int8.onnx", *calibration)
    error = np.abs(truexec.run("int8.onnx", {"x": X})["y"] - np.maximum(2 * X, 0)).max()
    assert 0 < error < 1


def arrays(name):
    return dict(np.load(RELEASED / name))


def unpacked(truexec, name):
    text = gzip.decompress((RELEASED / f"{name}.gz").read_bytes())
    (truexec.folder / name).write_bytes(text)
    return json.loads(text)


@pytest.mark.parametrize(
    ("name", "precision", "max_error"),
    [
        ("text.range", "fp16", 0.002),
        ("text.padded", "fp16", 0.002),
        ("image.fp16", "fp16", 0.002),
        ("image.int8", "int8", 0.05),
    ],
)
def test_a_released_gpu_engine_gives_its_outputs(truexec, name, precision, max_error):
    engine, network = RELEASED / f"{name}.engine", name.split(".")[0]
    outputs = truexec.run(engine, arrays(f"{network}.inputs.npz"))
    assert error(outputs, arrays(f"{network}.expected.npz")) < max_error
    assert truexec.json("inspect", engine)["engine"]["plan"]["device"]["architecture"] == "sm_90"
    report = truexec.json("bench", engine, "--iterations", 1, "--warm-up", 0)
    assert report["device"]["kind"] == DEVICE and report["precision"]["flops_share"][precision] > 0.99


@pytest.mark.parametrize("name", ["text.range", "text.padded"])
def test_a_released_engine_takes_other_shapes_of_its_range(truexec, name):
    inputs = {key: array[:1, :13] for key, array in arrays("text.inputs.npz").items()}
    outputs = truexec.run(RELEASED / f"{name}.engine", inputs)
    assert error(outputs, reference(RELEASED / "text.onnx", inputs)) < 0.002


def test_a_released_report_and_sweep_keep_their_figures(truexec):
    saved, explained = unpacked(truexec, "bench.json"), truexec.json("explain", "bench.json")["runs"][0]
    assert explained["compute_ms"] == saved["compute_ms"]
    assert explained["profile"]["kernels"] == saved["profile"]["kernels"]
    assert truexec.json("compare", "bench.json", "bench.json")["ratio"] == 1
    saved, explained = unpacked(truexec, "sweep.json"), truexec.json("explain", "sweep.json")["sweep"]
    assert (explained["best"], len(explained["points"])) == (saved["best"], len(saved["points"]))


def test_a_released_cache_calibrates_its_model(truexec):
    words = ["--precision", "int8", "--calib", RELEASED / "image.cache"]
    outputs = truexec.run(RELEASED / "image.onnx", arrays("image.inputs.npz"), *words)
    assert 0.002 < error(outputs, arrays("image.expected.npz")) < 0.05


def test_a_report_may_write_whole_numbers_as_floats(truexec):
    report = json.loads((FORMAT_1 / "report.json").read_text(), parse_int=float)
    (truexec.folder / "floats.json").write_text(json.dumps(report))
    assert truexec.json("explain", "floats.json")["runs"][0]["iterations"] == report["iterations"]
