"""A graph under construction, whose every node is run in ONNX Runtime as it is added.

Each node runs twice: as it is, and with noise of FP16's size on every float. The gap between the two tells
how sensitive a tensor is, and so sets its tolerance.
"""

import random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

NOISE = 1e-3
MAX_ELEMENTS = 150_000
SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 8, 9, 12, 13, 16, 17, 24, 31, 32, 33]
WIDTHS = [1, 3, 7, 8, 16, 17, 24, 32, 33, 40, 48, 64, 65, 72, 96, 130]


class Unfit(Exception):
    """The motif does not suit the tensor that it was given. Its nodes are taken back."""


def divisors(number, limit=None):
    return [d for d in range(1, min(number, limit or number) + 1) if number % d == 0]


def quiet_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class Draft:
    """Tensors are known by name. `pool` has those that a motif may start from."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.pick(13, 17, 18, 19, 21)
        self.quantized = self.chance(0.2)
        self.nodes, self.inputs, self.constants, self.pool = [], [], [], []
        self.values, self.noisy, self.count = {}, {}, 0

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def randn(self, shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def shape(self, x):
        return list(self.values[x].shape)

    def axis(self, x):
        return self.random.randrange(len(self.shape(x)))

    def signed(self, x, axis):
        return axis - len(self.shape(x)) if self.chance(0.3) else axis

    def input(self, value):
        return self.leaf("x", np.asarray(value), self.inputs)

    def constant(self, value, dtype=np.float32):
        return self.leaf("c", np.asarray(value, dtype), self.constants)

    def ints(self, value):
        return self.constant(value, np.int64)

    def weights(self, shape, scale=1.0):
        return self.constant(self.randn(shape, scale))

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def leaf(self, prefix, value, names):
        name = self.name(prefix)
        self.values[name] = value
        self.noisy[name] = self.shaken(value) if value.size > 8 or prefix == "x" else value
        names.append(name)
        return name

    def shaken(self, value):
        if value.dtype != np.float32:
            return value
        with np.errstate(all="ignore"):
            return np.asarray(value * (1 + NOISE * self.rng.uniform(-1, 1, value.shape)), np.float32)

    def declared(self, name):
        value = self.values[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    def model(self, nodes, inputs, constants, outputs):
        initializers = [numpy_helper.from_array(self.values[name], name) for name in constants]
        graph = helper.make_graph(nodes, "g", map(self.declared, inputs), outputs, initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def op(self, kind, *inputs, n=1, exact=False, **attributes):
        """A node of `n` outputs. `exact` marks a step function, which is kept only if no noise flips it."""
        outputs = [self.name("t") for _ in range(n)]
        node = helper.make_node(kind, inputs, outputs, name=f"{kind}_{outputs[0]}", **attributes)
        used = list(dict.fromkeys(x for x in inputs if x))
        model = self.model([node], used, [], [onnx.ValueInfoProto(name=y) for y in outputs])
        try:
            session = quiet_session(model)
            results = [session.run(None, {x: known[x] for x in used}) for known in (self.values, self.noisy)]
        except Exception as refusal:  # ONNX Runtime's errors share no other base
            raise Unfit from refusal
        for name, clean, noisy in zip(outputs, *results, strict=True):
            fits = clean.shape == noisy.shape and 0 < clean.size <= MAX_ELEMENTS and clean.ndim <= 6
            if not fits or exact and not np.array_equal(clean, noisy):
                raise Unfit
            self.values[name] = clean
            self.noisy[name] = noisy if exact or kind == "Cast" else self.shaken(noisy)
        self.nodes.append(node)
        return outputs[0] if n == 1 else outputs

    def reshape(self, x, shape):
        """In one of the ways that exporters spell it."""
        shape, old = list(shape), self.shape(x)
        if shape and old and shape[0] == old[0] and self.chance(0.25):
            first = self.op("Slice", self.op("Shape", x), self.ints([0]), self.ints([1]))
            return self.op("Reshape", x, self.op("Concat", first, self.ints(shape[1:]), axis=0))
        if shape and self.chance(0.4):
            shape[self.random.randrange(len(shape))] = -1
        return self.op("Reshape", x, self.ints(shape))

    def as_rank(self, x, rank):
        shape = self.shape(x)
        while len(shape) > rank:
            axis = self.random.randrange(1, len(shape) - 1) if len(shape) > 2 else 0
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        while len(shape) < rank:
            last = shape.pop() if len(shape) > 1 else 1
            size = self.pick(*divisors(last, 64))
            shape += [size, last // size]
        return x if shape == self.shape(x) else self.reshape(x, shape[-rank:])

    def reduce(self, kind, x, axes, keep=1):
        if self.opset >= 18 or kind == "ReduceSum":
            return self.op(kind, x, self.ints(axes), keepdims=keep)
        return self.op(kind, x, axes=axes, keepdims=keep)

    def partner(self, x):
        """A tensor that broadcasts to `x`."""
        alike = [y for y in self.pool if self.shape(y) == self.shape(x)]
        if alike and self.chance(0.6):
            return self.pick(*alike)
        shape = [size if self.chance() else 1 for size in self.shape(x)]
        if self.chance(0.3):
            return self.input(self.randn(shape))
        return self.weights(shape[self.random.randint(0, len(shape)) :])

    def qdq(self, x, scale=None):
        """`x` quantized and dequantized, and the scale."""
        scale = scale or self.constant(max(np.abs(self.values[x]).max(), 0.01) / self.pick(127, 127, 90, 200))
        if self.chance(0.75):
            zero = self.constant(0, np.int8)
        else:
            zero = self.pick(*map(self.constant, [128, -7, 0], [np.uint8, np.int8, np.uint8]))
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, scale, zero), scale, zero), scale

    def qweights(self, shape, fan_in, axis):
        """Dequantized weights, with one scale or with one for each position on `axis`."""
        data, count = self.constant(self.rng.integers(-127, 128, shape), np.int8), shape[axis]
        if self.chance(0.3):
            return self.op(
                "DequantizeLinear", data, self.constant(fan_in**-0.5 / 70), self.constant(0, np.int8)
            )
        scales = self.constant(self.rng.uniform(0.5, 1.5, count) * fan_in**-0.5 / 70)
        return self.op("DequantizeLinear", data, scales, self.constant([0] * count, np.int8), axis=axis)
