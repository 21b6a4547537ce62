"""Where scales come from: samples in any form, TensorRT's cache, or thin air when that is asked for."""

import struct

import numpy as np
import pytest
from engine_models import floats, model, perceptron
from quantized_models import activation_scales, bench, codes, filters, precisions, quantize, residual_net

from driver import error, reference


def convolution(shape="1, 3, 8, 8"):
    return model(f"(float[{shape}] x) => (float[?, 16, ?, ?] y) {{ y = Conv(x, w) }}", w=filters(16, 3))


def refused(truexec, source, calib, *phrases):
    calib = truexec.save_arrays(calib) if isinstance(calib, dict) else calib
    truexec.fails("quantize", truexec.save(source), "-o", "q.onnx", "--calib", calib, saying=phrases)
    assert not (truexec.folder / "q.onnx").exists()


def test_missing_or_spoiled_data_is_refused_with_the_reason(truexec):
    truexec.fails("quantize", truexec.save(convolution()), "-o", "q.onnx", saying=["--calib DATA"])
    refused(truexec, convolution(), "nowhere.cache", "nowhere.cache does not exist")
    (truexec.folder / "empty").mkdir()
    refused(truexec, convolution(), "empty", "holds no samples")
    (truexec.folder / "empty.cache").touch()
    refused(truexec, convolution(), "empty.cache", "the file is empty")
    refused(truexec, convolution(), {"x": floats(0, 3, 8, 8)}, "holds no samples")
    data = floats(10, 3, 8, 8)
    data[7, 1, 2, 3] = np.nan
    refused(truexec, convolution(), {"x": data}, "sample 7 of `x` holds NaN")


def test_an_activation_that_is_not_finite_is_named(truexec):
    text = "(float[batch, 16] x) => (float[batch, 16] y) { root = Sqrt(x) y = MatMul(root, w) }"
    refused(truexec, model(text, w=floats(16, 16)), {"x": floats(2, 16)}, "`root` in inference 0", "NaN")


def test_all_zeros_warn_and_give_no_zero_scale(truexec):
    quantized, done = quantize(truexec, convolution(), {"x": np.zeros((4, 3, 8, 8), np.float32)})
    assert "all zeros" in done.stderr and activation_scales(quantized)["x"] == pytest.approx(1 / 127)


def test_data_of_the_wrong_shape_gets_the_likely_cause(truexec):
    pixels = {"x": np.zeros((10, 8, 8, 3), np.uint8)}
    refused(truexec, convolution(), pixels, "uint8 10x8x8x3", "Nx3x8x8", "NHWC", "preprocessing")
    text = "(float[batch, 16] a, float[batch, 16] b) => (y) { s = Add(a, b) y = MatMul(s, w) }"
    pair = model(text, w=floats(16, 16))
    refused(truexec, pair, {"a": floats(10, 16), "b": floats(9, 16)}, "10 for `a`, 9 for `b`")
    refused(truexec, pair, {"a": floats(10, 16)}, "no array for the input `b`")


def test_every_form_of_the_same_samples_gives_the_same_model(truexec):
    data = floats(10, 3, 8, 8)
    wanted, done = quantize(truexec, convolution(), {"x": data})
    assert f"10 samples, with `x` from {data.min()!s} to {data.max()!s}" in done.stdout
    for folder in ("batched", "bare", "raw"):
        (truexec.folder / folder).mkdir()
    for number, sample in enumerate(data):
        np.save(truexec.folder / f"batched/{number}.npy", sample[None])
        np.savez(truexec.folder / f"bare/{number}.npz", sample.astype(np.float64))
        sample.tofile(truexec.folder / f"raw/{number}.bin")
    data.tofile(truexec.folder / "all.bin")
    for form in ("batched", "bare", "raw", "all.bin", {"x": data[:, None]}):
        assert quantize(truexec, convolution(), form)[0] == wanted, form


def test_samples_may_differ_in_size(truexec):
    (truexec.folder / "images").mkdir()
    images = [floats(3, size, size + 1) * size for size in (5, 9, 7, 4, 5)]
    for number, image in enumerate(images):
        np.save(truexec.folder / f"images/{number}.npy", image)
    words = ["--calibrator", "max", "--smoothing", "off"]
    quantized, _ = quantize(truexec, convolution("batch, 3, height, width"), "images", *words)
    assert 127 * activation_scales(quantized)["x"] == pytest.approx(max(abs(x).max() for x in images))


def test_the_last_samples_of_a_fixed_batch_are_used_and_accounted_for(truexec):
    data = floats(10, 3, 8, 8)
    data[9, 0, 0, 0] = 50
    words = ["--calibrator", "max", "--smoothing", "off"]
    quantized, done = quantize(truexec, convolution("4, 3, 8, 8"), {"x": data}, *words)
    assert "the last 2 of the samples were repeated" in done.stderr and "10 samples" in done.stdout
    assert 127 * activation_scales(quantized)["x"] == pytest.approx(50)


def test_a_written_cache_gives_the_same_scales_again(truexec):
    words = ["--calibrator", "entropy", "--smoothing", "off", "--save-cache", "scales.cache"]
    measured, _ = quantize(truexec, residual_net(), {"x": floats(8, 3, 16, 16)}, *words)
    header, *lines = (truexec.folder / "scales.cache").read_text().splitlines()
    entries = dict(line.split(": ") for line in lines)
    scales = {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in entries.items()}
    assert header.startswith("TRT-") and scales == activation_scales(measured)
    cached, _ = quantize(truexec, residual_net(), "scales.cache", "--shapes", "x:1x3x16x16")
    assert activation_scales(cached) == pytest.approx(scales)

    (truexec.folder / "part.cache").write_text(f"{header}\nx: {entries['x']}\n")
    _, done = quantize(truexec, residual_net(), "part.cache", "--shapes", "x:1x3x16x16")
    assert "1 of 5" in done.stdout and "the calibration cache has no scale for its input" in done.stdout


@pytest.mark.parametrize("bits", ["7f800000", "7c010203", "7fc00000"])
def test_a_scale_that_is_infinite_matters_only_where_it_is_used(truexec, bits):
    cache = truexec.folder / "cache"
    cache.write_text(f"TRT-8601-EntropyCalibration2\nx: 3d010204\na: 3d010204\nh: {bits}\nmask: {bits}\n")
    assert "2 of 2" in quantize(truexec, perceptron(), "cache", "--include", "*")[1].stdout
    cache.write_text(f"TRT-8601-EntropyCalibration2\nx: {bits}\na: 3d010204\n")
    words = ["quantize", truexec.save(perceptron()), "-o", "q.onnx", "--calib", "cache"]
    truexec.fails(*words, saying=["gives `x` the scale", "--exclude first"])
    truexec(*words, "--include", "second")


@pytest.mark.parametrize("name", ["two\nlines", "back\rwards", " spaced: out"])
def test_a_cache_holds_any_name(truexec, name):
    source = perceptron()
    source.graph.node[1].output[0] = source.graph.node[2].input[0] = name
    words = ["--include", "*", "--smoothing", "off"]
    measured, _ = quantize(truexec, source, {"x": floats(8, 256)}, *words, "--save-cache", "cache")
    cached, done = quantize(truexec, source, "cache", "--include", "*")
    assert "2 of 2" in done.stdout and activation_scales(cached) == pytest.approx(activation_scales(measured))


def test_made_up_scales_mark_the_model_the_engine_and_the_report(truexec):
    done = truexec("quantize", truexec.save(perceptron()), "-o", "q.onnx", "--synthetic-scales")
    assert "timing only" in done.stdout and "timing only" in truexec("inspect", "q.onnx").stderr
    built = truexec("build", "q.onnx", "-o", "e", "--precision", "int8")
    assert "timing only" in built.stderr and "timing only" in truexec("inspect", "e").stdout
    report = bench(truexec, "e")
    assert report["precision"]["synthetic_scales"] and "int8-without-qdq" in codes(report)
    words = ["--precision", "int8", "--batch", 1, "--iterations", 1, "--warm-up", 0]
    assert "timing only" in truexec("sweep", "q.onnx", *words).stdout


@pytest.mark.parametrize("command", ["build -o e", "bench", "run --inputs inputs.npz", "sweep", "verify"])
def test_8_bits_without_scales_is_an_error_that_shows_the_command(truexec, command):
    saying = ["no Q/DQ nodes", "truexec quantize MODEL", "--precision int8 --calib DATA"]
    truexec.save_arrays({"x": floats(1, 256)})
    truexec.fails(*command.split(), truexec.save(perceptron()), "--precision", "int8", saying=saying)


def test_commands_quantize_on_the_way_and_take_free_sizes_from_the_samples(truexec):
    path, inputs = truexec.save(residual_net()), {"x": floats(2, 3, 16, 12, seed=1)}
    calib = ["--calib", truexec.save_arrays({"x": floats(8, 3, 16, 12)}, "calib.npz")]
    done = truexec("build", path, "-o", "e", "--precision", "int8", "--dim", "batch=2", *calib)
    assert "x:2x3x16x12" in done.stdout and "100% int8" in done.stdout
    assert error(truexec.run("e", inputs), reference(residual_net(), inputs)) < 0.04
    assert set(precisions(bench(truexec, path, "--precision", "fp8", *calib)).values()) == {"fp8"}
    truexec.fails("bench", "e", *calib, saying=["give its ONNX file"], status=2)

    words = ["--batch", "1,2", "--precision", "fp16,int8", "--iterations", 1, "--warm-up", 0]
    points = truexec.json("sweep", path, *words, *calib)["points"]
    shares = [point["report"]["precision"]["flops_share"] for point in points]
    assert shares == [{"fp16": 1}] * 2 + [{"int8": 1}] * 2
