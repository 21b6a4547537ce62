"""Motifs around matmuls: the layers of perceptrons, transformers and recurrent networks."""

import numpy as np
from onnx import TensorProto

from .draft import MAX_ELEMENTS, SIZES, WIDTHS, Unfit
from .elementwise import norm, unary
from .moves import cut, reshape, transpose


def linear(g, x, width, bias=0.7):
    """`bias` is the chance that it has one."""
    k = g.shape(x)[-1]
    if k * width > MAX_ELEMENTS:
        raise Unfit
    if len(g.shape(x)) == 2 and g.chance():
        transposed = g.pick(0, 1)
        extra = [g.weights(g.pick([width], [1, width], [1]))] if g.chance(bias) else []
        weights = g.weights([width, k] if transposed else [k, width], k**-0.5)
        factors = dict(alpha=g.pick(1.0, 1.0, 0.5), beta=g.pick(1.0, 1.0, -2.0))
        return g.op("Gemm", x, weights, *extra, transB=transposed, **factors)
    tied = [c for c in g.constants if g.shape(c) == [k, width] and g.values[c].dtype == np.float32]
    y = g.op("MatMul", x, g.pick(*tied) if tied and g.chance(0.2) else g.weights([k, width], k**-0.5))
    return g.op("Add", *g.random.sample([y, g.weights([width])], 2)) if g.chance(bias) else y


def dense(g, x):
    width, k = g.pick(*WIDTHS), g.shape(x)[-1]
    if g.quantized and k * width < MAX_ELEMENTS and g.chance(0.7):
        return g.op("MatMul", g.qdq(x)[0], g.qweights([k, width], k, g.pick(1, 1, 1, 0)))
    return linear(g, x, width)


def block(g, x):
    """A feed-forward block behind a norm, whose residual starts before or after that."""
    x = linear(g, x, g.pick(*WIDTHS[2:]))
    y = norm(g, x)
    g.pool += [x, y]
    up = unary(g, linear(g, y, g.pick(*WIDTHS)))
    up = g.op("Mul", up, linear(g, y, g.shape(up)[-1])) if g.chance(0.3) else up
    return g.op("Add", linear(g, up, g.shape(x)[-1]), g.pick(x, y))


def siblings(g, x):
    def adjusted(y):
        return g.op(g.pick("Mul", "Add"), y, g.weights(g.pick([], g.shape(y)[-1:]))) if g.chance() else y

    parts = [linear(g, x, g.pick(*WIDTHS), 0.5) for _ in range(g.pick(2, 3))]
    parts = [adjusted(part) for part in parts]
    parts = [g.pick(transpose, cut, reshape)(g, part) for part in parts]
    g.pool += parts
    return parts[0]


def matmul(g, x):
    shape = g.shape(x)
    rank = len(shape)
    if rank < 2 or shape[-2] > 300:
        raise Unfit
    if g.chance(0.3):
        return g.op("MatMul", g.weights([g.pick(*SIZES), shape[-2]], shape[-2] ** -0.5), x)
    y = g.op("Mul", g.pick(*[y for y in g.pool if g.shape(y) == shape], x), g.constant(shape[-1] ** -0.5))
    if g.chance(0.3):
        return g.op("Einsum", x, y, equation="...ik,...jk->" + g.pick("...ij", "...ji", "...i"))
    return g.op("MatMul", x, g.op("Transpose", y, perm=[*range(rank - 2), rank - 1, rank - 2]))


def attention(g, x):
    x = g.as_rank(x, 3)
    x = norm(g, x) if g.chance(0.3) else x
    batch, queries, width = g.shape(x)
    heads, qk_dim = g.pick(1, 2, 3, 4), g.pick(8, 8, 16, 24, 32, 40, 64, 5, 12)
    source = g.input(g.randn([batch, g.pick(1, 5, 33, 77, 130), 16])) if g.chance(0.3) else x
    kv_heads, v_dim = g.pick(heads, heads, 1), g.pick(qk_dim, qk_dim, qk_dim, 16)
    if batch * heads * queries * g.shape(source)[1] > MAX_ELEMENTS:
        raise Unfit

    def project(y, heads, head_dim, order):
        split = g.reshape(linear(g, y, heads * head_dim), [batch, g.shape(y)[1], heads, head_dim])
        return g.op("Transpose", split, perm=order)

    q = project(x, heads, qk_dim, [0, 2, 1, 3])
    k = project(source, kv_heads, qk_dim, [0, 2, 3, 1])
    v = project(source, kv_heads, v_dim, [0, 2, 1, 3])
    if qk_dim % 2 == 0 and g.chance(0.2):
        q = rotated(g, q)
    if g.chance(0.15):
        k = g.op("Concat", g.input(g.randn([batch, kv_heads, qk_dim, 3])), k, axis=3)
        v = g.op("Concat", g.input(g.randn([batch, kv_heads, 3, v_dim])), v, axis=2)
        g.pool += [k, v]
    probabilities = masked_softmax(g, scores_of(g, q, k))
    if g.chance(0.1):
        g.pool.append(probabilities)
    y = g.op("Transpose", g.op("MatMul", probabilities, v), perm=[0, 2, 1, 3])
    y = g.reshape(y, [batch, queries, heads * v_dim])
    return g.op("Add", linear(g, y, width), x) if g.chance() else y


def rotated(g, q):
    shape = g.shape(q)[2:]
    low, high = g.op("Split", q, g.ints([shape[1] // 2] * 2), n=2, axis=-1)
    straight = g.op("Mul", q, g.weights(shape, 0.7))
    turned = g.op("Concat", g.op("Neg", high), low, axis=-1)
    return g.op("Add", straight, g.op("Mul", turned, g.weights(shape, 0.7)))


def scores_of(g, q, k):
    (_, heads, queries, head_dim), keys = g.shape(q), g.shape(k)[3]
    scaled = g.pick("q", "both", "scores", "scores")
    if scaled == "q":
        q = g.op("Mul", q, g.constant(head_dim**-0.5))
    if scaled == "both":
        q, k = [g.op("Mul", y, g.constant(head_dim**-0.25)) for y in (q, k)]
    scores = g.op("MatMul", q, k)
    if scaled == "scores":
        scores = g.op("Div", scores, g.constant(head_dim**0.5))
    if g.chance(0.1):
        scores = g.op("Mul", g.op("Tanh", scores), g.constant(5))
    if g.chance(0.2):
        scores = g.op(
            "Add", scores, g.weights(g.pick([heads, queries, keys], [heads, 1, keys], [queries, 1]))
        )
    return scores


def masked_softmax(g, scores):
    batch, _, queries, keys = g.shape(scores)
    low, is_guarded = g.pick(-1e4, -1e9, -3.4028235e38, -np.inf), False
    for mask in g.random.sample(["none", "none", "padding", "causal", "full"], g.pick(1, 1, 2)):
        if mask == "padding":
            keep = np.int64(np.arange(keys) < g.rng.integers(1, keys + 1, [batch, 1]))
            keep = g.op("Cast", g.op("Unsqueeze", g.input(keep), g.ints([1, 2])), to=TensorProto.FLOAT)
            bias = g.op("Mul", g.op("Sub", g.constant(1), keep), g.constant(max(low, -1e38)))
            scores = g.op("Add", scores, bias)
        elif mask == "causal":
            keep = np.tri(queries, keys, max(keys - queries, 0), bool)
            if g.chance():
                scores = g.op("Where", g.constant(keep, bool), scores, g.constant(low))
            else:
                scores = g.op("Add", scores, g.constant(np.where(keep, 0, low)))
        elif mask == "full":
            keep, is_guarded = g.rng.random([batch, 1, queries, keys]) < 0.5, low == -np.inf
            keep[..., 0] |= not is_guarded
            scores = g.op("Where", g.input(keep), scores, g.constant(low))
    y = g.op("Softmax", scores, axis=-1)
    return g.op("Where", g.op("IsNaN", y), g.constant(0), y) if is_guarded else y


def recurrent(g, x):
    x = g.as_rank(x, 3)
    steps, batch, k = g.shape(x)
    hidden, kind = g.pick(1, 5, 16), g.pick("LSTM", "GRU", "RNN")
    direction = g.pick("forward", "reverse", "bidirectional")
    if steps > 40 or k > 500:
        raise Unfit
    ways, gates = 1 + (direction == "bidirectional"), dict(LSTM=4, GRU=3, RNN=1)[kind] * hidden
    inputs = [
        x,
        g.weights([ways, gates, k], k**-0.5),
        g.weights([ways, gates, hidden], 0.5 * hidden**-0.5),
        g.pick("", g.weights([ways, 2 * gates])),
        g.input(g.rng.integers(1, steps + 1, batch).astype(np.int32)) if g.chance() else "",
        g.pick("", g.weights([ways, batch, hidden])),
    ]
    attrs = dict(linear_before_reset=g.pick(0, 1)) if kind == "GRU" else {}
    if kind == "LSTM":
        inputs += [
            g.pick("", g.weights([ways, batch, hidden])),
            g.pick("", g.weights([ways, 3 * hidden], 0.3)),
        ]
    y, *states = g.op(
        kind, *inputs, n=3 if kind == "LSTM" else 2, hidden_size=hidden, direction=direction, **attrs
    )
    g.pool += states
    return y
