"""Gates on answers: top-1, labels and detections, in `verify`, `compare` and the search for a precision."""

import numpy as np
import onnx
import pytest
from engine_models import floats, model, perceptron
from graphs import graph
from quantized_models import codes

from driver import DEVICE, error, reference

BRIEFLY = ["--iterations", 2, "--warm-up", 0, "--device", DEVICE]


def classifier(bias=(0, 0, 0)):
    return model("(float[batch, 3] x) => (float[batch, 3] y) { y = Add(x, b) }", b=np.float32(bias))


@pytest.fixture(params=["file", "folder"])
def near_ties(request, truexec):
    """Twelve samples of class 0. In the first three, class 1 is just behind."""
    x = np.float32([[5, 4.99 if number < 3 else 1, -5] for number in range(12)])
    truexec.save(classifier(), "base.onnx")
    truexec.save(classifier((0, 0.02, 0)), "new.onnx")
    if request.param == "file":
        return truexec.save_arrays({"x": x})
    (truexec.folder / "in").mkdir()
    for number, sample in enumerate(x):
        np.save(truexec.folder / f"in/{number}.npy", sample)
    return "in"


def test_top1_is_gated_and_a_poor_pass_says_so(truexec, near_ties):
    words = ["verify", "new.onnx", "--reference", "base.onnx", "--inputs", near_ties, "--max-error", 0.1]
    said = truexec(*words).stdout
    assert "PASSED" in said and "WARNING: `y` has a top-1 agreement of only 75%" in said
    assert truexec.json(*words, "--min-top1", 0.75)["warnings"] == []
    result = truexec.json(*words, "--min-top1", "76%", status=3)
    assert result["outputs"][0]["top1_agreement"] == 0.75 and "76% is required" in result["faults"][0]
    truexec.fails(*words, "--min-top1", 99, saying=["from 0 to 1"], status=2)


def test_accuracy_may_fall_only_so_far(truexec, near_ties):
    words = ["verify", "new.onnx", "--reference", "base.onnx", "--inputs", near_ties, "--max-error", 0.1]
    words += ["--labels", "labels.npy", "--max-drop"]
    np.save(truexec.folder / "labels.npy", [0, 0, 1] + [0] * 9)
    accuracy = truexec.json(*words, 0.09)["accuracy"]
    assert accuracy == pytest.approx({"reference": 11 / 12, "model": 10 / 12, "drop": 1 / 12})
    assert "falls from 91.67% to 83.33%" in truexec(*words, 0.08, status=3).stdout
    for labels, cause in [
        ([0] * 11, "11"),
        ([0] * 13, "13"),
        ([3] * 12, "3 classes"),
        ([-1] * 12, "-1"),
        (np.eye(12), "12x12"),
    ]:
        np.save(truexec.folder / "labels.npy", labels)
        truexec.fails(*words, 0.5, saying=["label", cause])


def test_a_gate_that_cannot_apply_is_an_error(truexec):
    path = truexec.save(model("(float[4, 1] x) => (float[4, 1] y) { y = Relu(x) }"))
    truexec.fails("verify", path, "--min-top1", 0.9, saying=["no top-1"])


BOXES = np.float32([[0, 0, 10, 10], [20, 20, 40, 40], [5, 30, 15, 50]])
SCORES, CLASSES = np.float32([0.9, 0.89, 0.6]), np.array([1, 2, 1])
LAYOUTS = {
    "lists": lambda b, s, c: {"boxes": b, "labels": c, "scores": s},
    "packed": lambda b, s, c: {"dets": np.column_stack([b, s, c]).astype(np.float32)[None]},
    "mmdeploy": lambda b, s, c: {"dets": np.column_stack([b, s])[None], "labels": c[None]},
    "yolov7": lambda b, s, c: {"dets": np.column_stack([0 * s, b, c, s]).astype(np.float32)},
    "plugin": lambda b, s, c: {
        "count": np.int32([[len(s)]]),
        "boxes": np.resize(b, (1, 5, 4)),
        "scores": np.resize(s, (1, 5)),
        "classes": np.resize(c, (1, 5)).astype(np.float32),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_detections_are_matched_as_sets(truexec, layout):
    ours = layout(BOXES, SCORES, CLASSES)
    inputs = {f"{name}_in": array for name, array in ours.items()}
    echo = graph(" ".join(f"{name} = Identity({name}_in)" for name in ours), inputs, ", ".join(ours))
    words = ["verify", truexec.save(echo), "--inputs", truexec.save_arrays(inputs), "--max-error", 0.05]

    def counts(*parts, status):
        result = truexec.json(
            *words, "--expected", truexec.save_arrays(layout(*parts), "y.npz"), status=status
        )
        return [result["outputs"][0]["detections"][key] for key in ("matched", "missed", "extra")]

    swapped = [1, 0, 2]
    assert counts(BOXES[swapped] + 0.1, SCORES[swapped], CLASSES[swapped], status=0) == [3, 0, 0]
    assert counts(BOXES * np.float32(1.08), SCORES, CLASSES, status=3) == [3, 0, 0]
    assert counts(BOXES, SCORES / 2, CLASSES, status=3) == [3, 0, 0]
    assert counts(BOXES, SCORES, np.array([1, 2, 2]), status=3) == [2, 1, 1]
    assert counts(BOXES[:2], SCORES[:2], CLASSES[:2], status=3) == [2, 0, 1]
    doubtful = np.vstack([BOXES, BOXES[:1] + 70]), np.float32([*SCORES, 0.05]), np.append(CLASSES, 3)
    assert counts(*doubtful, status=0) == [3, 1, 0]


@pytest.mark.parametrize(
    "rows", [np.eye(6)[[0, 5]], [[0.1, 0.1, 0.2, 0.2, 0.4, 0], [0, 0, 0.3, 0.6, 0.1, 0]]]
)
def test_six_probabilities_are_no_detection(truexec, rows):
    inputs = {"x": np.float32(rows)}
    files = [
        "--inputs",
        truexec.save_arrays(inputs),
        "--expected",
        truexec.save_arrays({"y": rows[::-1]}, "y.npz"),
    ]
    result = truexec.json("verify", truexec.save(graph("y = Identity(x)", inputs)), *files, status=3)
    assert result["outputs"][0]["top1_agreement"] == 0


def test_compare_sees_that_the_outputs_differ(truexec):
    base, opposite = truexec.save(perceptron()), perceptron()
    opposite.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(-floats(512, 10) / 16, "w2"))
    opposite.graph.node[0].input[0] = opposite.graph.input[0].name = "input"
    new = truexec.save(opposite, "new.onnx")
    result = truexec.json("compare", base, new, *BRIEFLY, status=4)
    assert "outputs-differ" in codes(result) and result["outputs"]["top1_agreement"] == 0
    assert (
        "The outputs differ" in truexec("compare", base, new, *BRIEFLY, "--max-error", 0.1, status=3).stdout
    )
    healthy = truexec.json(
        "compare", base, base, *BRIEFLY, "--new-precision", "fp16", "--max-error", 0.1, status=4
    )
    assert "outputs-differ" not in codes(healthy) and healthy["outputs"]["relative_error"] > 0

    other = truexec.save(classifier(), "other.onnx")
    assert (
        "outputs were not compared"
        in truexec.json("compare", base, other, *BRIEFLY, status=4)["warnings"][-1]
    )
    truexec.fails("compare", base, other, *BRIEFLY, "--max-error", 0.1, saying=["cannot compare the outputs"])


def test_compare_sees_other_answers_within_the_error(truexec, near_ties):
    words = ["compare", "base.onnx", "new.onnx", "--inputs", near_ties, *BRIEFLY, "--max-error", 0.1]
    assert "outputs-differ" in codes(truexec.json(*words, status=4))
    truexec(*words, "--min-top1", 0.9, status=3)


def test_the_first_inner_tensor_that_differs_is_named(truexec):
    inputs, exposed = {"x": floats(4, 256)}, perceptron()
    exposed.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in ("a", "h"))
    expected = reference(exposed, inputs)
    words = [
        "verify",
        truexec.save(perceptron()),
        "--inputs",
        truexec.save_arrays(inputs),
        "--expected",
        "y.npz",
    ]
    truexec.save_arrays(expected, "y.npz")
    assert truexec.json(*words)["first_difference"] is None
    truexec.save_arrays(expected | {"a": expected["h"], "y": -expected["y"]}, "y.npz")
    found = truexec.json(*words, status=3)["first_difference"]
    assert (found["tensor"], found["operator"], found["after"]) == ("a", "Relu", "h")
    for precision in ("fp32", "fp16"):
        said = truexec(*words, "--precision", precision, status=3).stdout
        assert "fails in FP32 too" in said and "more bits" not in said
    assert "more bits" in truexec(*words[:4], "--precision", "bf16", "--max-error", 1e-5, status=3).stdout


def with_outlier():
    """The second matmul reads one huge channel, so that 8 bits lose all the others."""
    text = """(float[batch, 32] x) => (float[batch, 16] y) {
        [first] h = MatMul(x, w1)   a = Add(h, spike)   [second] y = MatMul(a, w2) }"""
    spike = np.float32(np.arange(32) == 0)
    return model(text, w1=floats(32, 32) / 6, spike=1e4 * spike, w2=floats(32, 16) * (1 - spike)[:, None])


@pytest.mark.parametrize(
    "gate", [["--max-error", 0.02], ["--min-top1", 0.9], ["--labels", "labels.npy", "--max-drop", 0.1]]
)
def test_the_best_mix_is_saved_as_onnx(truexec, gate):
    samples, path = {"x": floats(80, 32)}, truexec.save(with_outlier())
    np.save(truexec.folder / "labels.npy", reference(with_outlier(), samples)["y"].argmax(1))
    words = [
        "quantize",
        path,
        "-o",
        "q.onnx",
        "--precision",
        "best",
        "--calib",
        truexec.save_arrays(samples),
        "--smoothing",
        "off",
    ]
    assert "`second`: the most sensitive" in truexec(*words, *gate, "--calibrator", "max").stdout
    fresh = {"x": floats(40, 32, seed=1)}
    assert 0 < error(reference(truexec.folder / "q.onnx", fresh), reference(path, fresh)) < 0.02


def test_gates_that_no_mix_meets_write_nothing(truexec):
    words = [
        truexec.save(with_outlier()),
        "-o",
        "out",
        "--precision",
        "best",
        "--calib",
        truexec.save_arrays({"x": floats(16, 32)}),
    ]
    truexec.fails("quantize", *words, "--max-error", 1e-5, saying=["no mix"], status=3)
    assert not (truexec.folder / "out").exists()
    assert "top-1 agreement 100.0%" in truexec("build", *words, "--min-top1", 1).stdout


def test_the_rounding_of_4_bit_weights_is_allowed_for_if_one_side_lacks_it(truexec):
    source = truexec.save(graph("y = MatMul(x, w)", {"x": floats(1, 512)}, w=floats(512, 512)))
    truexec("quantize", source, "-o", "int4.onnx", "--precision", "int4")
    result = truexec.json("compare", source, "int4.onnx", *BRIEFLY, status=4)
    assert 0.01 < result["outputs"]["relative_error"] < result["outputs"]["max_error"] == 0.5
    alike = truexec.json("compare", "int4.onnx", "int4.onnx", *BRIEFLY, status=4)
    assert alike["outputs"]["max_error"] == 0.001
    verdicts = [truexec.json("verify", "int4.onnx", "--reference", right) for right in (source, "int4.onnx")]
    assert [verdict["max_error"] for verdict in verdicts] == [0.5, 0.001]
