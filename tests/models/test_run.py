"""`run` patches any Python under it, and is otherwise as if it were not there."""

import re
import signal
import subprocess
import sys
import time
import venv
from collections import Counter

import pytest

from autotune.dispatch.state import Tally
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.patching import summary
from autotune.patching import under_run as run
from autotune.workloads.files import read_workload
from tests import winners
from tests.models.commands import COMMAND, cli, environment
from tests.models.forcing import folder

SMALL = Matmul(4, 32, 64, "float16")
PROGRAM = """
import mlx.core as mx, mlx.nn as nn
layer = nn.Linear(64, 32, bias=False)
layer.set_dtype(mx.float16)
x = mx.ones((4, 64), mx.float16)
"""


def python(code):
    return ["--", sys.executable, "-c", code]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("form", ["script", "module", "console script"])
def test_each_form_is_patched_and_keeps_its_arguments_and_status(db, tmp_path, form):
    winners.force(db, SMALL, "upcast")
    first = {"script": "mlx.nn", "module": "autotune", "console script": "mlx.optimizers"}[form]
    script = tmp_path / "program.py"
    script.write_text(
        f"#!{sys.executable}\nimport os, sys\nos.chdir('/')\nimport {first}{PROGRAM}"
        "layer(x), layer(x), layer(x[:3])\nprint(sys.argv[1:], input())\nsys.exit(7)\n"
    )
    script.chmod(0o755)
    command = {
        "script": [sys.executable, "program.py"],
        "module": [sys.executable, "-m", "program"],
        "console script": ["./program.py"],
    }[form]
    options = ["--db", db.name, "--record", "calls.json"]
    result = cli("run", *options, "--", *command, "--db", "a b", cwd=tmp_path, input="in")
    assert (result.returncode, result.stdout) == (7, "['--db', 'a b'] in\n")
    assert "2 of 3 products ran tuned" in result.stderr and "1 x 3x32x64 float16" in result.stderr
    assert read_workload(tmp_path / "calls.json") == {SMALL: 2, Matmul(3, 32, 64, "float16"): 1}


def test_a_signal_ends_the_program_itself_and_leaves_the_recording(tmp_path):
    path = tmp_path / "calls.json"
    code = f"{PROGRAM}layer(x)\nimport os; print(os.getpid(), flush=True); input()"
    command = [*COMMAND, "run", "--record", path, *python(code)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        wait_for(lambda: "calls" in path.read_text())
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert read_workload(path) == {SMALL: 1}


def test_a_broken_pipe_is_not_ignored():
    assert cli("run", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_several_processes_add_to_one_recording(tmp_path):
    code, path = f"{PROGRAM}layer(x)", tmp_path / "calls.json"
    shell = ["sh", "-c", '"$0" -c "$1" & "$0" -c "$1"; wait', sys.executable, code]
    assert cli("run", "--record", path, "--", *shell).returncode == 0
    assert read_workload(path) == {SMALL: 2}


def test_a_python_that_leaves_mlx_alone_sees_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("THEIRS = True")
    venv.create(tmp_path / "bare")
    code = (
        "import sys, sitecustomize\n"
        "print(sitecustomize.THEIRS, [m for m in sys.modules if m.startswith(('mlx', 'autotune'))])"
    )
    for interpreter in (sys.executable, tmp_path / "bare/bin/python"):
        env = environment(tmp_path)
        env["PYTHONPATH"] = f"{run._STARTUP}:{env['PYTHONPATH']}"
        result = subprocess.run([interpreter, "-c", code], env=env, capture_output=True, text=True)
        assert (result.stdout, result.stderr) == ("True []\n", "")


def test_a_python_with_mlx_but_not_us_runs_and_says_so():
    result = cli("run", *python(f"import sys; sys.modules['autotune'] = None{PROGRAM}layer(x)"))
    assert result.returncode == 0 and "runs unpatched" in result.stderr


def test_our_own_children_are_not_patched():
    code = "from autotune.stock import mx, matmul; assert mx.matmul is matmul; print('whole')"
    result = cli("run", "--", sys.executable, "-P", "-c", code)
    assert (result.stdout, result.stderr) == ("whole\n", "")


def test_a_users_one_liner_is_not_taken_for_our_child():
    code = "from autotune.stock import mx; mx.ones((2, 2)) @ mx.ones((2, 2))"
    assert "0 of 1 products" in cli("run", *python(code)).stderr


@pytest.mark.slow
def test_a_followed_program_saves_its_calls_and_takes_up_new_winners(db, tmp_path, monkeypatch):
    path = tmp_path / "calls.json"
    path.write_text("")
    code = (
        f"{PROGRAM}import autotune, time\n"
        "while not autotune.stats()['tuned']: layer(x); time.sleep(0.05)"
    )
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    env = run.environment(run.Settings((str(path),), follow=True))
    with subprocess.Popen([sys.executable, "-c", code], env=env) as process:
        try:
            wait_for(lambda: "calls" in path.read_text())
            early = read_workload(path)[SMALL]
            winners.force(db, SMALL, "upcast")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert read_workload(path)[SMALL] > early


def generating(model):
    pytest.importorskip("mlx_lm")
    return python(
        "import mlx.core as mx, pathlib\nfrom mlx_lm.utils import load_model\n"
        "from mlx_lm.generate import generate_step\n"
        f"model = load_model(pathlib.Path({model!r}), strict=False)[0]\n"
        "list(generate_step(mx.arange(31), model, max_tokens=8))"
    )


def test_fuse_reaches_a_model_that_is_imported_later(tmp_path):
    told = cli("run", "--fuse", *generating(folder(tmp_path))).stderr
    assert int(re.search(r"(\d+) of \d+ model steps were replayed", told)[1]) > 0


def test_the_head_of_a_prompt_is_not_counted_since_it_is_never_evaluated(tmp_path):
    path = tmp_path / "calls.json"
    told = cli("run", "--record", path, *generating(folder(tmp_path))).stderr
    shapes = {problem.shape for problem in read_workload(path)}
    assert {"1x320x128", "30x192x128"} <= shapes and "30x320x128" not in shapes
    assert "30x320x128" not in told
    assert f"tune --workload {path}" in told and "run --record" not in told


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "absent.py"], "did you mean `-- python absent.py`"),
        (["--record", "/", "--", "true"], "cannot write /"),
        ([], "Missing argument"),
    ],
)
def test_bad_input_is_one_line(arguments, cause):
    result = cli("run", *arguments)
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1


def test_the_summary_ranks_by_calls_times_cost_and_sets_apart_what_tuning_cannot_help(db):
    winners.force(db, SMALL)
    large, frequent = Matmul(1, 4096, 4096), Matmul(1, 64, 64, quantization=Quantization())
    counts = {frequent: Tally(0, 1000), large: Tally(0, 2), SMALL: Tally(0, 5), "odd": Tally(0, 3)}
    lines = [line.strip() for line in summary.lines(counts, Counter())]
    assert lines[0] == "0 of 1,010 products ran tuned"
    assert lines[2:4] == [f"2 x {large}", f"1,000 x {frequent}"]
    assert lines[-2:] == ["5 x stock MLX won their search", "3 x odd"]


def test_the_summary_counts_replayed_steps_and_says_why_others_were_not():
    lines = summary.lines({SMALL: Tally(2, 0)}, Counter({"replayed": 7, "its cache is odd": 2}))
    assert "7 of 9 model steps were replayed" in lines[1]
    assert lines[2].strip() == "2 x its cache is odd"


def test_the_summary_says_that_a_fused_form_with_no_winner_ran_unfused():
    fused = Matmul(4, 32, 64, "float16", group=(16, 16))
    lines = summary.lines({SMALL: Tally(2, 0), fused: Tally(0, 1)}, Counter())
    assert lines[0] == "2 of 2 products ran tuned"
    assert lines[2].strip() == f"1 x {fused} (ran unfused)"


def test_a_program_that_patches_for_itself_ends_quietly():
    result = cli("run", *python(PROGRAM + "layer(x); import autotune; autotune.patch()"))
    assert result.returncode == 0
    assert "0 of 1 products" in result.stderr
    assert "Traceback" not in result.stderr
