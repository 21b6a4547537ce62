"""Starts the real Triton server on loopback, with a model repository of the test's own."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from urllib.request import ProxyHandler, build_opener

import onnx
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from driver import DEVICE
from serving import PREFIX

PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}
INSTANCE_KIND = "KIND_CPU" if DEVICE == "cpu" else "KIND_GPU"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """It loads a model when it is asked to."""

    def __init__(self, folder, **variables):
        self.repository, self.log = folder / "models", folder / "server.log"
        self.repository.mkdir()
        self.ports = dict(zip(["http", "grpc", "metrics"], free_ports(3), strict=True))
        command = [
            os.environ["TRUEXEC_TEST_TRITON"],
            f"--model-repository={self.repository}",
            f"--backend-directory={PREFIX / 'lib/triton'}",
            "--model-control-mode=explicit",
            "--allow-gpu-metrics=false",
            *(f"--{name}-address=127.0.0.1" for name in self.ports),
            *(f"--{name}-port={port}" for name, port in self.ports.items()),
        ]
        own = {"AWS_EC2_METADATA_DISABLED": "true", "TRUEXEC_CACHE": str(folder / "cache")}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | own | variables, stdout=log, stderr=log)
        while not all(map(is_listening, self.ports.values())):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(timeout=60) == 0 and "panicked" not in self.log.read_text(), (
            self.log.read_text()
        )

    def client(self, protocol="http"):
        patience = {"network_timeout": 300} if protocol == "http" else {}
        return closing(
            PROTOCOLS[protocol].InferenceServerClient(f"127.0.0.1:{self.ports[protocol]}", **patience)
        )

    def load(self, name, model, config="", instances=1, **parameters):
        """`model` is a graph, or a file to link to. Gives the configuration as the server completes it."""
        version = self.repository / name / "1"
        version.mkdir(parents=True, exist_ok=True)
        partial = version.parent.with_suffix(".partial")
        if isinstance(model, onnx.ModelProto):
            partial.write_bytes(model.SerializeToString())
        else:
            partial.symlink_to(model)
        partial.replace(version / ("model" + getattr(model, "suffix", ".onnx")))
        lines = [
            'backend: "truexec"',
            config,
            f"instance_group {{ kind: {INSTANCE_KIND} count: {instances} }}",
        ]
        lines += [
            f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
            for key, value in parameters.items()
        ]
        (version.parent / "config.pbtxt").write_text("\n".join(lines))
        with self.client() as client:
            client.load_model(name)
            return client.get_model_config(name)

    def infer(self, name, inputs, outputs, protocol="http"):
        library, tensors = PROTOCOLS[protocol], []
        for key, array in inputs.items():
            tensors.append(library.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)))
            tensors[-1].set_data_from_numpy(array)
        with self.client(protocol) as client:
            result = client.infer(
                name, tensors, outputs=[library.InferRequestedOutput(key) for key in outputs]
            )
        return {key: result.as_numpy(key) for key in outputs}

    def statistics(self, name):
        with self.client() as client:
            return client.get_inference_statistics(name)["model_stats"][0]

    def metrics(self):
        return (
            build_opener(ProxyHandler({}))
            .open(f"http://127.0.0.1:{self.ports['metrics']}/metrics")
            .read()
            .decode()
        )
