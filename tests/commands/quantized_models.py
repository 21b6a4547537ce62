"""Small networks with the shapes that decide where Q/DQ nodes go, and helpers that look at the result."""

import numpy as np
import onnx
from engine_models import floats, model

PADDED = "pads = [1, 1, 1, 1]"


def filters(outputs, inputs, size=3, seed=0):
    return floats(outputs, inputs, size, size, seed=seed) / np.float32(np.sqrt(inputs) * size)


def residual_net(opset=17):
    """A stem with a pool, a block with a projected skip, a plain block, and a classifier."""
    text = f"""(float[batch, 3, height, width] x) => (float[batch, 20] y) {{
        [stem] a = Conv<{PADDED}>(x, w0, b)
        r = Relu(a)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], {PADDED}>(r)
        [branch] c = Conv<{PADDED}>(p, w1, b)
        [projection] d = Conv(p, w2)
        s = Add(c, d)
        t = Relu(s)
        [last] e = Conv<{PADDED}>(t, w3, b)
        u = Add(e, t)
        g = GlobalAveragePool(u)
        f = Flatten(g)
        [classifier] y = Gemm<transB = 1>(f, w4)
    }}"""
    weights = [filters(32, 3), filters(32, 32), filters(32, 32, 1), filters(32, 32, seed=1), floats(20, 32)]
    return model(text, opset, b=floats(32) / 4, **{f"w{i}": w for i, w in enumerate(weights)})


def pyramid_net(gain=1):
    """Pooling, upsampling, a split and a concatenation between convolutions, with a decoded head."""
    text = f"""(float[batch, 32, 8, 8] x) => (float[batch, 32, 8, 8] y) {{
        a = Conv<{PADDED}>(x, w0)
        left, right = Split<axis = 1>(a)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        b = Conv(p, w1)
        up = Resize<mode = "nearest">(b, , twice)
        wide = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(right)
        joined = Concat<axis = 1>(up, left, wide)
        [merge] c = Conv(joined, w2)
        boxes, logits = Split<axis = 1>(c)
        pixels = Mul(boxes, stride)
        scores = Sigmoid(logits)
        y = Concat<axis = 1>(pixels, scores)
    }}"""
    merge = filters(32, 64, 1)
    merge[:, :32] /= gain
    numbers = {"twice": np.float32([1, 1, 2, 2]), "stride": np.float32(640)}
    return model(text, w0=filters(32, 32), w1=filters(32, 32, 1) * gain, w2=merge, **numbers)


def encoder(outlier=1):
    """A transformer's layer. Two channels of its first norm are `outlier` times the others."""
    text = """(float[batch, length, 64] x) => (float[batch, length, 64] y) {
        n = LayerNormalization(x, gain)
        [query] q = MatMul(n, wq)
        [key] k = MatMul(n, wk)
        [value] v = MatMul(n, wv)
        keys = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, v)
        [output] o = MatMul(mixed, wo)
        s = Add(o, x)
        m = LayerNormalization(s, ones)
        [up] h = MatMul(m, w1)
        biased = Add(bias, h)
        a = Relu(biased)
        [down] d = MatMul(a, w2)
        y = Add(d, m)
    }"""
    gain = np.ones(64, np.float32)
    gain[[3, 40]] = outlier
    inputs = {f"w{name}": floats(64, 64, seed=i) / 16 / gain[:, None] for i, name in enumerate("qkv")}
    rest = {"wo": floats(64, 64, seed=3), "w1": floats(64, 128) / 8, "w2": floats(128, 64) / 11}
    return model(text, gain=gain, ones=np.ones(64, np.float32), bias=floats(128), **inputs, **rest)


def quantize(truexec, source, samples, *words):
    """The checked file that `quantize` writes, and the finished command."""
    calib = truexec.save_arrays(samples, "calib.npz") if isinstance(samples, dict) else samples
    done = truexec("quantize", truexec.save(source), "-o", "q.onnx", "--calib", calib, *words)
    onnx.checker.check_model(truexec.folder / "q.onnx", full_check=True)
    return onnx.load(truexec.folder / "q.onnx"), done


def activation_scales(quantized):
    """The scale of each tensor that a QuantizeLinear reads."""
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in quantized.graph.initializer}
    nodes = [node for node in quantized.graph.node if node.op_type == "QuantizeLinear"]
    return {node.input[0]: float(values[node.input[1]]) for node in nodes}


def bench(truexec, path, *words):
    return truexec.json("bench", path, "--iterations", 1, "--warm-up", 0, *words)


def precisions(report):
    """The precision of each node that a matmul or a convolution kernel computes."""
    heavy = [kernel for kernel in report["plan"]["kernels"] if kernel["flops"]]
    return {node: kernel["precision"] for kernel in heavy for node in kernel["nodes"]}


def codes(report):
    return [finding["code"] for finding in report["findings"]]
