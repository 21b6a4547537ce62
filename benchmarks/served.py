"""Checks on a GPU what the C API, the ONNX Runtime provider and the Triton backend cost.

    python served.py TRUEXEC PREFIX latency MODEL [NAME=VALUE...]
    python served.py TRUEXEC PREFIX triton MODEL --server TRITONSERVER [NAME=VALUE...]

PREFIX has the library as the archive does, and each NAME=VALUE is an option of the build.

`latency` times whole calls on the host, with the tensors on the GPU: the C example, and the provider with
bound buffers, in turns with `bench --serial --no-transfers`. They may be 5 and 30 microseconds slower. The
inputs are zeros, so take a model without a mask.

`triton` sends requests of one sequence each, with lengths from 1 to `--length`, at random moments and
whether or not earlier ones were answered. A latency counts from when the request was due, and none is left
out as warm-up. It passes with no error, a p99 under 10 ms, and no growth in memory after the first tenth.
Then many clients that wait for their answers find the highest throughput.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np

ROUNDS = 3
ALLOWED_US = {"bench": 0, "c": 5, "provider": 30}
ALLOWED_P99_MS = 10
ALLOWED_GROWTH = 0.02
PROVIDER = "TruexecExecutionProvider"
NVIDIA = 0x10DE


def output(*words: object) -> str:
    return subprocess.check_output([str(word) for word in words], text=True)


def compile_c_example(prefix: Path, program: Path) -> None:
    wheels = [header.parent for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cuda.h")]
    headers = [f"-I{folder}" for folder in [prefix / "include", *wheels, "/usr/local/cuda/include"]]
    folders = [prefix / "lib", *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))]
    libraries = [*(f"-L{folder}" for folder in folders), "-ltruexec", "-l:libcuda.so.1"]
    source = prefix / "share/doc/truexec/examples/on_stream.c"
    output("cc", "-O2", source, "-o", program, *headers, *libraries, f"-Wl,-rpath,{prefix / 'lib'}")


class BoundSession:
    """A session of ONNX Runtime whose inputs and outputs stay on the GPU."""

    def __init__(self, prefix: Path, model: Path, options: dict[str, str], plan: dict[str, Any]) -> None:
        import onnxruntime

        onnxruntime.register_execution_provider_library(PROVIDER, str(prefix / "lib/libtruexec.so"))
        self.session = onnxruntime.InferenceSession(model, providers=[(PROVIDER, options)], enable_fallback=0)
        self.binding, self.values = self.session.io_binding(), []
        for side, bind in [("inputs", self.binding.bind_input), ("outputs", self.binding.bind_output)]:
            for port in plan[side]:
                zeros = np.zeros(port["shape"], port["dtype"])
                self.values.append(onnxruntime.OrtValue.ortvalue_from_numpy(zeros, "gpu", 0, NVIDIA))
                bind(port["name"], "cuda", 0, zeros.dtype, zeros.shape, self.values[-1].data_ptr())

    def median_ms(self) -> float:
        times, end = [], time.perf_counter() + 2
        while (start := time.perf_counter()) < end:
            self.session.run_with_iobinding(self.binding)
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.median(times)


def latency(arguments: argparse.Namespace, options: dict[str, str], folder: Path) -> bool:
    truexec, engine, example = arguments.truexec, folder / "engine", folder / "on_stream"
    flags = [f"--{name.replace('_', '-')}={value}".removesuffix("=true") for name, value in options.items()]
    output(truexec, "build", arguments.model, "-o", engine, "--device", "cuda", *flags)
    compile_c_example(arguments.prefix, example)
    bench = [truexec, "bench", engine, "--device", "cuda", "--serial", "--no-transfers", "--json", "-"]
    plan = json.loads(output(*bench, "--iterations", 1))["plan"]
    session = BoundSession(arguments.prefix, arguments.model, options, plan)
    times: dict[str, list[float]] = {name: [] for name in ALLOWED_US}
    for _ in range(ROUNDS):
        times["bench"].append(json.loads(output(*bench, "--duration", 2))["latency_ms"]["median"])
        times["c"].append(float(output(example, engine).split()[0]))
        times["provider"].append(session.median_ms())
    medians = {name: statistics.median(values) for name, values in times.items()}
    added = {name: 1e3 * (median - medians["bench"]) for name, median in medians.items()}
    for name, median in medians.items():
        verdict = "ok" if added[name] <= ALLOWED_US[name] else "TOO SLOW"
        print(f"{name:9}{median:9.4f} ms {added[name]:+7.1f} us  {verdict}")
    return all(added[name] <= allowed for name, allowed in ALLOWED_US.items())


@dataclass
class Triton:
    pid: int
    port: int

    def get(self, path: str) -> Any:
        return json.load(
            build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.port}/v2/models/{path}")
        )

    def memory_mib(self) -> dict[str, float]:
        resident_pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        memory = {"host": resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20}
        if shutil.which("nvidia-smi"):
            used = output("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits")
            memory["GPU"] = sum(map(float, used.split()))
        return memory


def is_listening(port: int) -> bool:
    """Triton logs that a service has started before that listens."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def started_triton(arguments: argparse.Namespace, options: dict[str, str], folder: Path) -> Iterator[Triton]:
    version, log = folder / "models/model/1", folder / "server.log"
    version.mkdir(parents=True)
    (version / f"model{arguments.model.suffix}").symlink_to(arguments.model.resolve())
    lines = ['backend: "truexec"', f"instance_group {{ count: {arguments.instances} }}"]
    for name, value in options.items():
        lines.append(f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}')
    (version.parent / "config.pbtxt").write_text("\n".join(lines))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        arguments.server,
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={arguments.prefix / 'lib/triton'}",
        *["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"],
    ]
    variables, start = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}, time.monotonic()
    with ExitStack() as stack:
        file = stack.enter_context(log.open("w"))
        server = stack.enter_context(subprocess.Popen(command, env=variables, stdout=file, stderr=file))
        stack.callback(server.terminate)
        while not is_listening(port):
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        print(*(line for line in log.read_text().splitlines() if " truexec:" in line), sep="\n")
        print(f"ready in {time.monotonic() - start:.1f} s")
        yield Triton(server.pid, port)


def http_request(config: dict[str, Any], length: int) -> bytes:
    """One sequence, in Triton's binary extension. Token ids are random, and a mask is ones."""
    inputs, data = [], b""
    for port in config["input"]:
        name, dtype = port["name"], port["data_type"].removeprefix("TYPE_")
        values = (
            np.random.randint(1000, 4000, length) if name == "input_ids" else np.full(length, "mask" in name)
        )
        tensor = values.astype(dtype.lower()).tobytes()
        sizes = {"binary_data_size": len(tensor)}
        inputs.append({"name": name, "shape": [1, length], "datatype": dtype, "parameters": sizes})
        data += tensor
    body = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    head = f"Inference-Header-Content-Length: {len(body)}\r\nContent-Length: {len(body) + len(data)}\r\n"
    return f"POST /v2/models/model/infer HTTP/1.1\r\nHost: localhost\r\n{head}\r\n".encode() + body + data


@dataclass
class Client:
    """One process's share of the load. Triton's own client is too slow to make it."""

    port: int
    requests: list[bytes]
    start: float
    seconds: float
    latencies: list[float] = field(default_factory=list)
    errors: int = 0
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = field(default_factory=list)

    async def send(self, due: float) -> None:
        reader, writer = (
            self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        writer.write(random.choice(self.requests))
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.split(b"\ncontent-length:")[1].split()[0]))
        self.errors += not head.startswith(b"http/1.1 200")
        self.latencies.append(time.monotonic() - due)
        self.idle.append((reader, writer))

    async def at_rate(self, rate: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            due = self.start
            while (due := due + random.expovariate(rate)) < self.start + self.seconds:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(self.send(due))

    async def in_turns(self, waiting: int) -> None:
        async def one_after_another() -> None:
            await asyncio.sleep(self.start - time.monotonic())
            while (now := time.monotonic()) < self.start + self.seconds:
                await self.send(now)

        await asyncio.gather(*(one_after_another() for _ in range(waiting)))


def drive(client: Client, rate: float | None) -> Client:
    random.seed()
    asyncio.run(client.in_turns(16) if rate is None else client.at_rate(rate))
    client.idle.clear()
    return client


def triton(arguments: argparse.Namespace, options: dict[str, str], folder: Path) -> bool:
    processes, seconds = arguments.processes, arguments.seconds
    with started_triton(arguments, options, folder) as server, multiprocessing.Pool(processes) as pool:
        config = server.get("model/config")
        requests = [http_request(config, length) for length in range(1, arguments.length + 1)]

        def load(rate: float | None, seconds: float) -> Any:
            client = Client(server.port, requests, time.monotonic() + 1, seconds)
            return pool.starmap_async(drive, [(client, rate)] * processes, chunksize=1)

        running = load(arguments.rate / processes, seconds)
        time.sleep(1 + seconds / 10)
        early, clients, late = server.memory_mib(), running.get(), server.memory_mib()
        latencies = 1e3 * np.concatenate([client.latencies for client in clients])
        median, p99, worst = np.percentile(latencies, [50, 99, 100])
        errors = sum(client.errors for client in clients)
        print(f"{len(latencies) / seconds:.0f} requests/s for {seconds} s, {errors} errors")
        print(f"median {median:.2f} ms, p99 {p99:.2f} ms, max {worst:.2f} ms")
        for place in early:
            print(f"{place} memory: {early[place]:.0f} MiB after a tenth, {late[place]:.0f} MiB at the end")

        clients = load(None, seconds / 6).get()
        errors += sum(client.errors for client in clients)
        answered = sum(len(client.latencies) - client.errors for client in clients)
        elapsed = time.monotonic() - clients[0].start
        print(f"at most {answered / elapsed:.0f} requests/s, from {16 * processes} waiting clients")
    has_grown = any(late[place] > (1 + ALLOWED_GROWTH) * early[place] for place in early)
    return errors == 0 and p99 < ALLOWED_P99_MS and not has_grown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("truexec")
    parser.add_argument("prefix", type=lambda path: Path(path).resolve())
    parser.add_argument("part", choices=["latency", "triton"])
    parser.add_argument("model", type=Path)
    parser.add_argument("options", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--server", default="tritonserver")
    for name, default in {"rate": 2000, "seconds": 60, "length": 512, "instances": 2, "processes": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_intermixed_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    options = dict(option.split("=", 1) for option in arguments.options)
    with tempfile.TemporaryDirectory() as folder:
        has_passed = {"latency": latency, "triton": triton}[arguments.part](arguments, options, Path(folder))
    print("passed" if has_passed else "FAILED")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
