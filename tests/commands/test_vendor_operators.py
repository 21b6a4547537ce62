"""The operators of ONNX Runtime's optimizer and quantizers, against ONNX Runtime."""

import numpy as np
import pytest
from engine_models import floats
from graphs import assert_like_onnx_runtime, graph, ints, reals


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
    "positions": ints([0, 1, 2, 3, 4], [9, 3, 2, 7, 7]),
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
    "fours": int32(4, 4),
    "five": np.int32(5),
    "six": int32(6),
    "seven": np.int32(7),
    "unit": reals(1 / 256)[0],
    "z0": np.uint8(0),
}
GROUPED = "GroupQueryAttention<num_heads = 2, kv_num_heads = 1"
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
    "y = RotaryEmbedding(x, positions, cos, sin)",
    "y = RotaryEmbedding<interleaved = 1>(x, positions, cos, sin)",
    'y = DynamicQuantizeMatMul(x, w8, columns, "", b)',
    "y = MatMulIntegerToFloat(rows, w8, s, columns, z, z8, b)",
    "y = QGemm(rows, s, z, w8, s, z8, b32)",
    "y = QAttention<num_heads = 2>(tokens, w8, b, s, columns, mask, z)",
    "y = MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, w4, s4)",
    "y = MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, w4, s4, z4)",
]
QUANTIZED_NODES = [
    "y = QLinearAdd(q, s, z, q, t, z, t, z)",
    "y = QLinearMul(q, s, z, q, s, z, t, z)",
    "y = QLinearSigmoid(q, s, z, unit, z0)",
    "y = QLinearLeakyRelu<alpha = 0.1>(q, s, z, s, z)",
    "y = QLinearSoftmax<axis = 1, opset = 13>(q, s, z, unit, z0)",
    "y = QLinearConcat<axis = 1>(t, z, q, s, z, q, t, z)",
    "y = QLinearGlobalAveragePool<channels_last = 0>(q, s, z, s, z)",
    "y = QLinearAveragePool<kernel_shape = [3, 3], strides = [2, 2]>(q, s, z, s, z)",
    "y = QGemm(rows, s, z, w8, s, z8, b32, t, z)",
]


@pytest.mark.parametrize("node", FLOAT_NODES + QUANTIZED_NODES)
def test_an_operator_matches_onnx_runtime(truexec, node):
    outputs, call = node.split(" = ", 1)
    names = call.rsplit("(", 1)[1].rstrip(")").split(", ")
    inputs, weights = ({name: kind[name] for name in names if name in kind} for kind in (INPUTS, WEIGHTS))
    model = graph(f"{outputs} = com.microsoft.{call}", inputs, outputs.replace('"", ', ""), **weights)
    # A tie between two codes may round either way.
    assert_like_onnx_runtime(truexec, model, inputs, atol=1 if node in QUANTIZED_NODES else 1e-4)
