"""Motifs that slide a window over images, or resample them."""

import math

import numpy as np
from onnx import TensorProto

from .draft import MAX_ELEMENTS, SIZES, WIDTHS, Unfit, divisors
from .elementwise import unary
from .moves import concat, cut, pad, reshape, transpose

TRANSFORMATIONS = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]


def spatial(g, x):
    return x if 3 <= len(g.shape(x)) <= 5 and g.chance(0.9) else g.as_rank(x, 4)


def window(g, x):
    """The attributes of a convolution or a pooling."""
    rank, is_square = len(g.shape(x)) - 2, g.chance(0.6)

    def each(*options):
        return [g.pick(*options)] * rank if is_square else [g.pick(*options) for _ in range(rank)]

    taps = each(1, 2, 3, 3, 3, 5, 7) if rank < 3 else each(1, 2, 3)
    pads = [k // 2 for k in taps] * 2 if g.chance(0.6) else [g.random.randrange(k) for k in taps * 2]
    return dict(kernel_shape=taps, pads=pads, strides=each(1, 1, 2, 3), dilations=each(1, 1, 1, 2))


def conv(g, x):
    x = spatial(g, x)
    channels, attrs = g.shape(x)[1], window(g, x)
    taps, groups = attrs.pop("kernel_shape"), g.pick(1, 1, 1, channels, g.pick(*divisors(channels)))
    outputs = groups * (g.pick(*WIDTHS[:12]) if groups == 1 else g.pick(1, 1, 2, 3, 8))
    fan_in = channels // groups * math.prod(taps)
    if outputs * fan_in > MAX_ELEMENTS or outputs * fan_in * math.prod(g.shape(x)[2:]) > 3e7:
        raise Unfit
    bias = [g.weights([outputs])] if g.chance(0.7) else []
    if g.chance(0.15):
        extra = [g.random.randrange(stride) for stride in attrs["strides"]]
        weights = g.weights([channels, outputs // groups, *taps], fan_in**-0.5)
        return g.op("ConvTranspose", x, weights, *bias, output_padding=extra, group=groups, **attrs)
    if g.chance(0.12):
        attrs = dict(strides=attrs["strides"], auto_pad=g.pick("SAME_UPPER", "SAME_LOWER", "VALID"))
    shape = [outputs, channels // groups, *taps]
    if g.quantized and g.chance(0.7):
        operands = [g.qdq(x)[0], g.qweights(shape, fan_in, 0)]
    else:
        operands = [x, g.weights(shape, fan_in**-0.5)]
    y = g.op("Conv", *operands, *bias, group=groups, **attrs)
    if g.chance(0.3):
        gamma, beta, mean = [g.weights([outputs]) for _ in range(3)]
        y = g.op("BatchNormalization", y, gamma, beta, mean, g.constant(g.rng.uniform(0.5, 2, outputs)))
    if g.shape(y) == g.shape(x) and g.chance():
        y = g.op("Add", y, x)
    return unary(g, y) if g.chance(0.6) else y


def pool(g, x):
    x = spatial(g, x)
    attrs = window(g, x)
    taps, dilations, sizes = np.array(attrs["kernel_shape"]), attrs.pop("dilations"), g.shape(x)[2:]
    if g.chance(0.2):
        return g.op(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    if (taps > sizes).any():
        raise Unfit
    attrs["ceil_mode"] = int(g.chance(0.3))
    if g.chance():
        fits = ((taps - 1) * dilations < sizes).all()
        return g.op("MaxPool", x, dilations=dilations if fits else [1] * len(taps), **attrs)
    return g.op("AveragePool", x, count_include_pad=g.pick(0, 1), **attrs)


def odd_window(g, x):
    x = spatial(g, x)
    drawn = window(g, x)
    attrs = {name: drawn[name] for name in ("kernel_shape", "strides")}
    taps = np.array(attrs["kernel_shape"])
    if (taps > g.shape(x)[2:]).any() or (taps < attrs["strides"]).any():
        raise Unfit
    same = g.pick("SAME_UPPER", "SAME_LOWER")
    kind = g.pick("MaxPool", "AveragePool", "LpPool", "ConvTranspose", "indices")
    if kind == "indices":
        _, indices = g.op("MaxPool", x, n=2, exact=True, pads=drawn["pads"], **attrs)
        return g.op("Mul", g.op("Cast", indices, to=TensorProto.FLOAT), g.constant(0.01))
    weights = [g.weights([g.shape(x)[1], 3, *taps], 0.3)] if kind == "ConvTranspose" else []
    return g.op(kind, x, *weights, auto_pad=same, **attrs)


def resize(g, x):
    x = g.as_rank(x, 4)
    mode = g.pick("nearest", "nearest", "linear", "linear", "cubic")
    attrs = dict(mode=mode, coordinate_transformation_mode=g.pick(*TRANSFORMATIONS))
    if mode == "nearest":
        # Only powers of two: with other ratios, ties depend on the rounding of floats.
        attrs["nearest_mode"] = g.pick("floor", "round_prefer_floor", "ceil", "round_prefer_ceil")
        attrs["coordinate_transformation_mode"] = g.pick(*TRANSFORMATIONS[:2])
        return g.op("Resize", x, "", g.constant([1, 1, g.pick(1, 2, 2, 4), g.pick(2, 2, 4)]), **attrs)
    if g.chance():
        return g.op("Resize", x, "", g.constant([1, 1, 2, g.pick(2, 3)]), **attrs)
    sizes = g.shape(x)[:2] + [g.pick(*SIZES[2:]) for _ in range(2)]
    return g.op("Resize", x, "", "", g.ints(sizes), **attrs)


def odd_resize(g, x):
    x = g.as_rank(x, 4)
    mode = g.pick("nearest", "nearest", "linear", "cubic")
    attrs = dict(mode=mode, coordinate_transformation_mode=g.pick(*TRANSFORMATIONS))
    if mode == "nearest":
        attrs["nearest_mode"] = g.pick("floor", "floor", "round_prefer_floor", "ceil", "round_prefer_ceil")
    if mode == "cubic":
        attrs.update(cubic_coeff_a=g.pick(-0.75, -0.5), exclude_outside=g.pick(0, 1))
    if g.chance():
        scales = [1, 1, g.pick(0.5, 0.625, 1.5, 3, 1.75), g.pick(0.5, 0.75, 1.5, 3)]
        return g.op("Resize", x, "", g.constant(scales), **attrs)
    sizes = g.shape(x)[:2] + [g.random.randint(1, 60) for _ in range(2)]
    return g.op("Resize", x, "", "", g.ints(sizes), **attrs)


def sample(g, x):
    x = g.as_rank(x, 4)
    batch, _, *sizes = g.shape(x)
    if g.opset < 17 or min(sizes) < 2:
        raise Unfit
    if g.chance(0.6):
        mode = g.pick("linear", "cubic") if g.opset >= 20 else g.pick("bilinear", "bicubic")
        grid, padding = g.input(g.randn([batch, 3, 5, 2], 0.8)), g.pick("zeros", "border", "reflection")
        return g.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=g.pick(0, 1))
    boxes = g.constant(np.sort(g.rng.uniform(0, max(sizes), [4, 2, 2]), 1).reshape(4, 4))
    attrs = dict(output_height=2, output_width=3, sampling_ratio=g.pick(0, 2))
    attrs["coordinate_transformation_mode"] = g.pick("half_pixel", "output_half_pixel")
    return g.op("RoiAlign", x, boxes, g.ints(g.rng.integers(0, batch, 4)), **attrs)


def requantize(g, x):
    if not g.quantized:
        raise Unfit
    y, scale = g.qdq(x)
    for _ in range(g.pick(0, 1, 1, 2)):
        y = g.pick(pool, pad, transpose, concat, resize, cut, reshape)(g, y)
    return g.qdq(y, scale if g.chance(0.8) else None)[0]
