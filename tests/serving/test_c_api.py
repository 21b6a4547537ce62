"""C and C++ programs, compiled as the manual says and run under AddressSanitizer, which also finds leaks."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from engine_models import model, perceptron

import stand_in
from driver import DEVICE, reference
from serving import LIBRARY, PREFIX, needs_library

pytestmark = needs_library
EXAMPLES = PREFIX / "share/doc/truexec/examples"


def compiled(truexec, source, *flags):
    """A function that runs the program, and gives what it printed."""
    variables = {**os.environ, "PKG_CONFIG_PATH": str(PREFIX / "lib/pkgconfig")}
    ours = subprocess.check_output(["pkg-config", "--cflags", "--libs", "truexec"], env=variables, text=True)
    compiler = ["cc", "-std=c99", "-pedantic"] if source.suffix == ".c" else ["c++", "-std=c++17", "-pthread"]
    checks = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    program = truexec.folder / source.stem
    command = [
        *compiler,
        *checks,
        source,
        "-o",
        program,
        *ours.split(),
        f"-Wl,-rpath,{LIBRARY.parent}",
        *flags,
    ]
    subprocess.run(command, check=True)

    def run(*words, status=0):
        # NVIDIA's driver maps memory where the sanitizer would keep a gap, and its leaks are not ours.
        relaxed = "" if DEVICE == "cpu" else "protect_shadow_gap=0:detect_leaks=0"
        variables = {**truexec.environment, "ASAN_OPTIONS": relaxed}
        done = subprocess.run(
            [program, *words], cwd=truexec.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == status and "Sanitizer" not in done.stderr, done.stderr
        return done

    return run


def test_each_function_is_used_and_misused(truexec):
    text = "(float[batch, 2] x) => (float[batch, 2] y) { r = Relu(x) y = Add(r, r) }"
    done = compiled(truexec, Path(__file__).with_name("c_api.c"))(
        f"device={DEVICE}", truexec.save(model(text))
    )
    assert done.stdout.strip() == truexec("--version").stdout.split()[1]


def test_a_stateful_context_keeps_its_state_until_it_is_reset(truexec):
    text = """(float[2] sum_in, float[2] x) => (float[2] sum_out, float[2] y) {
        sum_out = Add(sum_in, x) y = Neg(sum_out) }"""
    done = compiled(truexec, Path(__file__).with_name("state.c"))(
        f"device={DEVICE}", truexec.save(model(text))
    )
    *totals, unknown, stateless = done.stdout.splitlines()
    assert totals == 2 * ["y -2", "y -5", "y -4"]
    assert "`absent`" in unknown and "has no state" in stateless


def test_the_cpp_example_agrees_with_onnx_runtime(truexec):
    threads, path = compiled(truexec, EXAMPLES / "threads.cpp"), truexec.save(perceptron())
    sums = threads(path, f"device={DEVICE}", "dims=batch=3").stdout.split()
    wanted = [
        reference(perceptron(), {"x": np.full((3, 256), value, np.float32)})["y"].sum()
        for value in (1, 2, 3, 4)
    ]
    np.testing.assert_allclose(np.float32(sums), wanted, rtol=1e-4)
    assert "no such option" in threads(path, "speed=9", status=1).stderr


@pytest.mark.skipif(not stand_in.is_available(), reason=stand_in.NEEDS)
def test_the_c_example_runs_on_its_own_stream(truexec):
    truexec.environment |= stand_in.environment([90], "13.0") | {"TRUEXEC_TUNING": "1"}
    truexec("build", truexec.save(perceptron()), "-o", "e", "--device", "cuda")
    cuda = [
        "-isystem",
        stand_in.wheel_file(stand_in.HEADER).parent,
        f"-L{stand_in.build('13.0')}",
        "-l:libcuda.so.1",
    ]
    milliseconds, unit = compiled(truexec, EXAMPLES / "on_stream.c", *cuda)("e").stdout.split()
    assert float(milliseconds) > 0 and unit == "ms"


@pytest.mark.skipif(not stand_in.is_available(), reason=stand_in.NEEDS)
def test_prepared_outputs_outlast_the_reading_of_their_sizes(truexec):
    truexec.environment |= stand_in.environment([90], "13.0") | {"TRUEXEC_TUNING": "1"}
    path = truexec.save(model("(float[8] x) => (int64[1, n] y) { y = NonZero(x) }"))
    assert compiled(truexec, Path(__file__).with_name("counts.c"))(path).stdout == 3 * "y: 0 of 8\n"


@pytest.mark.skipif(not stand_in.is_available(), reason=stand_in.NEEDS)
def test_a_cpu_segment_takes_device_tensors(truexec):
    truexec.environment |= stand_in.environment([90], "13.0") | {"TRUEXEC_TUNING": "1"}
    nodes = "<float[2] more = {7, 8}> { u = Unique(x) y = Concat<axis = 0>(u, more) }"
    path = truexec.save(model(f"(float[8] x) => (float[n] y) {nodes}"))
    printed = compiled(truexec, Path(__file__).with_name("segment.c"))(path).stdout
    assert printed == "room for 0: too little\n" + 2 * "room for 4: 0 7 8\n"


def test_the_library_exports_only_its_three_interfaces():
    symbols = subprocess.check_output(
        ["nm", "--dynamic", "--defined-only", "--format=posix", LIBRARY], text=True
    )
    names = {line.split()[0] for line in symbols.splitlines()}
    header = (PREFIX / "include/truexec.h").read_text()
    others = {
        name for name in names if f"{name}(" not in header and not name.startswith("TRITONBACKEND_Model")
    }
    assert others == {"CreateEpFactories", "ReleaseEpFactory"}
