"""`truexec quantize`: the file that it writes, where its Q/DQ nodes are, and how close it stays."""

import numpy as np
import onnx
import pytest
from engine_models import floats, model, perceptron
from quantized_models import (
    PADDED,
    activation_scales,
    bench,
    encoder,
    filters,
    precisions,
    pyramid_net,
    quantize,
    residual_net,
)

from driver import error, reference

NETWORKS = {
    "residual": (residual_net, (3, 16, 16)),
    "pyramid": (pyramid_net, (32, 8, 8)),
    "encoder": (encoder, (12, 64)),
}


def samples(*shape, count=8, seed=0):
    return {"x": floats(count, *shape, seed=seed)}


def loss(quantized, source, inputs):
    return error(reference(quantized, inputs), reference(source, inputs))


@pytest.mark.parametrize(("precision", "allowed"), [("int8", 0.04), ("fp8", 0.12)])
@pytest.mark.parametrize("network", NETWORKS)
def test_the_file_is_standard_and_our_engine_agrees_with_onnx_runtime(truexec, network, precision, allowed):
    make, shape = NETWORKS[network]
    quantized, _ = quantize(truexec, make(), samples(*shape), "--precision", precision)
    inputs = samples(*shape, count=3, seed=1)
    assert loss(quantized, make(), inputs) < allowed
    outputs = truexec.run("q.onnx", inputs, "--precision", precision)
    assert error(outputs, reference(quantized, inputs)) < allowed / 2


@pytest.mark.parametrize("network", NETWORKS)
def test_smoothing_keeps_the_meaning_through_skips_pools_and_concatenations(truexec, network):
    make, shape = NETWORKS[network]
    quantized, _ = quantize(truexec, make(), samples(*shape, count=32), "--smoothing", 0.7)
    inputs = samples(*shape, count=3, seed=1)
    assert all(name.endswith("_smoothed") for name in activation_scales(quantized) if name.startswith("x"))
    assert loss(quantized, make(), inputs) < 0.04
    assert error(truexec.run("q.onnx", inputs, "--precision", "int8"), reference(quantized, inputs)) < 0.02


def test_names_metadata_and_free_sizes_survive_a_raised_opset(truexec):
    source = residual_net(opset=11)
    source.metadata_props.add(key="classes", value="cat,dog")
    quantized, done = quantize(truexec, source, samples(3, 16, 16))
    assert quantized.opset_import[0].version == 13 and "5 of 5" in done.stdout
    assert (quantized.graph.input, quantized.graph.output) == (source.graph.input, source.graph.output)
    assert quantized.metadata_props == source.metadata_props
    kept = {(node.name, *node.output) for node in quantized.graph.node}
    assert all((node.name, *node.output) in kept for node in source.graph.node)
    assert loss(quantized, source, samples(3, 24, 10, count=2)) < 0.04


def test_a_residual_net_stores_each_activation_once(truexec):
    quantized, _ = quantize(truexec, residual_net(), samples(3, 16, 16), "--smoothing", "off")
    scales = activation_scales(quantized)
    assert scales.keys() == {"x", "r", "p", "c", "t", "f"} and scales["r"] == scales["p"]
    words = ["--precision", "int8", "--shapes", "x:1x3x16x16", "--dump-plan"]
    plan = truexec("build", "q.onnx", "-o", "e", *words).stdout
    # The one 16-bit tensor is what the average pool reads.
    assert (plan.count("int8, arena"), plan.count("float16, arena")) == (5, 1)
    assert "kernels  7, 100% int8" in plan


@pytest.mark.parametrize(("precision", "dtype"), [("int8", "int8"), ("fp8", "float8_e4m3fn")])
def test_what_only_moves_data_works_on_bytes_and_the_head_stays_float(truexec, precision, dtype):
    quantized, _ = quantize(truexec, pyramid_net(), samples(32, 8, 8), "--precision", precision)
    scales = activation_scales(quantized)
    assert scales.keys() == {"x", "a", "left", "right", "p", "b", "up", "wide", "joined"}
    assert len({scale for name, scale in scales.items() if name != "x"}) == 1
    plan = truexec("build", "q.onnx", "-o", "e", "--precision", precision, "--dump-plan").stdout
    assert plan.count(f"{dtype}, arena") >= plan.count(", arena") - 1
    inputs = samples(32, 8, 8, seed=1)
    scores = [reference(net, inputs)["y"][:, 16:] for net in (quantized, pyramid_net())]
    assert np.abs(scores[0] - scores[1]).mean() < 0.02


def test_concatenated_ranges_that_do_not_match_are_evened_out_or_named(truexec):
    source, inputs = pyramid_net(gain=500), samples(32, 8, 8, seed=1)
    plain, done = quantize(truexec, source, samples(32, 8, 8), "--smoothing", "off")
    assert "`a`" in done.stderr and "is concatenated with `b`" in done.stderr
    smoothed, done = quantize(truexec, source, samples(32, 8, 8))
    assert "concatenated" not in done.stderr
    assert loss(smoothed, source, inputs) < 0.06 and loss(plain, source, inputs) > 0.3


def test_a_transformer_keeps_its_residual_stream_and_merges_its_projections(truexec):
    quantized, _ = quantize(truexec, encoder(outlier=60), samples(12, 64))
    assert {name.removesuffix("_smoothed") for name in activation_scales(quantized)} == {
        "n",
        "mixed",
        "m",
        "a",
    }
    assert [node.input[1] for node in quantized.graph.node if node.output[0] == "y"] == ["m"]
    kernels = bench(truexec, "q.onnx", "--precision", "int8", "--shapes", "x:2x16x64")["plan"]["kernels"]
    assert len(kernels) == 7
    assert {"query", "key", "value"} <= set(kernels[1]["nodes"]) and kernels[1]["precision"] == "int8"


def test_smoothing_is_kept_only_where_it_helps(truexec):
    source, inputs = encoder(outlier=60), samples(12, 64, seed=1)
    smoothed, done = quantize(truexec, source, samples(12, 64))
    assert "layers smoothed: 3;" in done.stdout
    plain, _ = quantize(truexec, source, samples(12, 64), "--smoothing", "off")
    assert loss(smoothed, source, inputs) < 0.04 and loss(plain, source, inputs) > 0.15
    assert "layers smoothed: 0;" in quantize(truexec, encoder(), samples(12, 64))[1].stdout


def test_smoothing_that_only_looks_good_in_the_statistics_is_not_kept(truexec):
    """Pixels and weights that 8 bits hold exactly have no rounding noise, until they are rescaled."""
    random = np.random.default_rng(0)
    pixels, weights = random.integers(-3, 4, (256, 64)), random.integers(-127, 128, (64, 32))
    pixels[:, 0] = random.choice([-127, 127], 256)
    weights[0], weights[1] = random.integers(-2, 3, 32), 127
    text = "(float[batch, 64] x) => (float[batch, 32] y) { y = MatMul(x, w) }"
    source, data = model(text, w=np.float32(weights)), {"x": np.float32(pixels)}
    quantized, done = quantize(truexec, source, data, "--calibrator", "max")
    assert "layers smoothed: 0;" in done.stdout and loss(quantized, source, data) < 1e-6
    jittered = {"x": data["x"] + floats(256, 64) / 3}
    assert "layers smoothed: 1;" in quantize(truexec, source, jittered, "--calibrator", "max")[1].stdout


@pytest.mark.parametrize(("fraction", "corrected"), [(0.6, 0), (0.4, 1)])
def test_a_bias_is_corrected_only_where_that_lowers_the_error(truexec, fraction, corrected):
    """The inputs are rounded down. Weights that are rounded up make up for that already."""
    weights, data = np.full((64, 32), 100 + fraction, np.float32), {"x": 100.4 + floats(256, 64) / 50}
    weights[0], data["x"][:, 0] = 127, 127
    source = model("(float[batch, 64] x) => (float[batch, 32] y) { y = Gemm(x, w) }", w=weights)
    words = ["--calibrator", "max", "--smoothing", "off"]
    quantized, done = quantize(truexec, source, data, *words)
    plain, _ = quantize(truexec, source, data, *words, "--no-bias-correction")
    assert f"biases corrected: {corrected}" in done.stdout
    if corrected:
        assert loss(quantized, source, data) < 0.6 * loss(plain, source, data)
    else:
        assert quantized == plain


@pytest.mark.parametrize(
    ("body", "shape", "weights"),
    [
        ("y = Gemm(x, w)", (64,), floats(64, 48)),
        ("h = MatMul(x, w) y = Add(h, b)", (64,), floats(64, 48)),
        # Most taps lie in the padding, or between the inputs.
        (f"y = Conv<{PADDED}>(x, w, b)", (32, 1, 2), filters(48, 32)),
        ('y = Conv<auto_pad = "SAME_UPPER", group = 2>(x, w)', (32, 2, 1), filters(48, 16)),
        ("y = ConvTranspose<strides = [2, 2]>(x, w)", (32, 3, 3), filters(32, 48, 2)),
        # The convolution reads other means than those of the tensor whose scale it shares.
        ("p = MaxPool<kernel_shape = [6, 6]>(x) y = Conv(p, w)", (32, 6, 6), filters(48, 32, 1)),
        (
            "n = Neg(x) l, r = Split<axis = 1>(x) c = Concat<axis = 1>(r, n) y = Conv(c, w)",
            (32, 2, 2),
            filters(48, 48, 1),
        ),
    ],
)
def test_a_corrected_bias_takes_out_the_mean_error(truexec, body, shape, weights):
    sizes, result = ", ".join(map(str, shape)), ", ".join("?" * (len(shape) + 1))
    source = model(f"(float[batch, {sizes}] x) => (float[{result}] y) {{ {body} }}", w=weights, b=floats(48))
    data = {"x": floats(256, *shape) + 4}

    def mean_error(*words):
        quantized, _ = quantize(truexec, source, data, "--calibrator", "max", "--smoothing", "off", *words)
        errors = reference(quantized, data)["y"] - reference(source, data)["y"]
        return np.linalg.norm(errors.swapaxes(0, 1).reshape(48, -1).mean(1))

    assert mean_error() < 0.2 * mean_error("--no-bias-correction")


@pytest.mark.parametrize(
    ("calibrator", "least", "greatest"),
    [("max", 30, 30), ("percentile:99", 2.5, 2.65), ("percentile", 4, 5), ("entropy", 3, 6), ("mse", 8, 25)],
)
def test_each_calibrator_treats_an_outlier_in_its_own_way(truexec, calibrator, least, greatest):
    data = samples(32, 256, count=32)
    data["x"][5, 5, 5] = -30
    source = model("(float[batch, 32, 256] x) => (float[batch, 32, 16] y) { y = MatMul(x, w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((256, 16), np.float32), "w"))
    quantized, _ = quantize(truexec, source, data, "--calibrator", calibrator, "--smoothing", "off")
    assert least - 1e-4 <= 127 * activation_scales(quantized)["x"] <= greatest + 1e-4


@pytest.mark.parametrize(
    ("body", "shape", "weights"),
    [
        ("t = Transpose(w) y = MatMul(x, t)", (32,), floats(48, 32)),
        ("t = Identity(w) y = Gemm<alpha = 2.0>(x, t)", (32,), floats(32, 48)),
        ("t = Cast<to = 1>(w) y = MatMul(x, t)", (32,), floats(32, 48).astype(np.float16)),
        ("h = MatMul(x, w) y = MatMul(h, w)", (32,), floats(32, 32)),
        ("y = ConvTranspose<strides = [2, 2]>(x, w)", (16, 4, 4), filters(16, 24, 2)),
        (f"y = Conv<group = 2, {PADDED}>(x, w)", (32, 4, 4), filters(48, 16)),
        ("y = Conv(x, w)", (16, 9), floats(24, 16, 3)),
    ],
)
@pytest.mark.parametrize("smoothing", ["off", 0.5])
def test_weights_in_any_layout(truexec, body, shape, weights, smoothing):
    result = ", ".join("?" * (len(shape) + 1))
    sizes = ", ".join(map(str, shape))
    source = model(f"(float[batch, {sizes}] x) => (float[{result}] y) {{ {body} }}", w=weights)
    data = {"x": samples(*shape)["x"] + 1}
    quantized, done = quantize(truexec, source, data, "--smoothing", smoothing)
    assert "100.0% of their weights" in done.stdout and loss(quantized, source, data) < 0.025


def test_a_sample_may_leave_a_layer_without_rows(truexec):
    text = """(float[batch, 32] x) => (float[?, 16] y) {
        [body] h = MatMul(x, w)
        top = ReduceMax<axes = [1], keepdims = 0>(h)
        confident = Greater(top, threshold)
        kept = Compress<axis = 0>(h, confident)
        [refine] y = MatMul(kept, v)
    }"""
    source = model(text, w=floats(32, 32), v=floats(32, 16), threshold=np.float32(1))
    _, done = quantize(truexec, source, {"x": np.vstack([samples(32, count=64)["x"], np.zeros((1, 32))])})
    assert "100.0% of their weights" in done.stdout
    inputs = {"x": floats(3, 32, seed=1) * np.float32([[1], [0], [1]])}
    assert error(truexec.run("q.onnx", inputs, "--precision", "int8"), reference(source, inputs)) < 0.03


def test_a_half_precision_model_keeps_its_types(truexec):
    text = "(float16[batch, 32] x) => (float16[batch, 32] y) { y = MatMul(x, w) }"
    source, data = model(text, w=floats(32, 32).astype(np.float16)), {"x": floats(8, 32).astype(np.float16)}
    quantize(truexec, source, data)
    assert error(truexec.run("q.onnx", data, "--precision", "int8"), reference(source, data)) < 0.02


def test_layers_are_included_and_excluded_by_pattern(truexec):
    def narrow(*words):
        _, done = quantize(truexec, encoder(), samples(12, 64), *words)
        found = precisions(bench(truexec, "q.onnx", "--precision", "int8", "--shapes", "x:1x16x64"))
        return {name for name in ("query", "output", "up", "down") if found[name] == "int8"}, done.stdout

    layers, text = narrow("--exclude", "*p*")
    assert layers == {"query", "down"} and "`output`, `up`: it is excluded" in text
    assert narrow("--include", "up", "--include", "down", "--exclude", "d*")[0] == {"up"}
    words = ["quantize", "model.onnx", "-o", "q.onnx", "--calib", "calib.npz"]
    truexec.fails(*words, "--exclude", "sideways", saying=["is named `sideways`"])
    truexec.fails(*words, "--exclude", "*", saying=["nothing to quantize"])


def test_what_cannot_gain_stays_in_float_with_its_reason(truexec):
    _, done = quantize(truexec, perceptron(), samples(256))
    assert "`second`: it has fewer than 16 inputs or outputs" in done.stdout
    truexec.fails(
        "quantize", "q.onnx", "-o", "again.onnx", "--calib", "calib.npz", saying=["quantized already"]
    )
    words = ["quantize", "model.onnx", "--calib", "calib.npz", "-o"]
    truexec.fails(*words, "calib.npz", saying=["is being read"], status=2)
    truexec.fails(*words, "q.onnx", "--precision", "fp16", saying=["int8 or fp8"], status=2)


def test_minilm_as_another_tool_quantized_it_runs_on_8_bit_kernels(truexec, minilm_quantized):
    ids = np.random.default_rng(0).integers(1000, 4000, (1, 16))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    # Dynamic quantization turns one flipped rounding into an error as large as its own.
    assert error(truexec.run(minilm_quantized, inputs), reference(minilm_quantized, inputs)) < 0.15
    assert (
        bench(truexec, minilm_quantized, "--inputs", "inputs.npz")["precision"]["flops_share"]["int8"] > 0.9
    )
