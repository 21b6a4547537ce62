"""Times `truexec generate` on the three forms of llama.py on a GPU, beside compiled PyTorch.

    python generation.py TRUEXEC [--json FILE] [--tiny] [plain|fused|int4 ...]

One prompt of 512 tokens is continued by 256. That is right if PyTorch in FP32, fed the same tokens, rates
each chosen one within a twentieth of the logits' spread of its own best. The peer has a static cache, and one
CUDA graph a token. `bandwidth` is the bytes of weights over the time of a token, as a share of a plain copy's
rate. `--tiny` only checks the tokens of a small network, on the CPU.
"""

from __future__ import annotations

import sys

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import command
import llama
import peers
from llama import Llama
from workloads import SCRATCH

MAX_REGRET = 0.05


def peer_ms(net: Llama) -> float:
    s, room = net.sizes, net.sizes.prompt + net.sizes.tokens
    cache = [torch.randn(1, s.kv_heads, room, s.head).half() for _ in range(2 * s.layers)]
    ids, position = torch.ones(1, 1, dtype=torch.long), torch.full((1, 1), s.prompt + s.tokens // 2)

    def attend(i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache[2 * i][:, :, position[0]], cache[2 * i + 1][:, :, position[0]] = k, v
        seen = (torch.arange(room, device="cuda") <= position)[None, None]
        return functional.scaled_dot_product_attention(q, *cache[2 * i : 2 * i + 2], seen, enable_gqa=True)

    def token() -> Tensor:
        return net.step(ids, position, attend).argmax(-1)

    tuned = torch.compile(token, dynamic=False, options={"coordinate_descent_tuning": True})
    return min(peers.replay_ms(step) for step in (token, tuned))


def copy_rate() -> float:
    """Bytes read and written in a millisecond."""
    source, target = torch.randn(2**28), torch.empty(2**28)
    return 2**31 / peers.replay_ms(lambda: torch.neg(source, out=target), 0.1)


def regret(net: Llama, tokens: np.ndarray) -> float:
    """How far below the FP32 network's best the worst chosen token lies, over the logits' spread."""

    def attend(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    ids = torch.tensor(tokens)
    logits = net.float().step(ids, torch.arange(ids.shape[1])[None], attend)[0, net.sizes.prompt - 1 : -1]
    net.half()
    return float(
        (logits.amax(1) - logits.gather(1, ids[0, net.sizes.prompt :, None])[:, 0]).max() / logits.std()
    )


def generate(truexec: command.Command, net: Llama, form: str) -> command.Row:
    s, model, outputs = net.sizes, llama.write(net, form, truexec.folder), truexec.folder / "tokens.npz"
    prompt = np.random.default_rng(0).integers(0, s.words, (1, s.prompt))
    words = ("--inputs", truexec.save({"input_ids": prompt}), "--tokens", s.tokens, "--outputs", outputs)
    report = truexec.report("generate", model, *words)["generation"]
    tokens = np.concatenate([prompt, np.load(outputs)["tokens"]], 1)
    found, times = regret(net, tokens), report["token_ms"]
    row = dict(
        ms=times["median"], slowest_ms=times["max"], first_token_ms=report["first_token_ms"], regret=found
    )
    return row | {"right": found <= MAX_REGRET and tokens.shape == (1, s.prompt + s.tokens)}


@torch.no_grad()
def main() -> int:
    parser = command.parser(__doc__, llama.FORMS, SCRATCH / "generation.json")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_intermixed_args()

    torch.set_default_device("cpu" if arguments.tiny else "cuda")
    torch.manual_seed(0)
    net = Llama(llama.TINY if arguments.tiny else llama.Sizes()).eval().half().requires_grad_(False)
    if arguments.tiny:
        return int(
            not command.table(arguments, "cpu", lambda truexec, name: generate(truexec, net, name), "cpu")
        )
    weights = sum(layer.weight.numel() for layer in net.modules() if isinstance(layer, nn.Linear))
    peer, rate = peer_ms(net), copy_rate()

    def measure(truexec: command.Command, name: str) -> command.Row:
        row, read = generate(truexec, net, name), weights * (0.5 + 2 / llama.BLOCK if name == "int4" else 2)
        return {"speedup": peer / row["ms"], "peer_ms": peer, "bandwidth": read / row["ms"] / rate, **row}

    return int(not command.table(arguments, torch.cuda.get_device_name(), measure))


if __name__ == "__main__":
    sys.exit(main())
