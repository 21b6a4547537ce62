"""`import truexec`, and the command that comes with it."""

import contextlib
import ctypes
import filecmp
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import truexec

X = np.arange(-64, 64, dtype=np.float32).reshape(4, 32)


def expected(x):
    return np.maximum(2 * x, 0)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        np.copy,
        np.asfortranarray,
        read_only,
        lambda x: x.astype(">f4"),
        lambda x: x[::-2],
        lambda x: np.tile(x, (16, 1)),
    ],
)
def test_arrays_in_any_form_give_the_same_result(engine, form):
    y = engine.run({"x": form(X)})["y"]
    assert y.dtype == np.float32 and y.flags.writeable and np.array_equal(y, expected(form(X)))


def test_outputs_outlive_the_next_run_and_the_engine(fixtures, device, tmp_path):
    truexec.build(fixtures / "model.onnx", device=device, precision="fp16", inputs={"x": X}).save(
        tmp_path / "e"
    )
    engine = truexec.load(tmp_path / "e", device=device)
    assert engine.summary["requested"] == "fp16" and engine.metadata == {"classes": "cat,dog"}
    first, _ = engine.run({"x": X}), engine.run({"x": -X})
    del engine
    assert np.array_equal(first["y"], expected(X))


def test_functions_define_an_operator(fixtures, device, tmp_path):
    """Without the onnx package, the files are made by renaming the fixture's Relu, and by hand."""
    (tmp_path / "m.onnx").write_bytes((fixtures / "model.onnx").read_bytes().replace(b"Relu", b"Flip"))
    # A FunctionProto: Flip(a) -> b, whose one node is b = Neg(a).
    (tmp_path / "f.onnx").write_bytes(b"\x0a\x04Flip\x22\x01a\x2a\x01b\x3a\x0b\x0a\x01a\x12\x01b\x22\x03Neg")
    with pytest.raises(truexec.UnsupportedModelError, match="functions"):
        truexec.build(tmp_path / "m.onnx", device=device, inputs={"x": X})
    engine = truexec.build(tmp_path / "m.onnx", device=device, inputs={"x": X}, functions=tmp_path / "f.onnx")
    assert np.array_equal(engine.run({"x": X})["y"], -2 * X)


def test_faults_are_exceptions(engine, fixtures):
    for inputs, kind, phrase in [
        ({"x": X.astype(np.float64)}, truexec.Error, "must be float32"),
        ({"x": X[:, :5]}, truexec.Error, "4x5"),
        ({"z": X}, truexec.Error, "no input `z`"),
        ({}, truexec.Error, "no data was given"),
        ({"x": "text"}, TypeError, "`x`"),
        (X, TypeError, "by name"),
    ]:
        with pytest.raises(kind, match=phrase):
            engine.run(inputs)
    with pytest.raises(truexec.Error, match="GPU|cuda"):
        engine.context().bind({"x": X})
    with pytest.raises(FileNotFoundError, match="nowhere"):
        truexec.load("nowhere")
    with pytest.raises(truexec.Error, match="not a truexec engine"):
        truexec.load(fixtures / "model.onnx")
    with pytest.raises(truexec.Error, match="unknown precision"):
        truexec.build(fixtures / "model.onnx", precision="fp7")
    with pytest.raises(truexec.Error, match="int8 needs scales"):
        truexec.build(fixtures / "model.onnx", precision="int8")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"dims": {"batch": -1}}, "the size of `batch` must be a whole number"),
        ({"shapes": {"x": (None, 32)}}, "each size of `x` must be a whole number"),
        ({"architecture": 12}, "write it like sm_80"),
    ],
)
def test_a_wrong_option_is_named(fixtures, options, phrase):
    with pytest.raises(truexec.Error, match=phrase):
        truexec.build(fixtures / "model.onnx", **options)


def test_options_are_spelled_as_for_the_command(fixtures, device):
    engine = truexec.build(
        fixtures / "model.onnx", device=device, architecture="sm_75", shapes={"x": np.array([4, 32])}
    )
    assert np.array_equal(engine.run({"x": X})["y"], expected(X))


def test_a_model_and_an_engine_are_not_mistaken_for_each_other(fixtures, device, tmp_path):
    with pytest.raises(truexec.Error, match="a truexec engine already"):
        truexec.build(fixtures / "model.engine")
    model = shutil.copy(fixtures / "model.onnx", tmp_path)
    built = truexec.build(model, device=device)
    built.save(tmp_path / "e")
    for engine in (built, truexec.load(tmp_path / "e", device=device)):
        with pytest.raises(truexec.Error, match="holds the engine's model"):
            engine.save(model)
    assert filecmp.cmp(model, fixtures / "model.onnx", shallow=False)


def test_a_fork_is_refused_and_does_not_hang(fixtures):
    code = f"""if True:
        import os, truexec
        engine = truexec.build({str(fixtures / "model.onnx")!r}, device="cpu")
        inputs = engine.generate_inputs()
        engine.run(inputs) if os.fork() == 0 else os.wait()
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "truexec.Error: truexec cannot run in a fork" in done.stderr and "spawn" in done.stderr


def test_auto_says_when_it_takes_the_cpu(fixtures):
    code = f"import truexec; print(truexec.build({str(fixtures / 'model.onnx')!r}))"
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run([sys.executable, "-c", code], env=no_gpu, capture_output=True, text=True)
    assert "<string>:1: RuntimeWarning: truexec is using the CPU, because" in done.stderr
    assert done.stdout.startswith("<truexec.Engine for x:1x32 on cpu")


@pytest.mark.parametrize("prepare", ["x:8x32", {"x": (8, 32)}, ["x:8x32"]])
def test_one_shape_to_prepare_needs_no_list(fixtures, device, prepare):
    with pytest.raises(truexec.Error, match="cannot prepare x:8x32"):
        truexec.build(fixtures / "model.onnx", device=device, max_shapes="x:4x32", prepare=prepare)


def test_each_thread_gets_its_own_answer(engine):
    def serve(number):
        return all(
            np.array_equal(engine.run({"x": X + number})["y"], expected(X + number)) for _ in range(100)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))


def test_other_threads_run_during_a_bench(engine):
    """With a switch interval this long, this thread runs again only if the other gives the GIL up."""
    reports, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=lambda: reports.append(engine.bench(duration=1)))
        worker.start()
        assert not reports
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert reports[0]["batch"] == 4 and reports[0]["compute_ms"]["median"] > 0


def test_ctrl_c_stops_a_bench(engine):
    """If it did not, this would last for an hour."""
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.bench(duration=3600)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert engine.bench(iterations=5)["iterations"] == 5


def test_bench_takes_inputs_and_counts(engine):
    report = engine.bench(engine.generate_inputs({"x": (2, 32)}), iterations=30)
    assert (report["schema"], report["iterations"], report["batch"]) == (1, 30, 2)
    assert report["model"] == "model.onnx"


def test_quantize_takes_files_or_any_iterable(fixtures, device, tmp_path):
    def broken():
        yield {"x": X}
        raise KeyError("from the loader")

    np.save(tmp_path / "x.npy", X)
    paths = fixtures / "model.onnx", tmp_path / "int8.onnx"
    for samples in (tmp_path / "x.npy", {"x": X}, ({"x": row[None]} for row in X)):
        assert truexec.quantize(*paths, samples, device=device, include=["layer"])["quantized"] == ["layer"]
        engine = truexec.build(paths[1], device=device, precision="int8", inputs={"x": X})
        assert "int8" in {kernel["precision"] for kernel in engine.summary["kernels"]}
        assert np.abs(engine.run({"x": X})["y"] - expected(X)).max() < 2
    with pytest.raises(KeyError, match="from the loader"):
        truexec.quantize(*paths, broken(), device=device)
    for samples in (tmp_path / "x.npy", f"x:{tmp_path / 'x.npy'}"):
        with pytest.raises(truexec.Error, match="would replace the samples"):
            truexec.quantize(paths[0], tmp_path / "x.npy", samples, device=device)


def test_the_command_comes_with_the_package(fixtures, device, tmp_path):
    script = Path(sys.executable).with_name("truexec")
    command = [script] if script.exists() else [sys.executable, "-m", "truexec"]
    command += ["bench", fixtures / "model.onnx", "--device", device]
    done = subprocess.run([*command, "--iterations", "20", "--json", "-"], capture_output=True, cwd=tmp_path)
    assert json.loads(done.stdout)["iterations"] == 20, done.stderr
    assert subprocess.run([*command, "--nonsense"], capture_output=True).returncode == 2
    version = subprocess.check_output([sys.executable, "-m", "truexec", "--version"], text=True)
    assert version.split() == ["truexec", truexec.__version__]


def test_the_types_and_licences_are_shipped():
    assert {"LICENSE-APACHE", "LICENSE-MIT"} <= {file.name for file in importlib.metadata.files("truexec")}
    assert {"py.typed", "_native.pyi"} <= {file.name for file in Path(truexec.__file__).parent.iterdir()}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_pytorch_on_the_host(engine, torch):
    x = torch.tensor(np.tile(X, (16, 1)).T.copy(), requires_grad=True).T
    assert np.array_equal(engine.run({"x": x})["y"], expected(np.tile(X, (16, 1))))


def test_a_pytorch_tensor_need_not_be_on_the_current_gpu(engine, monkeypatch):
    """A stand-in for PyTorch, which exports tensors only from the current GPU."""
    current = [0]

    @contextlib.contextmanager
    def device(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    class Tensor:
        __module__, device, is_cuda = "torch", 7, True

        def detach(self):
            return self

        def __dlpack_device__(self):
            return 2, self.device

        def __dlpack__(self, stream):
            if current[-1] != self.device:
                raise BufferError("Can't export tensors on a different CUDA device index")
            capsule = X.__dlpack__()
            contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = contents(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            # A DLTensor's device follows its data pointer.
            (ctypes.c_int32 * 2).from_address(address + 8)[:] = self.__dlpack_device__()
            return capsule

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(device=device)))
    with pytest.raises(truexec.Error, match="`x` is on cuda:7, and the engine on"):
        engine.run({"x": Tensor()})
    assert current == [0]


def test_gpu_tensors_go_through_the_host_for_a_cpu_segment(fixtures, device, monkeypatch):
    """With a stand-in for PyTorch. The model is `y = Unique(x)`."""

    class Tensor(SimpleNamespace):
        __module__ = "torch"

        def __dlpack_device__(self):
            return 2, self.device

        def detach(self):
            return self

        def cpu(self):
            return self.array

    torch = SimpleNamespace(as_tensor=lambda array, device: Tensor(array=array, device=device))
    monkeypatch.setitem(sys.modules, "torch", torch)
    engine = truexec.build(fixtures.parent / "unique.onnx", device=device)
    y = engine.run({"x": torch.as_tensor(np.array([3, 1, 3, 2]), 7)})["y"]
    assert (y.array.tolist(), y.device) == ([1, 2, 3], 7)


def test_pytorch_on_a_gpu(engine, device, torch):
    if device == "cpu":
        pytest.skip("the device under test is the CPU")
    x, y = torch.tensor(X).cuda(), torch.zeros(4, 32, device="cuda")
    assert torch.equal(engine.run({"x": x})["y"], (2 * x).relu())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        bound = engine.context().bind({"x": x}, {"y": y})
        for _ in range(3):
            x.add_(5)
            bound.enqueue()
            assert bound.outputs["y"] is y and torch.equal(y, (2 * x).relu())
    with pytest.raises(truexec.Error, match="contiguous"):
        engine.run({"x": x.T.contiguous().T})
    with pytest.raises(truexec.Error, match="must be float32 4x32"):
        engine.context().bind({"x": x}, {"y": y[:2]}).run()


def test_cupy(engine, device):
    cupy = pytest.importorskip("cupy")
    if device == "cpu":
        pytest.skip("the device under test is the CPU")
    assert np.array_equal(engine.run({"x": cupy.asarray(X)})["y"].get(), expected(X))


def test_skipping_padding_needs_a_mask(fixtures, device):
    with pytest.raises(truexec.UnsupportedModelError, match=r"`mask` in its name.*without skip_padding"):
        truexec.build(fixtures / "model.onnx", device=device, skip_padding=True)
