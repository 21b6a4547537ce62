"""Times the peers: PyTorch's fastest FP16 paths, each as one CUDA graph, and ONNX Runtime on the CPU.

Workloads are prepared side by side, one process each, and a lock gives the GPU to one of them at a time.
"""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

import workloads

warnings.filterwarnings("ignore")
_holding_gpu = False


def onnxruntime_ms(model: Path, feed: dict[str, np.ndarray]) -> float:
    runtime = onnxruntime.InferenceSession(model)
    times: list[float] = []
    while len(times) < 6 or sum(times) < 1000:
        started = time.perf_counter()
        runtime.run(None, feed)
        times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times[1:])


@contextlib.contextmanager
def gpu_alone() -> Iterator[None]:
    global _holding_gpu
    if _holding_gpu:
        yield
        return
    with open(workloads.SCRATCH / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _holding_gpu = True
        try:
            yield
            torch.cuda.synchronize()
        finally:
            _holding_gpu = False


def error(outputs: list[Tensor], references: list[Tensor]) -> float:
    """The worst output's distance from its reference, relative to the reference's spread."""
    pairs = [(o.double().cpu(), r.double().cpu()) for o, r in zip(outputs, references, strict=True)]
    errors = torch.stack([(o - r).norm() / (r - r.mean()).norm() for o, r in pairs])
    return float(errors.nan_to_num(nan=float("inf")).max())


def as_list(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def replay_ms(step: Callable[[], object], seconds: float = 0.6) -> float:
    """The median time between two events around one replay, with the queue kept full."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times) < 40:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times += [a.elapsed_time(b) for a, b in itertools.pairwise(events[1:])]
    return statistics.median(times[len(times) // 3 :])


def compiled(net: torch.nn.Module) -> Callable[..., object]:
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmarker.benchmark_gpu = gpu_alone()(benchmarker.benchmark_gpu)
    return torch.compile(net, dynamic=False, options={"freezing": True})


@torch.no_grad()
def measure(results: MutableMapping[str, dict[str, float]], name: str, everyone: Barrier) -> None:
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    load = workloads.Workload.parse(name)
    net, text = workloads.network(load.network), load.network.startswith("bert")
    with gpu_alone():
        inputs = [x.cuda() for x in load.inputs().values()]
        reference = as_list(net.cuda()(*inputs))
        net = net.half()
        if not text:  # peers get FP16 channels-last images for free
            net = net.to(memory_format=torch.channels_last)
            inputs = [inputs[0].half().contiguous(memory_format=torch.channels_last)]
        net(*inputs)
        peers = {"eager": net}
        if not text:  # folds batch norm and uses cuDNN's fused conv+add+ReLU
            peers["frozen"] = torch.jit.optimize_for_inference(torch.jit.trace(net, inputs))
    row: dict[str, float] = {}
    started = time.perf_counter()
    try:
        candidate = compiled(copy.deepcopy(net))
        candidate(*inputs)
        peers["compiled"], row["compile_s"] = candidate, time.perf_counter() - started
    except Exception as failure:  # one peer's failure must not cost the other figures
        print(f"{name}: torch.compile failed: {failure!r:.300}", file=sys.stderr)
    everyone.wait()
    with gpu_alone():
        for peer, step in peers.items():
            row[f"{peer}_ms"] = replay_ms(functools.partial(step, *inputs))
            row[f"{peer}_error"] = error(as_list(step(*inputs)), reference)
    row["best_ms"] = min(value for key, value in row.items() if key.endswith("_ms"))
    print(name, {key: float(f"{value:.4g}") for key, value in row.items()}, flush=True)
    results[name] = row


def side_by_side(job: Callable[[str, Barrier], None], names: list[str]) -> None:
    """Runs `job` for each name in a process of its own, with a barrier that they share."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    context = multiprocessing.get_context("spawn")
    everyone = context.Barrier(len(names), timeout=480)
    processes = [context.Process(target=job, args=(name, everyone)) for name in names]
    for process in processes:
        process.start()
    while any(process.is_alive() for process in processes):
        if any(process.exitcode for process in processes):
            everyone.abort()
        time.sleep(0.2)


def measure_all(names: list[str]) -> dict[str, dict[str, float]]:
    results = multiprocessing.get_context("spawn").Manager().dict()
    side_by_side(functools.partial(measure, results), names)
    return {name: results[name] for name in names}
