"""`quantize` and `inspect` reach the layers inside `If` and inside functions."""

import numpy as np
import onnx
import pytest
from engine_models import floats, model

from driver import error, reference


def two_rates():
    text = """(float[1, n] x, int64 rate) => (float[1, 16] y) {
        wide = Equal(rate, high)
        [choice] y = If(wide) <
            then_branch = a () => (float[1, 16] p) {
                [up] h = MatMul(x, w)  r = Relu(h)  [down] p = MatMul(r, u) },
            else_branch = b () => (float[1, 16] q) { [narrow] q = MatMul(x, v) }>
    }"""
    return model(text, 12, high=np.array(2), w=floats(64, 32), u=floats(32, 16), v=floats(32, 16, seed=1))


def sample(rate, seed):
    return {"x": floats(1, 32 * rate, seed=seed), "rate": np.array(rate)}


def save_samples(truexec, rates):
    (truexec.folder / "calib").mkdir()
    for seed, rate in enumerate(rates):
        truexec.save_arrays(sample(rate, seed), f"calib/{seed}.npz")
    return ["--calib", "calib"]


@pytest.mark.parametrize("precision", [["int8"], ["best", "--max-error", 0.1]])
def test_each_branch_is_calibrated_on_the_samples_that_take_it(truexec, precision):
    path, calib = truexec.save(two_rates()), save_samples(truexec, [1, 2, 2, 1, 2, 1] * 4)
    assert "3 of 3" in truexec("quantize", path, "-o", "q.onnx", *calib, "--precision", *precision).stdout
    onnx.checker.check_model(quantized := truexec.folder / "q.onnx", full_check=True)
    for rate in (1, 2):
        inputs = sample(rate, 99)
        assert 1e-4 < error(reference(quantized, inputs), reference(path, inputs)) < 0.1
        report = truexec.json(
            "bench",
            quantized,
            "--inputs",
            truexec.save_arrays(inputs),
            "--precision",
            "int8",
            "--iterations",
            1,
        )
        assert report["precision"]["flops_share"] == {"int8": 1}


def test_a_branch_that_no_sample_takes_stays_in_float(truexec):
    words = ["quantize", truexec.save(two_rates()), "-o", "q.onnx", *save_samples(truexec, [2] * 8)]
    said = truexec(*words, "--exclude", "choice/down").stdout
    assert "1 of 3" in said and "`choice/narrow`: no sample takes its branch" in said
    assert (
        "least sensitive layer"
        in truexec(*words, "--precision", "best", "--max-error", 1e-6, status=3).stderr
    )
    assert "2 of 3" in truexec(*words[:4], "--synthetic-scales", "--dim", "n=64").stdout


def test_inspect_counts_the_branch_that_fits(truexec):
    found = truexec.json("inspect", truexec.save(two_rates()), "--shapes", "x:1x64")
    assert found["model"]["operators"][0] == {"name": "MatMul", "count": 3, "flops": 2 * 32 * (64 + 16)}


def test_each_call_of_a_function_gets_its_own_scales(truexec):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        [one] h = local.Block<slope = 0.1>(x, w)   [two] y = local.Block<slope = 0.3>(h, v)
    }
    <domain: "local", opset_import: ["" : 17, "local" : 1]>
    Block <slope> (a, b) => (c) { [inner] t = local.Dense(a, b)   c = LeakyRelu<alpha: float = @slope>(t) }
    <domain: "local", opset_import: ["" : 17]>
    Dense (a, b) => (c) { [matmul] c = MatMul(a, b) }"""
    source = model(text, w=10 * floats(32, 32), v=floats(32, 32, seed=1))
    source.opset_import.append(onnx.helper.make_opsetid("local", 1))
    path, calib = truexec.save(source), ["--calib", truexec.save_arrays({"x": floats(32, 32)})]
    assert "2 of 2" in truexec("quantize", path, "-o", "q.onnx", *calib).stdout
    onnx.checker.check_model(quantized := truexec.folder / "q.onnx", full_check=True)
    inputs = {"x": floats(8, 32, seed=2)}
    assert 1e-4 < error(reference(quantized, inputs), reference(path, inputs)) < 0.05
    report = truexec.json(
        "bench", path, "--precision", "int8", *calib, "--pin", "two=fp32", "--iterations", 1
    )
    assert report["precision"]["flops_share"] == {"int8": 0.5, "fp32": 0.5}


def test_a_layer_inside_a_branch_can_be_pinned(truexec):
    words = ("--inputs", truexec.save_arrays(sample(2, 0)), "--precision", "fp16", "--pin", "choice/*up=fp32")
    report = truexec.json("bench", truexec.save(two_rates()), *words, "--iterations", 1, "--warm-up", 0)
    assert report["precision"]["flops_share"]["fp32"] > 0.5
