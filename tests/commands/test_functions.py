"""`--functions`: operators that a file of ONNX functions defines, wherever a model is read."""

import numpy as np
import onnx
import pytest
from engine_models import floats
from graphs import graph
from quantized_models import bench

from driver import DEVICE, error

INPUTS, WEIGHTS = {"x": floats(1, 32)}, floats(32, 32) / 6
BODY = "a = Constant<value_float: float = @alpha>() s = Sin(x) q = Mul(s, s) r = Div(q, a) y = Add(x, r)"


def snake(domain="acme", name="Snake"):
    header = f'<domain: "{domain}", opset_import: ["" : 17]>'
    return onnx.parser.parse_function(f"{header} {name} <alpha: float = 1.0> (x) => (y) {{ {BODY} }}")


def network(call="acme.Snake<alpha = 2.0>"):
    made = graph(f"[gemm] h = MatMul(x, w) [snake] y = {call}(h)", INPUTS, w=WEIGHTS)
    made.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    return made


def wanted(alpha=2):
    h = INPUTS["x"] @ WEIGHTS
    return {"y": h + np.sin(h) ** 2 / np.float32(alpha)}


def put(truexec, message, name="f.onnx"):
    (truexec.folder / name).write_bytes(message.SerializeToString())
    return ["--functions", name]


def test_an_unknown_operator_points_to_functions(truexec):
    path = truexec.save(network())
    truexec.fails("build", path, "-o", "e", saying=["acme.Snake", "--functions"])
    assert "--functions" in truexec("inspect", path).stdout
    done = truexec(f"--onnx={path}", f"--device={DEVICE}", status=1)
    assert "--functions" in done.stdout + done.stderr


def test_a_function_is_fused_and_stays_in_the_engine(truexec):
    truexec("build", truexec.save(network()), "-o", "e", "--precision", "fp16", *put(truexec, snake()))
    (truexec.folder / "f.onnx").unlink()
    assert error(truexec.run("e", INPUTS), wanted()) < 2e-3
    (kernel,) = [kernel for kernel in bench(truexec, "e")["plan"]["kernels"] if kernel["flops"]]
    assert any(node.startswith("snake") for node in kernel["nodes"])
    truexec("verify", "e")


@pytest.mark.parametrize(
    ("call", "domain"),
    [("Snake", "acme"), ("acme.Snake", "this"), ("com.microsoft.QuickGelu", "com.microsoft")],
)
def test_a_function_is_found_for_a_plugins_node_and_replaces_a_vendors_operator(truexec, call, domain):
    words = put(truexec, snake(domain, call.rsplit(".")[-1]))
    assert error(truexec.run(truexec.save(network(call)), INPUTS, *words), wanted(1)) < 1e-5


def test_a_function_of_another_domain_is_not_taken(truexec):
    words = put(truexec, snake("other"))
    truexec.fails("build", truexec.save(network()), "-o", "e", *words, saying=["acme.Snake"])


def test_a_model_defines_its_graph_and_its_functions(truexec):
    library = graph("h = acme.Inner(x) y = Mul(h, one)", INPUTS, one=np.float32(1))
    library.graph.name = "Snake"
    library.functions.append(snake(name="Inner"))
    found = truexec.run(truexec.save(network("acme.Snake")), INPUTS, *put(truexec, library))
    assert error(found, wanted(1)) < 1e-5


def test_every_command_that_reads_a_model_takes_functions(truexec):
    path, words, brief = truexec.save(network()), put(truexec, snake()), ["--iterations", 3, "--warm-up", 0]
    assert truexec.json("inspect", path, *words)["model"]["blockers"] == []
    truexec("verify", path, *words)
    truexec("bench", path, *words, *brief)
    truexec("sweep", path, "--precision", "fp32", *words, *brief)
    compared = truexec("compare", path, path, "--device", DEVICE, "--duration", 0.05, *words, status=None)
    assert compared.returncode in (0, 4), compared.stderr
    truexec(f"--onnx={path}", "--functions=f.onnx", "--skipInference", f"--device={DEVICE}")
    for command, *options in [
        ["rebatch", "--batch", "dynamic"],
        ["extract", "--to", "y"],
        ["quantize", "--precision", "int8", "--calib", truexec.save_arrays(INPUTS)],
    ]:
        truexec(command, path, "-o", "new.onnx", *options, *words)
        assert error(truexec.run("new.onnx", INPUTS), wanted()) < 0.05


def test_a_bad_file_is_named_and_a_good_one_is_not_overwritten(truexec):
    path, words = truexec.save(network()), put(truexec, snake())
    truexec.fails("build", path, "-o", "f.onnx", *words, saying=["is being read"], status=2)
    (truexec.folder / "f.onnx").write_text("def Snake(x): ...")
    truexec.fails("build", path, "-o", "e", *words, saying=["functions of f.onnx", "the file is text"])
