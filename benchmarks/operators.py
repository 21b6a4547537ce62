"""Times single operators at real sizes in FP16, beside eager PyTorch as a CUDA graph.

    python operators.py TRUEXEC [--json FILE] [NAME ...]

Both sides take and give contiguous tensors. A time counts only if the output is within 0.005 of PyTorch's
FP32 result on the same inputs. Each row takes about four seconds.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as f

import command
import peers
from families import Call
from workloads import SCRATCH


def plain(function: Callable[..., Tensor]) -> Callable[[], nn.Module]:
    return lambda: Call(nn.Identity(), lambda _, *inputs: function(*inputs))


def attention(causal: bool = False) -> Callable[[], nn.Module]:
    return plain(lambda q, k, v: f.scaled_dot_product_attention(q, k, v, is_causal=causal))


# The maker of a module, and the shapes of its inputs.
CASES: dict[str, tuple[Any, ...]] = {
    "group-norm": (lambda: nn.GroupNorm(32, 320), (2, 320, 64, 64)),
    "instance-norm": (lambda: nn.InstanceNorm2d(32, affine=True), (1, 32, 512, 512)),
    "layer-norm-wide": (lambda: nn.LayerNorm(16384), (64, 16384)),
    "softmax-vocabulary": (plain(lambda x: (4 * x).softmax(-1)), (8, 151936)),
    "softmax-channels": (plain(lambda x: x.softmax(1)), (8, 21, 256, 256)),
    "argmax-vocabulary": (plain(lambda x: x.gather(1, x.argmax(1, keepdim=True))), (4, 151936)),
    "global-pool": (plain(lambda x: x.mean((2, 3))), (1, 24, 512, 512)),
    "sum-of-rows": (plain(lambda x: x.mean(0)), (50000, 256)),
    "top-k-vocabulary": (plain(lambda x: x.topk(50)[0]), (1, 151936)),
    "top-k-boxes": (plain(lambda x: x.topk(300)[0]), (8, 672000)),
    "sort": (plain(lambda x: x.sort(-1)[0]), (16, 8400)),
    "cumsum": (plain(lambda x: x.cumsum(-1)), (8, 48000)),
    "bilinear": (plain(lambda x: f.interpolate(x, scale_factor=2.0, mode="bilinear")), (4, 128, 128, 128)),
    "bicubic": (plain(lambda x: f.interpolate(x, (518, 518), mode="bicubic")), (4, 3, 720, 1280)),
    "grid-sample": (plain(lambda x, at: f.grid_sample(x, 0.5 * at)), (64, 32, 80, 80), (64, 300, 12, 2)),
    "transpose": (plain(lambda x: x.transpose(1, 2).contiguous()), (16, 3136, 384)),
    "pixel-shuffle": (lambda: nn.PixelShuffle(4), (1, 48, 540, 960)),
    "max-pool-13": (lambda: nn.MaxPool2d(13, 1, 6), (8, 256, 20, 20)),
    "depthwise-7x7": (lambda: nn.Conv2d(192, 192, 7, 1, 3, groups=192), (32, 192, 28, 28)),
    "depthwise-1d-31": (lambda: nn.Conv1d(512, 512, 31, 1, 15, groups=512), (16, 512, 750)),
    "groups-of-4": (lambda: nn.Conv2d(128, 128, 3, 1, 1, groups=32), (32, 128, 56, 56)),
    "transposed-1d": (lambda: nn.ConvTranspose1d(256, 128, 16, 8, 4), (1, 256, 4000)),
    "conv-3d": (lambda: nn.Conv3d(64, 64, 3, 1, 1), (2, 64, 16, 56, 56)),
    "gemv": (lambda: nn.Linear(8192, 16384, bias=False), (1, 8192)),
    "small-matmuls": (plain(torch.matmul), (20000, 4, 4), (20000, 4, 3)),
    "attention-64": (attention(), *[(4, 32, 4096, 64)] * 3),
    "attention-128": (attention(), *[(4, 16, 4096, 128)] * 3),
    "attention-128-causal": (attention(causal=True), *[(4, 16, 4096, 128)] * 3),
    "attention-256": (attention(), *[(2, 8, 2048, 256)] * 3),
    "attention-one-query": (attention(), (1, 32, 1, 128), *[(1, 32, 16384, 128)] * 2),
}


@torch.no_grad()
def measure(truexec: command.Command, name: str) -> command.Row:
    torch.manual_seed(0)
    make, *shapes = CASES[name]
    net = make().eval().half().cuda()
    inputs = {f"x{i}": torch.randn(shape).half().cuda() for i, shape in enumerate(shapes)}
    model, engine = truexec.folder / "model.onnx", truexec.folder / "engine"
    values, given = tuple(inputs.values()), {key: x.cpu() for key, x in inputs.items()}
    torch.onnx.export(net, values, model, input_names=list(inputs), opset_version=17, dynamo=False)
    peer_ms = peers.replay_ms(lambda: net(*values), 0.15)
    reference = net.float()(*(x.float() for x in values)).cpu()

    truexec.seconds("build", model, "-o", engine)
    error = peers.error([torch.from_numpy(y) for y in truexec.run(engine, given).values()], [reference])
    ms = truexec.compute_ms(engine, given, "--warm-up", 0.05, seconds=0.15)
    return dict(speedup=peer_ms / ms, peer_ms=peer_ms, ms=ms, error=error, right=error <= 0.005)


def main() -> int:
    arguments = command.parser(__doc__, CASES, SCRATCH / "operators.json").parse_intermixed_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    return int(not command.table(arguments, torch.cuda.get_device_name(), measure))


if __name__ == "__main__":
    sys.exit(main())
