"""Shapes that depend on data: counts on the device, sizes without a bound, and the way back from the host."""

import numpy as np
import onnx
import pytest
from engine_models import floats
from graphs import assert_like_onnx_runtime, graph, ints, reals

from driver import error, reference

BRIEFLY = ("--iterations", 3, "--warm-up", 0)


def assert_follows_the_data(truexec, model, requests, *words):
    """One engine gives ONNX Runtime's outputs for each of `requests`. Returns what the build said."""
    notes = truexec("build", truexec.save(model), "-o", "e", *words).stderr
    for inputs in requests:
        found = truexec.run("e", inputs)
        for name, expected in reference(model, inputs).items():
            assert (found[name].shape, found[name].dtype) == (expected.shape, expected.dtype), name
            np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-3)
    return notes


def detections(share):
    """Boxes and the scores of three classes, of which about `share` pass a threshold of zero."""
    corners = 40 * np.abs(floats(400, 2))
    scores = floats(400, 3, seed=1)
    level = np.quantile(scores.max(1), 1 - share) + 1e-6
    return {"rows": np.float32(np.hstack([corners, corners + 15, scores - level]))}


def test_a_detector_filters_suppresses_and_pads_on_the_device(truexec):
    body = """boxes, classes = Split<axis = 1>(rows, widths)
        scores = ReduceMax<axes = [1]>(classes)   best = ArgMax<axis = 1>(classes)
        labels = Cast<to = 1>(best)
        all = Concat<axis = 1>(boxes, scores, labels)   flat = Squeeze(scores, one)
        passes = Greater(flat, nothing)   found = NonZero(passes)   places = Transpose(found)
        few = GatherND(all, places)   corners, own_scores, own_labels = Split<axis = 1>(few, parts)
        shift = Mul(own_labels, far)   apart = Add(corners, shift)   b = Unsqueeze(apart, zero)
        s = Reshape(own_scores, row)   triples = NonMaxSuppression(b, s, many, overlap)
        picks = Gather<axis = 1>(triples, third)   first = Slice(picks, zero, limit)
        kept = Gather(few, first)
        count = Shape<end = 1>(kept)   missing = Sub(limit, count)
        pads = Concat<axis = 0>(zero, zero, missing, zero)
        padded = Pad(kept, pads)
        rest = Concat<axis = 0>(missing, six)   filler = Expand(far, rest)
        filled = Concat<axis = 0>(kept, filler)"""
    lists = dict(widths=ints(4, 3), parts=ints(4, 1, 1), zero=ints(0), one=ints(1), row=ints(1, 1, -1))
    numbers = dict(nothing=np.float32(0), far=np.float32(4096), overlap=reals(0.45), third=np.int64(2))
    lists |= dict(many=ints(2**62), limit=ints(50), six=ints(6))
    model = graph(body, detections(0), "kept, padded, filled, found", **lists, **numbers)
    assert assert_follows_the_data(truexec, model, map(detections, (0, 0.003, 0.1, 1))) == ""


@pytest.mark.parametrize("attributes", ["", "<center_point_box = 1>"])
def test_nms_keeps_each_class_of_each_image_apart(truexec, attributes):
    body = f"y = NonMaxSuppression{attributes}(boxes, scores, most, overlap, least)"
    settings = {"most": ints(20), "overlap": reals(0.3), "least": reals(0.5)}
    inputs = {"boxes": 5 * np.abs(floats(2, 300, 4)), "scores": floats(2, 3, 300)} | settings
    others = [inputs | {"most": ints(3), "overlap": reals(0.8)}, inputs | {"least": reals(9)}]
    assert assert_follows_the_data(truexec, graph(body, inputs), [inputs, *others]) == ""


@pytest.mark.parametrize(("outputs", "room"), [("y", 5), ("y, picks", 300)])
def test_nms_stops_at_the_slice_that_follows_it(truexec, outputs, room):
    body = """triples = NonMaxSuppression(boxes, scores, many, overlap)
        column = Gather<axis = 1>(triples, two)   picks = Squeeze(column, one)
        y = Slice(picks, zero, five)"""
    inputs = {"boxes": floats(1, 300, 4), "scores": floats(1, 2, 300)}
    lists = {"many": ints(2**62), "zero": ints(0), "one": ints(1), "two": ints(2), "five": ints(5)}
    assert_like_onnx_runtime(truexec, graph(body, inputs, outputs, overlap=reals(0.3), **lists), inputs)
    assert f"keeping up to {room}," in truexec("build", "model.onnx", "-o", "e", "--dump-plan").stdout


def test_attention_over_no_keys_gives_zeros(truexec):
    body = """few = Compress<axis = 0>(keys, passes)   columns = Transpose(few)   scores = MatMul(q, columns)
        weights = Softmax(scores)   y = MatMul(weights, few)"""
    inputs = {"q": floats(8, 16), "keys": floats(32, 16), "passes": np.zeros(32, bool)}
    assert not truexec.run(truexec.save(graph(body, inputs)), inputs, "--precision", "fp16")["y"].any()


def test_top_k_takes_a_counted_k(truexec):
    body = """passes = Greater(x, nothing)   few = Compress(x, passes)   count = Shape(few)
        k = Min(count, limit)
        y, places = TopK(few, k)"""
    requests = [{"x": floats(60) + shift} for shift in (0, -1.5, -9)]
    model = graph(body, requests[0], "y, places", nothing=np.float32(0), limit=ints(8))
    assert assert_follows_the_data(truexec, model, requests) == ""


def test_a_branch_that_is_not_taken_cannot_fail(truexec):
    body = """y = If<then_branch = a () => (t) { t = Gather(x, places) },
        else_branch = b () => (e) { e = Neg(x) }>(c)"""
    taken = {"x": floats(5), "places": ints(4, 0), "c": np.array(True)}
    wild = taken | {"places": ints(9, 0)}
    assert assert_follows_the_data(truexec, graph(body, taken), [taken, wild | {"c": np.array(False)}]) == ""
    truexec.fails("run", "e", "--inputs", truexec.save_arrays(wild), saying=["out of range"])


def test_random_numbers_are_drawn_on_the_device(truexec):
    body = """a = RandomNormalLike(x)   b = RandomNormalLike(x)
        c = RandomUniformLike<seed = 1.0, low = 2.0, high = 4.0>(x)"""
    inputs = {"x": floats(100, 200)}
    assert truexec("build", truexec.save(graph(body, inputs, "a, b, c")), "-o", "e").stderr == ""
    first, second = truexec.run("e", inputs), truexec.run("e", inputs)
    draws = np.stack([first["a"], first["b"], second["a"], np.roll(first["a"], 1)]).reshape(4, -1)
    assert np.abs(np.cov(draws) - np.eye(4)).max() < 0.06 and np.abs(draws.mean(1)).max() < 0.05
    assert np.array_equal(first["c"], second["c"])
    assert np.allclose(np.quantile(first["c"], [0, 0.25, 0.5, 1]), [2, 2.5, 3, 4], atol=0.05)


def test_a_length_that_nothing_bounds_gets_the_room_that_it_needs(truexec):
    body = """whole = Cast<to = 7>(durations)   total = ReduceSum<keepdims = 0>(whole)
        [frames] r = Range(zero, total, one)
        f = Cast<to = 1>(r)   wave = Sin(f)   signal = Reshape(wave, row)
        h = ConvTranspose<strides = [2]>(signal, up)   y = Conv<pads = [1, 1]>(h, down)"""
    short, long = ({"durations": np.full((1, 4), frames, np.float32)} for frames in (5, 100))
    weights = dict(
        zero=np.int64(0), one=np.int64(1), row=ints(1, 1, -1), up=floats(1, 4, 4), down=floats(1, 4, 3)
    )
    model = graph(body, short, **weights)
    assert "`frames`, which has room for 256" in assert_follows_the_data(truexec, model, [short, long])
    example = truexec.save_arrays(long, "long.npz")
    assert "room for 1024" in assert_follows_the_data(truexec, model, [short, long], "--inputs", example)
    assert "room for 1024" in truexec("run", "e", "--inputs", example).stderr


def test_counts_that_broadcast_give_the_models_result(truexec):
    body = (
        "p = Greater(x, zero)   q = Less(x, zero)   a = Compress(x, p)   b = Compress(x, q)   y = Mul(a, b)"
    )
    requests = [{"x": reals(1, -2, 3, -4)}, {"x": reals(1, 2, 3, -4)}]
    assert_follows_the_data(truexec, graph(body, requests[0], zero=np.float32(0)), requests)
    truexec.fails(
        "run", "e", "--inputs", truexec.save_arrays({"x": reals(1, 0, 0, 2)}), saying=["2 against 0"]
    )


def test_a_host_node_reads_live_tensors_at_their_size(truexec):
    inputs = {"x": ints(3, 0, 3, 7, 0, 2)}
    model = graph("p = Cast<to = 9>(x)   few = Compress(x, p)   y = Unique(few)", inputs)
    assert_like_onnx_runtime(truexec, model, inputs)


HEADS = {
    "a count": "p = Greater(ids, three)   rows = Compress<axis = 0>(h, p)",
    "the host": "[choose] picks = Unique(ids)   rows = Gather(h, picks)",
}


def two_stages(head):
    body = f"[first] h = MatMul(x, w1)   {HEADS[head]}   [second] a = MatMul(rows, w2)   y = Relu(a)"
    inputs = {"x": floats(64, 32), "ids": np.arange(64) % 48}
    return graph(body, inputs, w1=floats(32, 32) / 6, w2=floats(32, 256) / 6, three=np.int64(3)), inputs


def test_the_model_goes_back_to_the_device_after_the_host(truexec):
    model, inputs = two_stages("the host")
    assert "`choose` (Unique)" in assert_follows_the_data(truexec, model, [inputs])
    report = truexec.json("bench", "e", "--inputs", truexec.save_arrays(inputs), "--profile", *BRIEFLY)
    kernels = report["plan"]["kernels"]
    assert [(kernel["nodes"], kernel["flops"]) for kernel in kernels if kernel["tactic"] == "host"] == [
        (["choose"], 0)
    ]
    assert sum(kernel["flops"] for kernel in kernels) == 2 * 32 * (64 * 32 + 48 * 256)
    assert len(report["profile"]["kernels"]) == len(kernels)


def halving_loop():
    """A layer that is applied until its result is small, with the greatest element of each."""
    body = """[repeat] last, peaks = Loop<body = step (int64 i, bool c, float[8, 32] h)
            => (bool more, float[8, 32] next, float peak) {
            [layer] a = MatMul(h, w)   next = Tanh(a)
            peak = ReduceMax<keepdims = 0>(next)   more = Greater(peak, small)
        }>(most, yes, x)
        y = Neg(last)"""
    weights = dict(w=np.eye(32, dtype=np.float32) / 2, small=np.float32(0.01), most=np.int64(5))
    return graph(body, {"x": floats(8, 32)}, "y, peaks", yes=np.array(True), **weights)


def test_the_body_of_a_loop_that_the_data_ends_runs_on_the_device(truexec):
    requests = [{"x": np.full((8, 32), start, np.float32)} for start in (0.01, 9, 0.1)]
    assert "`repeat` (Loop)" in assert_follows_the_data(truexec, halving_loop(), requests)
    report = truexec.json("bench", "e", "--inputs", truexec.save_arrays(requests[2]), "--profile", *BRIEFLY)
    kernels = report["plan"]["kernels"]
    [layer] = [kernel for kernel in kernels if kernel["flops"]]
    assert "repeat/layer" in layer["nodes"] and layer["tactic"] != "host"
    assert layer["flops"] == 4 * (2 * 8 * 32 * 32)
    assert len(report["profile"]["kernels"]) == len(kernels)


@pytest.mark.parametrize("head", HEADS)
def test_quantize_reaches_the_layers_behind(truexec, head):
    model, inputs = two_stages(head)
    truexec("quantize", truexec.save(model), "-o", "q.onnx", "--calib", truexec.save_arrays(inputs))
    quantized = onnx.load(truexec.folder / "q.onnx").graph.node
    dequantized = {node.output[0] for node in quantized if node.op_type == "DequantizeLinear"}
    assert all(set(node.input) <= dequantized for node in quantized if node.op_type == "MatMul")
    assert error(truexec.run("q.onnx", inputs), reference(model, inputs)) < 0.05
