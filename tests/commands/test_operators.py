"""What ONNX's own cases leave out: old opsets, exporters' habits, and combinations of attributes."""

import itertools
import random

import numpy as np
import onnx
import pytest
from engine_models import floats
from graphs import assert_like_onnx_runtime, graph, ints, reals, run

INT64_MIN = -(2**63) + 1
RAMP, SQUARE = reals(0, 12).reshape(1, 1, 1, 2), reals(1, 2, 3, 4).reshape(1, 1, 2, 2)
TWICE, CORNERS = {"s": reals(1, 1, 1, 2)}, {"g": reals(0, 0, -1, -1, 1, 1).reshape(1, 1, 3, 2)}
LINE, TAPS = reals(1, 2, 3, 4).reshape(1, 1, 4), {"w": np.ones((1, 1, 3), np.float32)}


def resize(rule):
    return f'y = Resize<mode = "linear", coordinate_transformation_mode = "{rule}">(x, "", s)'


# name: (opset, nodes, x, weights, the elements of y)
KNOWN = {
    "softmax 11": (11, "y = Softmax<axis = 1>(x)", np.zeros((1, 2, 3), "f"), {}, [1 / 6] * 6),
    "softmax 13": (13, "y = Softmax<axis = 1>(x)", np.zeros((1, 2, 3), "f"), {}, [1 / 2] * 6),
    "mxnet batch norm": (
        7,
        "y = BatchNormalization<spatial = 0, epsilon = 0.0>(x, s, z, z, o)",
        np.ones((1, 2, 1, 2), "f"),
        {"s": reals(2, 3), "z": reals(0, 0), "o": reals(1, 1)},
        [2, 2, 3, 3],
    ),
    "half pixel": (17, resize("half_pixel"), RAMP, TWICE, [0, 3, 9, 12]),
    "pytorch half pixel": (17, resize("pytorch_half_pixel"), RAMP, TWICE, [0, 3, 9, 12]),
    "asymmetric": (17, resize("asymmetric"), RAMP, TWICE, [0, 6, 12, 12]),
    "aligned corners": (17, resize("align_corners"), RAMP, TWICE, [0, 4, 8, 12]),
    "resize 10": (10, 'y = Resize<mode = "linear">(x, s)', RAMP, TWICE, [0, 6, 12, 12]),
    "upsample 9": (9, 'y = Upsample<mode = "linear">(x, s)', RAMP, TWICE, [0, 6, 12, 12]),
    "upsample 7": (7, "y = Upsample<scales = [1.0, 1.0, 1.0, 2.0]>(x)", RAMP, {}, [0, 0, 12, 12]),
    "resize of bools": (
        11,
        "y = Resize(x, e, e, n)",
        RAMP > 0,
        {"e": reals(), "n": ints(1, 1, 1, 4)},
        [0, 0, 1, 1],
    ),
    "grid": (16, "y = GridSample(x, g)", SQUARE, CORNERS, [2.5, 0.25, 1]),
    "aligned grid": (
        16,
        'y = GridSample<align_corners = 1, mode = "bilinear">(x, g)',
        SQUARE,
        CORNERS,
        [2.5, 1, 4],
    ),
    "top 3": (17, "v, y = TopK(x, k)", reals(3, 7, 7, 1), {"k": ints(3)}, [1, 2, 0]),
    "top 5000": (9, "v, y = TopK<k = 5000>(x)", -np.arange(6000, dtype="f"), {}, range(5000)),
    "backwards": (
        17,
        "y = Slice(x, a, b, c, a)",
        reals(1, 2, 3),
        {"a": ints(-1), "b": ints(INT64_MIN), "c": ints(0)},
        [3, 2, 1],
    ),
    "slice 9": (9, "y = Slice<starts = [1], ends = [99]>(x)", reals(1, 2, 3), {}, [2, 3]),
    "clip 7": (7, "y = Clip<max = 2.0>(x)", reals(-9, 3), {}, [-9, 2]),
    "pad 7": (7, "y = Pad<pads = [1, -1], value = 5.0>(x)", reals(1, 2), {}, [5, 1]),
    "same upper": (17, 'y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(x, w)', LINE, TAPS, [6, 7]),
    "same lower": (17, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2]>(x, w)', LINE, TAPS, [3, 9]),
    "image scaler": (7, "y = ImageScaler<scale = 0.5, bias = [1.0]>(x)", RAMP, {}, [1, 7]),
    "division": (17, "y = Div(x, d)", ints(-7), {"d": ints(2)}, [-3]),
    "modulo": (17, "y = Mod(x, d)", ints(-7), {"d": ints(2)}, [1]),
    "empty cache": (
        17,
        "y = Concat<axis = 1>(x, n)",
        np.zeros((1, 0, 2), "f"),
        {"n": reals([[1, 2]])},
        [1, 2],
    ),
    "uint8 q/dq": (
        13,
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
        reals(-100, -1, 0.25, 0.75, 1.25, 200),
        {"s": np.float32(0.5), "z": np.uint8(10)},
        [-5, -1, 0, 1, 1, 122.5],
    ),
    "no zero point": (10, "y = QuantizeLinear(x, s)", reals(-1, 300), {"s": np.float32(1)}, [0, 255]),
    "fp8": (
        21,
        "q = QuantizeLinear<output_dtype = 17>(x, s) y = DequantizeLinear(q, s)",
        reals(34, -1e4),
        {"s": np.float32(2)},
        [32, -896],
    ),
    "int4": (
        21,
        "q = QuantizeLinear<output_dtype = 22>(x, s) y = DequantizeLinear(q, s)",
        reals(5, 99, -99),
        {"s": np.float32(2)},
        [4, 14, -16],
    ),
    "bias gelu": (
        17,
        "y = com.microsoft.BiasGelu(x, b)",
        reals(0, -2, 1),
        {"b": reals(1, 1, 1)},
        [0.84134, -0.15866, 1.9545],
    ),
    "stray double": (17, "d = Cast<to = 11>(x) m = Mul(d, c) y = Cast<to = 1>(m)", reals(2), {"c": 1.5}, [3]),
    "squeeze all": (11, "s = Squeeze(x) y = Shape(s)", RAMP, {}, [2]),
    "shapes through floats": (
        17,
        "s = Shape(x) f = Cast<to = 1>(s) y = Cast<to = 7>(f)",
        np.zeros(70001, "f"),
        {},
        [70001],
    ),
    "listed constants": (
        17,
        "i = Constant<value_ints = [-1]>() c = Constant<value_float = 2.0>() g = Gather(x, i) y = Mul(g, c)",
        reals(1, 3),
        {},
        [6],
    ),
    "uint8 pixels": (
        17,
        "t = Transpose<perm = [0, 3, 1, 2]>(x) y = Cast<to = 1>(t)",
        np.uint8([[[[1, 200], [3, 255]]]]),
        {},
        [1, 3, 200, 255],
    ),
    "unused outputs": (17, "d, m = Dropout(x) y, i = MaxPool<kernel_shape = [4]>(d)", LINE, {}, [4]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_results(truexec, name):
    opset, body, x, weights, wanted = KNOWN[name]
    np.testing.assert_allclose(
        run(truexec, body, {"x": x}, opset=opset, **weights)["y"].ravel(), wanted, atol=1e-5
    )


def attributes(**values):
    return ", ".join(f"{name} = {value}".replace("'", '"') for name, value in values.items())


def side_by_side(truexec, nodes, inputs, opset=19, **weights):
    """One model with an output for each node."""
    body = "\n".join(f"y{k} = {node}" for k, node in enumerate(nodes))
    outputs = ", ".join(f"y{k}" for k in range(len(nodes)))
    assert_like_onnx_runtime(truexec, graph(body, inputs, outputs, opset, **weights), inputs)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_convolutions(truexec, rank):
    pick, nodes, weights = random.Random(rank), [], {"b": floats(8)}
    for k in range(24):
        taps, strides, dilations = ([pick.randint(1, most) for _ in range(rank)] for most in (3, 3, 2))
        group, pads = pick.choice([1, 2, 4]), [pick.randint(0, 2) for _ in range(2 * rank)]
        shared = attributes(strides=strides, dilations=dilations, group=group, pads=pads)
        extra = [pick.randrange(stride) for stride in strides]
        weights |= {f"w{k}": floats(8, 4 // group, *taps), f"t{k}": floats(4, 8 // group, *taps)}
        nodes += [
            f"Conv<{shared}>(x, w{k}, b)",
            f"ConvTranspose<{shared}, output_padding = {extra}>(x, t{k}, b)",
        ]
    side_by_side(truexec, nodes, {"x": floats(2, 4, *[7, 6, 5][:rank])}, **weights)


def test_pools(truexec):
    nodes = []
    for taps, stride, pad, ceil in itertools.product([2, 3], [1, 2, 3], [0, 1], [0, 1]):
        shared = attributes(
            kernel_shape=[taps, 3], strides=[stride, 2], pads=[pad, 0, pad, 1], ceil_mode=ceil
        )
        nodes += [
            f"MaxPool<{shared}>(x)",
            *(f"AveragePool<{shared}, count_include_pad = {k}>(x)" for k in (0, 1)),
        ]
    side_by_side(truexec, nodes, {"x": floats(2, 3, 7, 8)})


def test_large_windows_of_max_pooling(truexec):
    nodes = [
        "MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>(x)",
        "MaxPool<kernel_shape = [9, 7], strides = [2, 3], dilations = [1, 2], ceil_mode = 1>(x)",
    ]
    side_by_side(truexec, nodes, {"x": floats(2, 3, 14, 17)})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizes(truexec, mode):
    rules = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"][: 4 if mode == "nearest" else 1]
    nodes = [
        f'Resize<mode = "{mode}", nearest_mode = "{rounding}", '
        f'coordinate_transformation_mode = "{rule}">(x, "", {to})'
        for rule, rounding, to in itertools.product(rules, roundings, ["up", "down", '"", odd'])
    ]
    sizes = {"up": reals(1, 1, 2, 4), "down": reals(1, 1, 0.5, 0.75), "odd": ints(1, 2, 17, 5)}
    side_by_side(truexec, nodes, {"x": floats(1, 2, 8, 12)}, **sizes)


def test_sampling_far_outside_the_image(truexec):
    choices = itertools.product(["linear", "nearest"], ["zeros", "border", "reflection"], [0, 1])
    nodes = [
        f'GridSample<mode = "{m}", padding_mode = "{p}", align_corners = {a}>(x, g)' for m, p, a in choices
    ]
    side_by_side(truexec, nodes, {"x": floats(2, 3, 4, 5, 3), "g": 2 * floats(2, 3, 2, 4, 3)}, opset=20)


def test_regions_are_pooled(truexec):
    regions = reals([0, 0, 0, 15, 13], [1, 3, 5, 6, 6], [1, -9, 9, 40, 30], [0, 50, 50, 60, 60])
    node = "MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>(x, r)"
    side_by_side(truexec, [node], {"x": floats(2, 3, 7, 8), "r": regions})


def test_withdrawn_operators(truexec):
    nodes = [f"{name}<alpha = 0.5, beta = 3.0>(x)" for name in ("Affine", "ParametricSoftplus", "ScaledTanh")]
    nodes += ["Crop<border = [1, 2, 3, 0]>(x)", "Crop<border = [1, 2, 0, 0], scale = [3, 4]>(x)"]
    nodes += ["Scale<scale = 3.0>(x)", "DynamicSlice(x, first, last, first)"]
    side_by_side(truexec, nodes, {"x": floats(2, 3, 7, 8)}, opset=9, first=ints(2), last=ints(-1))


def test_long_chains_do_not_overflow_the_stack(truexec):
    joins = " ".join(f"j{k + 1} = Concat<axis = 0>(j{k}, x)" for k in range(8000))
    assert (
        run(truexec, f"j0 = Neg(x) {joins} y = Relu(j8000)", {"x": reals(1)})["y"].tolist()
        == [0] + [1] * 8000
    )
    # The second product's weights are needed, to merge the two, long before their nodes are reached.
    flips = " ".join(f"w{k + 1} = Neg(w{k})" for k in range(20000))
    body = f"a = MatMul(x, w0) {flips} b = MatMul(x, w20000) t = Transpose(a) y = MatMul(b, t)"
    assert (
        run(truexec, body, {"x": np.ones((2, 8), "f")}, w0=np.eye(8, dtype="f"))["y"].tolist() == [[8, 8]] * 2
    )


def test_a_scale_that_keeps_an_operand_within_fp16_is_applied_first(truexec):
    inputs = {"a": np.full((16, 16), 2e5, "f"), "b": np.eye(16, dtype="f")}
    for body, scale, wanted in [
        ("y = MatMul(s, b)", 0.125, 25000),
        ("p = MatMul(s, b) y = Softmax(p)", 0.01, 1 / 16),
    ]:
        path = truexec.save(graph(f"s = Mul(a, scale) {body}", inputs, scale=np.float32(scale)))
        np.testing.assert_allclose(truexec.run(path, inputs, "--precision", "fp16")["y"], wanted, rtol=1e-3)


@pytest.mark.parametrize("source", ["Identity(x)", "Compress(x, all)"])
def test_a_4_bit_zero_point_saturates_wherever_it_is_written_or_used(truexec, source):
    inputs = {"x": reals(5, 99, -99), "all": np.ones(3, bool)}
    zero = onnx.helper.make_tensor("z", onnx.TensorProto.INT4, [], [0])
    body = f"v = {source} q = QuantizeLinear(v, s, z) y = DequantizeLinear(q, s, z)"
    stored, computed = (graph(body, inputs, opset=21, s=np.float32(2)) for _ in range(2))
    stored.graph.initializer.append(zero)
    computed.graph.node.append(onnx.helper.make_node("Constant", [], ["z"], value=zero))
    for model in (stored, computed):
        assert truexec.run(truexec.save(model), inputs)["y"].tolist() == [4, 14, -16]


@pytest.mark.parametrize("between", ["Identity", "Neg"])
def test_a_long_chain_of_shuffles_does_not_explode(truexec, between):
    steps = (
        f"r{k} = Reshape(x{k}, s{k % 2}) t{k} = Transpose(r{k}) x{k + 1} = {between}(t{k})" for k in range(30)
    )
    inputs = {"x0": floats(14, 15)}
    assert_like_onnx_runtime(
        truexec, graph(" ".join(steps), inputs, "x30", s0=ints(10, 21), s1=ints(6, 35)), inputs
    )


def test_pads_wider_than_the_data(truexec):
    for mode in ["reflect", "edge", "wrap"]:
        found = run(
            truexec, f'y = Pad<mode = "{mode}">(x, p)', {"x": floats(3, 1)}, opset=19, p=ints(7, 2, 9, 0)
        )
        assert np.array_equal(found["y"], np.pad(floats(3, 1), [(7, 9), (2, 0)], mode))


def test_einsums(truexec):
    equations = {
        "bij,bjk->bik": "ab",
        "bij,bkj": "aa",
        "...ij,jk,kl->...li": "acs",
        "ii->i": "s",
        "ij,kl->ikj": "cs",
        "bij,bij->b": "aa",
    }
    operands = {"a": floats(2, 3, 4), "b": floats(2, 4, 5), "c": floats(4, 5), "s": floats(5, 5)}
    side_by_side(
        truexec, [f'Einsum<equation = "{e}">({", ".join(names)})' for e, names in equations.items()], operands
    )


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_heed_lengths_and_directions(truexec, operator, gates):
    weights = {"w": floats(2, gates * 5, 4), "r": floats(2, gates * 5, 5) / 2, "b": floats(2, gates * 10)}
    inputs = {"x": floats(6, 3, 4), "n": ints(6, 2, 4, dtype=np.int32), "s": floats(2, 3, 5)}
    body = f'y, h = {operator}<direction = "bidirectional", hidden_size = 5>(x, w, r, b, n, s)'
    assert_like_onnx_runtime(truexec, graph(body, inputs, "y, h", **weights), inputs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_products_with_zero_points(truexec, dtype):
    def draw(*shape):
        return (floats(*shape) * 1000).astype(np.int64).astype(dtype)

    nodes = [
        "MatMulInteger(a, b, z, columns)",
        "MatMulInteger(a, b)",
        "ConvInteger<pads = [1, 2, 0, 1], group = 2>(x, w, z, z)",
    ]
    side_by_side(
        truexec,
        nodes,
        {"a": draw(2, 5, 32), "x": draw(2, 4, 5, 5)},
        b=draw(32, 7),
        w=draw(6, 2, 3, 3),
        z=dtype(9),
        columns=draw(7),
    )


BOXES = reals([[0, 0, 10, 10], [0, 1, 10, 11], [20, 20, 30, 30]])


@pytest.mark.parametrize(("least", "kept"), [(0, [0, 2]), (0.95, [])])
def test_suppression(truexec, least, kept):
    inputs, settings = (
        {"b": BOXES, "s": reals([[0.9, 0.8, 0.7]])},
        {"n": ints(9), "i": reals(0.5), "t": reals(least)},
    )
    found = run(truexec, "y = NonMaxSuppression(b, s, n, i, t)", inputs, **settings)["y"]
    assert found.shape == (len(kept), 3) and list(found[:, 2]) == kept


def test_efficient_nms_pads_its_detections(truexec):
    settings = attributes(
        background_class=-1, box_coding=0, iou_threshold=0.5, max_output_boxes=4, score_threshold=0.25
    )
    inputs = {"b": BOXES, "s": reals([[0.9, 0.1], [0.8, 0.6], [0.2, 0.7]])}
    found = run(
        truexec,
        f'n, r, p, c = TRT.EfficientNMS_TRT<{settings}, plugin_version = "1">(b, s)',
        inputs,
        "n, r, p, c",
    )
    assert found["n"].tolist() == [[3]] and found["c"].tolist() == [[0, 1, 1, 0]]
    assert np.array_equal(found["p"], reals([0.9, 0.7, 0.6, 0]))
    assert np.array_equal(found["r"][0], [*BOXES[0, [0, 2, 1]], [0, 0, 0, 0]])


SQUEEZE_IF = """s = Shape(x) n = Gather(s, one) c = Equal(n, one)
    y = If<then_branch = a () => (t) { t = Squeeze(x, one) },
           else_branch = b () => (e) { e = Identity(x) }>(c)"""
DOUBLING = (
    "y = Loop<body = b (i, c, v) => (d, w) { w = Add(v, v) m = ReduceMax<keepdims = 0>(w) d = %s }>(%s, x)"
)


def test_control_flow_folds_where_shapes_decide_it(truexec):
    for body, shape, wanted in [
        (SQUEEZE_IF, (2, 1, 3), lambda x: x[:, 0]),
        (SQUEEZE_IF, (2, 4, 3), lambda x: x),
        (DOUBLING % ("Identity(c)", 'two, ""'), (2, 3), lambda x: 4 * x),
    ]:
        found = run(truexec, body, {"x": floats(*shape)}, one=ints(1), two=2)
        assert np.array_equal(found["y"], wanted(floats(*shape)))
        assert truexec.json("inspect", "model.onnx")["model"]["cpu_segment"] == []


def test_a_merged_decoder_takes_the_branch_that_its_flag_names(truexec):
    body = """y = If<then_branch = a () => (t) { t = Concat<axis = 0>(past, x) },
        else_branch = b () => (e) { e = Neg(x) }>(use_cache)"""
    first, later = ({"x": reals(1), "past": reals(7, 8), "use_cache": np.array([on])} for on in (False, True))
    path = truexec.save(graph(body, first))
    assert (
        "CPU segment" not in truexec("build", path, "-o", "e", "--inputs", truexec.save_arrays(later)).stderr
    )
    assert [truexec.run("e", inputs)["y"].tolist() for inputs in (first, later)] == [[-1], [7, 8, 1]]


@pytest.mark.parametrize(("fill", "is_uniform"), [(reals(9), True), (reals(7, 8, 9), False)])
def test_one_number_written_through_a_mask_is_a_select(truexec, fill, is_uniform):
    body = """found = NonZero(mask) places = Transpose<perm = [1, 0]>(found) count = Shape<end = 1>(places)
        size = Concat<axis = 0>(count, width) new = Expand(fill, size) y = ScatterND(x, places, new)"""
    inputs = {"x": floats(2, 4, 3), "mask": floats(2, 4) > 0}
    assert_like_onnx_runtime(truexec, graph(body, inputs, fill=fill, width=ints(3)), inputs)
    assert ("nonzero" in truexec("build", "model.onnx", "-o", "e", "--dump-plan").stdout) != is_uniform


def test_a_floored_quotient_is_exact_in_fp16(truexec):
    inputs = {"x": 41 * np.arange(64, dtype="f")}
    path = truexec.save(graph("q = Div(x, width) y = Floor(q)", inputs, width=np.float32(41)))
    assert truexec.run(path, inputs, "--precision", "fp16")["y"].tolist() == list(range(64))


def test_an_open_loop_runs_in_the_cpu_segment(truexec):
    path = truexec.save(
        graph(DOUBLING % ("Less(m, limit)", '"", yes'), {"x": reals(1, 2)}, limit=np.float32(100), yes=True)
    )
    truexec("build", path, "-o", "e")
    assert truexec.run("e", {"x": reals(1, 2)})["y"].tolist() == [64, 128]
    assert truexec.run("e", {"x": reals(30, 1)})["y"].tolist() == [120, 4]
    assert "shapes depend on data in Loop:y" in truexec("inspect", "e").stdout
    truexec.fails(
        "run",
        "e",
        "--inputs",
        truexec.save_arrays({"x": reals(0, 0)}),
        "--outputs",
        "y.npz",
        saying=["over 10000 steps"],
    )


def test_random_tensors_follow_their_distributions_and_seeds(truexec):
    body = """normal = RandomNormalLike<mean = 3.0, scale = 2.0>(x) coin = Bernoulli(x)
        seeded = RandomUniform<shape = [9999], low = -1.0, seed = 7.0>()
        dice = Multinomial<sample_size = 9999>(odds)"""
    inputs, odds = {"x": np.full(9999, 0.25, "f")}, np.log(reals([1, 3, 6]))
    first, second = (run(truexec, body, inputs, "normal, coin, seeded, dice", odds=odds) for _ in range(2))
    assert np.array_equal(first["seeded"], second["seeded"]) and np.any(first["coin"] != second["coin"])
    moments = [(first[name].mean(), first[name].std()) for name in ("normal", "coin", "seeded", "dice")]
    np.testing.assert_allclose(moments, [(3, 2), (0.25, 0.433), (0, 0.577), (1.5, 0.671)], atol=0.15)


def test_sequences_and_functions_leave_no_trace(truexec):
    model = graph(
        """parts = SplitToSequence<axis = 1>(x) first = SequenceAt(parts, zero)
        more = own.Scale<by = 3.0>(first)
        same = own.Scale(more) all = SequenceInsert(parts, same) rest = SequenceErase(all, zero)
        y = ConcatFromSequence<axis = 1>(rest)""",
        {"x": reals([1, 2, 3])},
        zero=0,
    )
    function = """<domain: "own", opset_import: ["" : 17]> Scale <by: float = 2.0> (a) => (b) {
        c = Constant<value_float: float = @by>() b = Mul(a, c) }"""
    model.functions.append(onnx.parser.parse_function(function))
    assert truexec.run(truexec.save(model), {"x": reals([1, 2, 3])})["y"].tolist() == [[2, 3, 6]]
