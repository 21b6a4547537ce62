"""Motifs that move, pick or join elements. A motif makes one tensor of a draft from another."""

import math

import numpy as np

from .draft import Unfit, divisors
from .elementwise import unary


def transpose(g, x):
    rank = len(g.shape(x))
    return g.op("Transpose", x, perm=g.random.sample(range(rank), rank))


def reshape(g, x):
    shape = g.shape(x)
    if g.chance(0.2):
        return g.op("Unsqueeze", x, g.ints([g.random.randint(1, len(shape))]))
    if g.chance(0.15):
        return g.op("Flatten", x, axis=g.random.randint(1, len(shape)))
    if 1 in shape[1:] and g.chance(0.3):
        return g.op("Squeeze", x, g.ints([shape.index(1, 1)]))
    new = shape[:1] if g.chance() else []
    left = math.prod(shape[len(new) :])
    for _ in range(g.random.randint(0, 3)):
        new.append(g.pick(*divisors(left, 200)))
        left //= new[-1]
    return g.reshape(x, new + [left])


def shuffle(g, x):
    x = g.as_rank(x, 4)
    n, c, h, w = g.shape(x)
    if c % 4 == 0 and g.chance():
        return g.op("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    if h % 2 == w % 2 == 0 and g.chance():
        return g.op("SpaceToDepth", x, blocksize=2)
    groups = g.pick(*divisors(c))
    swapped = g.op("Transpose", g.reshape(x, [n, groups, c // groups, h, w]), perm=[0, 2, 1, 3, 4])
    return g.reshape(swapped, [n, c, h, w])


def cut(g, x):
    axis = g.axis(x)
    size, step = g.shape(x)[axis], g.pick(1, 1, 1, 2, 3, -1, -2)
    start = g.random.randrange(size)
    if step > 0:
        end = g.pick(g.random.randint(start + 1, size), 2**63 - 1)
    else:
        end = g.pick(-(2**62), g.random.randint(0, start))
    numbers = [start - size * g.chance(0.3), end, g.signed(x, axis), step]
    return g.op("Slice", x, *[g.ints([number]) for number in numbers])


def concat(g, x):
    axis, shape = g.axis(x), g.shape(x)

    def resized(shape, size):
        return shape[:axis] + [size] + shape[axis + 1 :]

    fitting = [
        y for y in g.pool if len(g.shape(y)) == len(shape) and resized(g.shape(y), shape[axis]) == shape
    ]

    def other():
        kind = g.pick("earlier", "earlier", "mapped", "constant")
        if kind == "earlier":
            return g.pick(*fitting, x)
        return unary(g, x) if kind == "mapped" else g.weights(resized(shape, g.pick(1, 3)))

    parts = [x] + [other() for _ in range(g.pick(1, 1, 2, 3))]
    return g.op("Concat", *g.random.sample(parts, len(parts)), axis=g.signed(x, axis))


def split(g, x):
    axis = g.axis(x)
    size = g.shape(x)[axis]
    if size < 2:
        raise Unfit
    edges = [size // 2] if g.chance() else g.random.sample(range(1, size), min(size - 1, g.pick(1, 2)))
    sizes = np.diff([0, *sorted(edges), size])
    parts = g.op("Split", x, g.ints(sizes), n=len(sizes), axis=g.signed(x, axis))
    g.pool += parts
    if g.chance():
        return g.op("Concat", *[unary(g, part) if g.chance() else part for part in parts[::-1]], axis=axis)
    return parts[0]


def repeat(g, x):
    shape = g.shape(x)
    if g.chance():
        return g.op("Tile", x, g.ints([1] + [g.pick(1, 1, 2, 3) for _ in shape[1:]]))
    return g.op(
        "Expand", x, g.ints(shape[:1] + [g.pick(1, 3, 8) if d == 1 else g.pick(1, d) for d in shape[1:]])
    )


def pad(g, x):
    mode = g.pick("constant", "constant", "reflect", "edge", "wrap" if g.opset >= 19 else "edge")

    def amount(size):
        max_pad = 3 if mode in ("constant", "edge") else min(3, size - 1)
        return g.random.randint(-1 if mode == "constant" else 0, max_pad) if g.chance(0.4) else 0

    pads = g.ints([amount(size) for size in g.shape(x) * 2])
    fill = [g.constant(g.pick(0, 1.5, -3))] if mode == "constant" and g.chance() else []
    return g.op("Pad", x, pads, *fill, mode=mode)


def trilu(g, x):
    return g.op("Trilu", x, g.ints(g.pick(0, 1, -2)), upper=g.pick(0, 1))


def gather(g, x):
    axis, shape = g.axis(x), g.shape(x)
    size, leaf = shape[axis], g.ints if g.chance() else g.input
    match g.pick("take", "take", "ramp", "elements", "embed", "scatter", "best", "topk"):
        case "take":
            indices = leaf(g.rng.integers(-size, size, g.pick([], [1], [5], [2, 3])))
            return g.op("Gather", x, indices, axis=g.signed(x, axis))
        case "ramp":
            return g.op("Gather", x, g.ints(np.arange(-g.pick(0, 1), size)[:: g.pick(1, 2, -1)]), axis=axis)
        case "elements":
            indices = leaf(g.rng.integers(-size, size, shape[:axis] + [3] + shape[axis + 1 :]))
            return g.op("GatherElements", x, indices, axis=axis)
        case "embed":
            table, ids = g.weights([19, shape[-1]]), g.input(g.rng.integers(0, 19, shape[:-1]))
            return g.op("Add", x, g.op("Gather", table, ids))
        case "best":
            return g.op("GatherElements", x, g.op("ArgMax", x, axis=axis, exact=True), axis=axis)
        case "topk":
            count = g.ints([g.random.randint(1, min(size, 5))])
            return g.op("TopK", x, count, n=2, axis=axis, largest=g.pick(0, 1))[0]
    rows = g.rng.permutation(shape[0])[:2, None]
    return g.op("ScatterND", x, leaf(rows), g.weights([len(rows)] + shape[1:]))


def scatter(g, x):
    axis, shape = g.axis(x), g.shape(x)
    updated = shape[:axis] + [g.pick(1, 4)] + shape[axis + 1 :]
    if g.opset >= 18 and g.chance():
        indices, updates = (
            g.input(g.rng.integers(-shape[axis], shape[axis], updated)),
            g.input(g.randn(updated)),
        )
        reduction = g.pick("add", "mul", "max", "min")
        return g.op("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)
    if len(shape) > 1 and g.chance():
        return g.op(
            "GatherND", x, g.input(g.rng.integers(-shape[1], shape[1], [shape[0], 3, 1])), batch_dims=1
        )
    return g.op("Compress", x, g.input(g.rng.random(shape[axis]) < 0.7), axis=axis)


def extreme(g, x):
    """The max values, found by their position or by a comparison. Ties make no difference to them."""
    axis, kind = g.axis(x), g.pick("position", "position", "equal", "topk")
    if kind == "position":
        return g.op("GatherElements", x, g.op(g.pick("ArgMax", "ArgMin"), x, axis=axis), axis=axis)
    if kind == "topk":
        _, indices = g.op("TopK", x, g.ints([min(2, g.shape(x)[axis])]), n=2, axis=axis)
        return g.op("GatherElements", x, indices, axis=axis)
    row_max = g.reduce("ReduceMax", x, [axis])
    g.noisy[row_max] = g.noisy[x].max(axis, keepdims=True)
    return g.reduce("ReduceMax", g.op("Where", g.op("Equal", x, row_max), x, g.constant(-50)), [axis])
