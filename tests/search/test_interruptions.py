"""Tuning that is killed, interrupted, out of disk, or not alone."""

import os
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest

from tests.search import faults
from tests.search.faults import Script, stored

ROOT = Path(__file__).parents[2]
PROGRAM = """
import resource, signal, sys
from pathlib import Path
from dataclasses import replace
from autotune.cli import main
from autotune.measure import harness as harnesses
from tests.search.faults import *
{setup}
harnesses.for_backend = lambda: harness({harness})
sys.argv = ["mlx-autotune", "tune", "{shape}", "--dtype", "float16"]
main()
"""


def start(harness, shape="4x48x512", setup="", **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM.format(harness=harness, shape=shape, setup=setup)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def children(parent):
    """Living child processes, which name their parent as their last argument."""
    listing = subprocess.run(["ps", "-Awwo", "args"], capture_output=True, text=True).stdout
    return [
        x for x in listing.splitlines() if "measure.child_process" in x and x.endswith(f" {parent}")
    ]


def lines(log):
    return log.read_text().splitlines() if log.exists() else []


@pytest.mark.parametrize(
    ("number", "after"),
    [
        (signal.SIGINT, 3),
        (signal.SIGKILL, 4),
        *(pytest.param(signal.SIGKILL, n, marks=pytest.mark.slow) for n in (1, 2, 7, 10, 11)),
    ],
)
def test_a_stopped_run_resumes_without_repeating_a_trial(tmp_path, number, after):
    log = tmp_path / "timed"
    process = start(f"Script({{'upcast': 50.0}}, pause=0.15, log=Path('{log}'))")
    until(lambda: len(lines(log)) >= after)
    process.send_signal(number)
    _, errors = process.communicate()
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert "Every finished trial is saved" in errors
        assert "Traceback" not in errors
    until(lambda: not children(process.pid), seconds=10)
    finished = stored()[1]
    assert len(finished) >= min(after - 1, 9)

    [outcome] = faults.tune(faults.harness(Script({"upcast": 50.0})))
    trials = stored()[1]
    assert outcome.entry.config.family == "upcast"
    assert trials[: len(finished)] == finished
    assert len({trial.config for trial in trials}) == len(trials)


def test_a_hung_child_does_not_outlive_a_killed_parent(tmp_path):
    marker = tmp_path / "hanging"
    process = start("Script({}), faulty('hang'), trial_seconds=20", HANG_MARKER=str(marker))
    until(marker.exists)
    assert children(process.pid)
    process.kill()
    process.communicate()
    until(lambda: not children(process.pid), seconds=10 if sys.platform == "linux" else 40)


def test_a_full_disk_is_one_line_and_loses_nothing(db):
    faults.tune(faults.harness(Script({}), faults.REAL["upcast"]))
    before = stored()
    setup = f"""
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({db.stat().st_size},) * 2)
"""
    process = start('Script({"upcast": 50.0})', '4x48x512", "--m", "1-16', setup)
    _, errors = process.communicate()
    assert process.returncode == 2
    assert errors.splitlines()[-1].startswith("mlx-autotune: ")
    assert "Traceback" not in errors
    assert not children(process.pid)
    saved = stored()[1]
    assert saved[:1] == before[1]
    faults.tune(faults.harness(Script({"upcast": 50.0})), [saved[-1].problem])
    assert len({(t.problem, t.config) for t in stored()[1]}) == len(stored()[1])


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_tuners_share_a_database_and_never_time_at_once(tmp_path, db, count):
    log = tmp_path / "timed"
    harness = f"Script({{'upcast': 50.0}}, pause=0.1, log=Path('{log}'))"
    processes = [start(harness, f"4x{48 + index}x512") for index in range(count)]
    reader = "import autotune\nfor _ in range(300): autotune.reload()"
    readers = subprocess.run([sys.executable, "-W", "error", "-c", reader], capture_output=True)
    assert (readers.returncode, readers.stderr) == (0, b"")
    for process in processes:
        _, errors = process.communicate()
        assert process.returncode == 0, errors
    assert sorted(winner.problem.n for winner in stored()[0]) == list(range(48, 48 + count))
    spans = sorted(tuple(map(float, line.split()[:2])) for line in lines(log))
    assert len(spans) > 3 * count
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


def test_ctrl_c_while_a_connection_closes_prints_no_traceback():
    setup = """
from sqlalchemy.engine.default import DefaultDialect
from autotune.store.database import Store

def interrupt(dialect, connection):
    DefaultDialect.do_close = close
    raise KeyboardInterrupt

def merge(store, *results):
    Store.merge, DefaultDialect.do_close = add, interrupt
    add(store, *results)

close, add, Store.merge = DefaultDialect.do_close, Store.merge, merge
"""
    process = start("Script({})", setup=setup)
    _, errors = process.communicate()
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert len(stored()[1]) == 1
