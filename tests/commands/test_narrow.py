"""What narrow precisions must keep exact: compared values, positions and masks."""

import numpy as np
import pytest
from engine_models import floats
from graphs import graph, ints
from onnx import TensorProto

from driver import error, reference

LOWEST = np.finfo(np.float32).min
BOUNDS = {"tf32": 0.005, "fp16": 0.005, "bf16": 0.04}
narrow = pytest.mark.parametrize("precision", ["fp16", "bf16"])
reduced = pytest.mark.parametrize("precision", BOUNDS)


def run(truexec, model, inputs, precision):
    return truexec.run(truexec.save(model), inputs, "--precision", precision)


def assert_accurate(truexec, model, inputs, precision):
    assert error(run(truexec, model, inputs, precision), reference(model, inputs)) < BOUNDS[precision]


def gemms(truexec, model, precision):
    """The kernels that multiply, as a report lists them."""
    report = truexec.json(
        "bench", truexec.save(model), "--precision", precision, "--iterations", 1, "--warm-up", 0
    )
    return [kernel for kernel in report["plan"]["kernels"] if kernel["flops"]]


def eye(size):
    return np.eye(size, dtype=np.float32)


# One value, one rounding

# Each makes `s` of the matmul's result `l`, or of its input.
COPIES = {
    "itself": "s = Identity(l)",
    "view": "s = Transpose(l)",
    "concatenation": "n = Neg(l) s = Concat<axis = 0>(l, n)",
    "concatenation_with_the_input": "s = Concat<axis = 0>(x, l)",
    "view_of_the_input": "s = Transpose(x)",
    "cast": "d = Cast<to = 11>(l) s = Cast<to = 1>(d)",
    "gathered": "s = Gather(l, order)",
    "pooled": "u = Unsqueeze(l, zero) p = MaxPool<kernel_shape = [2]>(u) s = Squeeze(p, zero)",
    "arithmetic": "a = Mul(l, x) s = Add(a, l)",
}


@narrow
@pytest.mark.parametrize("is_output", [False, True])
@pytest.mark.parametrize("copy", COPIES)
def test_a_max_is_found_where_it_is(truexec, copy, is_output, precision):
    body = f"""l = MatMul(x, w) {COPIES[copy]} again = MatMul(l, w)
        k = ArgMax<axis = 0>(s) picked = GatherElements<axis = 0>(s, k) max = ReduceMax<axes = [0]>(s)
        top, at = TopK<axis = 0>(s, one) shifted = Sub(s, max) gap = ReduceMax<axes = [0]>(shifted)
        is_max = Equal(s, max) hits = Cast<to = 1>(is_max) found = ReduceMax<axes = [0]>(hits)"""
    inputs = {"x": floats(16, 16), "order": ints(*range(15, -1, -1))}
    outputs = "again, k, picked, max, top, gap, found" + (", s" if is_output else "")
    model = graph(body, inputs, outputs, w=floats(16, 16, seed=1), zero=ints(0), one=ints(1))
    got = run(truexec, model, inputs, precision)
    np.testing.assert_array_equal(got["picked"], got["max"])
    np.testing.assert_array_equal(got["top"], got["max"])
    assert (got["gap"] == 0).all() and (got["found"] == 1).all()
    if is_output:
        np.testing.assert_array_equal(got["k"][0], got["s"].argmax(0))


@narrow
def test_a_value_less_its_copy_is_zero(truexec, precision):
    body = """l = MatMul(x, w) own = Neg(l) t = Transpose(l) far = Gather(t, order) back = Transpose(far)
        both = Concat<axis = 1>(l, own) half = Gather<axis = 1>(both, order)
        a = Add(own, back) b = Add(own, half)"""
    inputs = {"x": floats(16, 16), "order": ints(*range(16))}
    got = run(truexec, graph(body, inputs, "a, b, own", w=floats(16, 16, seed=1)), inputs, precision)
    assert got["own"].all() and not got["a"].any() and not got["b"].any()


@narrow
def test_a_fraction_stays_between_zero_and_one(truexec, precision):
    body = (
        "l = MatMul(x, w) f = Floor(l) t = Transpose(l) g = Gather(t, order) b = Transpose(g) y = Sub(b, f)"
    )
    inputs = {"x": 30 * floats(64, 64), "order": ints(*range(64))}
    y = run(truexec, graph(body, inputs, w=floats(64, 64, seed=1)), inputs, precision)["y"]
    assert 0 <= y.min() and 0.9 < y.max() < 1


@narrow
def test_a_row_of_a_large_table_equals_itself(truexec, precision):
    table = floats(1024, 64)
    inputs = {"at": ints(3, 1000), "rows": table[[3, 1000]]}
    model = graph("picked = Gather(table, at) y = Equal(picked, rows)", inputs, table=table)
    assert run(truexec, model, inputs, precision)["y"].all()


# Positions

RATES = (10000.0 ** -np.linspace(0, 1, 16, endpoint=False)).astype(np.float32)
FAR = np.arange(7985, 8001)

# Each makes `angles` of 16 positions and 16 rates.
ANGLES = {
    "outer_product": ("p = Cast<to = 1>(at) angles = MatMul(p, rates)", {"at": FAR[:, None]}),
    "einsum": (
        'p = Cast<to = 1>(at) angles = Einsum<equation = "ik,kj->ij">(p, rates)',
        {"at": FAR[:, None]},
    ),
    "float_timesteps": ("angles = MatMul(t, rates)", {"t": FAR[:, None].astype(np.float32)}),
    "timesteps_that_also_feed_a_matmul": (
        "other = MatMul(t, rates) a = Mul(t, rates) n = Neg(a) c = Concat<axis = 0>(a, n) "
        "angles = Gather(c, odd)",
        {"t": FAR[:, None].astype(np.float32)},
    ),
    "counted_from_a_mask": (
        "m = Cast<to = 1>(mask) c = CumSum(m, zero) p = Gather(c, last) angles = MatMul(p, rates)",
        {"mask": np.ones((8001, 1), bool)},
    ),
    "range_from_a_past_length": (
        "p = Add(steps, past) f = Cast<to = 1>(p) angles = MatMul(f, rates)",
        {"past": ints(7985)},
    ),
    "table": ("angles = Gather(table, at)", {"at": FAR}),
}


@reduced
@pytest.mark.parametrize("spelling", ANGLES)
def test_angles_are_exact_at_far_positions(truexec, spelling, precision):
    body, inputs = ANGLES[spelling]
    body += " c2 = Concat<axis = 1>(angles, angles) s = Sin(c2) y = MatMul(s, w)"
    weights = {
        "rates": RATES[None],
        "w": floats(32, 16),
        "table": np.arange(8192, dtype=np.float32)[:, None] * RATES,
    }
    indices = {"zero": np.int64(0), "last": FAR, "odd": np.arange(1, 32, 2), "steps": np.arange(16)[:, None]}
    model = graph(body, inputs, "y, other" if "other" in body else "y", **weights, **indices)
    assert_accurate(truexec, model, inputs, precision)


@reduced
def test_indices_survive_matmuls(truexec, precision):
    body = """f = Cast<to = 1>(ids) moved = MatMul(f, order) back = Cast<to = 7>(moved)
              expected = MatMul(one_hot, range)"""
    inputs = {"ids": np.arange(70000, 70032).reshape(2, 16), "one_hot": eye(4100)[[4097, 301]]}
    weights = {"order": eye(16)[::-1], "range": np.arange(4100, dtype=np.float32)[:, None]}
    got = run(truexec, graph(body, inputs, "back, expected", **weights), inputs, precision)
    np.testing.assert_array_equal(got["back"], inputs["ids"][:, ::-1])
    np.testing.assert_array_equal(got["expected"], [[4097], [301]])


@narrow
def test_offsets_from_anchors_keep_their_fractions(truexec, precision):
    body = "d = MatMul(x, w) c = Add(d, anchors) both = Concat<axis = 1>(c, d) y = Mul(both, strides)"
    inputs = {"x": floats(640, 16)}
    anchors = np.arange(640, dtype=np.float32)[:, None] + 0.5
    model = graph(
        body, inputs, w=floats(16, 8) / 16, anchors=anchors, strides=np.full((640, 1), 2, np.float32)
    )
    assert np.abs(run(truexec, model, inputs, precision)["y"] - reference(model, inputs)["y"]).max() < 0.02


@reduced
def test_an_affine_grid_finds_its_pixels(truexec, precision):
    body = "points = MatMul(base, theta) grid = Unsqueeze(points, axes) y = GridSample(image, grid)"
    inputs = {
        "theta": np.float32([[0.93, 0.11], [-0.07, 0.89], [0.01, 0.02]]),
        "image": floats(1, 1, 500, 500),
    }
    base = np.concatenate([np.tanh(floats(64, 2)), np.ones((64, 1), np.float32)], 1)
    assert_accurate(truexec, graph(body, inputs, base=base, axes=ints(0, 1)), inputs, precision)


def test_only_a_matmul_of_positions_is_wide_and_it_says_why(truexec):
    body = """p = Cast<to = 1>(at) [angles] a = MatMul(p, rates) s = Sin(a) [behind] y0 = MatMul(s, w)
        e = Gather(table, ids) [embedded] y1 = MatMul(e, w)
        i = Cast<to = 6>(pixels) c = Sub(i, middle) f = Cast<to = 1>(c) [image] y2 = MatMul(f, w)
        d = DequantizeLinear(bytes, scale) [dequantized] y3 = MatMul(d, w)
        m = Cast<to = 1>(at) masked = Mul(x, m) [masked] y4 = MatMul(masked, w)"""
    inputs = {
        "at": FAR[:, None],
        "ids": FAR,
        "pixels": np.zeros((16, 16), np.uint8),
        "bytes": np.zeros((16, 16), np.int8),
        "x": floats(16, 16),
    }
    weights = {"rates": RATES[None], "w": floats(16, 16), "table": floats(8192, 16)}
    model = graph(body, inputs, "y0, y1, y2, y3, y4", **weights, middle=np.int32(128), scale=np.float32(0.1))
    kernels = gemms(truexec, model, "fp16")
    (wide,) = [kernel for kernel in kernels if kernel["precision"] != "fp16"]
    assert len(kernels) == 6 and "angles" in wide["nodes"] and "positions" in wide["wider_because"]


def llama_layer(inputs, head_dim):
    """Attention with rotary angles and a causal mask, as Hugging Face's Llama is exported."""
    rotate = """{0}_low, {0}_high = Split<axis = -1>({0}) {0}_minus = Neg({0}_high)
        {0}_turned = Concat<axis = -1>({0}_minus, {0}_low)
        {0}_a = Mul({0}, cos) {0}_b = Mul({0}_turned, sin) {0}_rotated = Add({0}_a, {0}_b)"""
    body = f"""row = Unsqueeze(positions, one) p = Cast<to = 1>(row) outer = MatMul(rates, p)
        angles = Transpose<perm = [0, 2, 1]>(outer) both = Concat<axis = -1>(angles, angles)
        cos = Cos(both) sin = Sin(both)
        x = Gather(table, ids) q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        {rotate.format("q")} {rotate.format("k")}
        keys = Unsqueeze(mask, one) is_real = Cast<to = {TensorProto.BOOL}>(keys)
        is_seen = And(is_real, causal)
        bias = Where(is_seen, nothing, lowest)
        kt = Transpose<perm = [0, 2, 1]>(k_rotated) s = MatMul(q_rotated, kt) masked = Add(s, bias)
        weights = Softmax(masked) y = MatMul(weights, v)"""
    rates = 10000.0 ** -np.linspace(0, 1, head_dim // 2, endpoint=False)
    projections = {name: floats(32, head_dim, seed=seed) / 10 for seed, name in enumerate(["wq", "wk", "wv"])}
    numbers = {"one": ints(1), "nothing": np.float32(0), "lowest": LOWEST, "causal": np.tri(24, dtype=bool)}
    return graph(
        body, inputs, rates=np.float32(rates)[None, :, None], table=floats(50, 32), **projections, **numbers
    )


@reduced
@pytest.mark.parametrize("head_dim", [32, 20], ids=["fused", "unfused"])
def test_llama_is_as_accurate_far_on_and_padded_as_at_the_start(truexec, head_dim, precision):
    def error_at(start, padding):
        steps = np.arange(24)[None]
        inputs = {"ids": steps * 7 % 50, "positions": steps + start, "mask": np.int64(steps >= padding)}
        model = llama_layer(inputs, head_dim)
        return error(run(truexec, model, inputs, precision), reference(model, inputs))

    first = error_at(0, 0)
    assert (
        first < BOUNDS[precision] and max(error_at(8000, 0), error_at(0, 9), error_at(8000, 9)) < 1.5 * first
    )


# Masks

HIDDEN = np.tri(256, k=-1, dtype=np.float32) == 0  # the first row is all mask
MASK = np.where(HIDDEN, LOWEST, np.float32(0))

# Each makes `t` of the scores `s`, with inputs and with constants.
MASKS = {
    "input": ("t = Add(s, m)", {"m": MASK}, {}),
    "input_as_a_fill": ("t = Where(hidden, fill, s)", {"fill": np.array(LOWEST)}, {"hidden": HIDDEN}),
    "input_before_the_scale": ("u = Add(s, m) t = Div(u, two)", {"m": MASK}, {"two": np.float32(2)}),
    "folded": ("t = Add(s, m)", {}, {"m": MASK}),
    "folded_of_minus_10000": ("t = Add(s, m)", {}, {"m": HIDDEN * np.float32(-10000)}),
    "rows_of_a_table": ("m = Gather(table, at) t = Add(s, m)", {"at": np.arange(256)}, {"table": MASK}),
    "scaled_twice": (
        "a = Mul(hidden, lowest) b = Mul(a, half) t = Add(s, b)",
        {"hidden": np.float32(HIDDEN)},
        {"lowest": LOWEST, "half": np.float32(0.5)},
    ),
    "alibi": (
        "p = Cast<to = 1>(at) b = Mul(p, slope) t = Add(s, b)",
        {"at": np.arange(7000, 7256)},
        {"slope": np.float32(0.3)},
    ),
    "alibi_folded": ("t = Add(s, b)", {}, {"b": np.arange(7000, 7256, dtype=np.float32) * np.float32(0.3)}),
}


@narrow
@pytest.mark.parametrize("outputs", ["y", "y, p2"], ids=["fused", "unfused"])
@pytest.mark.parametrize("mask", MASKS)
def test_masks_are_fp32(truexec, mask, outputs, precision):
    masking, given, constants = MASKS[mask]
    body = f"kt = Transpose(k) s = MatMul(q, kt) {masking} p2 = Softmax(t) y = MatMul(p2, k)"
    inputs = {"q": floats(256, 16) / 4, "k": floats(256, 16, seed=1), **given}
    assert_accurate(truexec, graph(body, inputs, outputs, **constants), inputs, precision)


# Rewrites that must not match


@narrow
@pytest.mark.parametrize("dtype", [TensorProto.INT32, TensorProto.INT16, TensorProto.BOOL])
def test_attention_keeps_a_cast_to_integers(truexec, dtype, precision):
    body = f"s = MatMul(q, q) p = Softmax(s) i = Cast<to = {dtype}>(p) b = Cast<to = 1>(i) y = MatMul(b, q)"
    inputs = {"q": np.full((8, 8), 0.5, np.float32)}
    model = graph(body, inputs)
    np.testing.assert_array_equal(run(truexec, model, inputs, precision)["y"], reference(model, inputs)["y"])


@pytest.mark.parametrize(
    ("body", "a", "b"),
    [("m = Mul(x, a) y = Mul(m, b)", LOWEST, 2), ("m = Div(x, a) y = Add(m, b)", 1e-40, 2)],
    ids=["merged", "inverted"],
)
def test_an_extreme_factor_stays_as_it_is(truexec, body, a, b):
    inputs = {"x": np.float32([0, 1e-35])}
    model = graph(body, inputs, a=np.float32(a), b=np.float32(b))
    np.testing.assert_allclose(
        run(truexec, model, inputs, "fp16")["y"], reference(model, inputs)["y"], rtol=1e-3
    )


def test_a_quotient_of_positions_is_compared_exactly(truexec):
    inputs = {"at": ints(40, 41, 42)}
    model = graph(
        "p = Cast<to = 1>(at) q = Div(p, n) y = Less(q, one)", inputs, n=np.float32(41), one=np.float32(1)
    )
    assert run(truexec, model, inputs, "fp16")["y"].tolist() == [True, False, False]


def test_integer_arithmetic_is_not_taken_for_a_dequantization(truexec):
    body = "u = Cast<to = 12>(bytes) m = Mul(u, two) f = Cast<to = 1>(m) y = QuantizeLinear(f, scale, zero)"
    inputs = {"bytes": ints(-3, 5, dtype=np.int8)}
    model = graph(body, inputs, two=np.uint32(2), scale=np.float32(2), zero=np.int8(0))
    assert truexec.run(truexec.save(model), inputs)["y"].tolist() == [127, 5]


def test_a_long_int8_matmul_does_not_wrap(truexec):
    body = "a = DequantizeLinear(x, one) b = DequantizeLinear(w, one) y = MatMul(a, b)"
    inputs = {"x": np.full((1, 1 << 17), -128, np.int8)}
    model = graph(body, inputs, w=inputs["x"].T.copy(), one=np.float32(1))
    assert truexec.run(truexec.save(model), inputs)["y"].item() == 2.0**31


@narrow
def test_a_mask_stays_finite_through_a_short_max(truexec, precision):
    body = """s = MatMul(q, q) t = Add(s, mask) u = Unsqueeze(t, zero)
        v = MaxPool<kernel_shape = [4], strides = [4]>(u) y = Softmax(v)"""
    inputs = {"q": floats(16, 16) / 3, "mask": np.triu(np.full((16, 16), LOWEST))}
    assert_accurate(truexec, graph(body, inputs, "y", zero=ints(0)), inputs, precision)


@reduced
def test_an_index_that_a_one_hot_row_picks_is_exact(truexec, precision):
    body = "o = OneHot(at, depth, values) p = MatMul(o, places) i = Cast<to = 7>(p) y = Gather(table, i)"
    places = np.arange(8001, 8017, dtype=np.float32)[:, None]
    constants = {"depth": np.int64(16), "values": np.float32([0, 1]), "places": places, "table": floats(9000)}
    inputs = {"at": np.arange(16)}
    assert_accurate(truexec, graph(body, inputs, "y", **constants), inputs, precision)
