"""4-bit and 8-bit weights, as quantizers write them: they agree with ONNX Runtime, and stay packed."""

import numpy as np
import pytest
from engine_models import floats
from graphs import assert_like_onnx_runtime, graph
from onnx import TensorProto, helper
from quantized_models import bench

INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
COLUMNS = 48
ROWS = pytest.mark.parametrize("rows", [2, 70])


def integers(*shape, low=0, high=256, dtype=np.uint8):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def matmuls(truexec, model, inputs):
    """What each says of its weights, once the model is found to be right."""
    assert_like_onnx_runtime(truexec, model, inputs)
    kernels = bench(truexec, truexec.save(model))["plan"]["kernels"]
    return [kernel["name"].split()[-1] for kernel in kernels if kernel["flops"]]


@ROWS
@pytest.mark.parametrize(
    ("k", "block", "kept"),
    [(256, 64, "int4/64"), (576, 128, "int4/64"), (192, 192, "int4/64"), (96, 24, "K=96")],
)
def test_blocks_of_any_size_are_cut_into_those_that_kernels_take(truexec, rows, k, block, kept):
    inputs, per_block = {"x": floats(rows, k)}, (-(-k // block), COLUMNS)
    model = graph(
        f"w = DequantizeLinear<axis = 0, block_size = {block}>(codes, scales, zeros) y = MatMul(x, w)",
        inputs,
        opset=21,
        codes=integers(k, COLUMNS, low=-8, high=8, dtype=INT4),
        scales=floats(*per_block) / 30,
        zeros=integers(*per_block, low=-8, high=8, dtype=INT4),
    )
    assert matmuls(truexec, model, inputs) == [kept]


@ROWS
@pytest.mark.parametrize(
    ("g_idx", "kept"),
    [
        (np.arange(128) // 32, "int4/32"),
        (np.random.default_rng(0).permutation(128) // 32, "int4/32"),
        (integers(128, high=4), "K=128"),
    ],
    ids=["in order", "act-order", "uneven"],
)
def test_gptq_names_the_block_of_each_channel(truexec, rows, g_idx, kept):
    inputs = {"x": floats(rows, 128)}
    model = graph(
        f"y = com.microsoft.MatMulNBits<K = 128, N = {COLUMNS}, block_size = 32>(x, codes, scales, zeros, g)",
        inputs,
        codes=integers(COLUMNS, 4, 16),
        scales=floats(COLUMNS * 4) / 30,
        # Beside `g_idx`, ONNX Runtime's CPU kernel is right only with zero points that are floats.
        zeros=integers(COLUMNS * 4, high=16, dtype=np.float32),
        g=g_idx.astype(np.int32),
    )
    assert matmuls(truexec, model, inputs) == [kept]


def test_a_table_whose_last_block_is_short_stays_packed(truexec):
    inputs = {"ids": integers(3, high=500, dtype=np.int64)}
    call = "y = com.microsoft.GatherBlockQuantized<block_size = 128>(table, ids, scales)"
    model = graph(call, inputs, table=integers(500, 96), scales=floats(500, 2))
    assert_like_onnx_runtime(truexec, model, inputs)
    assert bench(truexec, truexec.save(model))["plan"]["weight_bytes"] < 500 * 192
