"""The command, trtexec's mode, Python and Rust build through one path, and so give the same outputs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import truexec

RELEASED = Path(__file__).parents[3] / "tests/fixtures/release-0.1.0"
MODEL = RELEASED / "image.onnx"
X = np.load(RELEASED / "image.inputs.npz")["x"]
# The inputs fit FP16, and what the first convolution makes of them does not.
HUGE = X * np.float32(60000 / np.abs(X).max())


def error(output, reference):
    return np.linalg.norm(output - reference) / np.linalg.norm(reference)


def by_command(precision, option, data, target, device):
    words = ["build", MODEL, "-o", target, "--precision", precision, f"--{option}", data, "--device", device]
    return [sys.executable, "-m", "truexec", *words]


def by_trtexec(precision, option, data, target, device):
    given = f"--calib={data}" if option == "calib" else f"--loadInputs=x:{data}"
    words = [f"--onnx={MODEL}", f"--saveEngine={target}", f"--{precision}", given, f"--device={device}"]
    return [sys.executable, "-m", "truexec", *words, "--skipInference"]


def by_rust(precision, option, data, target, device):
    if not (example := os.environ.get("TRUEXEC_TEST_FROM_OPTIONS")):
        pytest.skip("TRUEXEC_TEST_FROM_OPTIONS is not set; `cargo xtask test-wheel` sets it")
    return [example, MODEL, target, device, f"precision={precision}", f"{option}={data}"]


@pytest.mark.parametrize("front_end", [by_command, by_trtexec, by_rust])
@pytest.mark.parametrize(
    ("precision", "option", "x", "max_error"),
    [("fp16", "inputs", HUGE, 0.002), ("fp16", "calib", HUGE, 0.002), ("int8", "calib", X, 0.05)],
    ids=["overflow-in-inputs", "overflow-in-samples", "calibrated"],
)
def test_each_front_end_builds_what_python_does(front_end, precision, option, x, max_error, device, tmp_path):
    keyword = {"inputs": "inputs", "calib": "calibration"}[option]
    built = truexec.build(MODEL, device=device, precision=precision, **{keyword: {"x": x}})
    assert ("pinned to tf32" if x is HUGE else "quantized") in " ".join(built.notes)
    wanted, exact = (one.run({"x": x})["y"] for one in (built, truexec.build(MODEL, device="cpu")))
    assert 0 < error(wanted, exact) < max_error

    np.save(tmp_path / "x.npy", x)
    subprocess.run(front_end(precision, option, tmp_path / "x.npy", tmp_path / "e", device), check=True)
    other = truexec.load(tmp_path / "e", device=device)
    precisions = [[kernel["precision"] for kernel in one.summary["kernels"]] for one in (built, other)]
    assert precisions[0] == precisions[1]
    # Two builds for a GPU may tune to different tactics.
    assert error(other.run({"x": x})["y"], wanted) <= (0 if device == "cpu" else max_error / 5)


def test_without_data_that_model_does_overflow(device):
    blind = truexec.build(MODEL, device=device, precision="fp16")
    assert not np.isfinite(blind.run({"x": HUGE})["y"]).all()


def test_a_generator_that_refills_one_array_calibrates_like_the_arrays(device):
    samples = np.concatenate([X, 3 * X])

    def refilled():
        batch = np.empty_like(X)
        for start in (2, 0):
            batch[:] = samples[start : start + 2]
            yield {"x": batch}

    options = {"device": device, "precision": "int8", "calibrator": "max", "smoothing": "off"}
    engine = truexec.build(MODEL, calibration=refilled(), **options)
    exact = truexec.build(MODEL, device="cpu").run({"x": 3 * X})["y"]
    assert error(engine.run({"x": 3 * X})["y"], exact) < 0.05


def test_the_best_precision_is_within_its_budget(device):
    feeds = [{"x": X}, {"x": X[::-1]}]
    engine = truexec.build(MODEL, device=device, precision="best", calibration=feeds, max_error=0.005)
    candidates, chosen = engine.search["candidates"], engine.search["chosen"]
    assert {"fp16", "int8"} <= {one["precision"] for one in candidates} and candidates[chosen][
        "error"
    ] <= 0.005
    assert engine.summary["requested"] == candidates[chosen]["precision"]


def test_an_engine_is_not_saved_over_its_samples(device, tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/x.npy", X)
    engine = truexec.build(MODEL, device=device, precision="fp16", calibration=tmp_path / "data")
    with pytest.raises(truexec.OptionError, match="is being read"):
        engine.save(tmp_path / "data/x.npy")
    assert np.array_equal(np.load(tmp_path / "data/x.npy"), X)


@pytest.mark.parametrize(
    ("path", "options", "kind", "phrase"),
    [
        (MODEL, {"precision": "int8"}, truexec.OptionError, "add calibration=... with"),
        (MODEL, {"precision": "best"}, truexec.OptionError, "and max_error="),
        (RELEASED / "text.onnx", {}, truexec.OptionError, 'give them with dims={"'),
        (MODEL, {"calibration": {"x": X[:, :5]}, "precision": "int8"}, truexec.InputError, "2x5x12x12"),
        (RELEASED / "image.cache", {}, truexec.ModelFileError, "the file is text"),
        (MODEL, {"memory_limit": "1K"}, truexec.OutOfMemoryError, "the limit is 1024"),
        (MODEL, {"device": "cuda:99"}, truexec.DeviceUnavailableError, "cuda:99"),
        (RELEASED, {}, truexec.FileError, "is a folder"),
    ],
)
def test_an_error_has_its_class_and_names_keywords(path, options, kind, phrase, device):
    with pytest.raises(kind, match=phrase) as raised:
        truexec.build(path, **{"device": device, **options})
    assert isinstance(raised.value, truexec.Error) and "--shapes" not in str(raised.value)
