"""`run` patches any Python under it, and is otherwise as if it were not there."""

import re
import signal
import subprocess
import sys
import time
import venv
from collections import Counter
from dataclasses import replace

import pytest

from autotune import backends, stock
from autotune.dispatch.state import Tally
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.patching import summary
from autotune.patching import under_run as run
from autotune.results import Strategy, Verdict
from autotune.store.database import open_store
from autotune.workloads.files import read_workload
from tests import winners
from tests.models.commands import COMMAND, ROOT, cli, environment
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
    assert "ran tuned (2 of 3 calls)" in result.stderr and "1 x 3x32x64 float16" in result.stderr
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
    assert "(0 of 1 calls)" in cli("run", *python(code)).stderr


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
    assert f"tune --workload {path}" in told and "run --tune" not in told


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "absent.py"], "did you mean `-- python absent.py`"),
        (["--record", "/", "--", "true"], "cannot write /"),
        (["--budget", "5", "--", "true"], "the time for --tune"),
        (["--tune", "--budget", "0", "--", "true"], "positive number of seconds"),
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
    assert lines[:2] == ["0% of the work ran tuned (0 of 1,010 calls)", summary.RUN_AND_TUNE]
    assert "No step of a language model was seen" in lines[2]
    assert lines[4:6] == [f"2 x {large}", f"1,000 x {frequent}"]
    assert lines[-2:] == ["5 x stock MLX won their search", "3 x odd"]


def test_the_summary_weighs_calls_by_their_work_and_never_rounds_up_to_all():
    large = Matmul(1, 4096, 4096)
    assert summary.lines({large: Tally(3, 1)}, Counter())[0].startswith("75% ")
    counts = {large: Tally(1, 0), SMALL: Tally(0, 9)}
    assert summary.lines(counts, Counter())[0] == "99% of the work ran tuned (1 of 10 calls)"


def test_the_summary_accounts_for_every_step():
    steps = Counter({"replayed": 70} | {f"reason {n}": n for n in range(1, 8)})
    lines = [line.strip() for line in summary.lines({SMALL: Tally(2, 0)}, steps)]
    assert "tune --model" in lines[1] and lines[2] == "70 of 98 model steps were replayed"
    assert lines[3:] == [*(f"{n} x reason {n}" for n in (7, 6, 5, 4, 3)), "3 x 2 more"]


def test_the_summary_gives_the_gain_of_the_smallest_step_and_no_needless_advice():
    here = backends.current()
    rates = ((Strategy.STOCK, 100.0), (Strategy.TUNED, 90.0), (Strategy.REPLAY, 250.0))
    one = Verdict(here.device, here.environment, "digest", "tiny", 1, 1, Strategy.REPLAY, rates)
    four = replace(one, tokens=4, way=Strategy.STOCK)
    lines = summary.lines({SMALL: Tally(2, 0)}, Counter(replayed=9), {four, one})
    assert [line.strip() for line in lines] == [
        "100% of the work ran tuned (2 of 2 calls)",
        "tiny: 2.50x stock when it was raced here, 250 tokens a second against 100.",
        "9 of 9 model steps were replayed",
    ]


def test_the_summary_says_that_a_fused_form_with_no_winner_ran_unfused():
    fused = Matmul(4, 32, 64, "float16", group=(16, 16))
    lines = summary.lines({SMALL: Tally(2, 0), fused: Tally(0, 1)}, Counter())
    assert lines[0] == "100% of the work ran tuned (2 of 2 calls)"
    assert lines[-1].strip() == f"1 x {fused} (ran unfused)"


def test_tune_follows_the_program_and_keeps_its_output_and_status(db):
    code = f"{PROGRAM}layer(x); print(input()); raise SystemExit(7)"
    result = cli("run", "--tune", "--budget", 20, *python(code), input="in")
    assert (result.returncode, result.stdout) == (7, "in\n")
    assert "tuned next" in result.stderr
    with open_store(db) as store:
        # A busy machine may leave a race undecided, and then only its trials are stored.
        assert {each.problem for each in (*store.entries(), *store.trials())} == {SMALL}


@pytest.mark.parametrize("name", ["PIPE", "KILL", "INT"])
def test_with_tune_the_signal_that_killed_the_program_ends_the_command(name):
    result = cli("run", "--tune", "--", "sh", "-c", f"kill -{name} $$")
    assert (result.returncode, result.stderr) == (-signal.Signals[f"SIG{name}"], "")


def test_with_tune_a_request_to_end_reaches_the_program_and_nothing_is_tuned(db):
    code = f"{PROGRAM}layer(x); print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*COMMAND, "run", "--tune", *python(code)]
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == -signal.SIGTERM
        assert "(0 of 1 calls)" in process.stderr.read()
    assert not db.exists()


def test_a_program_under_run_imports_nothing_that_tunes(db, tmp_path):
    winners.force(db, SMALL, "upcast")
    *command, code = generating(folder(tmp_path))
    code += f"{PROGRAM}layer(x); import autotune, sys; autotune.patch(); print(*sys.modules)"
    result = cli("run", "--fuse", "--record", tmp_path / "calls.json", *command, code)
    ours = (f"autotune.{name}" for name in ("measure", "search", "workloads", "bench"))
    loaded = set(result.stdout.split())
    assert "autotune.lm" in loaded and loaded.isdisjoint({*ours, "optuna", "sqlalchemy", "alembic"})


OLD_MLX = "import mlx.core as mx; mx.__version__ = '0.32.4'"


def test_an_mlx_that_is_too_old_gives_one_warning_and_stock(db):
    winners.force(db, SMALL, "upcast")
    check = "print(type(mx.matmul) is type(mx.fast.scaled_dot_product_attention) is type(mx.sum))"
    attach = "import sys; from autotune.patching import under_run as u\n"
    attach += "try: u.attach()\nexcept ValueError as error: print(error, file=sys.stderr)"
    for start in ("import autotune; autotune.patch(); autotune.record('/dev/null')", attach):
        command = [sys.executable, "-c", f"{OLD_MLX}\n{start}{PROGRAM}layer(x); {check}"]
        result = subprocess.run(command, env=environment(), capture_output=True, text=True)
        assert (result.stdout, result.stderr.count("MLX 0.32.4 is too old")) == ("True\n", 1)


def test_the_least_mlx_is_the_one_that_is_installed_with_us():
    required = set(re.findall(r'"mlx(?:\[\w+\])?>=([\d.]+)', (ROOT / "pyproject.toml").read_text()))
    assert required == {".".join(map(str, stock.LEAST_VERSION))}


def test_a_program_that_patches_for_itself_ends_quietly():
    result = cli("run", *python(PROGRAM + "layer(x); import autotune; autotune.patch()"))
    assert result.returncode == 0
    assert "(0 of 1 calls)" in result.stderr
    assert "Traceback" not in result.stderr
