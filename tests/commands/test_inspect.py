"""`truexec inspect` and `truexec extract`."""

import numpy as np
import onnx
from engine_models import attention, floats, model, perceptron
from graphs import ints

from driver import reference

VENDOR = """(float[batch, 4] x) => (float[batch, 4] y) {
    a = Relu(x)
    [one] b = acme.Warp(a)
    [two] c = Unheard(b)
    [three] y = acme.Weave(c, a)
    unused = acme.Idle(x)
}"""


def test_a_model_is_described(truexec):
    path = truexec.save(perceptron())
    described = truexec.json("inspect", path, "--dim", "batch=8")["model"]
    assert described["inputs"] == [
        {"name": "x", "dtype": "float32", "declared": ["batch", "256"], "shape": [8, 256]}
    ]
    assert (described["parameters"], described["flops"]) == (512 * 266, 2 * 8 * 512 * 266)
    assert [(use["name"], use["count"]) for use in described["operators"]] == [("MatMul", 2), ("Relu", 1)]
    shown = truexec("inspect", path, "--nodes")
    assert "float32 batch x 10 = 1x10" in shown.stdout and "h: float32 1x512" in shown.stdout
    assert "taken to be 1" in shown.stderr


def test_open_sizes_are_not_invented(truexec):
    path = truexec.save(attention())
    assert truexec.json("inspect", path)["model"]["flops"] is None
    assert "--dim length=N" in truexec("inspect", path).stderr
    truexec.fails("inspect", path, "--shapes", "input:1x4", saying=["`ids`, `mask`"])


def test_minilm_has_fp16_hazards_and_its_quantized_twin_has_coverage(truexec, minilm, minilm_quantized):
    plain, quantized = (
        truexec.json("inspect", path, "--shapes", "input_ids:1x16")["model"]
        for path in (minilm, minilm_quantized)
    )
    counts = {hazard["kind"]: len(hazard["nodes"]) for hazard in plain["fp16_hazards"]}
    assert counts == {"huge-constant": 1, "tiny-constant": 13, "sum-of-squares": 13}
    assert quantized["flops"] == plain["flops"] and 0.98 < quantized["quantization"]["flops_share"] < 1


def test_coverage_names_what_is_left_in_float(truexec):
    text = """(float[4, 8] x) => (y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w8, s, z)
        h = MatMul(d, v) [second] y = MatMul(h, w) }"""
    path = truexec.save(
        model(text, s=np.float32(1), z=np.int8(0), w8=np.ones((8, 8), np.int8), w=floats(8, 8))
    )
    coverage = {"quantize_nodes": 1, "dequantize_nodes": 2, "flops_share": 0.5, "float_nodes": ["second"]}
    assert truexec.json("inspect", path)["model"]["quantization"] == coverage


def test_every_unknown_operator_is_listed_and_the_suggested_cut_builds(truexec):
    path = truexec.save(model(VENDOR))
    described = truexec.json("inspect", path)["model"]
    assert [blocker["operator"] for blocker in described["blockers"]] == [
        "acme.Warp",
        "Unheard",
        "acme.Weave",
    ]
    truexec.fails("build", path, "-o", "e", saying=["acme.Warp", "Unheard", "acme.Weave", "--to 'a'"])
    truexec("extract", path, "-o", "part.onnx", "--to", ",".join(described["cut_at"]))
    assert np.array_equal(truexec.run("part.onnx", {"x": floats(3, 4)})["a"], floats(3, 4).clip(0))


def test_independent_faults_are_found_at_once(truexec):
    text = (
        "(float[2, 3] x) => (a, b, c) { a = Relu<slope = 1>(x) b = Reshape(x, t) c = Softmax<axis = 1.5>(x) }"
    )
    reasons = [
        blocker["reason"]
        for blocker in truexec.json("inspect", truexec.save(model(text, t=ints(4))))["model"]["blockers"]
    ]
    assert reasons == [
        "the attribute `slope` is not supported",
        "cannot reshape 2x3 to [4]",
        "the attribute `axis` must be an integer",
    ]


def test_a_batch_that_is_free_in_name_only_is_noticed(truexec):
    path = truexec.save(model("(float[N, 2, 3] x) => (y) { [flat] y = Reshape(x, t) }", t=ints(1, 6)))
    assert "declared free, but at 2 the model fails in node `flat`" in truexec("inspect", path).stderr


def test_an_engine_shows_its_origin_and_plan(truexec):
    truexec("build", truexec.save(perceptron()), "-o", "e", "--precision", "fp16", "--pin", "second=fp32")
    described = truexec.json("inspect", "e")
    assert described["engine"]["source"].endswith("model.onnx") and described["model"]["blockers"] == []
    shown = truexec("inspect", "e", "--nodes").stdout
    assert "second=fp32" in shown and "96% fp16" in shown and "first, Relu:a" in shown


def test_names_cannot_steer_the_terminal(truexec):
    hostile = perceptron()
    onnx.helper.set_model_props(hostile, {"\x1b[2J": "line\nbreak"})
    shown = truexec("inspect", truexec.save(hostile)).stdout
    assert "\x1b" not in shown and "line\\nbreak" in shown


def test_parts_compose_to_the_whole_and_keep_free_sizes(truexec):
    path, inputs = (
        truexec.save(attention()),
        {"ids": ints([1, 2, 3], [4, 5, 6]), "mask": ints([1, 1, 0], [1, 1, 1])},
    )
    truexec("extract", path, "-o", "head.onnx", "--to", "x,products", "--dim", "length=7")
    truexec("extract", path, "-o", "rest.onnx", "--from", "x,products", "--dim", "length=7")
    for part in ("head.onnx", "rest.onnx"):
        onnx.checker.check_model(truexec.folder / part, full_check=True)
    declared = {
        port["name"]: port["declared"] for port in truexec.json("inspect", "rest.onnx")["model"]["inputs"]
    }
    assert declared == {
        "x": ["batch", "length", "32"],
        "products": ["batch", "length", "length"],
        "mask": ["batch", "length"],
    }
    middle = reference(truexec.folder / "head.onnx", {"ids": inputs["ids"]}) | {"mask": inputs["mask"]}
    assert np.array_equal(reference(truexec.folder / "rest.onnx", middle)["y"], reference(path, inputs)["y"])


def test_a_wrong_cut_says_what_would_be_right(truexec):
    words = ("extract", truexec.save(perceptron()), "-o", "part.onnx")
    truexec.fails(*words, "--to", "first", saying=["is a node", "`h`"])
    truexec.fails(*words, "--to", "W", saying=["no tensor `W`", "`w1`"])
    truexec.fails(*words, "--from", "a", "--to", "h", saying=["depends on `a`"])
    truexec.fails(*words, saying=["--to"], status=2)
