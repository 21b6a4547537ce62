"""A decoder of Llama-3.2-1B's sizes with random weights, and its three forms as an ONNX file.

plain  FP16, as PyTorch exports it: the cache grows by Concat, and the mask and rotary angles are computed
fused  FP16, as onnxruntime-genai's builder writes it, with GroupQueryAttention and fused norms
int4   the same with MatMulNBits, in blocks of 32
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional

BLOCK = 32
FORMS = ["plain", "fused", "int4"]
MICROSOFT_OPERATORS = {"GroupQueryAttention", "MatMulNBits", "SkipSimplifiedLayerNormalization"}
# A layer's number, and its queries, keys and values.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Sizes:
    layers: int = 16
    width: int = 2048
    heads: int = 32
    kv_heads: int = 8
    head: int = 64
    hidden: int = 8192
    words: int = 128256
    prompt: int = 512
    tokens: int = 256


TINY = Sizes(layers=2, width=128, heads=4, kv_heads=2, head=32, hidden=256, words=500, prompt=20, tokens=40)


def four_bit(outputs: int, inputs: int) -> nn.Linear:
    """Its weights are exactly 4-bit codes times a scale, so that one network serves all three forms."""
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.codes = torch.randint(1, 16, (outputs, inputs // BLOCK, BLOCK), dtype=torch.uint8)
    layer.scales = 2.0 ** (
        torch.randint(-1, 2, (outputs, inputs // BLOCK, 1)) - round(np.log2(6 * inputs**0.5))
    )
    layer.weight.data = ((layer.codes - 8.0) * layer.scales).flatten(1)
    return layer


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, s: Sizes) -> None:
        super().__init__()
        self.qkv, self.out = (
            four_bit((s.heads + 2 * s.kv_heads) * s.head, s.width),
            four_bit(s.width, s.heads * s.head),
        )
        self.gate, self.up, self.down = (
            four_bit(s.hidden, s.width),
            four_bit(s.hidden, s.width),
            four_bit(s.width, s.hidden),
        )
        self.first, self.second = (nn.Parameter(1 + 0.1 * torch.randn(s.width)) for _ in range(2))


class Llama(nn.Module):
    def __init__(self, s: Sizes) -> None:
        super().__init__()
        self.sizes, self.embed, self.head = s, nn.Embedding(s.words, s.width), four_bit(s.words, s.width)
        self.layers = nn.ModuleList(Layer(s) for _ in range(s.layers))
        self.last, self.rates = (
            nn.Parameter(torch.ones(s.width)),
            5e5 ** -(torch.arange(0, s.head, 2) / s.head),
        )

    def step(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        s, x = self.sizes, self.embed(ids)
        angles = (self.rates[None, :, None] @ positions[:, None].float()).transpose(1, 2)
        cos, sin = (f(torch.cat([angles, angles], -1)).to(x.dtype)[:, None] for f in (torch.cos, torch.sin))
        for i, layer in enumerate(self.layers):
            joined = layer.qkv(rms_norm(x, layer.first))
            joined = joined.reshape(joined.shape[0], joined.shape[1], -1, s.head).transpose(1, 2)
            q, k, v = joined.split([s.heads, s.kv_heads, s.kv_heads], 1)
            q, k = (
                y * cos + torch.cat([-y[..., s.head // 2 :], y[..., : s.head // 2]], -1) * sin for y in (q, k)
            )
            x = x + layer.out(attend(i, q, k, v).transpose(1, 2).flatten(2))
            h = rms_norm(x, layer.second)
            x = x + layer.down(functional.silu(layer.gate(h)) * layer.up(h))
        return self.head(rms_norm(x, self.last))

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        present: list[Tensor] = []
        total = torch.arange(mask.shape[1], device=ids.device)
        seen = (total[None] <= total[past[0].shape[2] :, None])[None, None] & (mask[:, None, None] == 1)

        def attend(i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            present.extend(torch.cat(pair, 2) for pair in ((past[2 * i], k), (past[2 * i + 1], v)))
            k, v = (
                y[:, :, None].expand(-1, -1, self.sizes.heads // self.sizes.kv_heads, -1, -1).flatten(1, 2)
                for y in present[-2:]
            )
            return functional.scaled_dot_product_attention(q, k, v, seen)

        return self.step(ids, positions, attend), *present


def caches(s: Sizes, prefix: str) -> list[str]:
    return [f"{prefix}.{i}.{part}" for i in range(s.layers) for part in ("key", "value")]


def write_plain(net: Llama, path: Path) -> None:
    s, ids = net.sizes, torch.ones(2, 3, dtype=torch.long)
    past = [torch.zeros(2, s.kv_heads, 4, s.head).half() for _ in range(2 * s.layers)]
    names, results = (
        ["input_ids", "attention_mask", "position_ids", *caches(s, "past_key_values")],
        caches(s, "present"),
    )
    axes = {name: {0: "batch_size", 2: "past_sequence_length"} for name in names[3:]}
    axes |= {name: {0: "batch_size", 2: "total_sequence_length"} for name in results}
    axes |= {
        name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "position_ids", "logits")
    }
    axes["attention_mask"] = {0: "batch_size", 1: "total_sequence_length"}
    inputs = (ids, torch.ones(2, 7, dtype=torch.long), ids.clone(), *past)
    options = {"input_names": names, "output_names": ["logits", *results], "dynamic_axes": axes}
    torch.onnx.export(net, inputs, str(path), **options, opset_version=17, dynamo=False)


def write_fused(net: Llama, path: Path, packed: bool) -> None:
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []
    s = net.sizes

    def constant(value: Tensor) -> str:
        weights.append(numpy_helper.from_array(value.cpu().contiguous().numpy(), f"w{len(weights)}"))
        return weights[-1].name

    def node(op: str, *inputs: str, to_names: tuple[str, ...] = (), **attributes: Any) -> str:
        domain = "com.microsoft" if op in MICROSOFT_OPERATORS else ""
        outputs, name = to_names or [f"t{len(nodes)}"], f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return nodes[-1].output[0]

    def linear(x: str, layer: nn.Linear, *name: str) -> str:
        if not packed:
            return node("MatMul", x, constant(layer.weight.T), to_names=name)
        codes, scales = layer.codes[..., 0::2] | layer.codes[..., 1::2] << 4, layer.scales[..., 0].half()
        sizes = {"K": layer.in_features, "N": layer.out_features, "bits": 4, "block_size": BLOCK}
        return node("MatMulNBits", x, constant(codes), constant(scales), to_names=name, **sizes)

    def add_and_norm(x: str, branch: str, gain: Tensor) -> tuple[str, str]:
        names = (f"normed{len(nodes)}", "", "", f"sum{len(nodes)}")
        node("SkipSimplifiedLayerNormalization", x, branch, constant(gain), to_names=names, epsilon=1e-5)
        return names[0], names[3]

    one, angles = constant(torch.tensor([1])), torch.outer(torch.arange(8192), net.rates)
    last = node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = node("Gather", node("Shape", "attention_mask"), constant(torch.tensor(1)))
    last, total = (node("Cast", count, to=TensorProto.INT32) for count in (last, total))
    tables = [constant(f(angles).half()) for f in (torch.cos, torch.sin)]
    past, present = caches(s, "past_key_values"), caches(s, "present")
    x = node("Gather", constant(net.embed.weight), "input_ids")
    h = node("SimplifiedLayerNormalization", x, constant(net.layers[0].first), epsilon=1e-5)
    next_gains = [*(layer.first for layer in net.layers[1:]), net.last]
    heads = {"num_heads": s.heads, "kv_num_heads": s.kv_heads}
    for i, (layer, gain) in enumerate(zip(net.layers, next_gains, strict=True)):
        operands = (linear(h, layer.qkv), "", "", *past[2 * i : 2 * i + 2], last, total, *tables)
        names = (f"mixed{i}", *present[2 * i : 2 * i + 2])
        h = node("GroupQueryAttention", *operands, to_names=names, do_rotary=1, **heads)
        h, x = add_and_norm(x, linear(h, layer.out), layer.second)
        gate = linear(h, layer.gate)
        h = node("Mul", node("Mul", gate, node("Sigmoid", gate)), linear(h, layer.up))
        h, x = add_and_norm(x, linear(h, layer.down), gain)
    linear(h, net.head, "logits")

    def port(name: str, kind: int, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch_size", *shape])

    inputs = [
        port("input_ids", TensorProto.INT64, "sequence_length"),
        port("attention_mask", TensorProto.INT64, "total_sequence_length"),
    ]
    inputs += [port(name, TensorProto.FLOAT16, s.kv_heads, "past_sequence_length", s.head) for name in past]
    outputs = [port("logits", TensorProto.FLOAT16, "sequence_length", s.words)]
    outputs += [
        port(name, TensorProto.FLOAT16, s.kv_heads, "total_sequence_length", s.head) for name in present
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "llama", inputs, outputs), opset_imports=opsets, ir_version=10
    )
    for weight in weights:
        model.graph.initializer.add().CopyFrom(weight)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def write(net: Llama, form: str, folder: Path) -> Path:
    path = folder / "model.onnx"
    if form != "plain":
        write_fused(net, path, packed=form == "int4")
        return path
    with torch.device("cpu"):  # the exporter folds constants on the host
        on_host = copy.deepcopy(net).cpu()
        on_host.rates = net.rates.cpu()
        write_plain(on_host, path)
    return path
