"""The operators of ONNX Runtime's optimizer and quantizers, against ONNX Runtime."""

import numpy as np
import pytest
from engine_models import floats
from graphs import assert_like_onnx_runtime, graph, ints, reals, run
from onnx import TensorProto, helper
from quantized_models import bench

from driver import error, reference


def codes(*shape, dtype=np.uint8):
    return (floats(*shape) * 1000).astype(np.int64).astype(dtype)


def int32(*values):
    return ints(*values, dtype=np.int32)


MASK = int32([1, 1, 1, 1, 1], [1, 1, 1, 0, 0])
ANGLES = floats(16, 8)
INPUTS = {
    "x": floats(2, 5, 32),
    "x2": floats(2, 5, 32, seed=1),
    "x3": floats(2, 5, 32, seed=2),
    "matrix": floats(5, 32),
    "narrow": floats(2, 5, 16),
    "narrow2": floats(2, 5, 16, seed=1),
    "image": floats(2, 4, 6, 6),
    "past": floats(2, 2, 3, 16),
    "both": floats(2, 2, 2, 3, 16),
    "cache": floats(1, 1, 9, 16),
    "token": floats(1, 1, 64),
    "mask": MASK,
    "lengths": int32(5, 3),
    "ids": MASK + int32(0, 1, 2, 3, 4),
    "bias": floats(1, 2, 5, 5),
    "q": codes(2, 4, 6, 6),
    "tokens": codes(2, 5, 32),
    "rows": codes(5, 32),
    "is_on": floats(2, 4, 6, 6) > 0,
    "grid": floats(2, 3, 3, 2),
    "place": ints([11]),
    "slopes": floats(1, 2, 1, 7),
    "positions": ints([0, 1, 2, 3, 4], [9, 3, 2, 7, 7]),
    "short": floats(2, 3, 32),
    "lone": floats(2, 1, 32),
    "headed": floats(2, 2, 5, 16),
    "sum": floats(2, 4, 4, 4),
    "spans": int32(5, 4, 1, 0),
    "cube": (floats(2, 5, 5) > -1).astype(np.int32),
    "caches": floats(2, 1, 9, 16),
    "tokens2": floats(2, 1, 64),
    "three": floats(1, 3, 64),
    "pixels": codes(2, 6, 6, 4),
}
# Without VNNI, ONNX Runtime's sums saturate on weights of more than 7 bits.
WEIGHTS = {
    "v1": floats(32),
    "v2": floats(32, seed=1),
    "w": floats(32, 96) / 6,
    "b": floats(96),
    "filter": floats(4, 4, 3, 3),
    "table": floats(16, 32),
    "table2": floats(16, 32, seed=1),
    "cos": np.cos(ANGLES),
    "sin": np.sin(ANGLES),
    "s": np.float32(0.02),
    "t": np.float32(0.05),
    "z": np.uint8(120),
    "w8": codes(32, 96, dtype=np.int8) // 2,
    "z8": np.int8(0),
    "b32": codes(96, dtype=np.int32),
    "columns": np.abs(floats(96)) / 100,
    "t8": codes(16, 32),
    "v8": codes(32),
    "w4": codes(6, 2, 8),
    "s4": floats(12),
    "z4": codes(6),
    "table4": codes(16, 16),
    "blocks": floats(16, 2),
    "middles": codes(16, 1),
    "fours": int32(4, 4),
    "five": np.int32(5),
    "six": int32(6),
    "seven": np.int32(7),
    "unit": reals(1 / 256)[0],
    "z0": np.uint8(0),
    "sinks": reals(1.5, -0.5),
    "uneven": int32(4, 2),
    "ragged": int32(6, 3),
    "cos4": np.cos(ANGLES[:, :4]),
    "sin4": np.sin(ANGLES[:, :4]),
    "b4": floats(4),
    "w80": floats(32, 80) / 6,
    "b80": floats(80),
    "w8bit": codes(6, 2, 16),
    "w2": codes(6, 2, 4),
    "nibbles": codes(96),
}
GROUPED = "GroupQueryAttention<num_heads = 2, kv_num_heads = 1"
DECODING = 'token, "", "", cache, cache, six, seven'
FLOAT_NODES = [
    "y = Gelu(x)",
    "y = FastGelu(x, v1)",
    "y = QuickGelu(x)",
    "y = FusedMatMul<alpha = 0.5, transB = 1>(x, x2)",
    "y = FusedMatMul<transBatchA = 1, transBatchB = 1, transA = 1>(x, x2)",
    'y = FusedGemm<activation = "LeakyRelu", activation_alpha = 0.1>(matrix, w, b)',
    'y = FusedConv<activation = "Clip", activation_params = [0.0, 6.0], pads = [1, 1, 1, 1]>(image, filter)',
    'y, "", "", sum = SkipLayerNormalization<epsilon = 0.1>(x, x2, v1, v2, v1)',
    'y, "", "", sum = SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, x2, v1)',
    "y, count = EmbedLayerNormalization(ids, mask, table, table2, table, v1, v2, mask)",
    "y, n = QEmbedLayerNormalization(ids, mask, t8, t8, t8, v8, v8, mask, s, t, s, t, s, z, z, z0, z, z0)",
    "y = Attention<num_heads = 2>(x, w, b, mask)",
    "y = Attention<num_heads = 4, scale = 0.3>(x, w, b, lengths)",
    'y = Attention<num_heads = 2>(x, w, b, mask, "", bias)',
    'y, present = Attention<num_heads = 2, unidirectional = 1>(x, w, b, "", both)',
    "y = MultiHeadAttention<num_heads = 2>(x, x2, x3, b, mask, bias)",
    'y, k, v = MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x2, x, "", "", "", past, past)',
    f'y, keys, values = {GROUPED}, do_rotary = 1>(x, narrow, narrow2, "", "", fours, five, cos, sin)',
    f'y, keys, values = {GROUPED}, local_window_size = 3>(token, "", "", cache, cache, six, seven)',
    f'y, k, v = {GROUPED}, do_rotary = 1>(token, "", "", cache, cache, six, seven, cos, sin, place, slopes)',
    "y = TransposeMatMul<transB = 1>(x, x2)",
    "y = GridSample(image, grid)",
    "y = GatherBlockQuantized<block_size = 16>(table4, positions, blocks)",
    "y = GatherBlockQuantized<block_size = 16>(table4, positions, blocks, middles)",
    "y = RotaryEmbedding(x, positions, cos, sin)",
    "y = RotaryEmbedding<interleaved = 1>(x, positions, cos, sin)",
    'y = DynamicQuantizeMatMul(x, w8, columns, "", b)',
    "y = MatMulIntegerToFloat(rows, w8, s, columns, z, z8, b)",
    "y = QGemm(rows, s, z, w8, s, z8, b32)",
    "y = QAttention<num_heads = 2>(tokens, w8, b, s, columns, mask, z)",
    "y = MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, w4, s4)",
    "y = MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, w4, s4, z4)",
    "y = MatMulNBits<K = 32, N = 6, bits = 8, block_size = 16>(x, w8bit, s4)",
    "y = MatMulNBits<K = 32, N = 6, bits = 2, block_size = 16>(x, w2, s4, z4)",
    "y = MatMulBnb4<K = 32, N = 6, block_size = 16, quant_type = 0>(x, nibbles, s4)",
    "y = MatMulBnb4<K = 32, N = 6, block_size = 16, quant_type = 1>(x, nibbles, s4)",
    "y = MultiHeadAttention<num_heads = 2, unidirectional = 1>(short, x, x2)",
    "y = MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, short, short)",
    "y = MultiHeadAttention<num_heads = 2, unidirectional = 1>(lone, x, x2)",
    'y, k, v = MultiHeadAttention<num_heads = 2, unidirectional = 1>(short, x, x2, "", "", "", past, past)',
    "y = MultiHeadAttention<num_heads = 2, mask_filter_value = -1.5, scale = 0.1>(x, x2, x3, b, mask)",
    "y = MultiHeadAttention<num_heads = 2>(x, headed, headed, b)",
    'y = MultiHeadAttention<num_heads = 2>(x, x2, x3, "", lengths)',
    'y = MultiHeadAttention<num_heads = 2>(x, x2, x3, "", cube)',
    "y = Attention<num_heads = 2, mask_filter_value = -1.5, unidirectional = 1>(x, w, b, mask)",
    "y = Attention<num_heads = 2>(x, w, b, spans)",
    "y = Attention<num_heads = 2>(x, w, b, cube)",
    "y = Attention<num_heads = 2, qkv_hidden_sizes = [32, 32, 16]>(x, w80, b80)",
    "y = QAttention<num_heads = 2, unidirectional = 1, scale = 0.1>(tokens, w8, b, s, columns, mask, z)",
    f'y, k, v = {GROUPED}>(x, narrow, narrow2, "", "", fours, five, "", "", "", "", sinks)',
    f'y, k, v = {GROUPED}>(x, narrow, narrow2, "", "", uneven, five)',
    f'y, k, v = {GROUPED}, smooth_softmax = 1>(x, narrow, narrow2, "", "", fours, five)',
    f'y, k, v = {GROUPED}, causal = 0>(x, narrow, narrow2, "", "", fours, five)',
    f'y, k, v = {GROUPED}, softcap = 0.5, scale = 0.3>({DECODING}, "", "", "", slopes)',
    f'y, k, v = {GROUPED}, local_window_size = 2>({DECODING}, "", "", "", slopes, sinks)',
    f'y, k, v = {GROUPED}, do_rotary = 1>(three, "", "", cache, cache, six, seven, cos, sin)',
    f"""y, k, v = {GROUPED}, do_rotary = 1, rotary_interleaved = 1>
        (tokens2, "", "", caches, caches, ragged, seven, cos, sin, "", "", sinks)""",
    f'y, k, v = {GROUPED}, causal = 0>(tokens2, "", "", caches, caches, ragged, seven)',
    "y = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>(x, positions, cos4, sin4)",
    "y = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>(headed, positions, cos4, sin4)",
    'y = FusedConv<activation = "HardSwish">(image, filter)',
    'y = FusedConv<activation = "HardSigmoid", activation_params = [0.1, 0.3]>(image, filter, b4, sum)',
    'y = FusedConv<activation = "LeakyRelu", activation_params = [0.3]>(image, filter)',
    *(
        f'y = FusedGemm<activation = "{name}"{parameters}>(matrix, w, b)'
        for name, parameters in {
            "Elu": ", activation_alpha = 0.7",
            "HardSigmoid": ", activation_alpha = 0.3, activation_beta = 0.1",
            "ParametricSoftplus": ", activation_alpha = 0.3, activation_beta = 1.5",
            "ScaledTanh": ", activation_alpha = 0.3, activation_beta = 1.5",
            "Selu": ", activation_alpha = 1.2, activation_gamma = 0.7",
            "Softplus": "",
            "Softsign": "",
            "ThresholdedRelu": ", activation_alpha = 0.4",
        }.items()
    ),
]
QUANTIZED_NODES = [
    "y = QLinearAdd(q, s, z, q, t, z, t, z)",
    "y = QLinearMul(q, s, z, q, s, z, t, z)",
    "y = QLinearWhere(is_on, q, s, z, q, t, z, t, z)",
    "y = QLinearSigmoid(q, s, z, unit, z0)",
    "y = QLinearLeakyRelu<alpha = 0.1>(q, s, z, s, z)",
    "y = QLinearSoftmax<axis = 1, opset = 13>(q, s, z, unit, z0)",
    "y = QLinearConcat<axis = 1>(t, z, q, s, z, q, t, z)",
    "y = QLinearGlobalAveragePool<channels_last = 0>(q, s, z, s, z)",
    "y = QLinearAveragePool<kernel_shape = [3, 3], strides = [2, 2]>(q, s, z, s, z)",
    "y = QGemm(rows, s, z, w8, s, z8, b32, t, z)",
    "y = QGemm<alpha = 0.5>(rows, s, z, w8, s, z8, b32, t, z)",
    "y = QLinearSoftmax<axis = 2, opset = 11>(q, s, z, unit, z0)",
    "y = QLinearGlobalAveragePool<channels_last = 1>(pixels, s, z, s, z)",
    """y = QLinearAveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1,
        channels_last = 1>(pixels, s, z, s, z)""",
    "y = QLinearAveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(q, s, z, s, z)",
]


def single(node):
    """A model of one node, and its inputs."""
    outputs, call = node.split(" = ", 1)
    names = call.rsplit("(", 1)[1].rstrip(")").split(", ")
    inputs, weights = ({name: kind[name] for name in names if name in kind} for kind in (INPUTS, WEIGHTS))
    return graph(f"{outputs} = com.microsoft.{call}", inputs, outputs.replace('"", ', ""), **weights), inputs


@pytest.mark.parametrize("node", FLOAT_NODES + QUANTIZED_NODES)
def test_an_operator_matches_onnx_runtime(truexec, node):
    model, inputs = single(node)
    # A tie between two codes may round either way.
    assert_like_onnx_runtime(truexec, model, inputs, atol=1 if node in QUANTIZED_NODES else 1e-4)


REFUSED = {
    "y = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>(x, positions, cos, sin)": "4 columns",
    "y = RotaryEmbedding<rotary_embedding_dim = 8>(x, positions, cos4, sin4)": "num_heads",
    f"y, k, v = {GROUPED}, do_rotary = 1>({DECODING})": "cos_cache",
    f"y, k, v = {GROUPED}, causal = 0, local_window_size = 2>({DECODING})": "causal=1",
    'y = FusedConv<activation = "Relu", activation_params = [1.0]>(image, filter)': "activation_params",
}


@pytest.mark.parametrize("node", REFUSED)
def test_an_attribute_that_cannot_be_honoured_is_refused(truexec, node):
    truexec.fails("build", truexec.save(single(node)[0]), "-o", "e", saying=[REFUSED[node]])


def test_attention_with_sinks_is_one_kernel(truexec):
    node = f'y, k, v = {GROUPED}>(x, narrow, narrow2, "", "", fours, five, "", "", "", "", sinks)'
    model, inputs = single(node)
    report = bench(
        truexec, truexec.save(model), "--precision", "fp16", "--inputs", truexec.save_arrays(inputs)
    )
    assert [kernel["kind"] for kernel in report["plan"]["kernels"] if kernel["flops"]] == ["attention"]


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
def test_a_table_of_4_bit_numbers_matches_onnx_runtime(truexec, kind):
    inputs, call = {"ids": INPUTS["positions"]}, "GatherBlockQuantized<block_size = 16>(table, ids, scales)"
    model = graph(f"y = com.microsoft.{call}", inputs, scales=floats(16, 2))
    model.graph.initializer.append(helper.make_tensor("table", kind, [16, 32], codes(256).tobytes(), True))
    assert_like_onnx_runtime(truexec, model, inputs)


def test_a_quantized_lstm_is_within_onnx_runtimes_rounding(truexec):
    call = """DynamicQuantizeLSTM<hidden_size = 3, direction = "bidirectional">
        (x, w, r, b, "", "", "", "", s, z, t, u)"""
    weights = {"w": codes(2, 32, 12, dtype=np.int8) // 2, "r": codes(2, 3, 12, dtype=np.int8) // 2}
    scales = {"s": reals(0.004, 0.005), "t": np.abs(floats(2, 12)) / 100}
    zeros = {"z": np.zeros(2, np.int8), "u": np.zeros((2, 12), np.int8)}
    inputs = {"x": INPUTS["x"]}
    model = graph(f"y = com.microsoft.{call}", inputs, b=floats(2, 24), **weights, **scales, **zeros)
    assert error(truexec.run(truexec.save(model), inputs), reference(model, inputs)) < 0.02


FIRST, LAST = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
GROUP_NORM = "GroupNormalization<num_groups = 2>"
SPREAD = "p{0} = Gather<axis = 3>(packed, {0}) {1} = Reshape(p{0}, flat)"
HEAD_NORM = """{0}1 = Reshape({0}, heads) {0}0 = SimplifiedLayerNormalization<epsilon = 0.1>({0}1, gain)
    {0}3 = Reshape({0}0, flat)"""
# ONNX Runtime has these only for GPUs, so each is compared with what it stands for.
SPELLED_OUT = {
    "BiasAdd(x, v1, x2)": "y = Sum(x, v1, x2)",
    "BiasSplitGelu(x, v1)": """s = Add(x, v1) a, g = Split<axis = 2, num_outputs = 2>(s)
        h = Gelu(g) y = Mul(a, h)""",
    'FusedConv<activation = "Silu">(image, filter)': "c = Conv(image, filter) s = Sigmoid(c) y = Mul(c, s)",
    'NhwcFusedConv<activation = "Elu", activation_params = [0.5]>(pixels, filter, c1)': f"""
        i = {FIRST}(pixels) c = Conv(i, filter, c1) e = Elu<alpha = 0.5>(c) y = {LAST}(e)""",
    'FusedMatMulActivation<activation = "Softmax", activation_axis = 1>(x, w)': """
        p = MatMul(x, w) y = Softmax<axis = 1>(p)""",
    f"""{GROUPED}, qk_norm_epsilon = 0.1>
        (x, narrow, narrow, "", "", fours, five, "", "", "", "", "", "", "", gain, gain)""": f"""
        {HEAD_NORM.format("x")} {HEAD_NORM.format("narrow")}
        y, k, v = com.microsoft.{GROUPED}>(x3, narrow3, narrow, "", "", fours, five)""",
    "GemmFastGelu(x, w, b)": "p = MatMul(x, w) y = com.microsoft.FastGelu(p, b)",
    "NhwcConv<strides = [1, 2]>(pixels, taps, c1)": f"""i = {FIRST}(pixels) f = {FIRST}(taps)
        o = Conv<strides = [1, 2]>(i, f, c1) y = {LAST}(o)""",
    "GroupNorm<groups = 2, activation = 0, channels_last = 0>(image, c1, c2)": f"""
        y = {GROUP_NORM}(image, c1, c2)""",
    "SkipGroupNorm<groups = 2, activation = 1>(pixels, c1, c2, skip, c2)": f"""k = Unsqueeze(skip, inner)
        s = Sum(pixels, k, c2) i = {FIRST}(s) n = {GROUP_NORM}(i, c1, c2) g = Sigmoid(n) o = Mul(n, g)
        y = {LAST}(o)""",
    "MultiHeadAttention<num_heads = 2>(packed)": f"""{SPREAD.format("zero", "q")} {SPREAD.format("one", "k")}
        {SPREAD.format("two", "v")} y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v)""",
    "MultiHeadAttention<num_heads = 2>(x, pair)": f"""{SPREAD.format("zero", "k")} {SPREAD.format("one", "v")}
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, k, v)""".replace("packed", "pair"),
}


@pytest.mark.parametrize("call", SPELLED_OUT)
def test_an_operator_for_gpus_matches_its_definition(truexec, call):
    inputs = {name: INPUTS[name] for name in ("x", "x2", "image", "narrow")} | {"pixels": floats(2, 5, 6, 4)}
    inputs |= {"packed": floats(2, 5, 2, 3, 16), "pair": floats(2, 7, 2, 2, 16), "skip": floats(2, 4)}
    weights = {name: WEIGHTS[name] for name in ("v1", "w", "b", "filter", "fours", "five")}
    weights |= {"zero": 0, "one": 1, "two": 2, "heads": ints(0, 0, -1, 16), "gain": floats(16)}
    weights |= {"c1": floats(4), "c2": floats(4, seed=1), "taps": floats(4, 2, 3, 4)}
    weights |= {"inner": ints(1, 2), "flat": ints(0, 0, -1)}
    wanted = reference(graph(SPELLED_OUT[call], inputs, opset=21, **weights), inputs)
    assert error(run(truexec, f"y = com.microsoft.{call}", inputs, opset=21, **weights), wanted) < 1e-5


def test_a_model_laid_out_for_one_processor_says_how_to_save_it(truexec):
    path = truexec.save(graph("y = com.microsoft.nchwc.ReorderInput(x)", {"x": INPUTS["image"]}))
    truexec.fails("build", path, "-o", "e", saying=["nchwc.ReorderInput", "ORT_ENABLE_EXTENDED"])
