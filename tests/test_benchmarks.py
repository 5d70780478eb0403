"""The benchmarks at a tiny size: their checks, their processes and their report."""

import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from benchmarks import chart, problems, report, tables
from benchmarks.__main__ import main
from benchmarks.attention_memory import attention_memory
from benchmarks.device_lock import DeviceLock
from benchmarks.loading import language_model, loaded
from benchmarks.measure import checked_step
from benchmarks.pool import Job, Pool
from benchmarks.results import Run
from benchmarks.with_polytape import Polytape
from benchmarks.workloads import WORKLOADS
from tests.distributed.support import mpiexec
from tests.support import ROOT, python

SHRINK = 64


@pytest.fixture
def checked():
    before = pt.current_engine()

    def run(name, corrupt=lambda given: None):
        problem = problems.make(name, SHRINK, "polytape:reference")
        corrupt(problem.given)
        return checked_step(Polytape("reference", WORKLOADS[name], DeviceLock()), problem)

    yield run
    pt.use(before)


# tests/peers has the workloads that need PyTorch.
@pytest.mark.parametrize("name", [name for name, x in WORKLOADS.items() if not x.needs])
def test_a_workload_passes_its_check(checked, name):
    checked(name)


@pytest.mark.parametrize("name", ["smollm2-decode", "llama-decode-16", "llama-prefill"])
def test_decoding_at_the_wrong_position_fails_the_check(checked, name):
    with pytest.raises(ArithmeticError, match="relative error"):
        checked(name, lambda given: given.arrays[1].fill(given.arrays[1] + 1))


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("attention-masked", lambda given: given.arrays[3].fill(True)),
        ("sort", lambda given: given.arrays[0].put(0, 0)),
        ("fft", lambda given: given.arrays[0].imag.fill(0)),
        ("resnet50", lambda given: given.weights["conv1.weight"].fill(0)),
    ],
)
def test_a_step_that_ignores_part_of_its_input_fails_the_check(checked, name, corrupt):
    with pytest.raises(ArithmeticError, match="relative error"):
        checked(name, corrupt)


def test_layers_with_equal_quantized_weights_each_have_their_own_copy():
    given = WORKLOADS["llama-decode-int4"].inputs(np.random.default_rng(0), SHRINK)
    first = {key.replace(".0.", ".1."): x for key, x in given.weights.items() if ".0." in key}
    sizes = []
    for weights in (given.weights, given.weights | first):
        with pt.Engine("reference"):
            model = loaded(language_model, replace(given, weights=weights), "int4")
            assert model.layers[1].mlp.up_proj.weight.format == "int4"
            with pt.Engine("reference") as target:
                model.to(target)
                sizes.append(target.memory().live_bytes)
    assert sizes[0] == sizes[1] > 0


def test_a_kept_problem_is_reused_only_at_its_own_size(tmp_path):
    store = problems.Store(tmp_path, SHRINK)
    store.write("sort", DeviceLock())
    given, expected = store.read("sort")
    assert np.array_equal(np.sort(given.arrays[0]), expected.values[0])
    assert not problems.Store(tmp_path, 1).path("sort").exists()
    options = "--device", "reference", "--peers", "", "--shrink", SHRINK, "--problems", tmp_path
    done = python("-m", "benchmarks", "sort", *options, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "| sort |" in done.stdout and "inputs and answer" not in done.stdout


def test_the_memory_probe_checks_the_gradients_and_reports_both_lengths(tmp_path):
    found = attention_memory("reference", problems.Store(tmp_path, SHRINK), DeviceLock())
    assert found["lengths"] == [16, 64] and found["peak_bytes"][1] > found["peak_bytes"][0] > 0
    run = Run(["reference"], [], finished=True, probes={"attention-memory:reference": found})
    assert "MiB at length 64" in tables.others([run])


def test_the_command_continues_after_a_missing_device(tmp_path):
    options = "--device", "missing", "--device", "reference", "--peers", "", "--jobs", 2
    options += "--shrink", SHRINK, "--json", tmp_path / "run.json"
    done = python("-m", "benchmarks", "frames", *options, cwd=ROOT)
    run = Run.read(tmp_path / "run.json")
    assert done.returncode == 1 and run.finished, done.stderr
    assert "error" in run.ours("frames", "missing")
    assert "microseconds" in run.ours("frames", "reference")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--json", "."], "is a folder"),
        (["--peers", "jax"], "not installed: jax"),
        (["--problems", __file__], "--problems needs a folder"),
        (["sort", "bert"], "to run bert"),
        (["bert-first-call"], "to run bert-first-call"),
    ],
)
def test_bad_options_are_refused_before_any_work(monkeypatch, capsys, options, message):
    monkeypatch.setattr("sys.argv", ["benchmarks", *options])
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err


def test_the_report_rejects_a_shrunk_run(tmp_path, capsys):
    Run(["opencl"], [], shrink=32).write(tmp_path / "run.json")
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "run.json"), "--root", str(tmp_path)])
    assert "is a trial" in capsys.readouterr().err


def hang(lock):
    time.sleep(600)


def test_a_job_that_hangs_is_killed(monkeypatch):
    monkeypatch.chdir(ROOT)
    found = {}
    Pool(1, timeout=0.1).run([Job(hang, (), found.update)])
    assert "had not finished" in found["error"]


def took(microseconds):
    return {"microseconds": microseconds, "on_cpu": False, "first_call_seconds": 1}


def test_the_tables_and_the_chart_lead_with_the_real_models_even_if_they_lose(tmp_path):
    run = Run(["webgpu"], ["torch:compiled", "onnxruntime"], finished=True)
    run.workloads = {
        "mlp-train": {"polytape:webgpu": took(10), "torch:compiled": took(40)},
        "vit": {"polytape:webgpu": took(50), "torch:compiled": took(5), "onnxruntime": took(100)},
        "llama-decode": {"polytape:webgpu": took(30)},
        "llama-decode-int4": {"polytape:webgpu": took(20)},
    }
    run.probes["bert-first-call-warm:webgpu"] = {"seconds": 1.5, "load_seconds": 1}
    assert tables.ratios([run]).splitlines()[2:] == [
        "| **Real models** |  |",
        "| vit | 0.10 |",
        "| **Small models and single ops** |  |",
        "| mlp-train | 4.00 |",
    ]
    assert tables.others([run]).splitlines()[2:] == [
        "| First call of bert on WebGPU, warm caches | 1.00 s to load, then 0.50 s |",
        "| Speed of llama-decode in int4, over bfloat16's | WebGPU 1.50x |",
        "| Speed on WebGPU, over ONNX Runtime's | vit 2.00x |",
    ]
    chart.draw(run, tmp_path / "speed.svg")
    drawn = (tmp_path / "speed.svg").read_text()
    assert drawn.index("Real models") < drawn.index(">vit<") < drawn.index(">mlp-train<")


def test_the_report_marks_failures_and_uses_the_fastest_setting_of_a_peer(tmp_path):
    results = {"polytape:cuda": took(100), "polytape:webgpu": took(100)}
    results |= {"polytape:opencl": {"error": "lost"}, "torch:eager": took(200)}
    results |= {"torch:eager:channels-last": took(80)}
    run = Run(["cuda", "webgpu", "opencl"], ["torch:eager"], jobs=2)
    run.workloads["cnn-train"] = results
    run.write(tmp_path / "run.json")
    (tmp_path / "docs").mkdir()
    blocks = [
        f"<!-- benchmarks:{x} -->\nold\n<!-- /benchmarks -->\n" for x in ("ratios", "first-calls")
    ]
    (page := tmp_path / "docs/performance.md").write_text(f"Before\n{''.join(blocks)}After\n")
    report.main([str(tmp_path / "run.json"), "--root", str(tmp_path)])
    text = page.read_text()
    assert "| cnn-train | 0.80 | 0.80 | **failed** |" in text
    assert text.startswith("Before") and text.endswith("After\n") and "old" not in text
    assert "Not measured" in text
    assert "cnn-train" in (tmp_path / "docs/speed.svg").read_text()


def test_a_probe_that_ran_again_replaces_its_earlier_figure_even_if_it_is_worse():
    cold, warm = ({"first-call-" + kind: {"seconds": 0.2}} for kind in ("cold", "warm"))
    first = Run(["cuda"], [], finished=True, probes=cold | warm)
    again = Run(["cuda"], [], finished=True, probes={"first-call-warm": {"seconds": 0.3}})
    rows = tables.others([first, again]).splitlines()[2:]
    assert [row.split("|")[2].strip() for row in rows] == ["0.20 s", "0.30 s"]


def test_the_pipeline_benchmark_checks_its_result_and_prints_its_tables(engines):
    engines("opencl")
    options = ("--device", "opencl", "--height", 18, "--seconds", 0)
    done = python("-m", "benchmarks.pipeline", *options, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "| opencl, keep=() |" in done.stdout and "| A CPU step |" in done.stdout


def test_the_all_reduce_benchmark_checks_its_result_and_prints_its_table():
    done = mpiexec(2, "-m", "benchmarks.all_reduce", "mlp", "--seconds", 0, "--no-peer")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("| mlp on reference | 0.9 | 2 |")


@pytest.mark.slow
def test_the_dynamic_sizes_benchmark_checks_its_lstm_and_prints_its_table():
    arguments = "lstm", "--device", "reference", "--shrink", 100, "--jobs", 3
    done = python("-m", "benchmarks.dynamic_sizes", *arguments, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "| reference | 64 | 10 | unrolled |" in done.stdout


@pytest.mark.slow
def test_the_long_tapes_benchmark_checks_its_results_and_prints_its_table():
    done = python("-m", "benchmarks.long_tapes", "--device", "reference", "--shrink", 100, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "| reference | Matmul and tanh, ten times as long | 1,000 |" in done.stdout
