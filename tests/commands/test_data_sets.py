"""Folders of samples in `verify`, `bench`, `compare` and `sweep`, and the findings about their shapes."""

import numpy as np
import pytest
from engine_models import attention, floats, model, perceptron, sentences
from quantized_models import codes

from driver import DEVICE, reference

BRIEFLY = ["--iterations", 12, "--warm-up", 0]
LENGTHS = [5, 9, 5, 7, 9, 5]
# Each pair of sides has a plan of its own.
IMAGES = "(float[1, h, w] x) => (float[1, h, w] y) { y = Relu(x) }"


def save_folder(truexec, name, samples):
    (truexec.folder / name).mkdir()
    for number, sample in enumerate(samples):
        truexec.save_arrays(sample, f"{name}/{number}.npz")
    return name


@pytest.fixture
def samples(truexec):
    samples = [sentences(1, length) for length in LENGTHS]
    truexec.save(attention())
    save_folder(truexec, "in", samples)
    return samples


@pytest.mark.parametrize("batch", [1, 2])
def test_verify_pairs_files_by_name_and_names_the_worst(truexec, samples, batch):
    expected = [reference(attention(), sample) for sample in samples]
    expected[3]["y"] *= 1.5
    expected[4]["y"] *= 1.1
    words = ["verify", "model.onnx", "--inputs", "in", "--dim", f"batch={batch}"]
    assert truexec.json(*words)["samples"] == 6
    result = truexec.json(*words, "--expected", save_folder(truexec, "out", expected), status=3)
    assert [sample["name"] for sample in result["worst_samples"][:2]] == ["in/3.npz", "in/4.npz"]
    spread = result["outputs"][0]["spread"]
    assert spread["median"] < 1e-4 and spread["max"] == pytest.approx(1 / 3, rel=0.05)
    assert "in/3.npz, the worst of 2" in result["faults"][0]
    (truexec.folder / "out/2.npz").unlink()
    truexec.fails(*words, "--expected", "out", saying=["out has no file that is named like in/2.npz"])


def test_a_stack_is_cut_for_a_fixed_batch(truexec):
    fixed = model("(float[2, 8] x) => (float[2, 8] y) { y = Neg(x) }")
    wrong = -floats(5, 8) * np.float32([1, 1, 1, 1, 2])[:, None]
    files = [
        "--inputs",
        truexec.save_arrays({"x": floats(5, 8)}).name,
        "--expected",
        truexec.save_arrays({"y": wrong}, "y.npz"),
    ]
    result = truexec.json("verify", truexec.save(fixed), *files, status=3)
    assert (result["samples"], [sample["name"] for sample in result["worst_samples"]]) == (
        5,
        ["inputs.npz[4]"],
    )


def test_a_lone_value_near_zero_is_no_large_error(truexec):
    path = truexec.save(model("(float[batch, 1] x) => (float[batch, 1] y) { y = Neg(x) }"))
    values = np.float32([1, -2, 1e-6, 3]).reshape(4, 1, 1)
    inputs = save_folder(truexec, "in", [{"x": x} for x in values])
    truexec(
        "verify",
        path,
        "--inputs",
        inputs,
        "--expected",
        save_folder(truexec, "out", [{"y": 1e-6 - x} for x in values]),
    )


def test_a_sample_that_does_not_fit_is_named(truexec, samples):
    truexec("build", "model.onnx", "-o", "e", "--max-shapes", "ids:1x8")
    truexec.fails("verify", "e", "--inputs", "in", saying=["in/1.npz", "1x1 to 1x8"])
    (truexec.folder / "in/4.npz").write_bytes(b"")
    truexec.fails("bench", "model.onnx", "--inputs", "in", saying=["in/4.npz", "empty"])


@pytest.mark.parametrize("load", [[], ["--streams", 2], ["--rate", 500], ["--profile"]])
def test_bench_replays_each_shape_as_often_as_it_comes(truexec, samples, load):
    report = truexec.json("bench", "model.onnx", "--inputs", "in", *BRIEFLY, *load)
    counts = {shape["shapes"].split(",")[0]: shape["iterations"] for shape in report["mix"]}
    assert counts == {"ids:1x5": 6, "ids:1x9": 4, "ids:1x7": 2}
    assert "recompiled" not in codes(report) and not report.get("compilations")
    assert (report["profile"] is not None) == ("--profile" in load)


def test_prepared_shapes_wait_for_nothing_and_padding_is_counted(truexec, samples):
    def found(*words):
        truexec("build", "model.onnx", "-o", "e", *words)
        return set(codes(truexec.json("bench", "e", "--inputs", "in", *BRIEFLY))) - {"too-few-samples"}

    assert found("--max-shapes", "ids:1x9", "--prepare", "ids:1x5", "--prepare", "ids:1x7") == set()
    assert found("--max-shapes", "ids:1x64", "--pad") == {"padding-waste"}
    assert found("--max-shapes", "ids:1x9", "--prepare", "ids:1x5", "--pad") == set()
    assert found("--inputs", "in") == set()


def test_first_uses_that_compile_are_counted(truexec):
    inputs = save_folder(truexec, "in", [{"x": floats(1, side, side)} for side in LENGTHS])
    report = truexec.json(
        "bench", truexec.save(model(IMAGES)), "--inputs", inputs, *BRIEFLY, "--device", "cpu"
    )
    assert "recompiled" in codes(report) and report["compilations"]["first_uses"] == 2


def test_more_shapes_than_are_kept_compile_again(truexec):
    inputs = save_folder(truexec, "in", [{"x": floats(1, side, side)} for side in range(1, 71)])
    path = truexec.save(model(IMAGES))
    words = ["bench", path, "--inputs", inputs, "--iterations", 70, "--warm-up", 0, "--device", "cpu"]
    assert truexec.json(*words)["compilations"]["while_timed"] > 10
    assert "The commonest of 70 shapes" in truexec(*words).stdout


@pytest.mark.parametrize(("kept", "is_found"), [(4, True), (15, False)])
def test_masked_tokens_are_waste(truexec, kept, is_found):
    inputs = {
        "ids": np.ones((2, 16), np.int64),
        "mask": np.tile(np.arange(16) < kept, (2, 1)).astype(np.int64),
    }
    report = truexec.json(
        "bench", truexec.save(attention()), "--inputs", truexec.save_arrays(inputs), *BRIEFLY
    )
    assert ("padding-waste" in codes(report), report["padding"]["masked_share"]) == (is_found, 1 - kept / 16)


def test_a_host_segment_counts(truexec):
    text = """(float[64, 256] x) => (float[64, 16] y) { [head] h = MatMul(x, w1)
        none = SequenceEmpty()
        [choose] y, all = Loop<body = b (i, c, v, s) => (d, u, t) {
            u = MatMul(v, w2)   t = SequenceInsert(s, u)
            m = ReduceMax<keepdims = 0>(u)   d = Less(m, never) }>("", yes, h, none) }"""
    weights = {"w1": floats(256, 16), "w2": floats(16, 16), "never": np.float32(-1e9), "yes": np.array(True)}
    path = truexec.save(model(text, **weights))
    report = truexec.json("bench", path, "--precision", "fp16", *BRIEFLY)
    (finding,) = [finding for finding in report["findings"] if finding["code"] == "host-segment"]
    assert "choose" in finding["evidence"] and report["profile"] is None
    assert sum(kernel["flops"] for kernel in report["plan"]["kernels"]) == 2 * 64 * 16 * (256 + 16)
    assert report["precision"]["flops_share"] == pytest.approx({"fp16": 16 / 17, "fp32": 1 / 17})
    assert "leaves out 1 of the matmuls" in truexec("inspect", path).stderr
    assert "host-segment" not in codes(truexec.json("bench", truexec.save(perceptron()), *BRIEFLY))


def test_compare_replays_the_same_requests_on_both_sides(truexec, samples):
    words = [
        "model.onnx",
        "model.onnx",
        "--inputs",
        "in",
        "--iterations",
        2,
        "--warm-up",
        0,
        "--device",
        DEVICE,
    ]
    result = truexec.json("compare", *words, status=4)
    assert (result["outputs"]["samples"], result["outputs"]["faults"], result["warnings"]) == (6, [], [])


def test_a_sweep_batches_samples_of_one_shape(truexec, samples):
    sweep = truexec.json("sweep", "model.onnx", "--inputs", "in", "--batch", "1,3", *BRIEFLY)
    shapes = {shape["shapes"].split(",")[0] for shape in sweep["points"][1]["report"]["mix"]}
    assert shapes == {"ids:3x5", "ids:3x7", "ids:3x9"}


def test_tied_dimensions_stay_tied_and_each_length_has_its_best(truexec):
    text = """(float[batch, h, w] x, float[n, ?] bias, float[batch, m] mask) => (float[batch, h, w] y) {
        a = Unsqueeze(bias, one)   b = Add(x, a)   c = ReduceSum<keepdims = 0>(mask)   y = Add(b, c) }"""
    source = model(text, one=np.array([1]))
    source.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "h + 1"
    words = ["--shapes", "x:1x4x4,bias:1x4,mask:1x5", "--dim", "h=w=8,16", "--batch", "1,2", *BRIEFLY]
    sweep = truexec.json("sweep", truexec.save(source), *words, "--latency-limit", 1e4, "--percentile", 99)
    assert [tensor["shape"] for tensor in sweep["points"][-1]["report"]["plan"]["inputs"]] == [
        [2, 16, 16],
        [2, 16],
        [2, 17],
    ]
    assert [sweep["points"][at]["shape"] for at in sweep["best_by_shape"]] == ["h=w=8", "h=w=16"]
    assert all(point["tail_latency_ms"] == point["report"]["latency_ms"]["max"] for point in sweep["points"])
