"""Motifs of elementwise operators, reductions and norms."""

import numpy as np
from onnx import TensorProto

from .draft import Unfit

ACTIVATIONS = (
    "Relu Relu Sigmoid Tanh Erf Neg Abs Softplus Softsign LeakyRelu Elu HardSigmoid Sin Identity".split()
)


def unary(g, x):
    kind = g.pick(*ACTIVATIONS, "silu", "gelu", "clip", "root", "scale", "scale", "exp", "pow")
    if kind == "silu":
        return g.op("Mul", x, g.op("Sigmoid", x))
    if kind == "gelu":
        gate = g.op("Add", g.op("Erf", g.op("Div", x, g.constant(2**0.5))), g.constant(1))
        return g.op("Mul", g.op("Mul", x, gate), g.constant(0.5))
    if kind == "clip":
        return g.op("Clip", x, g.pick("", g.constant(0), g.constant(-1)), g.constant(g.pick(6, 0.5)))
    if kind == "root":
        return g.op(g.pick("Sqrt", "Log", "Reciprocal"), g.op("Add", g.op("Abs", x), g.constant(0.5)))
    if kind == "scale":
        return g.op(g.pick("Mul", "Div", "Add", "Sub"), x, g.constant(g.pick(1, -1, 0.125, 2, 3, -0.7)))
    if kind == "exp":
        return g.op("Exp", g.op("Neg", g.op("Abs", x)))
    if kind == "pow":
        return g.op("Pow", x, g.constant(g.pick(0, 1, 2, 3)))
    return g.op(kind, x)


def binary(g, x):
    kind = g.pick("Add", "Add", "Mul", "Sub", "Max", "Min", "Sum")
    return g.op(kind, *g.random.sample([x, g.partner(x)], 2))


def where(g, x):
    shape = [size if g.chance(0.7) else 1 for size in g.shape(x)]
    if g.chance():
        test = g.input(g.rng.random(shape) < 0.6)
    else:
        test = g.op(g.pick("Greater", "LessOrEqual"), x, g.constant(g.pick(0.1, -0.3)), exact=True)
    if g.chance(0.3):
        return g.op("Mul", x, g.op("Cast", test, to=TensorProto.FLOAT))
    return g.op("Where", test, *g.random.sample([x, g.partner(x)], 2))


def cast(g, x):
    if g.chance(0.4):
        other = g.op("Cast", x, to=g.pick(TensorProto.FLOAT16, TensorProto.DOUBLE))
        return g.op("Cast", other, to=TensorProto.FLOAT)
    if g.chance(0.3):
        return g.op(g.pick("Floor", "Round", "Ceil", "Sign"), x, exact=True)
    dtype = g.pick(np.int32, np.int64)
    y = g.input(g.rng.integers(-40, 40, g.shape(x)).astype(dtype))
    y = g.op(g.pick("Div", "Mod", "Mul", "Sub", "Max"), y, g.constant(g.pick(3, -7, 8), dtype))
    return g.op("Add", x, g.op("Mul", g.op("Cast", y, to=TensorProto.FLOAT), g.constant(0.05)))


def reduction(g, x):
    axes = list({g.axis(x) for _ in range(g.pick(1, 1, 2, 3))})
    kind = g.pick(*"Mean Mean Sum Max Min L2 L1 LogSumExp SumSquare".split())
    keep = int(g.chance(0.7))
    y = g.reduce("Reduce" + kind, x, [g.signed(x, axis) for axis in axes], keep)
    return g.op(g.pick("Sub", "Mul", "Add"), x, y) if keep and g.chance(0.6) else y


def softmax(g, x):
    return g.op(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=g.signed(x, g.axis(x)))


def cumsum(g, x):
    return g.op("CumSum", x, g.ints(g.axis(x)), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


def norm(g, x):
    shape, kind = g.shape(x), g.pick("op", "spelled", "spelled", "rms", "instance")
    if shape[-1] < 3:
        raise Unfit
    if kind == "instance":
        return g.op("InstanceNormalization", x, g.weights(shape[1:2]), g.weights(shape[1:2]))
    if kind == "op" and g.opset >= 17:
        axis = -2 if len(shape) > 2 and g.chance(0.2) else -1
        gamma, beta = g.weights(shape[axis:]), g.weights(shape[axis:])
        return g.op("LayerNormalization", x, gamma, *[beta] if g.chance(0.8) else [], axis=axis)
    axes = [-1] if g.chance(0.85) else [g.axis(x)]
    centered = x if kind == "rms" else g.op("Sub", x, g.reduce("ReduceMean", x, axes))
    variance = g.reduce("ReduceMean", g.op("Pow", centered, g.constant(2)), axes)
    root = g.op("Sqrt", g.op("Add", variance, g.constant(g.pick(1e-5, 1e-6, 1e-12))))
    if g.chance():
        y = g.op("Div", centered, root)
    else:
        y = g.op("Mul", *g.random.sample([centered, g.op("Reciprocal", root)], 2))
    y = g.op("Mul", y, g.weights(shape[-1:])) if g.chance(0.8) else y
    return g.op("Add", y, g.weights(shape[-1:])) if g.chance(0.6) else y


def odd_norm(g, x):
    if g.chance():
        return g.op("PRelu", x, g.weights(g.shape(x)[-1:]))
    return g.op("LpNormalization", x, axis=g.axis(x), p=g.pick(1, 2))
