"""The build, tuning and launch path on GPUs and drivers that are not here, through tests/stand_in.

Its kernels compute nothing, so these tests look at what was loaded, launched and reported.
"""

import re
import shutil

import pytest
from engine_models import attention, floats, model
from graphs import ints

import stand_in

pytestmark = pytest.mark.skipif(not stand_in.is_available(), reason=stand_in.NEEDS)

UP_TO_HOPPER = [75, 80, 86, 87, 89, 90]
BLACKWELL = [100, 103, 110, 120, 121]
FUTURE = 140
NVRTC_12_2 = stand_in.wheel_file("cuda_nvrtc/lib")
NVRTC_13_0 = stand_in.wheel_file("cu13/lib")


def hybrid():
    """A convolution, attention and a GEMM: one of each kernel that uses tensor cores."""
    text = """(float[2, 64, 32, 32] x) => (float[2, 256, 128] y) {
        features = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, filters)
        keys = Reshape(features, flat)
        tokens = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(tokens, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, tokens)
        y = MatMul(mixed, w)
    }"""
    return model(text, filters=floats(64, 64, 3, 3) / 24, flat=ints(2, 64, 256), w=floats(64, 128) / 8)


def gemm(m=128, n=128, k=128):
    return model(f"(float[{m}, {k}] x) => (float[{m}, {n}] y) {{ y = MatMul(x, w) }}", w=floats(k, n) / 8)


class Machine:
    """Has `truexec` run on a stand-in, with a cache of its own."""

    def __init__(self, truexec, *architectures, driver="13.0", **variables):
        self.truexec, self.log = truexec, truexec.folder / "calls.log"
        truexec.environment.pop("TRUEXEC_NVRTC", None)
        truexec.environment |= stand_in.environment(architectures, driver) | {
            "STAND_IN_LOG": str(self.log),
            "TRUEXEC_CACHE": str(truexec.folder / "cache"),
            "TRUEXEC_TUNING": "1",
            **{name: str(value) for name, value in variables.items()},
        }

    def bench(self, path, *words):
        self.log.unlink(missing_ok=True)
        return self.truexec.json("bench", path, "--device", "cuda", "--iterations", 3, "--warm-up", 0, *words)

    def calls(self, kind, field):
        """The values that `field` had in the latest bench's calls of this kind."""
        return {int(value) for value in re.findall(rf"^{kind} .*\b{field}=(\d+)", self.log.read_text(), re.M)}

    def doctor(self):
        return {part["name"]: part["detail"] for part in self.truexec.json("doctor")["parts"]}


def library(path, source):
    """A shared library that stands for one of another release."""
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".cpp").write_text(f'extern "C" {{ {source} }}')
    stand_in.compile_library(path.with_suffix(".cpp"), path)
    return path


def search_first(truexec, folder):
    truexec.environment["LD_LIBRARY_PATH"] = f"{folder}:{truexec.environment['LD_LIBRARY_PATH']}"


def findings(report):
    return {finding["code"] for finding in report["findings"]}


def precisions(report, kind):
    return {kernel["precision"] for kernel in report["plan"]["kernels"] if kernel["kind"] == kind}


@pytest.mark.parametrize(
    ("architecture", "driver"),
    [(one, "13.0") for one in UP_TO_HOPPER + BLACKWELL] + [(one, "12.0") for one in UP_TO_HOPPER],
)
def test_each_architecture_builds_tunes_and_launches(truexec, architecture, driver):
    machine = Machine(truexec, architecture, driver=driver)
    report = machine.bench(truexec.save(hybrid()), "--precision", "fp16")
    assert (report["device"]["architecture"], report["device"]["driver"]) == (f"sm_{architecture}", driver)
    assert [precisions(report, kind) for kind in ("conv", "attention", "matmul")] == [{"fp16"}] * 3
    assert machine.calls("cubin", "architecture") == {architecture}
    assert max(machine.calls("node", "pdl")) == (architecture >= 90 and driver != "12.0")
    assert architecture != 90 or machine.calls("tiled", "rank") and machine.calls("im2col", "rank")


@pytest.mark.parametrize("padding", [[], ["--skip-padding"]])
def test_a_loaded_range_needs_neither_a_cache_nor_nvrtc(truexec, padding):
    machine = Machine(truexec, 90)
    sizes = ["--shapes", "*:2x16", "--max-shapes", "*:3x32"]
    truexec(
        "build",
        truexec.save(attention()),
        "--device",
        "cuda",
        "-o",
        "e",
        "--precision",
        "fp16",
        *sizes,
        *padding,
    )
    shutil.rmtree(truexec.folder / "cache")
    truexec.environment["TRUEXEC_NVRTC"] = "nowhere"
    report = machine.bench("e", "--mix", "*:1x1", "--mix", "*:2x21", "--mix", "*:3x32")
    assert len(report["mix"]) == 3 and not report.get("compilations")


def test_new_sizes_of_an_image_need_neither_a_cache_nor_nvrtc(truexec):
    machine = Machine(truexec, 90)
    text = """(float[batch, 3, h, w] x) => (y) {
        features = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(features)
        y = Conv<pads = [1, 1, 1, 1]>(pooled, filters)
    }"""
    path = truexec.save(model(text, stem=floats(64, 3, 3, 3), filters=floats(64, 64, 3, 3)))
    sizes = ["--min-shapes", "1x3x64x64", "--shapes", "2x3x128x128", "--max-shapes", "4x3x256x256"]
    truexec("build", path, "--device", "cuda", "-o", "e", "--precision", "fp16", *sizes)
    shutil.rmtree(truexec.folder / "cache")
    truexec.environment["TRUEXEC_NVRTC"] = "nowhere"
    report = machine.bench("e", "--mix", "1x3x96x224", "--mix", "3x3x160x64", "--mix", "4x3x192x192")
    assert len(report["mix"]) == 3 and not report.get("compilations")


def test_hopper_launches_clusters_in_graphs_and_on_streams(truexec):
    machine = Machine(truexec, 90, TRUEXEC_TUNING=2)
    machine.bench(truexec.save(gemm(m=64, n=64, k=8192)), "--precision", "fp16", "--no-cuda-graph")
    assert max(machine.calls("node", "cluster")) > 1 and max(machine.calls("launch", "cluster")) > 1


@pytest.mark.parametrize(
    ("architecture", "driver", "known"), [(FUTURE, "13.0", 121), (100, "12.8", 90), (120, "12.8", 90)]
)
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx_and_a_note(truexec, architecture, driver, known):
    machine = Machine(truexec, architecture, driver=driver)
    note = f"does not know sm_{architecture}, so kernels are compiled to PTX for sm_{known}"
    assert note in machine.doctor()["cuda:0"]
    for _cold_then_cached in range(2):
        report = machine.bench(truexec.save(hybrid()), "--precision", "fp16")
        assert note in " ".join(report["plan"]["notes"])
        assert (machine.calls("ptx", "architecture"), machine.calls("cubin", "architecture")) == (
            {known},
            set(),
        )


def test_ptx_loads_without_nvrtc_and_a_newer_nvrtc_compiles_again(truexec):
    machine, path = Machine(truexec, 120, TRUEXEC_NVRTC=NVRTC_12_2), truexec.save(gemm())
    truexec("build", path, "--device", "cuda", "--output", "ptx.engine")

    truexec.environment["TRUEXEC_NVRTC"] = str(NVRTC_13_0)
    assert "PTX" not in " ".join(machine.bench(path)["plan"].get("notes", []))
    assert (machine.calls("ptx", "architecture"), machine.calls("cubin", "architecture")) == (set(), {120})

    shutil.rmtree(truexec.folder / "cache")
    truexec.environment["TRUEXEC_NVRTC"] = "nowhere"
    machine.bench("ptx.engine")
    assert machine.calls("ptx", "architecture") == {90}


@pytest.mark.parametrize("architecture", [*BLACKWELL, FUTURE])
def test_ptx_that_is_newer_than_the_driver_is_refused_with_a_remedy(truexec, architecture):
    Machine(truexec, architecture, driver="12.0")
    truexec.fails("bench", truexec.save(gemm()), "--device", "cuda", saying=["update the driver"])


def test_an_engine_moves_to_another_gpu_and_to_an_older_driver(truexec):
    machine = Machine(truexec, 90, 80)
    truexec("build", truexec.save(gemm()), "--device", "cuda:1", "--output", "a100.engine")
    assert "another GPU" in " ".join(machine.bench("a100.engine")["plan"]["notes"])
    assert machine.calls("cubin", "architecture") == {90}

    machine = Machine(truexec, 80, driver="12.0")
    assert machine.bench("a100.engine")["device"]["driver"] == "12.0"


@pytest.mark.parametrize(("architecture", "driver"), [(89, "12.0"), (120, "12.8")])
def test_fp8_with_an_old_nvrtc_is_refused_in_a_sentence(truexec, architecture, driver):
    Machine(truexec, architecture, driver=driver)
    words = ["bench", truexec.save(gemm()), "--device", "cuda", "--precision", "fp8", "--synthetic-scales"]
    saying = ["NVRTC 12.4 or later is needed for FP8", "this is 12.2", "nvidia-cuda-nvrtc-cu12"]
    message = truexec.fails(*words, saying=saying).stderr.partition("error")[2]
    assert len(message.splitlines()) == 1, message


def trtexec(truexec, path, *flags):
    return truexec(f"--onnx={path}", "--iterations=3", "--duration=0", "--warmUp=0", *flags).stdout


@pytest.mark.parametrize(
    ("architecture", "executed"),
    [(89, "fp8"), (90, "fp8"), (100, "fp16"), (103, "fp16"), (110, "fp16"), (120, "fp8")],
)
def test_fp8_is_reported_only_where_the_instructions_are_fp8(truexec, architecture, executed):
    machine, path = Machine(truexec, architecture), truexec.save(gemm())
    report = machine.bench(path, "--precision", "fp8", "--synthetic-scales")
    assert precisions(report, "matmul") == {executed}
    assert ("precision-fallback" in findings(report)) == (executed != "fp8")
    assert f"FLOPs by precision: {executed} = 100%" in trtexec(truexec, path, "--fp8")


@pytest.mark.parametrize(("architecture", "executed"), [(90, "fp16"), (100, "fp16"), (120, "fp8")])
def test_adas_fp8_code_is_reported_as_the_gpu_at_hand_runs_it(truexec, architecture, executed):
    words = ["--precision", "fp8", "--synthetic-scales", "--architecture", "sm_89"]
    report = Machine(truexec, architecture).bench(truexec.save(gemm()), *words)
    assert precisions(report, "matmul") == {executed}
    advice = [one["advice"] for one in report["findings"] if one["code"] == "precision-fallback"]
    assert ["The cause is the GPU" in text for text in advice] == ([] if executed == "fp8" else [True])


def test_turing_has_no_tf32_so_it_runs_and_reports_fp32(truexec):
    machine, path = Machine(truexec, 75), truexec.save(gemm())
    machine.bench(path, "--precision", "fp32")
    fp32_kernels = set((truexec.folder / "cache/kernels").iterdir())

    report = machine.bench(path, "--precision", "tf32")
    assert precisions(report, "matmul") == {"fp32"} and "precision-fallback" in findings(report)
    log = trtexec(truexec, path)
    assert "FLOPs by precision: fp32 = 100%" in log and not re.search(
        "Precision: TF32|precision-fallback", log
    )
    # A kernel that rounded its operands would have been another one.
    assert set((truexec.folder / "cache/kernels").iterdir()) == fp32_kernels

    Machine(truexec, 80)
    assert "FLOPs by precision: tf32 = 100%" in trtexec(truexec, path)


def test_the_systems_old_nvrtc_beats_neither_a_wheel_nor_the_variable(truexec):
    machine, system = Machine(truexec, 80), truexec.folder / "system"
    old = "int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 1, 0; }"
    shutil.copy(library(system / "libnvrtc.so.12", old), system / "libnvrtc.so")
    search_first(truexec, system)
    assert machine.doctor()["nvrtc"] == f"13.0, in {NVRTC_13_0}"

    truexec.environment["TRUEXEC_NVRTC"] = str(NVRTC_12_2)
    assert machine.doctor()["nvrtc"] == f"12.2, in {NVRTC_12_2}"
    machine.bench(truexec.save(gemm()))

    truexec.environment["TRUEXEC_NVRTC"] = str(system)
    assert "it is NVRTC 12.1, and 12.2 or later is needed" in machine.doctor()["nvrtc"]


def test_the_toolkits_stub_does_not_beat_the_driver(truexec):
    machine = Machine(truexec, 80)
    stub = library(truexec.folder / "stubs/libcuda.so", "int cuDriverGetVersion(int*) { return 34; }")
    search_first(truexec, stub.parent)
    assert machine.doctor()["driver"] == "supports CUDA 13.0"

    shutil.copy(stub, stub.with_name("libcuda.so.1"))
    assert "is the toolkit's stub, so take its folder out of LD_LIBRARY_PATH" in machine.doctor()["driver"]


def test_an_integrated_gpu_counts_the_page_cache_as_free(truexec):
    """The stand-in's driver says that 4 KiB are free."""
    machine = Machine(truexec, 87)
    assert "shared with the host" in machine.doctor()["cuda:0"]
    assert machine.bench(truexec.save(gemm()))["plan"]["weight_bytes"] > 4096


@pytest.mark.parametrize(
    ("neighbour", "takes_turns"), [("gpu", True), ("instance", True), ("other-instance", False)]
)
def test_only_a_process_on_the_same_sms_takes_turns(truexec, neighbour, takes_turns):
    report = Machine(truexec, 80, STAND_IN_NEIGHBOUR=neighbour).bench(truexec.save(gemm()))
    assert ("gpu-shared" in findings(report)) == takes_turns
    assert "the list of processes" not in report["telemetry"]["unseen"]


def test_fp32_by_default_says_what_tensor_cores_offer(truexec):
    machine, path = Machine(truexec, 90), truexec.save(gemm())
    report = machine.bench(path)
    assert any("--new-precision fp16" in note for note in report["notes"])
    assert len(report["quick_profile"]["kernels"]) == len(report["plan"]["kernels"])
    assert not any("tensor cores" in note for note in machine.bench(path, "--precision", "fp32")["notes"])
