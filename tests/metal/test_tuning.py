"""Tuning on a Mac where something goes wrong. Each failure is raised by the kernel's launcher."""

import math
import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest

from autotune.backends import metal
from autotune.backends.launch import dry_run
from autotune.cli import outcomes
from autotune.families import registry
from autotune.families.family import Family
from autotune.measure import calibration, inputs
from autotune.measure.measurer import Measurer
from autotune.ops.ceilings import Ceilings
from autotune.ops.formats import Quantization
from autotune.ops.matmul import expression
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK, Config, State, Status
from autotune.search.outcome import Reason
from autotune.workloads import presets
from tests.metal import device
from tests.metal.test_failures import FAILED, LOG
from tests.search import faults, virtual
from tests.search.faults import PROBLEM, REAL, Script, stored

pytestmark = pytest.mark.metal

KERNELS = [family for family in registry.serving("metal", "matmul").values() if family.sources]
WATCHDOG = FAILED.format("Impacting Interactivity", "ImpactingInteractivity")
NO_MEMORY = FAILED.format("Insufficient Memory", "OutOfMemory")
Q4 = Quantization(4, 64)
# A base M1: 68 GB/s and 2.6 TFLOP/s, from Apple's own figures.
M1 = Ceilings(bandwidth=6.8e10, flops=2.6e12, launch_us=5.0)


def launcher(launch):
    """Raises the first line of the file that FAILURES names, and takes that line out."""
    path = Path(os.environ["FAILURES"])
    if lines := path.read_text().splitlines():
        path.write_text("\n".join(lines[1:]))
        raise RuntimeError(lines[0].replace("\\n", "\n"))
    return dry_run(launch)


def launching_plan(problem, params, backend):
    kernel = metal.build(backend, "metal/common.h", "", "", ["x"], ["y"], 32)

    def run(operands):
        [zero] = kernel([operands.x], [(1,)], mx.float16, (), (1, 1))
        return [y + zero for y in expression.evaluate(problem, operands)]

    return run


KERNEL = Family(
    "kernel", frozenset(), {}, faults.covers_all, launching_plan, sources=("a",), operation="matmul"
)


def mac(**limits):
    backend = device.described()
    backend = replace(backend, device=replace(backend.device, architecture="applegpu_g13g"))
    return replace(backend, launcher=launcher, limits=replace(backend.limits, **limits))


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.setenv("FAILURES", str(tmp_path / "failures"))

    def run(failures, *families, problem=PROBLEM, **effort):
        (tmp_path / "failures").write_text("\n".join(f.replace("\n", "\\n") for f in failures))
        timer = Script({"kernel": 50.0, "upcast": 70.0})
        return faults.tune(faults.harness(timer, *families, backend=mac()), [problem], **effort)[0]

    return run


def test_when_no_kernel_compiles_nothing_is_stored_and_the_errors_are_told(tune, capsys):
    outcome = tune([LOG] * 99, *KERNELS, REAL["upcast"])
    entries, trials = stored()
    failed = [trial for trial in trials if trial.status is Status.COMPILE]
    assert (outcome.reason, outcome.entry, entries) == (Reason.KERNELS_FAILED, None, [])
    assert f"{len(failed)} of {len(failed)} kernels failed ({len(failed)} compile)" in outcome.note
    assert 1 < len(failed) < 20
    assert all(trial.detail.startswith("metal/gemv.metal:41: error:") for trial in failed)
    assert outcomes.report([outcome], as_json=False) == 1
    assert "metal/gemv.metal:41: error:" in "".join(capsys.readouterr())
    assert tune([], *KERNELS, REAL["upcast"]).reason is Reason.KERNELS_FAILED


def test_a_kernel_that_cannot_serve_the_problem_is_no_failure(tune):
    outcome = tune([LOG], *(f for f in KERNELS if "quantized" in f.name))
    assert (outcome.entry.config, outcome.failed) == (STOCK, False)


def test_a_winner_that_stops_compiling_is_no_longer_used(tune, monkeypatch):
    monkeypatch.setitem(registry.for_backend("metal"), KERNEL.name, KERNEL)
    assert tune([], KERNEL).entry.config == Config("kernel")
    assert tune([LOG], KERNEL, retune=True).reason is Reason.KERNELS_FAILED
    assert [entry.state for entry in stored()[0]] == [State.STALE]


def test_the_machines_faults_are_retried_at_once(tune):
    assert tune([WATCHDOG, NO_MEMORY], KERNEL).entry.config == Config("kernel")
    assert [trial.status for trial in stored()[1]] == [Status.OK]


def test_a_fault_that_lasts_is_not_held_against_the_kernel(tune):
    outcome = tune([WATCHDOG] * 3, KERNEL)
    assert (outcome.reason, stored()) == (Reason.MACHINE_FAULT, ([], []))
    assert "Impacting Interactivity" in outcome.note
    assert tune([], KERNEL).entry.config == Config("kernel")


def test_a_call_too_long_for_the_watchdog_is_never_made():
    gpu, head = virtual.Device(limits=M1), Matmul(512, 152064, 3584, quantization=Q4)
    [outcome] = virtual.tune(gpu, [head], KERNELS, mac())
    assert (outcome.reason, gpu.requests) == (Reason.TOO_BIG, [("ceilings",)])
    assert "more than 0.1 s" in outcome.note


@pytest.mark.parametrize(("limit", "longest"), [(metal.BATCH_SECONDS, 3), (math.inf, 8)])
def test_calibration_chains_no_more_than_one_submission_may_take(monkeypatch, limit, longest):
    steps, chains = [], []

    def timed(run, *arguments, **options):
        steps.clear()
        run()
        chains.append(len(steps))
        return 0.03 * len(steps)

    monkeypatch.setattr(calibration, "_fastest", timed)
    backend = mac(batch_seconds=limit)
    calibration._seconds_each(backend, lambda x: steps.append(x) or x, mx.ones(1), 8)
    assert max(chains) == longest


def test_a_vocabulary_head_fits_an_8_gb_mac():
    small = mac(memory_bytes=int(5.3 * 2**30), cache_bytes=16 * 2**20)
    head = Matmul(1, 152064, 3584, quantization=Q4)
    assert inputs.why_too_big(head, small) is None
    assert "too big for memory" in inputs.why_too_big(head.at(4096), small)


@pytest.mark.parametrize("packing", [Q4, None], ids=str)
def test_making_a_weight_takes_no_more_memory_than_is_allowed_for(packing):
    problem = Matmul(1, 32768, 1024, quantization=packing)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    [weight] = inputs.build(problem, mac()).operands.weights
    assert mx.get_peak_memory() - before < problem.tuning_bytes < 6 * 32768 * 1024
    rows = {tuple(row) for row in weight.values[:64, :8].tolist()}
    assert len(rows) > 60


def test_a_trial_is_timed_only_once_the_gpu_has_been_busy_for_a_while():
    first = []

    def timer(held, contender):
        def sample():
            first.append(first[0] if first else time.monotonic())
            cold = time.monotonic() < first[0] + 0.03
            return (100.0 if contender.config == STOCK else 50.0) * (1 + 2 * cold)

        return sample

    measurer = Measurer(faults.harness(timer, REAL["upcast"], backend=mac()))
    result = measurer.trial(PROBLEM, Config("upcast"), 1.0, M1)
    assert (result.time_us, result.stock_us) == (50.0, 100.0)


def test_trials_are_ranked_against_stock_beside_them():
    class Throttling(virtual.Device):
        def trial(self, problem, config, *rest):
            result, slowed = super().trial(problem, config), 1 + 3 * (config.family == "upcast")
            times = {"time_us": slowed * result.time_us, "stock_us": slowed * result.stock_us}
            return replace(result, **times)

    gpu = Throttling(lambda problem, config: 0.5 if config.family == "upcast" else 0.7)
    assert virtual.tune(gpu, [PROBLEM], backend=mac())[0].entry.config == Config("upcast")


def test_the_default_budget_tunes_an_8b_model_though_each_compile_takes_most_of_a_second():
    backend = mac(memory_bytes=2**35)
    harness = faults.harness(None, *KERNELS, backend=backend)
    gpu = virtual.Device(
        share=lambda problem, config: 0.6 + hash(config.items) % 100 / 400,
        stock_seconds=lambda problem: 1.5e-6 * gpu.limits.floor_us(problem),
        compiled=harness.digest,
        compile_seconds=0.8,
        limits=Ceilings(bandwidth=4e11, flops=1.4e13, launch_us=5.0),
    )
    calls = {
        Matmul(m, n, k, quantization=Q4): count
        for (n, k), count in presets.weights("llama-3-8b").items()
        for m in ((1, 4, 2048) if count > 1 else (1, 4))
    }
    # The rest of the 300 s is for tracing the model and racing it.
    results = virtual.tune(gpu, calls, KERNELS, backend, budget=260)
    assert gpu.now < 260
    assert len(results) == 4 * 23 + 4
    assert Counter(outcome.reason for outcome in results) == {Reason.TUNED: len(results)}
    assert all(outcome.entry.config != STOCK for outcome in results)
    decoding = [problem for problem in calls if problem.m <= 4]
    assert min(len(gpu.tried(problem)) for problem in decoding) >= 5
    assert max(gpu.reached[problem] for problem in decoding) < 130
