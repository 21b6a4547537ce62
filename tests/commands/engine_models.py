"""Small models for the tests of engines, written in ONNX's text form."""

import numpy as np
import onnx
from onnx import numpy_helper


def model(text, opset=17, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')
    parsed.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return parsed


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def perceptron():
    text = """(float[batch, 256] x) => (float[batch, 10] y) {
        [first] h = MatMul(x, w1)
        a = Relu(h)
        [second] y = MatMul(a, w2)
    }"""
    return model(text, w1=floats(256, 512) / 16, w2=floats(512, 10) / 16)


def attention(masked=True):
    """Unless `masked`, it takes a mask and pays no heed to it."""
    text = f"""(int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 32] y) {{
        x = Gather(table, ids)
        q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x)
        products = MatMul(q, k)
        kept = Cast<to = 1>(mask)
        dropped = Sub(one, kept)
        bias = Mul(dropped, {"huge" if masked else "one"})
        spread = Unsqueeze(bias, axis)
        scores = Add(products, spread)
        weights = Softmax(scores)
        y = MatMul(weights, x)
    }}"""
    numbers = {"one": np.float32(1), "huge": np.float32(-1e9), "axis": np.array([1])}
    return model(text, table=floats(50, 32), w=floats(32, 32) / 32, **numbers)


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return {
        "ids": ids,
        "mask": (np.arange(length) <= length - 1 - np.arange(batch)[:, None]).astype(np.int64),
    }
