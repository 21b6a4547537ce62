"""`truexec bench`, `sweep`, `compare` and `explain`: what is counted, refused and written."""

import csv
import io
import json
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest
from engine_models import attention, floats, model, perceptron

from driver import BINARY, DEVICE

QUICK = ("--warm-up", 0, "--iterations", 20)


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def baked_in():
    text = """(float[1, 2, 8] x) => (float[1, 4] y) {
        row = Reshape(x, target)
        y = MatMul(row, w)
    }"""
    return model(text, target=np.array([1, -1]), w=floats(16, 4))


@pytest.mark.parametrize(
    "load",
    [
        "",
        "--serial",
        "--streams 3",
        "--rate 2000",
        "--rate 2000 --poisson",
        "--idle 0.001",
        "--cold-cache --pageable",
        "--no-cuda-graph --no-transfers",
    ],
)
def test_only_samples_that_ran_are_counted(truexec, load):
    report = truexec.json("bench", truexec.save(perceptron()), "--dim", "batch=8", *QUICK, *load.split())
    times = report["samples"]["compute_ms"]
    assert (report["schema"], report["device"]["kind"], report["batch"]) == (1, DEVICE, 8)
    assert report["iterations"] == len(times) == 20
    assert report["samples_per_second"] * report["wall_seconds"] == pytest.approx(20 * 8)
    assert report["samples_per_second"] == pytest.approx(8 * report["batches_per_second"])
    assert report["compute_ms"]["median"] == pytest.approx(np.median(times))
    assert report["compute_ms"]["p99"] is None and "too-few-samples" in codes(report)


@pytest.mark.parametrize(
    ("inputs", "sizes"),
    [
        ("float[8] t, float[length, batch, 8] x", "length=50,batch=2"),
        ("float[8] t, float[length, Batch_Size, 8] x", "length=50,batch=2"),
        ("float[8, 8] t, float[N, 8] x", "N=2"),
    ],
)
def test_the_batch_is_counted_on_its_own_axis(truexec, inputs, sizes):
    path = truexec.save(model(f"({inputs}) => (y) {{ y = MatMul(x, t) }}"))
    assert truexec.json("bench", path, "--dim", sizes, *QUICK)["batch"] == 2
    if "length" in sizes:
        truexec.fails("bench", path, "--dim", "batch=2", saying=["--dim length=N"])


def test_padding_is_no_sample(truexec):
    truexec("build", truexec.save(attention()), "-o", "e", "--max-shapes", "ids:4x16", "--pad")
    report = truexec.json("bench", "e", "--shapes", "ids:1x8", *QUICK)
    assert report["batch"] == 1 and report["samples_per_second"] == report["batches_per_second"]
    assert any("padded to ids:4x16" in note for note in report["notes"])


def test_the_wait_of_an_overloaded_engine_counts(truexec):
    samples = truexec.json("bench", truexec.save(perceptron()), *QUICK, "--rate", 1e9)["samples"]
    assert samples["latency_ms"][-1] >= samples["queue_ms"][-1] >= 0.99 * sum(samples["compute_ms"][:-1])


def test_generated_inputs_are_valid_and_described(truexec):
    report = truexec.json(
        "bench", truexec.save(attention()), "--dim", "length=9", "--precision", "fp16", *QUICK
    )
    assert [input["values"] for input in report["inputs"]] == ["random ids below 50, seed 0", "ones"]
    assert report["precision"]["flops_share"] == {"fp16": 1.0}


@pytest.mark.parametrize(
    "words", [("--dim", "batch=1000"), ("--shapes", "x:8x2x8"), ("--inputs", "inputs.npz")]
)
def test_a_batch_that_the_engine_cannot_run_gives_no_throughput(truexec, words):
    truexec("build", truexec.save(baked_in()), "-o", "e")
    truexec.save_arrays({"x": floats(8, 2, 8)})
    assert truexec.fails("bench", "e", *words, saying=["rebatch"]).stdout == ""


def test_a_mistyped_name_is_no_tiny_benchmark(truexec):
    path = truexec.save(attention())
    truexec.fails("bench", path, "--shapes", "input:1x9", saying=["`ids`, `mask`"])
    truexec.fails("bench", path, saying=["--dim length=N"])


def test_an_engine_is_measured_at_any_shape_of_its_range(truexec):
    truexec("build", truexec.save(attention()), "-o", "e", "--shapes", "ids:2x8", "--max-shapes", "ids:4x16")
    for words, shape in [("", [2, 8]), ("--dim batch=4", [4, 8]), ("--shapes ids:3x16", [3, 16])]:
        report = truexec.json("bench", "e", *QUICK, *words.split())
        assert (report["batch"], report["plan"]["inputs"][1]["shape"]) == (shape[0], shape)
    truexec.fails("bench", "e", "--dim", "lenght=4", saying=["no dimension `lenght`"])


def test_outputs_that_are_not_finite_stop_it(truexec):
    path = truexec.save(model("(float[4] x) => (float[4] y) { a = Neg(x) [root] y = Sqrt(a) }"))
    report = truexec.json("bench", path, status=3)
    assert report["compute_ms"] is None and "root" in report["checks"][0]["detail"]
    assert "Check failed" in truexec("bench", path, "--allow-non-finite", *QUICK).stdout


def test_the_profile_accounts_for_every_node(truexec):
    text = """(float[64, 64] x) => (float[64, 64] y) {
        [narrow_up] a = MatMul(x, w1)
        [narrow_down] b = MatMul(a, w2)
        [turn] w = Transpose(w3)
        [wide_up] c = MatMul(b, w)
        [wide_act] d = Relu(c)
        [wide_down] y = MatMul(d, w4)
    }"""
    path = truexec.save(
        model(text, w1=floats(64, 64), w2=floats(64, 64), w3=floats(256, 64), w4=floats(256, 64))
    )
    done = truexec(
        "bench", path, *QUICK, "--profile", "--json", "r.json", "--trace", "t.json", "--profile-csv", "k.csv"
    )
    report = json.loads((truexec.folder / "r.json").read_text())
    plan, profile = report["plan"], report["profile"]
    accounted = {node for kernel in plan["kernels"] for node in kernel["nodes"]} | set(plan["folded_nodes"])
    assert accounted == {"narrow_up", "narrow_down", "turn", "wide_up", "wide_act", "wide_down"}
    assert profile["total_ms"] + profile["gap_ms"] == pytest.approx(report["compute_ms"]["median"])
    assert "the kernels add up to" in done.stdout
    rows = list(csv.DictReader((truexec.folder / "k.csv").open()))
    assert sum(int(row["flops"]) for row in rows) == 2 * 64 * 64 * (2 * 64 + 2 * 256)
    events = json.loads((truexec.folder / "t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "compute" for event in events) == 20


def test_ctrl_c_reports_what_was_measured(truexec):
    words = [
        BINARY,
        "bench",
        truexec.save(perceptron()),
        "--device",
        DEVICE,
        "--duration",
        "600",
        "--json",
        "-",
    ]
    # A signal that comes before the first timed request has nothing to report, so each try waits longer.
    for wait in (0.5, 2, 8, 32):
        with subprocess.Popen(
            [*words, "--warm-up", "0"], env=truexec.environment, stdout=subprocess.PIPE
        ) as process:
            time.sleep(wait)
            process.send_signal(signal.SIGINT)
            output = process.communicate()[0]
        if output:
            break
    report = json.loads(output)
    assert (process.returncode, report["stop"]) == (4, "interrupted") and report["iterations"] > 0


def test_destinations_are_checked_before_the_work(truexec):
    path = truexec.save(perceptron())
    saved = path.read_bytes()
    truexec.fails("bench", path, "--json", path.name, saying=["is being read"], status=2)
    truexec.fails("bench", path, "--json", "-", "--csv", "-", saying=["two results"], status=2)
    truexec.fails("bench", path, "--duration", 600, "--html", "missing/r.html", saying=["missing/r.html"])
    for words in [
        "--iterations 0",
        "--rate 0",
        "--duration=-1",
        "--duration nan",
        "--poisson",
        "--streams 0",
    ]:
        truexec("bench", path, *words.split(), status=2)
    assert path.read_bytes() == saved


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("run model.onnx --inputs x.npy --outputs ./x.npy", 2),
        ("run model.onnx --inputs x:x.npy --outputs x.npy", 2),
        ("build model.onnx --precision int8 --calib x.npy -o x.npy", 2),
        ("bench model.onnx --inputs x:x.npy --csv x.npy", 2),
        ("sweep model.onnx --precision int8 --calib x.npy --json x.npy", 2),
        ("compare model.onnx model.onnx --inputs x.npy --html x.npy", 2),
        ("compare x.npy#1 x.npy#2 --json x.npy", 2),
        ("run model.onnx --inputs . --outputs x.npy", 2),
        ("quantize model.onnx --calib . -o x.npy", 2),
        ("--onnx=model.onnx --loadInputs=x:x.npy --exportOutput=x.npy", 1),
    ],
)
def test_no_result_replaces_a_file_that_is_read(truexec, command, status):
    truexec.save(perceptron())
    np.save(truexec.folder / "x.npy", floats(4, 256))
    truexec.fails(*command.split(), saying=["x.npy is being read"], status=status)
    assert np.load(truexec.folder / "x.npy").shape == (4, 256)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("build model.onnx -o weights", 2),
        ("bench model.onnx --json weights", 2),
        ("extract model.onnx --to y -o weights", 2),
        ("verify e --json model.onnx", 2),
        ("verify e --json weights", 2),
        ("--onnx=model.onnx --saveEngine=weights", 1),
    ],
)
def test_no_result_replaces_a_file_that_another_refers_to(truexec, command, status):
    onnx.save(perceptron(), truexec.folder / "model.onnx", save_as_external_data=True, location="weights")
    truexec("build", "model.onnx", "-o", "e", "--precision", "fp16", "--device", "cpu")
    target = truexec.folder / command.split()[-1].removeprefix("--saveEngine=")
    saved = target.read_bytes()
    truexec.fails(*command.split(), saying=["is being read"], status=status)
    assert target.read_bytes() == saved


def test_a_folder_is_protected_only_as_far_as_it_is_read(truexec):
    path = truexec.save(perceptron())
    np.save(truexec.folder / "x.npy", floats(4, 256))
    for _ in range(2):
        truexec("run", path, "--inputs", ".", "--outputs", "y.npz")
        truexec("bench", path, "--inputs", ".", "--json", "run.json", *QUICK)
        truexec("explain", ".", "--html", "page.html")
    truexec.fails("explain", ".", "--json", "run.json", saying=["is being read"], status=2)
    (truexec.folder / "z").mkdir()
    truexec.fails("bench", path, "--json", "new", "--csv", "z/../new", saying=["two results"], status=2)


def test_a_result_for_dev_stdout_joins_the_log_that_it_is_sent_to(truexec):
    words = [
        BINARY,
        "bench",
        truexec.save(perceptron()),
        "--device",
        "cpu",
        *map(str, QUICK),
        "--csv",
        "/dev/stdout",
    ]
    with open(truexec.folder / "log", "w") as log:
        print("before", file=log, flush=True)
        subprocess.run(words, stdout=log, env=truexec.environment, check=True)
        print("after", file=log)
    text = (truexec.folder / "log").read_text()
    assert text.startswith("before\n") and "compute_ms" in text and text.endswith("after\n")


def test_a_log_without_layers_changes_no_kernels(truexec):
    path = truexec.save(perceptron())
    (truexec.folder / "log").write_text(
        truexec(f"--onnx={path}", "--fp16", "--duration=0", "--warmUp=0").stdout
    )
    truexec("bench", path, "--precision", "fp16", "--json", "run.json", *QUICK)
    (run,) = truexec.json("explain", "log")["runs"]
    assert (run["plan"]["device"], run["plan"]["requested"]) == (run["device"], "fp16")
    words = [BINARY, "compare", "log", "run.json", "--json", "-"]
    # The status is the verdict, which timings decide.
    assert json.loads(subprocess.run(words, cwd=truexec.folder, capture_output=True).stdout)["changes"] == []


def test_a_binary_result_is_not_written_to_a_file_named_dash(truexec):
    truexec.fails("build", truexec.save(perceptron()), "-o", "-", saying=["name a file"], status=2)


def test_a_saved_report_explains_as_it_did(truexec):
    shown = truexec("bench", truexec.save(perceptron()), *QUICK, "--json", "r.json").stdout
    assert truexec("explain", "r.json").stdout == shown
    report, explained = json.loads((truexec.folder / "r.json").read_text()), truexec.json("explain", "r.json")
    assert (explained["compute_ms"], explained["findings"]) == (report["compute_ms"], report["findings"])
    truexec.fails("explain", "model.onnx", saying=["truexec bench"])


def test_compare_gives_a_status_fit_for_ci(truexec):
    def save(name, ms, count=400):
        times = ms * np.random.default_rng(count).uniform(0.995, 1.005, count)
        (truexec.folder / name).write_text(json.dumps([{"computeMs": time} for time in times]))
        return name

    base = save("base.json", 2.0)
    cases = [
        (save("a", 2.1), "slower", 3),
        (save("b", 1.9), "faster", 0),
        (save("c", 2.0, 500), "same", 0),
        (save("d", 3.0, 3), "inconclusive", 4),
    ]
    for new, verdict, status in cases:
        assert truexec.json("compare", base, new, status=status)["verdict"] == verdict
    assert truexec.json("compare", base, "a", "--threshold", 10)["ratio"] == pytest.approx(1.05)

    (truexec.folder / "new").mkdir()
    for count in (401, 402, 403):
        save(f"new/{count}.json", 2.2, count)
    result = truexec.json("compare", "base.json,c", "new", status=3)
    assert (result["base"]["runs"], result["new"]["runs"]) == (2, 3)
    truexec.fails("compare", base, "new", "--json", "new/401.json", saying=["being read"], status=2)


def test_two_models_take_turns_and_their_plans_are_compared(truexec):
    path = truexec.save(perceptron())
    words = [
        "--precision",
        "fp16",
        "--new-precision",
        "fp32",
        "--iterations",
        2,
        "--warm-up",
        0,
        "--device",
        DEVICE,
    ]
    result = truexec.json("compare", path, path, *words, status=4)
    assert result["rounds"] == 2 and "precision-fallback" in codes(result)
    assert {"first", "second"} <= {
        node for change in result["changes"] if change["precision"] for node in change["nodes"]
    }


def test_runs_on_zeros_and_on_noise_are_not_comparable(truexec):
    path = truexec.save(perceptron())
    truexec.save_arrays({"x": np.zeros((1, 256), np.float32)})
    few = ("--iterations", 2, "--warm-up", 0)
    assert "all zeros" in truexec("bench", path, *few, "--inputs", "inputs.npz", "--json", "a.json").stdout
    truexec("bench", path, *few, "--json", "b.json")
    assert any(
        "input values differ" in text
        for text in truexec.json("compare", "a.json", "b.json", status=4)["warnings"]
    )


def test_a_sweep_covers_its_grid(truexec):
    words = ["--batch", "2,1", "--dim", "length=4,8", "--precision", "fp32,fp16", "--streams", "1,2"]
    sweep = truexec.json("sweep", truexec.save(attention()), *words, *QUICK, "--latency-limit", 1e4)
    points = sweep["points"]
    assert (len(points), len(sweep["curves"])) == (16, 8)
    for point in points:
        assert point["report"]["plan"]["inputs"][0]["shape"] == [point["batch"], int(point["shape"][-1])]
    assert points[sweep["best"]]["samples_per_second"] == max(point["samples_per_second"] for point in points)


def test_a_sweep_rebatches_and_survives_a_point_that_does_not_fit(truexec):
    done = truexec(
        "sweep",
        truexec.save(baked_in()),
        "--json",
        "s.json",
        "--batch",
        "1,4,1000000",
        "--memory-limit",
        "1M",
        *QUICK,
        "--csv",
        "-",
    )
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [bool(row["samples_per_second"]) for row in rows] == [True, True, False]
    assert "the limit is" in rows[2]["failure"] and "rebatched" in truexec("explain", "s.json").stdout


def test_a_sweep_refuses_a_model_that_mixes_its_samples(truexec):
    text = "(float[1, 4] x) => (float[1, 4] y) { [mean] m = ReduceMean<axes = [0]>(x) y = Sub(x, m) }"
    truexec.fails("sweep", truexec.save(model(text)), "--batch", "1,2", saying=["mean"])


def test_mixed_shapes_keep_their_first_use_apart(truexec):
    path = truexec.save(attention())
    truexec("build", path, "-o", "e", "--shapes", "ids:1x8", "--max-shapes", "ids:4x64")
    mix = [word for shape in ("1x4", "4x64", "1x4") for word in ("--mix", f"ids:{shape}")]
    shown = truexec("bench", "e", *mix, "--iterations", 61, "--warm-up", 0, "--json", "r.json").stdout
    report = json.loads((truexec.folder / "r.json").read_text())
    places, times = report["mix"], report["samples"]["compute_ms"]
    assert [(place["shapes"], place["iterations"]) for place in places[:2]] == [
        ("ids:1x4,mask:1x4", 21),
        ("ids:4x64,mask:4x64", 20),
    ]
    assert [place["first_use_ms"] is None for place in places] == [False, False, True]
    assert places[1]["compute_ms"]["median"] == pytest.approx(np.median(times[1::3]))
    assert report["samples_per_second"] * report["wall_seconds"] == pytest.approx(21 + 4 * 20 + 20)
    assert "bimodal" not in codes(report) and "first use ms" in shown
    assert truexec("explain", "r.json").stdout == shown
    truexec.fails("bench", "e", *mix, "--mix", "ids:1x65", saying=["cannot mix in ids:1x65"])
    truexec.fails("bench", path, *mix, saying=["--max-shapes"])


def test_too_many_streams_are_refused(truexec):
    truexec.fails("bench", truexec.save(perceptron()), "--streams", 100000, saying=["streams are too many"])


def test_generated_positions_are_large_and_other_integers_stay_small(truexec):
    text = """(int64[2, 5] places, int64[1] count) => (float[2, 5, 4] y) {
        column = Unsqueeze(places, last)
        real = Cast<to = 1>(column)
        angles = MatMul(real, frequencies)
        cosines = Cos(angles)
        factor = Cast<to = 1>(count)
        y = Mul(cosines, factor)
    }"""
    path = truexec.save(model(text, last=np.array([2]), frequencies=floats(1, 4)))
    inputs = truexec.json("bench", path, *QUICK)["inputs"]
    assert [one["values"] for one in inputs] == ["positions from 8187 on", "ones"]
