"""Seeded random ONNX graphs, with ONNX Runtime's outputs and a tolerance for each."""

import math

import numpy as np

from .draft import NOISE, SIZES, WIDTHS, Draft, Unfit
from .elementwise import binary, cast, cumsum, norm, odd_norm, reduction, softmax, unary, where
from .images import conv, odd_resize, odd_window, pool, requantize, resize, sample
from .layers import attention, block, dense, matmul, recurrent, siblings
from .moves import (
    concat,
    cut,
    extreme,
    gather,
    pad,
    repeat,
    reshape,
    scatter,
    shuffle,
    split,
    transpose,
    trilu,
)

USUAL = [conv] * 4 + [
    attention,
    block,
    dense,
    transpose,
    reshape,
    concat,
    binary,
    cut,
    gather,
    requantize,
] * 2
USUAL += [pool, pad, resize, unary, where, shuffle, split, repeat, reduction, softmax, cumsum, trilu, norm]
USUAL += [siblings, matmul, cast]
MOVES = [transpose, reshape, reshape, concat, cut, pad, split, repeat, shuffle, gather, binary]
MOVES += [pool, reduction]
RARE = [odd_resize, odd_resize, recurrent, sample, odd_window, scatter, odd_norm]
RARE += [conv, transpose, dense, concat]

# How many times the effect of the noise an output may be off by.
NOISE_FACTORS = {"fp32": 0.02, "fp16": 5, "bf16": 40}


class RandomGraph:
    """A model that depends only on its seed. `rare` draws the less common operators and attributes."""

    def __init__(self, seed, rare=False):
        self.draft = draft = Draft(seed)
        grow(draft, rare)
        read = {x for node in draft.nodes for x in node.input}
        made = dict.fromkeys(draft.pool[1:])
        self.outputs = [y for y in made if y == draft.pool[-1] or draft.chance(0.1 if y in read else 0.7)]
        needed, nodes = set(self.outputs), []
        for node in reversed(draft.nodes):
            if needed.intersection(node.output):
                nodes.insert(0, node)
                needed.update(node.input)
        self.inputs = {x: draft.values[x] for x in draft.inputs if x in needed}
        constants = [name for name in draft.constants if name in needed]
        self.model = draft.model(nodes, self.inputs, constants, map(draft.declared, self.outputs))

    def mismatches(self, outputs, precision):
        """A line for each of `outputs` that is further from ONNX Runtime's than `precision` explains."""
        draft, factor, lines = self.draft, NOISE_FACTORS[precision], []
        for name in self.outputs:
            wanted = draft.values[name]
            noise = distance(draft.noisy[name], wanted) + NOISE
            # One flipped rounding to 8 bits is a whole step, at any precision.
            allowed = noise * max(factor, 2) + 0.01 if draft.quantized else noise * factor
            error = distance(outputs[name], wanted) if outputs[name].dtype == wanted.dtype else math.inf
            if error > allowed:
                lines.append(f"{name} in {precision} is off by {error:.3g}, and {allowed:.3g} is allowed")
        return lines


def grow(draft, rare):
    def size():
        return draft.pick(*SIZES)

    batch = draft.pick(1, 1, 2, 3)
    shapes = [
        [batch, size(), size(), size()],
        [batch, draft.pick(3, 8, 16, 32), size(), size()],
        [batch, size(), draft.pick(*WIDTHS)],
        [size(), draft.pick(*WIDTHS)],
        [batch, size(), 3, 5, size()],
    ]
    draft.pool.append(draft.input(draft.randn(draft.pick(*shapes))))
    motifs, missing = MOVES if draft.chance(0.2) else USUAL, draft.random.randint(2, 10)
    for _ in range(60):
        missing -= add_motif(draft, RARE if rare else motifs)
        if not missing:
            break
    # A search for the max shows whether all readers of a tensor agree on it.
    for x in draft.random.sample(draft.pool, min(3, len(draft.pool))) if draft.chance() else []:
        nodes = len(draft.nodes)
        try:
            if draft.shape(x):
                draft.pool.append(extreme(draft, x))
        except Unfit:
            del draft.nodes[nodes:]
    if not draft.nodes:
        draft.pool.append(draft.op("Relu", draft.pool[0]))


def add_motif(draft, motifs):
    """Returns whether it fitted, with results of an ordinary size."""
    nodes, tensors = len(draft.nodes), len(draft.pool)
    try:
        x = draft.pool[-1] if draft.chance(0.75) else draft.pick(*draft.pool)
        if not draft.shape(x):
            x = draft.op("Unsqueeze", x, draft.ints([0]))
        draft.pool.append(draft.pick(*motifs)(draft, x))
        if not all(1e-2 < np.abs(draft.values[y]).max() < 200 for y in draft.pool[tensors:]):
            raise Unfit
    except Unfit:
        del draft.nodes[nodes:], draft.pool[tensors:]
        return False
    return True


def distance(got, wanted):
    """The relative error. Where `wanted` is a mask's value, `got` must be one too, and elsewhere finite."""
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    if got.shape != wanted.shape:
        return math.inf
    with np.errstate(all="ignore"):
        ordinary = np.abs(wanted) < 1e30
        if (np.abs(got[~ordinary]) < 1e30).any() or not np.isfinite(got[ordinary]).all():
            return math.inf
        return float(np.linalg.norm((got - wanted)[ordinary]) / (np.linalg.norm(wanted[ordinary]) + 1e-3))
