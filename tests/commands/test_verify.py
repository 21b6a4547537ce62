"""`truexec verify`: what it compares with, and what it lets pass."""

import numpy as np
import pytest
from engine_models import floats, model, perceptron
from graphs import graph, reals
from onnx import numpy_helper
from quantized_models import quantize, residual_net

from driver import reference


def test_the_figures_are_those_of_numpy(truexec):
    inputs = {"x": floats(40, 256)}
    outputs = truexec.run(truexec.save(perceptron()), inputs)["y"]
    expected = outputs + 0.2 * floats(40, 10)
    words = [
        "model.onnx",
        "--inputs",
        "inputs.npz",
        "--expected",
        truexec.save_arrays({"y": expected}, "y.npz"),
    ]
    result = truexec.json("verify", *words, status=3)
    (found,) = result["outputs"]
    channels = np.linalg.norm(outputs - expected, axis=0) / np.linalg.norm(expected, axis=0)
    assert found["relative_error"] == pytest.approx(
        np.linalg.norm(outputs - expected) / np.linalg.norm(expected - expected.mean())
    )
    assert found["largest_difference"] == pytest.approx(np.abs(outputs - expected).max())
    assert found["top1_agreement"] == (outputs.argmax(1) == expected.argmax(1)).mean() < 1
    assert (found["channels"]["worst"], found["channels"]["worst_error"]) == (
        channels.argmax(),
        pytest.approx(channels.max()),
    )
    assert (result["schema"], result["passed"], result["culprit"]) == (1, False, None)
    assert "PASSED" in truexec("verify", *words, "--max-error", 0.5).stdout


def test_scores_lost_beside_pixels_fail_though_the_cosine_is_fine(truexec):
    inputs = {"x": reals(640, 320, 0.9, 0.1)}
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    path = truexec.save(graph(body, inputs, s=np.float32(640 / 127), z=np.int8(0)))
    words = ["--inputs", truexec.save_arrays(inputs), "--expected", "inputs.npz", "--max-error", 0.1]
    result = truexec.json("verify", path, *words, status=3)
    assert result["outputs"][0]["cosine"] > 0.9999 and "lost 2 of its 4 channels" in result["faults"][0]


def test_a_quantized_model_is_compared_with_its_float_source(truexec):
    quantize(truexec, residual_net(), {"x": floats(8, 3, 16, 16)})
    words = ["--precision", "int8", "--inputs", truexec.save_arrays({"x": floats(4, 3, 16, 16, seed=1)})]
    (by_file,) = truexec.json("verify", "q.onnx", *words, "--reference", "model.onnx")["outputs"]
    (on_the_way,) = truexec.json("verify", "model.onnx", *words, "--calib", "calib.npz")["outputs"]
    assert 0.002 < by_file["relative_error"] == pytest.approx(on_the_way["relative_error"], rel=0.2)
    done = truexec("verify", "q.onnx", *words, "--reference", "model.onnx", "--max-error", 1e-4, status=3)
    assert "FAILED" in done.stdout and "Each kernel is right on its own inputs" in done.stdout


def test_a_narrowed_engine_needs_the_very_model_that_it_came_from(truexec):
    path = truexec.save(perceptron())
    truexec("build", path, "-o", "e", "--precision", "fp16")
    truexec("build", path, "-o", "whole")
    assert 1e-5 < truexec.json("verify", "e")["outputs"][0]["relative_error"] < 2e-3
    truexec.save(residual_net())
    truexec.fails("verify", "e", saying=["--reference", "--expected"])
    assert "inputs were generated" in truexec("verify", "whole").stderr
    inputs = {"x": floats(1, 256)}
    expected = truexec.save_arrays(reference(perceptron(), inputs), "y.npz")
    truexec("verify", "e", "--inputs", truexec.save_arrays(inputs), "--expected", expected)
    for path in ("e", truexec.save(perceptron())):
        truexec.fails("verify", path, "--expected", expected, saying=["--expected", "--inputs"], status=2)


@pytest.mark.parametrize(
    ("body", "expected", "fault"),
    [
        ("y = Log(x)", [[-np.inf, 0], [np.log(2), np.log(3)]], None),
        ("y = Log(x)", [[-80, 0], [np.log(2), np.log(3)]], "NaN or infinite"),
        ("y = Div(x, x)", [[np.nan, 1], [1, 1]], "NaN or infinite"),
        ("y = Sub(x, x)", [[0.0, 0], [0, 0]], None),
        ("y = Neg(x)", [[0.0, -1, -2, -3]], "is 2x2, and its reference 1x4"),
        ("y = ArgMax<axis = 1>(x)", [[1], [1]], None),
        ("y = ArgMax<axis = 1>(x)", [[1], [0]], "relative error of 5.000e-1"),
    ],
)
def test_infinities_zeros_shapes_and_integers(truexec, body, expected, fault):
    inputs = {"x": np.float32([[0, 1], [2, 3]])}
    files = [
        "--inputs",
        truexec.save_arrays(inputs),
        "--expected",
        truexec.save_arrays({"y": expected}, "y.npz"),
    ]
    faults = truexec.json("verify", truexec.save(graph(body, inputs)), *files, status=3 if fault else 0)[
        "faults"
    ]
    assert [fault in found for found in faults] == [True] * bool(fault)


@pytest.mark.parametrize(("factor", "fault"), [(0.05, "too small"), (50, "too large")])
def test_a_spoiled_scale_is_traced_to_its_kernel_and_node(truexec, factor, fault):
    body = "[first] a = MatMul(x, w) [second] b = MatMul(a, w) [third] y = MatMul(b, w)"
    inputs = {"x": floats(16, 32)}
    source = graph(body, inputs, w=floats(32, 32) / 6)
    source.graph.output[0].type.CopyFrom(source.graph.input[0].type)
    quantized, _ = quantize(truexec, source, inputs)
    words = ["--precision", "int8", "--inputs", "calib.npz", "--reference", "model.onnx"]
    assert truexec.json("verify", "q.onnx", *words)["culprit"] is None

    (scale,) = [tensor for tensor in quantized.graph.initializer if tensor.name == "b_scale"]
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(factor), scale.name))
    path = truexec.save(quantized, "spoiled.onnx")
    culprit = truexec.json("verify", path, *words, status=3)["culprit"]
    assert {"second", "b_quantized"} <= set(culprit["nodes"]) and fault in culprit["fault"]
    assert not {"first", "third"} & set(culprit["nodes"])
    text = truexec("verify", path, *words, status=3).stdout
    assert f"The first kernel to go wrong is {culprit['kernel']}" in text and "`second`" in text


def test_many_outputs_that_are_alike_are_one_row(truexec):
    names = [f"present.{layer}" for layer in range(12)]
    ports, nodes = ", ".join(f'float[4] "{name}"' for name in names), [f'"{name}" = Neg(x)' for name in names]
    source = truexec.save(model(f"(float[4] x) => ({ports}) {{ {' '.join(nodes)} }}"))
    page = truexec("verify", source).stdout
    assert page.count("present.") == 1 and "(worst of 12)" in page
    assert len(truexec.json("verify", source)["outputs"]) == 12
