"""The ways in which narrow precisions go wrong in the field, and the search for the best one."""

import re

import numpy as np
import pytest
from engine_models import floats, model
from graphs import graph, reals
from quantized_models import PADDED, bench, codes, encoder, filters, precisions, quantize

from driver import error, reference


def test_what_has_no_scales_runs_in_fp16_and_is_named(truexec):
    text = """(float[512, 1024] x) => (float[512, 1024] y) {
        [first] h = MatMul(x, w1) a = Relu(h) [second] y = MatMul(a, w2)
    }"""
    source = model(text, w1=floats(1024, 1024) / 32, w2=floats(1024, 1024, seed=1) / 32)
    quantize(truexec, source, {"x": floats(512, 1024)}, "--include", "first")
    report = bench(truexec, "q.onnx", "--precision", "int8")
    assert report["precision"]["flops_share"] == {"int8": 0.5, "fp16": 0.5}
    evidence = report["findings"][codes(report).index("precision-fallback")]["evidence"]
    assert "no Q/DQ on its inputs" in evidence and "second" in evidence


@pytest.mark.parametrize(("channels", "residual"), [(64, False), (8, False), (64, True)])
def test_nothing_converts_between_quantized_blocks(truexec, channels, residual):
    def block(i):
        end = f"Add(a{i}, x{i})" if residual else f"Identity(a{i})"
        return f"c{i} = Conv<{PADDED}>(x{i}, w{i}) a{i} = LeakyRelu(c{i}) x{i + 1} = {end}"

    shape, weights = (
        f"float[1, {channels}, 14, 14]",
        {f"w{i}": filters(channels, channels, seed=i) for i in range(4)},
    )
    source = model(f"({shape} x0) => ({shape} x4) {{ {' '.join(map(block, range(4)))} }}", **weights)
    quantize(truexec, source, {"x0": floats(2, channels, 14, 14)})
    kernels = bench(truexec, "q.onnx", "--precision", "int8")["plan"]["kernels"]
    assert [kernel["precision"] for kernel in kernels if kernel["flops"]] == ["int8"] * 4
    # The input is quantized once: by a kernel of its own, or by a stem as it loads its few channels.
    assert len(kernels) == (5 if channels == 64 else 4)


def test_another_tools_asymmetric_convolution_is_right_and_called_emulated(truexec):
    body = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(w8, ws)
              b = DequantizeLinear(b32, bs) [conv] y = Conv(d, w, b)"""
    numbers = {"s": np.float32(0.5), "z": np.uint8(10), "ws": np.float32(0.25), "bs": np.float32(0.125)}
    inputs = {"x": reals(-100, -1, 0.25, 0.75, 1.25, 200).reshape(1, 1, 2, 3)}
    weights = {"w8": np.full((300, 1, 1, 1), 4, np.int8), "b32": np.full(300, 8, np.int32)}
    path = truexec.save(graph(body, inputs, **numbers, **weights))
    assert (truexec.run(path, inputs, "--precision", "int8")["y"][0, 0] - 1).ravel().tolist() == [
        -5,
        -1,
        0,
        1,
        1,
        122.5,
    ]
    report = bench(truexec, path, "--precision", "int8")
    assert "precision-fallback" in codes(report) and "int8-without-qdq" not in codes(report)
    assert any(
        "conv" in kernel["nodes"] and "emulated" in kernel["wider_because"]
        for kernel in report["plan"]["kernels"]
        if kernel["flops"]
    )


def test_a_spelled_out_norm_keeps_its_statistics_in_fp32(truexec):
    body = """h = MatMul(x, eye) m = ReduceMean<axes = [1]>(h) c = Sub(h, m) p = Pow(c, two)
              v = ReduceMean<axes = [1]>(p) e = Add(v, tiny) s = Sqrt(e) y = Div(c, s)"""
    inputs = {"x": np.float32([[300, -300, 300, -300], [5, 5, 5, 5]])}
    numbers = {"eye": np.eye(4, dtype=np.float32), "two": np.float32(2), "tiny": np.float32(1e-12)}
    outputs = truexec.run(
        truexec.save(graph(body, inputs, opset=11, **numbers)), inputs, "--precision", "fp16"
    )
    np.testing.assert_allclose(outputs["y"], [[1, -1, 1, -1], [0, 0, 0, 0]], atol=1e-3)


def test_a_huge_mask_survives_fp16(truexec):
    body = "h = MatMul(s, eye) off = Sub(one, m) bias = Mul(off, huge) t = Add(h, bias) y = Softmax(t)"
    inputs = {"s": np.float32([[1, 2, 3], [-20, -20, -20]]), "m": np.float32([[1, 1, 0], [0, 0, 0]])}
    numbers = {"eye": np.eye(3, dtype=np.float32), "one": np.float32(1), "huge": np.float32(-3.4028e38)}
    path = truexec.save(graph(body, inputs, **numbers))
    outputs = truexec.run(path, inputs, "--precision", "fp16")
    np.testing.assert_allclose(outputs["y"], [[0.26894, 0.73106, 0], [1 / 3] * 3], atol=1e-3)
    assert "beyond FP16's range" in truexec("inspect", path).stdout


def overflowing():
    body = """[feed_forward] h = MatMul(x, w) p = Mul(h, h) v = ReduceMean<axes = [1]>(p) s = Sqrt(v)
              y = Div(h, s)"""
    inputs = {"x": np.full((1, 8), 100, np.float32)}
    return graph(body, inputs, w=np.float32([[100, -100]] * 8)), inputs


def test_a_tensor_that_would_overflow_is_pinned_and_named(truexec):
    source, inputs = overflowing()
    path, data = truexec.save(source), truexec.save_arrays(inputs)
    for option in ("--calib", "--inputs"):
        done = truexec("build", path, "-o", "e", "--precision", "fp16", option, data)
        assert "`feed_forward` reaches about 80000" in done.stderr and "pinned to tf32" in done.stderr
        np.testing.assert_allclose(truexec.run("e", inputs)["y"], [[1, -1]], atol=1e-3)

    truexec("build", path, "-o", "blind", "--precision", "fp16")
    result = truexec.json("verify", "blind", "--inputs", data, status=3)
    assert result["culprit"]["nodes"] == ["feed_forward"] and "float16" in result["culprit"]["fault"]


def test_a_matmul_behind_a_norm_stays_narrow_when_the_norms_input_overflows(truexec):
    body = "[huge] h = MatMul(x, v) n = LayerNormalization(h, gain) [behind] y = MatMul(n, w)"
    inputs = {"x": 300 * floats(4, 128)}
    source = graph(body, inputs, v=100 * floats(128, 128), w=floats(128, 128), gain=floats(128))
    truexec(
        "build",
        truexec.save(source),
        "-o",
        "e",
        "--precision",
        "fp16",
        "--calib",
        truexec.save_arrays(inputs),
    )
    kernels = truexec.json("bench", "e", "--iterations", 1)["plan"]["kernels"]
    assert [kernel["precision"] for kernel in kernels if "behind" in kernel["nodes"]] == ["fp16"]
    assert error(truexec.run("e", inputs), reference(source, inputs)) < 2e-3


def test_an_overflow_that_leaves_no_trace_is_found_and_its_readers_are_pinned(truexec):
    body = "[up] h = MatMul(x, w) [down] d = MatMul(h, small) t = Tanh(d) [last] y = MatMul(t, eye)"
    inputs, eye = {"x": np.full((1, 8), 100, np.float32)}, np.eye(8, dtype=np.float32)
    small = np.full((8, 8), 2**-20, np.float32)
    source = graph(body, inputs, w=np.full((8, 8), 100, np.float32), small=small, eye=eye)
    words = ["--precision", "fp16", "--calib", truexec.save_arrays(inputs, "calib.npz")]
    outputs = truexec.run(truexec.save(source), inputs, *words)
    np.testing.assert_allclose(outputs["y"], reference(source, inputs)["y"], atol=2e-3)
    found = precisions(bench(truexec, "model.onnx", *words))
    assert [found[name] for name in ("up", "down", "last")] == ["tf32", "tf32", "fp16"]


def test_the_search_for_overflows_sees_a_value_that_not_even_bf16_holds(truexec):
    body = """[scores] s = MatMul(x, eye) t = Mul(s, huge) [shrink] u = MatMul(t, tiny) y = Tanh(u)"""
    inputs, eye = {"x": np.ones((1, 8), np.float32)}, np.eye(8, dtype=np.float32)
    source = graph(body, inputs, eye=eye, huge=np.float32(-3.4e38), tiny=eye * np.float32(2**-126))
    words = ["--precision", "fp16", "--calib", truexec.save_arrays(inputs)]
    done = truexec("build", truexec.save(source), "-o", "e", *words)
    assert "reaches infinity" in done.stderr and "pinned to tf32" in done.stderr
    np.testing.assert_allclose(truexec.run("e", inputs)["y"], reference(source, inputs)["y"], atol=1e-3)


def test_each_of_many_overflows_is_pinned(truexec):
    body = " ".join(f"[n{i}] x{i + 1} = MatMul(x{i}, eye)" for i in range(300))
    inputs = {"x0": np.full((1, 8), 2**17, np.float32)}
    path = truexec.save(graph(body, inputs, outputs="x300", eye=np.eye(8, dtype=np.float32)))
    outputs = truexec.run(path, inputs, "--precision", "fp16", "--calib", "inputs.npz")
    assert np.array_equal(outputs["x300"], inputs["x0"])
    notes = truexec("build", path, "-o", "e", "--precision", "fp16", "--calib", "inputs.npz").stderr
    assert len(notes.splitlines()) < 10 and "295 more" in notes


def test_looking_for_an_infinity_does_not_make_it_go_away(truexec):
    inputs = {"x": reals(12)}
    plain = truexec.save(graph("e = Exp(x) y = Log(e)", inputs))
    assert truexec.run(plain, inputs, "--precision", "fp16")["y"] == pytest.approx(12)
    forced = graph("[exp] e = Exp(x) h = Cast<to = 10>(e) f = Cast<to = 1>(h) y = Log(f)", inputs)
    words = [truexec.save(forced, "forced.onnx"), "--inputs", "inputs.npz"]
    assert "`exp`" in truexec("verify", *words, "--reference", plain, status=3).stdout
    assert "exp" in truexec("bench", *words, status=3).stdout


def test_a_pin_is_obeyed_after_saving_and_loading(truexec):
    body = "[a] p = MatMul(x, w) [b] q = MatMul(p, w) [c] y = MatMul(q, w)"
    path = truexec.save(graph(body, {"x": floats(16, 32)}, w=floats(32, 32) / 6))
    truexec("build", path, "-o", "e", "--precision", "fp16", "--pin", "b=fp32")
    assert precisions(bench(truexec, "e")) == {"a": "fp16", "b": "fp32", "c": "fp16"}
    truexec.fails("build", path, "-o", "e", "--pin", "b=int8", saying=["cannot be pinned to int8"])
    words = ["--precision", "int8", "--pin", "b=fp32", "--calib", truexec.save_arrays({"x": floats(16, 32)})]
    found = precisions(bench(truexec, path, *words))
    assert [found[name] for name in "abc"] == ["int8", "fp32", "int8"]


def test_a_pin_in_a_typed_file_is_the_reason_and_the_file_is_not_blamed(truexec):
    body = "[a] p = MatMul(x, w) [b] y = MatMul(p, w)"
    source = graph(body, {"x": floats(16, 32).astype(np.float16)}, w=(floats(32, 32) / 6).astype(np.float16))
    report = bench(truexec, truexec.save(source), "--pin", "b=fp32")
    kernels = [kernel for kernel in report["plan"]["kernels"] if kernel["flops"]]
    assert [kernel.get("wider_because") for kernel in kernels] == [None, "it is pinned to fp32"]
    assert "precision-fallback" not in codes(report)


def test_a_flag_and_a_typed_file_give_the_same_fp16(truexec):
    inputs, gain, weights = {"x": floats(16, 64)}, floats(64), floats(64, 64) * 20
    flagged = graph("h = MatMul(x, w) y = LayerNormalization(h, g)", inputs, w=weights, g=gain)
    by_flag = truexec.run(truexec.save(flagged), inputs, "--precision", "fp16")
    assert error(by_flag, reference(flagged, inputs)) < 2e-3
    halves = {"x": inputs["x"].astype(np.float16)}
    body = "[product] h = MatMul(x, w) f = Cast<to = 1>(h) n = LayerNormalization(f, g) y = Cast<to = 10>(n)"
    path = truexec.save(graph(body, halves, w=weights.astype(np.float16), g=gain))
    by_types = truexec.run(path, halves)["y"]
    assert by_types.dtype == np.float16 and error({"y": by_types.astype(np.float32)}, by_flag) < 2e-3
    assert precisions(bench(truexec, path))["product"] == "fp16"


@pytest.mark.parametrize(
    ("excess", "words", "wanted"),
    [(0, [], "fp16"), (2**-6, [], "fp32"), (0, ["--precision", "fp32"], "fp32")],
)
def test_widened_operands_take_tensor_cores_only_if_nothing_is_lost(truexec, excess, words, wanted):
    inputs, weights = {"x": np.full((16, 64), 100, np.float16)}, np.full((64, 64), 200, np.float32)
    weights[-1] += excess
    siblings = "f = Cast<to = 1>(x) [product] y = MatMul(f, w) z = MatMul(f, v)"
    source = truexec.save(graph(siblings, inputs, "y, z", w=weights, v=-weights))
    truexec("build", source, "-o", "model.engine", *words)
    assert precisions(bench(truexec, "model.engine"))["product"] == wanted
    found = truexec.run("model.engine", inputs)["y"]
    np.testing.assert_allclose(found, 100 * (64 * 200 + excess), rtol=2e-7)


@pytest.mark.parametrize(
    ("words", "wanted"),
    [([], 64.015625), (["--precision", "fp32"], 64.015625), (["--precision", "tf32"], 64)],
)
def test_fp32_is_not_tf32(truexec, words, wanted):
    inputs = {"x": np.full((256, 64), 1 + 2**-12, np.float32)}
    path = truexec.save(graph("y = MatMul(x, w)", inputs, w=np.ones((64, 256), np.float32)))
    assert np.unique(truexec.run(path, inputs, *words)["y"]).tolist() == [wanted]


def test_the_best_precision_keeps_the_fewest_layers_in_float(truexec):
    text = """(float[batch, 64] x) => (float[batch, 64] y) {
        [a] p = MatMul(x, w0) spiked = Mul(p, spike) [touchy] q = MatMul(spiked, w1)
        [c] r = MatMul(q, w2) [d] y = MatMul(r, w3)
    }"""
    spike, weights = np.float32([200] + [1] * 63), {f"w{i}": floats(64, 64, seed=i) / 8 for i in range(4)}
    weights["w1"][0] /= 200
    source, data = model(text, spike=spike, **weights), {"x": floats(64, 64)}
    words = ["--precision", "best", "--calib", truexec.save_arrays(data, "calib.npz"), "--smoothing", "off"]
    table = truexec("build", truexec.save(source), "-o", "e", *words, "--max-error", 0.03).stdout
    pattern = r"^  (\w+) +(\d+) +([\d.]+) +([\d.]+) +[\d.]+x *(.*)$"
    rows = [
        (name, int(kept), float(loss), float(ms), verdict)
        for name, kept, loss, ms, verdict in re.findall(pattern, table, re.M)
    ]
    assert [(kept, loss <= 0.03) for name, kept, loss, _, _ in rows if name == "int8"] == [
        (0, False),
        (1, True),
    ]
    assert "int8 keeps in float, the most sensitive first: touchy\n" in table
    within = [row for row in rows if row[2] <= 0.03]
    assert [row[3] for row in within if row[4] == "chosen"] == [min(row[3] for row in within)]
    inputs = {"x": floats(1, 64, seed=1)}
    assert error(truexec.run("e", inputs), reference(source, inputs)) < 0.04


def test_the_search_needs_a_budget_and_samples_to_hold_out(truexec):
    words = ["build", truexec.save(encoder()), "-o", "e", "--precision", "best"]
    truexec.fails(*words, saying=["--calib DATA and --max-error"], status=2)
    words += ["--max-error", 0.1, "--calib", truexec.save_arrays({"x": floats(1, 4, 64)})]
    truexec.fails(*words, saying=["only one inference"])
    truexec.save_arrays({"x": floats(4, 4, 64)})
    truexec.fails(*words, "--exclude", "sideways", saying=["is named `sideways`"])
