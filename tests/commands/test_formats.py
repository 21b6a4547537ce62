"""Files of format 1, which every later release must open. They are never made again."""

from pathlib import Path

import numpy as np

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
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
