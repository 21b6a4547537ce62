"""trtexec's command lines, end to end, with the output read as scripts read it."""

import json
import re
import subprocess

import numpy as np
import pytest
from engine_models import attention, floats, model, perceptron, sentences

from driver import BINARY, DEVICE, reference

ON_DEVICE = "--device=0" if DEVICE == "cuda" else "--device=cpu"
NUMBER = r"(\d+(?:\.\d+)?)"
STATS = (
    rf"min = {NUMBER} ms, max = {NUMBER} ms, mean = {NUMBER} ms, median = {NUMBER} ms, percentile\(90%\) = "
)


@pytest.fixture
def trtexec(truexec):
    truexec.save(perceptron(), "m.onnx")
    truexec.save(attention(), "a.onnx")

    def run(flags, saying=None):
        """With `saying`, the run must fail with that in its message."""
        device = [] if "--device" in flags else [ON_DEVICE]
        done = truexec(*flags.split(), *device, "--duration=0", "--warmUp=0", status=int(saying is not None))
        assert done.stdout.splitlines()[-1].startswith("&&&& FAILED" if saying else "&&&& PASSED")
        if saying:
            assert re.search(rf"\[E\] .*{re.escape(saying)}", done.stderr), done.stderr
            assert "Throughput" not in done.stdout
        return done

    return run


def read(truexec, name):
    return json.loads((truexec.folder / name).read_text(), parse_constant=pytest.fail)


def test_a_script_builds_for_a_range_and_then_measures(trtexec):
    shapes = "--minShapes=ids:1x4,mask:1x4 --optShapes=ids:2x8,mask:2x8 --maxShapes=ids:4x16,mask:4x16"
    built = trtexec(
        f"--onnx=a.onnx --fp16 --saveEngine=a.trt {shapes} --memPoolSize=workspace:10000 --device=0"
    )
    assert "Engine built in" in built.stdout and "ids with dimensions 2x8" in built.stdout
    assert ("runs on the CPU" in built.stderr) == ("Back end: cpu" in built.stdout)

    log = trtexec("--loadEngine=a.trt --useCudaGraph --shapes=ids:3x16,mask:3x16 --iterations=25").stdout
    first, *body, last = log.splitlines()
    assert first.startswith("&&&& RUNNING truexec") and "TensorRT" not in first + last
    assert all(re.match(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] ", line) for line in body)
    for name in ["Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"]:
        low, high, mean, median = map(float, re.search(rf"\[I\] {name}: {STATS}", log).groups())
        assert low <= median <= high and low <= mean <= high
    wall = float(re.search(rf"Total Host Walltime: {NUMBER} s", log)[1])
    assert float(re.search(rf"Throughput: {NUMBER} qps", log)[1]) * wall == pytest.approx(25, rel=1e-4)
    assert len(re.findall(rf"Average on 10 runs - GPU latency: {NUMBER} ms - Host latency: ", log)) == 2
    assert (
        log.index("Performance summary") < log.index("A query is a batch of 3") < log.index("too-few-samples")
    )
    trtexec("--loadEngine=a.trt --shapes=ids:5x16,mask:5x16", saying="5x16")


def test_it_answers_to_trtexecs_name(truexec):
    link = truexec.folder / "trtexec"
    link.symlink_to(BINARY)
    done = subprocess.run([link], capture_output=True, text=True)
    assert done.returncode == 0 and "--loadEngine=FILE" in done.stdout
    done = subprocess.run([link, "bench"], capture_output=True, text=True)
    assert done.returncode == 1 and "Unknown option: bench" in done.stderr


@pytest.mark.parametrize(
    ("flags", "dialect", "graph", "transfers"),
    [
        ("", "10.x", False, "pinned"),
        ("--useCudaGraph --noDataTransfers", "10.x", True, "none"),
        ("--noSpinWait", "11", True, "none"),
        ("--noCudaGraph --includeDataTransfers --inputIOFormats=chw", "11", False, "pinned"),
    ],
)
def test_each_dialect_has_its_defaults(trtexec, truexec, flags, dialect, graph, transfers):
    assert f"Defaults: those of trtexec {dialect}" in trtexec(f"--onnx=m.onnx {flags} --json=r.json").stdout
    load = read(truexec, "r.json")["load"]
    assert (load["cuda_graph"], load["transfers"]) == (
        (graph, transfers) if DEVICE == "cuda" else (False, "none")
    )


def test_our_log_and_exports_explain_as_the_report_does(trtexec, truexec):
    exports = (
        "--json=r.json --exportTimes=t.json --exportProfile=p.json --exportLayerInfo=l.json --dumpProfile"
    )
    done = trtexec(f"--onnx=m.onnx --fp16 --shapes=x:4x256 --batch=4 --iterations=300 {exports}")
    (truexec.folder / "log").write_text(done.stdout)
    report = read(truexec, "r.json")
    [run] = truexec.json("explain", "log")["runs"]
    for stage in ["compute_ms", "latency_ms", "enqueue_ms"]:
        for figure in ["median", "mean", "min", "max", "p90", "p95", "p99"]:
            assert run[stage][figure] == pytest.approx(report[stage][figure], rel=1e-5)
    for key in ["batch", "iterations", "samples_per_second", "batches_per_second", "wall_seconds"]:
        assert run[key] == pytest.approx(report[key], rel=1e-5)
    assert run["precision"]["flops_share"] == report["precision"]["flops_share"]
    assert (run["device"]["kind"], len(run["profile"]["kernels"])) == (
        DEVICE,
        len(report["profile"]["kernels"]),
    )
    assert truexec.json("explain", "t.json")["compute_ms"] == report["compute_ms"]

    header, *layers = read(truexec, "p.json")
    assert header["count"] > 0 and sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    info = read(truexec, "l.json")
    assert [layer["Name"] for layer in info["Layers"]] == [layer["name"] for layer in layers]
    assert info["Bindings"] == ["x", "y"]
    assert truexec.json("explain", "l.json")["runs"][0]["precision"]["layers_share"] == {"fp16": 1.0}


def test_loaded_inputs_give_the_right_outputs_in_every_form(trtexec, truexec):
    inputs = sentences(2, 5)
    for name, array in inputs.items():
        array.tofile(truexec.folder / f"{name}.bin")
    flags = (
        "--loadInputs='ids':ids.bin,mask:mask.bin --exportOutput=o.json --dumpOutput --dumpRawBindingsToFile"
    )
    log = trtexec(f"--onnx=a.onnx --noTF32 --shapes=*:2x5 {flags}").stdout
    expected = reference(attention(), inputs)["y"].ravel()
    [output] = read(truexec, "o.json")
    assert (output["name"], output["dimensions"]) == ("y", "2x5x32")
    dumped = re.search(r"y: \(2x5x32\)\n.*\[I\] (.*)", log)[1].split()
    raw = np.fromfile(truexec.folder / "y.output.2.5.32.fp32.raw", np.float32)
    for values in (output["values"], dumped, raw):
        assert np.allclose(np.array(values, float), expected, atol=1e-4)


def test_exports_stay_valid_json(trtexec, truexec):
    odd = model("(float[2] x) => (float[2] y) { a = Neg(x) y = Sqrt(a) }")
    odd.graph.node[1].name = odd.graph.node[1].output[0] = odd.graph.output[0].name = 'say "\\'
    truexec.save(odd)
    done = trtexec("--onnx=model.onnx --exportOutput=o.json --exportProfile=p.json")
    assert read(truexec, "o.json") == [{"name": 'say "\\', "dimensions": "2", "values": [None, None]}]
    assert 'say "\\' in read(truexec, "p.json")[-1]["name"] and "NaN or infinite" in done.stderr


def test_io_formats_and_pins_are_obeyed(trtexec, truexec):
    formats = "--inputIOFormats=fp16:chw --outputIOFormats=fp16:chw"
    trtexec(f"--onnx=m.onnx --fp16 {formats} --layerPrecisions=sec*:fp32 --saveEngine=e --skipInference")
    x = floats(1, 256).astype(np.float16)
    y = truexec.run("e", {"x": x})["y"]
    assert y.dtype == np.float16 and np.allclose(
        y, reference(perceptron(), {"x": x.astype(np.float32)})["y"], atol=0.02
    )
    log = trtexec("--loadEngine=e --dumpLayerInfo --buildOnly").stdout
    assert re.search("first.*Precision: fp16", log) and re.search("second.*Precision: fp32", log)


def test_profiles_span_one_range(trtexec):
    profiles = "--profile=0 --minShapes=x:1x256 --maxShapes=x:2x256"
    profiles += " --profile=1 --optShapes=x:6x256 --maxShapes=x:8x256"
    log = trtexec(f"--onnx=m.onnx {profiles} --saveEngine=e --dumpOptimizationProfile").stdout
    assert "min=1x256, opt=2x256, max=8x256" in log
    assert "Samples per query: 6" in trtexec("--loadEngine=e --useProfile=1").stdout
    assert "Samples per query: 5" in trtexec("--loadEngine=e --batch=5").stdout
    trtexec("--loadEngine=e --useProfile=2", saying="no profile 2")


def test_the_value_of_a_shape_input_is_given_as_its_shape(trtexec, truexec):
    truexec.save(model("(float[1] x, int64[2] size) => (float[a, b] y) { y = Expand(x, size) }"))
    assert "y with dimensions 3x5" in trtexec("--onnx=model.onnx --shapes=size:3x5").stdout


def test_reference_outputs_decide_the_status(trtexec, truexec):
    x = floats(1, 256)
    y = reference(perceptron(), {"x": x})["y"]
    for name, array in [("x", x), ("y", y), ("off", y + 1)]:
        array.tofile(truexec.folder / name)
    flags = "--onnx=m.onnx --accuracyAlgorithm=l1 --accuracyThreshold=0.5"
    flags += " --refPair=0 --loadInputs=x:x --loadRefOutputs=y:y"
    assert "Accuracy loss for tensor y (l1): 0.00" in trtexec(flags).stdout
    second = "--refPair=1 --loadInputs=x:x --loadRefOutputs=y:off --duration=0"
    assert re.search(
        r"\(l1\): (1\.00|0\.99)", truexec(*flags.split(), *second.split(), ON_DEVICE, status=1).stdout
    )


def test_no_flag_is_dropped_in_silence(trtexec):
    done = trtexec(
        "--onnx=m.onnx --saveEngine=e --memPoolSize=workspace:1024MiB --useSpinWait --explicitBatch"
    )
    assert "workspace: 1024 MiB" in done.stdout
    assert re.findall(r"\[W\] --(\w+) has no effect", done.stderr) == [
        "memPoolSize",
        "useSpinWait",
        "explicitBatch",
    ]
    assert "--fp16 has no effect here: the engine is already built" in trtexec("--loadEngine=e --fp16").stderr


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ("--onnx=m.onnx --shapes=x:1x256 --batch=1000", "--batch=1000 cannot be run"),
        ("--onnx=m.onnx --shapes=input:1x256", "its inputs are `x`"),
        ("--onnx=a.onnx", "give them with --shapes=ids:1xN,mask:1xN"),
        ("--onnx=m.onnx --optShapes=x:2x256 --shapes=x:3x256", "with --minShapes and --maxShapes"),
        (
            "--onnx=m.onnx --optShapes=x:4x256 --maxShapes=x:3x256",
            "must lie between --minShapes and --maxShapes",
        ),
        ("--onnx=m.onnx --useDLACore=0", "DLA"),
        ("--onnx=m.onnx --plugins=a.so", "plugins"),
        ("--onnx=m.onnx --useCUDAgraph", "is it --useCudaGraph?"),
        ("--onnx m.onnx", "with no space"),
        ("--device cpu bench m.onnx", "truexec bench ..."),
        ("--onnx=m.onnx --fp16=false", "takes no value"),
        ("--onnx=m.onnx --iterations=10abc", "whole number"),
        ("--onnx=m.onnx --avgRuns=1 --avgRuns=2", "given twice"),
        ("--onnx=m.onnx --inputIOFormats=fp16:hwc8", "must be chw"),
        ("--onnx=m.onnx --layerPrecisions=third:fp32", "no node is named `third`"),
        ("--onnx=m.onnx --saveEngine=m.onnx", "is being read"),
        ("--onnx=m.onnx --infStreams=0", "at least one stream"),
        ("--onnx=missing.onnx", "missing.onnx"),
        ("--fp16", "--onnx=FILE"),
    ],
)
def test_a_trap_is_an_error(trtexec, flags, saying):
    trtexec(flags, saying=saying)


def test_a_fixed_engine_is_never_multiplied(trtexec):
    trtexec("--onnx=m.onnx --saveEngine=e --batch=1")
    trtexec("--loadEngine=e --batch=1000", saying="1000x256")


def test_a_tensorrt_plan_is_recognized(trtexec, truexec):
    (truexec.folder / "net.trt").write_bytes(b"ftrt" + bytes(100))
    trtexec("--loadEngine=net.trt", saying="truexec --onnx=net.onnx --saveEngine=")


def test_a_run_is_chosen_from_a_log_of_several(trtexec, truexec):
    failed = trtexec("--onnx=missing.onnx", saying="missing.onnx")
    logs = [trtexec(f"--onnx=m.onnx --shapes=x:{batch}x256 --iterations=2").stdout for batch in (1, 2)]
    (truexec.folder / "all.log").write_text(failed.stdout + "".join(logs))
    truexec.fails("compare", "all.log", "all.log", saying=["run 1 has no times", "among 2, 3"], status=2)
    result = truexec.json("compare", "all.log#2", "all.log#3", status=4)
    assert result["warnings"][0] == "The batch sizes differ: 1 against 2."
    assert (result["base"]["name"], result["new"]["name"]) == ("all.log, run 2", "all.log, run 3")
    assert len(truexec.json("explain", ".")["sweep"]["points"]) == 2


@pytest.mark.parametrize(("flag", "precision"), [("--int8", "int8"), ("--best", "int8"), ("--fp8", "fp8")])
def test_eight_bits_without_scales_run_and_stay_marked(trtexec, truexec, flag, precision):
    built = trtexec(f"--onnx=m.onnx {flag} --saveEngine=e --json=r.json")
    shares = read(truexec, "r.json")["precision"]["flops_share"]
    assert shares[precision] > 0.9 and "fp32" not in shares
    for done in (built, trtexec("--loadEngine=e")):
        assert "UNFIT FOR USE" in done.stdout and "UNFIT FOR USE" in done.stderr
        (truexec.folder / "log").write_text(done.stdout)
        assert truexec.json("explain", "log")["findings"][0]["code"] == "int8-without-qdq"


def test_int8_follows_a_cache_and_a_pin(trtexec, truexec):
    (truexec.folder / "cache").write_text("TRT-8601-EntropyCalibration2\nx: 3d010204\na: 3d010204\n")
    x = floats(1, 256)
    x.tofile(truexec.folder / "x")
    flags = "--int8 --calib=cache --layerPrecisions=second:fp32 --loadInputs=x:x --exportOutput=o.json"
    log = trtexec(f"--onnx=m.onnx {flags} --dumpLayerInfo").stdout
    assert re.search("first.*Precision: int8", log) and re.search("second.*Precision: fp32", log)
    assert "UNFIT" not in log
    assert np.allclose(read(truexec, "o.json")[0]["values"], reference(perceptron(), {"x": x})["y"], atol=0.1)
    trtexec("--onnx=m.onnx --int8 --calib=missing.cache", saying="missing.cache")
    assert "--calib has no effect" in trtexec("--onnx=m.onnx --fp16 --calib=missing.cache").stderr


def test_int8_with_nothing_to_quantize_still_runs(trtexec, truexec):
    truexec.save(model("(float[4] x) => (float[4] y) { y = Relu(x) }"))
    assert "nothing runs in 8 bits" in trtexec("--onnx=model.onnx --int8").stderr
    assert "fp32 = " in trtexec("--onnx=m.onnx --int8 --layerPrecisions=fir*:fp32").stdout


def test_a_preference_for_int8_is_noted_and_is_no_pin(trtexec):
    done = trtexec("--onnx=m.onnx --int8 --precisionConstraints=prefer --layerPrecisions=*:int8")
    assert "Pinning `*` to int8 has no effect" in done.stderr and "int8 = " in done.stdout


def test_advice_names_only_flags_that_this_mode_takes(trtexec, truexec):
    text = """(float[1, 12] x, int64 rate) => (float[1, 4] y) {
        is_high = Equal(rate, high)
        y = If(is_high) <then_branch = a () => (float[1, 4] p) { p = MatMul(x, w) },
                         else_branch = b () => (float[1, 4] q) { q = MatMul(x, v) }>
    }"""
    truexec.save(model(text, high=np.array(44100), w=floats(12, 4), v=floats(6, 4)))
    done = trtexec("--onnx=model.onnx", saying="give real ones with --loadInputs")
    assert set(re.findall(r"--[\w-]+", done.stderr)) == {"--loadInputs"}
    np.array(44100).tofile(truexec.folder / "rate")
    assert "CPU segment" not in trtexec("--onnx=model.onnx --loadInputs=rate:rate").stderr
