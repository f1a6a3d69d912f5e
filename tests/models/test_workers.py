"""However a process is started or ended, its calls are kept, and it ends as it would have."""

import os
import signal
import subprocess
import sys

import pytest

from autotune.ops.matmul.problem import Matmul
from autotune.patching import recording, under_run
from autotune.workloads.files import read_workload
from tests.models.commands import environment

PRODUCT = Matmul(4, 16, 32, "float32")
PROGRAM = """
import _thread, multiprocessing, os, signal, threading
import mlx.core as mx

def work(_=None):
    return (mx.ones((4, 32)) @ mx.ones((32, 16))).shape

def misses_the_signal():
    work()
    threading.Timer(0.2, _thread.interrupt_main, [signal.SIGTERM]).start()
    os.read(os.pipe()[0], 1)

if __name__ == "__main__":
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a program's last lines, and gives its result and its recording."""
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])

    def run(lines, attach=True, first=""):
        script, path = tmp_path / "program.py", tmp_path / "calls.json"
        last = "".join(f"    {line}\n" for line in lines.splitlines())
        script.write_text(first + PROGRAM + last)
        path.write_text("")
        env = under_run.environment(under_run.Settings((str(path),))) if attach else None
        command = [sys.executable, script]
        done = subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        return done, read_workload(path)

    return run


POOL = "with multiprocessing.get_context({!r}).Pool(2) as pool: pool.map(work, range(20))"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_pools_calls_are_recorded(run, method):
    done, calls = run(POOL.format(method))
    assert (done.returncode, calls) == (0, {PRODUCT: 20})
    assert "no matrix product" not in done.stderr


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal cannot be used after a fork")
@pytest.mark.parametrize("attach", [True, False], ids=["run", "record"])
def test_a_fork_adds_its_own_calls_and_not_its_parents(run, attach):
    start = "" if attach else "import autotune; autotune.record('calls.json')\n"
    done, calls = run(f"{start}work()\n{POOL.format('fork')}\nwork()", attach)
    assert (done.returncode, calls) == (0, {PRODUCT: 22})


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal cannot be used after a fork")
def test_a_fork_that_is_ended_at_once_adds_nothing(run):
    # This hook comes before ours, as the signal of a pool that is already done may.
    first = "import os; os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), 15))"
    done, calls = run("work()\nos.fork()\nprint(os.wait()[1])", first=first)
    assert (int(done.stdout), calls) == (signal.SIGTERM, {PRODUCT: 1})
    assert done.stderr.count("(0 of 1 calls)") == 1


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_that_blocks_just_after_sigterm_arrives_still_ends(run, method):
    done, calls = run(
        f"worker = multiprocessing.get_context({method!r}).Process(target=misses_the_signal)\n"
        "worker.start(), worker.join(60), print(worker.exitcode), worker.kill()"
    )
    assert (int(done.stdout), calls) == (-signal.SIGTERM, {PRODUCT: 1})


def test_sigterm_leaves_the_report_and_the_signals_status(run):
    done, calls = run("work()\nos.kill(os.getpid(), signal.SIGTERM)\nprint('on', flush=True)")
    assert (done.returncode, done.stdout, calls) == (-signal.SIGTERM, "", {PRODUCT: 1})
    assert "(0 of 1 calls)" in done.stderr


def test_a_programs_own_handler_decides_even_if_it_calls_the_earlier_one(run):
    done, calls = run(
        "old = signal.signal(signal.SIGTERM, lambda *given: callable(old) and old(*given))\n"
        "os.kill(os.getpid(), signal.SIGTERM)\nwork()\nos._exit(3)"
    )
    assert (done.returncode, calls) == (3, {PRODUCT: 1})


def test_a_copy_of_the_lock_as_a_fork_makes_does_not_outlast_the_save(tmp_path, monkeypatch):
    copies, opened = [], os.open
    with monkeypatch.context() as forking:
        forking.setattr(os, "open", lambda *a: copies.append(os.dup(fd := opened(*a))) or fd)
        with recording._locked(tmp_path / "calls.json"):
            other = opened(tmp_path, os.O_RDONLY)
            assert not recording._try_lock(other)
    assert recording._try_lock(other)
    for descriptor in (other, *copies):
        os.close(descriptor)
