"""One small Llama in each of the forms that decoders are exported in, and in NumPy as their reference.

Its weights are exactly 4-bit codes times a scale, so that every form is the same network.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, WORDS, POSITIONS, BLOCK = 2, 128, 4, 2, 32, 256, 500, 300, 32
FORMS = ["plain", "fused", "int4", "merged", "attention", "scatter"]
STATIC_CACHE = 80

random = np.random.default_rng(0)


class Linear:
    def __init__(self, outputs, inputs):
        self.codes = random.integers(1, 16, (outputs, inputs // BLOCK, BLOCK), np.uint8)
        powers = random.integers(-1, 2, (outputs, inputs // BLOCK, 1)) - round(np.log2(6 * inputs**0.5))
        self.scales = 2.0**powers
        self.weights = ((self.codes - 8.0) * self.scales).reshape(outputs, inputs).T


class Layer:
    def __init__(self):
        self.qkv, self.out = Linear((HEADS + 2 * KV_HEADS) * HEAD, WIDTH), Linear(WIDTH, HEADS * HEAD)
        self.gate, self.up, self.down = Linear(HIDDEN, WIDTH), Linear(HIDDEN, WIDTH), Linear(WIDTH, HIDDEN)
        self.first, self.second = 1 + 0.1 * random.standard_normal((2, WIDTH))


EMBEDDINGS, STACK, TOP = (
    random.standard_normal((WORDS, WIDTH)),
    [Layer() for _ in range(LAYERS)],
    Linear(WORDS, WIDTH),
)
ANGLES = np.outer(np.arange(POSITIONS), 1e4 ** -(np.arange(0, HEAD, 2) / HEAD))


def logits_of(ids):
    """The logits at every position of one sequence, in FP64 and without a cache."""

    def norm(x, gain=1):
        return gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def turn(x):
        (low, high), angles = np.split(x, 2, -1), ANGLES[: len(ids)]
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    x = EMBEDDINGS[ids]
    for layer in STACK:
        heads = (norm(x, layer.first) @ layer.qkv.weights).reshape(len(ids), -1, HEAD).swapaxes(0, 1)
        q, k, v = np.split(heads, [HEADS, HEADS + KV_HEADS])
        k, v = (y.repeat(HEADS // KV_HEADS, 0) for y in (turn(k), v))
        weights = np.tril(np.exp(turn(q) @ k.swapaxes(1, 2) / HEAD**0.5))
        mixed = weights @ v / weights.sum(-1, keepdims=True)
        x = x + mixed.swapaxes(0, 1).reshape(len(ids), -1) @ layer.out.weights
        gate, up = (norm(x, layer.second) @ part.weights for part in (layer.gate, layer.up))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ layer.down.weights
    return norm(x) @ TOP.weights


def regret(prompt, tokens):
    """How far below the reference's best the worst of `tokens` lies, over the spread of the logits."""
    logits = logits_of([*prompt, *tokens])[len(prompt) - 1 : -1]
    return (logits.max(1) - logits[np.arange(len(tokens)), tokens]).max() / logits.std()


def caches(prefix):
    return [f"{prefix}.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class Writer:
    """Spells the network in ONNX. Each method adds nodes, and returns the names of their results."""

    def __init__(self, form, dtype):
        self.form, self.dtype, self.nodes, self.weights, self.names = form, dtype, [], [], 0
        self.type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def name(self):
        self.names += 1
        return f"t{self.names}"

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(self.dtype) if value.dtype == np.float64 else value
        self.weights.append(numpy_helper.from_array(value, self.name()))
        return self.weights[-1].name

    def node(self, op, *inputs, outputs=1, **attributes):
        inputs = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        names = [self.name() for _ in range(outputs)] if isinstance(outputs, int) else outputs
        domain = "com.microsoft" if op in ("GroupQueryAttention", "MatMulNBits") else ""
        self.nodes.append(
            helper.make_node(op, inputs, names, f"{op}_{names[0]}", domain=domain, **attributes)
        )
        return names[0] if len(names) == 1 else names

    def linear(self, x, layer):
        if self.form != "int4":
            return self.node("MatMul", x, layer.weights)
        codes, (k, n) = layer.codes[..., ::2] | layer.codes[..., 1::2] << 4, layer.weights.shape
        return self.node("MatMulNBits", x, codes, layer.scales[..., 0], K=k, N=n, bits=4, block_size=BLOCK)

    def norm(self, x, gain):
        wide = self.node("Cast", x, to=TensorProto.FLOAT)
        mean = self.node("ReduceMean", self.node("Mul", wide, wide), [-1])
        root = self.node("Sqrt", self.node("Add", mean, np.float32(1e-5)))
        return self.node("Mul", gain, self.node("Cast", self.node("Div", wide, root), to=self.type))

    def size(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def heads(self, joined):
        """The queries, keys and values, turned as PyTorch's exports do it."""
        heads = self.node("Transpose", self.node("Reshape", joined, [0, 0, -1, HEAD]), perm=[0, 2, 1, 3])
        q, k, v = self.node("Split", heads, [HEADS, KV_HEADS, KV_HEADS], axis=1, outputs=3)
        tables = (self.node("Gather", np.tile(f(ANGLES), 2), "position_ids") for f in (np.cos, np.sin))
        cos, sin = (self.node("Unsqueeze", table, [1]) for table in tables)

        def turn(x):
            low, high = self.node("Split", x, axis=-1, num_outputs=2, outputs=2)
            swapped = self.node("Concat", self.node("Neg", high), low, axis=-1)
            return self.node("Add", self.node("Mul", x, cos), self.node("Mul", swapped, sin))

        return turn(q), turn(k), v

    def visible(self, past):
        """The causal mask and the padding's, from the shapes of the mask and of any cache."""
        total = self.node("Range", 0, self.size("attention_mask", 1), 1)
        own = total if past is None else self.node("Slice", total, self.size(past, [2]), [2**62])
        causal = self.node("LessOrEqual", total, self.node("Unsqueeze", own, [1]))
        return self.node(
            "And", causal, self.node("Equal", self.node("Unsqueeze", "attention_mask", [1, 2]), 1)
        )

    def spelled_out(self, q, k, v, visible):
        def repeated(x):
            copies = self.node("Expand", self.node("Unsqueeze", x, [2]), [1, 1, HEADS // KV_HEADS, 1, 1])
            return self.node("Reshape", copies, [0, HEADS, -1, HEAD])

        scores = self.node("MatMul", q, self.node("Transpose", repeated(k), perm=[0, 1, 3, 2]))
        bias = self.node("Where", visible, 0.0, float(np.finfo(self.dtype).min))
        weights = self.node("Softmax", self.node("Add", self.node("Mul", scores, HEAD**-0.5), bias))
        return self.node("MatMul", weights, repeated(v))

    def attend(self, joined, past, present, shared):
        if self.form in ("fused", "int4"):
            sizes = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1}
            names = [self.name(), *present]
            return self.node("GroupQueryAttention", joined, "", "", *past, *shared, outputs=names, **sizes)[0]
        q, *new = self.heads(joined)
        if self.form == "attention":
            mixed = self.node("Attention", q, *new, shared, *past, outputs=[self.name(), *present])[0]
        elif self.form == "scatter":
            for before, added, after in zip(past, new, present, strict=True):
                self.node("TensorScatter", before, added, "starts", outputs=[after])
            mixed = self.node("Attention", q, *present, "", "", "", "lengths", is_causal=1)
        else:
            for before, added, after in zip(past, new, present, strict=True):
                self.node("Concat", *filter(None, [before, added]), axis=2, outputs=[after])
            mixed = self.spelled_out(q, *present, shared)
        return self.node("Reshape", self.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def shared_inputs(self, past):
        """What the attention of every layer takes."""
        if self.form not in ("fused", "int4"):
            return None if self.form == "scatter" else self.visible(past)
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", [1], keepdims=0), 1)
        counts = [self.node("Cast", x, to=TensorProto.INT32) for x in (last, self.size("attention_mask", 1))]
        return [*counts, *(self.constant(f(ANGLES)) for f in (np.cos, np.sin))]

    def network(self, past, logits, present):
        x, shared = self.node("Gather", EMBEDDINGS, "input_ids"), self.shared_inputs(past[0])
        for number, layer in enumerate(STACK):
            joined, own = self.linear(self.norm(x, layer.first), layer.qkv), slice(2 * number, 2 * number + 2)
            x = self.node(
                "Add", x, self.linear(self.attend(joined, past[own], present[own], shared), layer.out)
            )
            normed = self.norm(x, layer.second)
            gate, up = self.linear(normed, layer.gate), self.linear(normed, layer.up)
            gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            x = self.node("Add", x, self.linear(gated, layer.down))
        self.node("Identity", self.linear(self.norm(x, np.ones(WIDTH)), TOP), outputs=[logits])

    def branch(self, past):
        """The network as a subgraph, with or without a cache."""
        outer, self.nodes = self.nodes, []
        names = [self.name() for _ in range(1 + 2 * LAYERS)]
        self.network(past, names[0], names[1:])
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(
            inner, "branch", [], [helper.make_tensor_value_info(n, self.type, None) for n in names]
        )


def decoder(form, dtype=np.float16):
    writer, past, present = Writer(form, dtype), caches("past_key_values"), caches("present")

    def port(name, kind, *shape):
        return helper.make_tensor_value_info(name, kind, ["batch_size", *shape])

    inputs = [port("input_ids", TensorProto.INT64, "sequence_length")]
    if form == "scatter":
        inputs += [port(name, TensorProto.INT64) for name in ("starts", "lengths")]
    else:
        inputs.append(port("attention_mask", TensorProto.INT64, "total_length"))
    if form not in ("fused", "int4"):
        inputs.append(port("position_ids", TensorProto.INT64, "sequence_length"))
    if form == "merged":
        branches = {"then_branch": writer.branch(past), "else_branch": writer.branch([None] * len(past))}
        writer.node("If", "use_cache_branch", outputs=["logits", *present], **branches)
        inputs.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    else:
        writer.network(past, "logits", present)
    lengths = [STATIC_CACHE] * 2 if form == "scatter" else ["past_length", "total_length"]
    inputs += [port(name, writer.type, KV_HEADS, lengths[0], HEAD) for name in past]
    outputs = [port("logits", writer.type, "sequence_length", WORDS)]
    outputs += [port(name, writer.type, KV_HEADS, lengths[1], HEAD) for name in present]
    opset = {"attention": 23, "scatter": 24}.get(form, 18)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(writer.nodes, form, inputs, outputs, writer.weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
