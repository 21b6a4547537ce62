"""What TensorRT's tools, MMDeploy and tf2onnx write beyond ONNX, against NumPy or the standard operators."""

import math

import ml_dtypes
import numpy as np
import pytest
from engine_models import floats
from graphs import graph, ints, reals, run
from quantized_models import bench, precisions

from driver import error, reference

E4M3, E2M1, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu


def rounded(values, kind):
    limit = float(ml_dtypes.finfo(kind).max)
    return np.clip(values, -limit, limit).astype(kind).astype(np.float32)


@pytest.mark.parametrize("domain", ["trt.", ""])
def test_tensorrts_fp8_nodes_are_qdq_and_run_in_8_bits(truexec, domain):
    q, dq = f"{domain}TRT_FP8QuantizeLinear", f"{domain}TRT_FP8DequantizeLinear"
    body = f"a = {q}(x, s) b = {dq}(a, s) c = {q}(w, s) d = {dq}(c, s) [gemm] y = MatMul(b, d)"
    inputs, w = {"x": floats(4, 32)}, floats(32, 32)
    path = truexec.save(graph(body, inputs, s=np.float32(1 / 256), w=w))
    wanted = rounded(inputs["x"] * 256, E4M3) @ rounded(w * 256, E4M3) / 256**2
    assert error(truexec.run(path, inputs), {"y": wanted}) < 1e-3
    found = truexec.json("inspect", path)["model"]["quantization"]
    assert (found["quantize_nodes"], found["dequantize_nodes"], found["flops_share"]) == (2, 2, 1)
    assert precisions(bench(truexec, path, "--precision", "fp8"))["gemm"] == "fp8"


def test_fp8_nodes_between_casts_run_in_8_bits(truexec):
    side = """{0}1 = Cast<to = 1>({0}) {0}2 = trt.TRT_FP8QuantizeLinear({0}1, s)
        {0}3 = trt.TRT_FP8DequantizeLinear({0}2, s) {0}4 = Cast<to = 10>({0}3)"""
    body = f"{side.format('x')} {side.format('w')} t = Transpose(w4) [gemm] y = MatMul(x4, t)"
    x, w = floats(4, 32).astype(np.float16), floats(32, 32).astype(np.float16)
    path = truexec.save(graph(body, {"x": x}, s=np.float32(1 / 64), w=w))
    wanted = (rounded(x * 64, E4M3) @ rounded(w * 64, E4M3).T / 64**2).astype(np.float16)
    assert error(truexec.run(path, {"x": x}), {"y": wanted}) < 1e-3
    assert precisions(bench(truexec, path))["gemm"] == "fp8"


@pytest.mark.parametrize("blocks", ["<axis = 0, block_size = 8>", "<axis = 0>", ""])
def test_tensorrts_int4_nodes_round_each_block(truexec, blocks):
    body = f"q = trt.TRT_INT4QuantizeLinear{blocks}(x, s) y = trt.TRT_INT4DequantizeLinear{blocks}(q, s)"
    x, s = floats(16, 6), np.abs(floats(2, 6)) / 4
    spread = s.repeat(8, 0)
    assert np.array_equal(run(truexec, body, {"x": x}, s=s)["y"], np.rint(x / spread).clip(-8, 7) * spread)


FP4_WEIGHTS = (floats(8, 64) * 3).astype(E2M1)
BLOCKS = "<axis = -1, block_size = 16>"


@pytest.mark.parametrize(
    ("body", "scales"),
    [
        (f"w = DequantizeLinear{BLOCKS}(q, s)", np.abs(floats(8, 4))),
        (f"w = DequantizeLinear{BLOCKS}(q, s)", np.abs(floats(8, 4)).astype(E4M3)),
        (f"w = DequantizeLinear{BLOCKS}(q, s)", (2.0 ** np.arange(-16, 16)).reshape(8, 4).astype(E8M0)),
        (f"f = DequantizeLinear(s, one) w = trt.DequantizeLinear{BLOCKS}(q, f)", floats(8, 4).astype(E4M3)),
    ],
)
def test_fp4_weights_take_their_block_scales(truexec, body, scales):
    x, weights = floats(3, 64), FP4_WEIGHTS.astype(np.float32) * scales.astype(np.float32).repeat(16, 1)
    body += " y = Gemm<transB = 1>(x, w)"
    model = graph(body, {"x": x}, opset=24, q=FP4_WEIGHTS, s=scales, one=np.float32(1))
    truexec("build", truexec.save(model), "-o", "e")
    assert error(truexec.run("e", {"x": x}), {"y": x @ weights.T}) < 1e-5


def test_onnx_runtimes_block_scaled_matmuls(truexec):
    x, scales, fp8 = floats(3, 64), np.abs(floats(8, 4)).astype(E4M3), floats(8, 64).astype(E4M3)
    spread, codes = scales.astype(np.float32).repeat(16, 1), FP4_WEIGHTS.view(np.uint8)
    weights = {"q": codes[:, ::2] | codes[:, 1::2] << 4, "s": scales.view(np.uint8), "g": np.float32(0.5)}
    found = run(truexec, "y = com.microsoft.MatMulBlockQuantizedFp4Weight(x, q, s, g)", {"x": x}, **weights)
    assert error(found, {"y": x @ (FP4_WEIGHTS.astype(np.float32) * spread / 2).T}) < 1e-5
    body = "y = com.microsoft.MatMulBlockQuantizedFp8Weight<block_size = 16>(x, q, s, g)"
    found = run(truexec, body, {"x": x}, q=fp8, s=scales.astype(np.float32), g=np.float32(0.5))
    assert error(found, {"y": rounded(x * 2, E4M3) / 2 @ (fp8.astype(np.float32) * spread).T}) < 1e-5


@pytest.mark.parametrize("call", ["QuantizeLinear<output_dtype = 23>(x, s)", "QuantizeLinear(x, s, z2)"])
def test_quantizing_to_fp4_rounds_ties_to_even_and_saturates(truexec, call):
    x = np.arange(-64, 65, dtype=np.float32) / 8
    body = f"z2 = Identity(z) q = {call} y = DequantizeLinear(q, s)"
    found = run(truexec, body, {"x": x}, opset=23, s=np.float32(1), z=np.zeros((), E2M1))
    assert np.array_equal(found["y"], rounded(x, E2M1))


def block_round_trip(x, block, kind, round_scale):
    maxima = np.abs(x).reshape(len(x), -1, block).max(2)
    scales = round_scale(maxima / np.float32(ml_dtypes.finfo(kind).max)).repeat(block, 1)
    return rounded(x / np.where(scales == 0, 1, scales), kind) * scales


ACTIVATIONS = floats(4, 64) * reals(1, 0, 30, 0.01)[:, None]
GLOBAL_SCALE = np.abs(ACTIVATIONS).max() / np.float32(6 * 448)
NVFP4 = (16, E2M1, lambda scale: rounded(scale / GLOBAL_SCALE, E4M3) * GLOBAL_SCALE)
DYNAMIC = {
    f"""q, s = trt.TRT_FP4DynamicQuantize<axis = -1, block_size = 16, scale_type = 17>(x, g)
        f = trt.DequantizeLinear(s, g) y = trt.DequantizeLinear{BLOCKS}(q, f)""": NVFP4,
    "y = trt.TRT_FP4QDQ<block_size = 16>(x)": NVFP4,
    """q, s = trt.TRT_MXFP8DynamicQuantize<output_dtype = 17>(x)
        y = trt.TRT_MXFP8DequantizeLinear<axis = -1, block_size = 32, output_dtype = 1>(q, s)""": (
        32,
        E4M3,
        lambda scale: 2 ** np.ceil(np.log2(np.maximum(scale, 1e-30))),
    ),
    """q, s = trt.TRT_DynamicQuantize<block_shape = [1, -1], scale_type = 1, output_type = 17>(x)
        y = trt.TRT_BlockDequantize<block_shape = [1, -1]>(q, s)""": (64, E4M3, lambda scale: scale),
}


@pytest.mark.parametrize("body", DYNAMIC)
def test_dynamic_quantization_scales_each_block(truexec, body):
    found = run(truexec, body, {"x": ACTIVATIONS}, g=GLOBAL_SCALE)
    np.testing.assert_allclose(found["y"], block_round_trip(ACTIVATIONS, *DYNAMIC[body]), rtol=1e-5)


def test_weights_that_an_export_left_unquantized_are_refused(truexec):
    model = graph("y = trt.TRT_MXFP8DequantizeLinear(x, s)", {"x": floats(2, 32)}, s=np.float32(1))
    truexec.fails("build", truexec.save(model), "-o", "e", saying=["float32", "finish the export"])


@pytest.mark.parametrize(("dtype", "end", "rtol"), [(np.float32, 9, 1e-5), (np.float64, 26, 1e-12)])
def test_erfc_keeps_its_digits_in_the_tail(truexec, dtype, end, rtol):
    x = np.append(np.linspace(-6, end, 999), [0, 1e30, np.inf, -np.inf, np.nan]).astype(dtype)
    wanted = [math.erfc(value) for value in x]
    np.testing.assert_allclose(run(truexec, "y = Erfc(x)", {"x": x})["y"], wanted, rtol=rtol)


def test_keras_gelu_through_erfc_is_one_kernel(truexec):
    body, inputs = "a = Mul(x, root) b = Erfc(a) c = Mul(x, half) y = Mul(c, b)", {"x": floats(2, 9)}
    found = run(truexec, body, inputs, opset=15, root=np.float32(-(0.5**0.5)), half=np.float32(0.5))
    assert error(found, reference(graph("y = Gelu(x)", inputs, opset=20), inputs)) < 1e-5
    assert len(bench(truexec, "model.onnx")["plan"]["kernels"]) == 1


DEFORMABLE = "stride = [2, 1], padding = [1, 0], dilation = [1, 1], groups = 2, deform_groups = 1"
STANDARD = "DeformConv<strides = [2, 1], pads = [1, 0, 1, 0], group = 2>"
BINS = "output_height = 2, output_width = 3, sampling_ratio = 2, spatial_scale = 0.5"
MMDEPLOY = {
    **{
        f"""grid_sampler<interpolation_mode = {mode}, padding_mode = {edge}, align_corners = {edge % 2}>
            (x, grid)""": (
            f'GridSample<mode = "{name}", padding_mode = "{padding}", align_corners = {edge % 2}>(x, grid)'
        )
        for mode, name in enumerate(["linear", "nearest", "cubic"])
        for edge, padding in enumerate(["zeros", "border", "reflection"])
    },
    "TRTInstanceNormalization<epsilon = 0.1>(x, b, b)": "InstanceNormalization<epsilon = 0.1>(x, b, b)",
    f"MMCVDeformConv2d<{DEFORMABLE}, im2col_step = 32>(x, offsets, w)": f"{STANDARD}(x, w, offsets)",
    f"MMCVModulatedDeformConv2d<{DEFORMABLE}>(x, offsets, mask, w, b)": f"{STANDARD}(x, w, offsets, b, mask)",
    f'MMCVRoiAlign<{BINS}, aligned = 1, mode = "avg">(x, numbered)': f"RoiAlign<{BINS}>(x, regions, images)",
    "GatherTopk(x, picks)": "GatherND<batch_dims = 1>(x, columns)",
}


@pytest.mark.parametrize("call", MMDEPLOY)
def test_an_mmdeploy_plugin_matches_the_standard_operator(truexec, call):
    regions, picks = reals([1, 2, 9, 7], [0, 0, 4, 4]), ints([3, 0], [1, 1])
    inputs = {"x": floats(2, 4, 5, 6), "grid": floats(2, 3, 4, 2), "offsets": floats(2, 18, 3, 4)}
    weights = {"w": floats(4, 2, 3, 3), "b": floats(4), "mask": floats(2, 9, 3, 4), "images": ints(1, 0)}
    weights |= {"regions": regions, "numbered": np.c_[reals(1, 0), regions]}
    weights |= {"picks": picks, "columns": picks[..., None]}
    wanted = reference(graph(f"y = {MMDEPLOY[call]}", inputs, opset=20, **weights), inputs)
    assert error(run(truexec, f"y = mmdeploy.{call}", inputs, opset=11, **weights), wanted) < 1e-5


def test_deformable_attention_sums_samples_of_each_level(truexec):
    shapes, starts = ints([3, 4], [2, 2]), ints(0, 12)
    inputs = {"v": floats(2, 16, 2, 5), "at": floats(2, 3, 2, 2, 4, 2) / 3 + 0.5, "w": floats(2, 3, 2, 2, 4)}
    wanted = np.zeros((2, 3, 2, 5), np.float32)
    for (image, query, head, level, point), weight in np.ndenumerate(inputs["w"]):
        (height, width), start = shapes[level], starts[level]
        x, y = inputs["at"][image, query, head, level, point] * (width, height) - 0.5
        shares = np.outer(1 - abs(np.arange(height) - y).clip(0, 1), 1 - abs(np.arange(width) - x).clip(0, 1))
        wanted[image, query, head] += (
            weight * shares.ravel() @ inputs["v"][image, start:, head][: shares.size]
        )
    for name, shape in [
        ("mmdeploy.MMCVMultiScaleDeformableAttention", (2, 3, 10)),
        ("MultiscaleDeformableAttnPlugin_TRT", (2, 3, 2, 5)),
    ]:
        found = run(truexec, f"y = {name}(v, shapes, starts, at, w)", inputs, shapes=shapes, starts=starts)
        assert error(found, {"y": wanted.reshape(shape)}) < 1e-5


# The first two overlap with an IoU of 0.94, and the third reaches outside the image.
BOXES = reals([0.1, 0.1, 0.4, 0.4], [0.11, 0.1, 0.41, 0.4], [0.6, 0.6, 1.2, 0.9])
SCORES = reals([0.9, 0.1], [0.5, 0.8], [0.05, 0.7])
BATCHED_NMS = {"shareLocation": 1, "backgroundLabelId": -1, "numClasses": 2, "topK": 4, "keepTopK": 4}
BATCHED_NMS |= {"scoreThreshold": 0.3, "iouThreshold": 0.5, "isNormalized": 1, "clipBoxes": 0}


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({}, [(0, 0), (1, 1), (2, 1)]),
        ({"clipBoxes": 1}, [(0, 0), (1, 1), (2, 1)]),
        ({"shareLocation": 0}, [(0, 0), (1, 1), (2, 1)]),
        ({"backgroundLabelId": 0}, [(1, 1), (2, 1)]),
        ({"topK": 1}, [(0, 0), (1, 1)]),
        ({"scoreThreshold": 0.7}, [(0, 0), (1, 1)]),
        ({"iouThreshold": 0.96}, [(0, 0), (1, 1), (2, 1), (1, 0)]),
        # With one added to each side, the IoU is 0.98.
        ({"iouThreshold": 0.96, "isNormalized": 0}, [(0, 0), (1, 1), (2, 1)]),
        ({"isNormalized": 0, "caffeSemantics": 0}, [(0, 0), (1, 1), (2, 1), (1, 0)]),
    ],
)
def test_batched_nms_honours_each_attribute(truexec, changes, kept):
    settings = BATCHED_NMS | changes
    by_class = BOXES[:, None] + reals(0, 0 if settings["shareLocation"] else 5)[:, None]
    inputs = {"b": by_class[None, :, : 2 - settings["shareLocation"]], "s": SCORES[None]}
    listed = ", ".join(f"{name} = {value}" for name, value in settings.items())
    found = run(truexec, f"n, r, p, c = BatchedNMSDynamic_TRT<{listed}>(b, s)", inputs, "n, r, p, c")
    (boxes, classes), empty = zip(*kept, strict=True), 4 - len(kept)
    corners = by_class[boxes, classes].clip(0, 1 if settings["clipBoxes"] else 99)
    assert found["n"].tolist() == [[len(kept)]] and found["c"].tolist() == [[*classes, *[-1] * empty]]
    assert np.array_equal(found["r"][0], np.pad(corners, [(0, empty), (0, 0)]))
    assert np.array_equal(found["p"][0], np.pad(SCORES[boxes, classes], (0, empty)))


def test_the_other_batched_nms_plugins_have_their_own_outputs(truexec):
    inputs = {"b": np.stack([BOXES[:, None]] * 2), "s": np.stack([SCORES, SCORES / 2.5])}
    listed = ", ".join(f"{name} = {value}" for name, value in BATCHED_NMS.items())
    found = run(truexec, f"n, r, p, c = BatchedNMS_TRT<{listed}>(b, s)", inputs, "n, r, p, c")
    assert found["n"].tolist() == [3, 2]
    body = """d, c, i = mmdeploy.TRTBatchedNMS<num_classes = 2, background_label_id = -1, iou_threshold = 0.5,
        score_threshold = 0.3, topk = 4, keep_topk = 4, is_normalized = 0, clip_boxes = 0,
        return_index = 1>(b, s)"""
    other = run(truexec, body, inputs, "d, c, i")
    assert np.array_equal(other["d"], np.concatenate([found["r"], found["p"][..., None]], 2))
    assert np.array_equal(other["c"], found["c"]) and other["i"].tolist() == [[0, 1, 2, -1], [0, 1, -1, -1]]
