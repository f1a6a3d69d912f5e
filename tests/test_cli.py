import csv
import json
from dataclasses import replace

import pytest

from autotune import __version__, backends
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from tests import winners
from tests.command import command, data, data_here, here

PACKED = Matmul(1, 256, 256, "float16", quantization=Quantization())
KIND = ["--dtype", "float16", "--bits", "4"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune", "4x0"], "MxNxK"),
        (["tune", "4x0x8"], "N must be"),
        (["tune", "4x8x8", "--dtype", "int3"], "unknown dtype"),
        (["tune", "--layout", "zz"], "unknown layout"),
        (["tune", "4x8x100", "--bits", "4"], "group size"),
        (["tune", "4x8x8", "--budget", "nan"], "budget"),
        (["tune", "4x8x8", "--budget", "soon"], "--budget"),
        (["tune", "900000x900000x900000"], "too big for memory"),
        (["tune", "--workload", "absent.csv"], "absent.csv"),
        (["explain", "4x8x8", "--chip", "M99"], "M2 Pro"),
        (["bench"], "nothing is tuned"),
        (["import", "absent.json"], "absent.json"),
        (["tune", "4x8x8", "--activation", "tanh"], "choose from relu"),
        (["tune", "4x100x8", "--group", "64+64"], "N=100, not 2 that add up to 128"),
        (["run", "python", "-c", "pass"], "`run -- COMMAND`"),
        (["pull", __file__], "`import`"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(db, arguments, cause):
    # One case goes through a real process, to its exit status and its streams.
    result = (command if "memory" in cause else here)(*arguments, status=2)
    [line] = result.stderr.splitlines()
    assert cause in line
    assert result.stdout == ""
    assert not db.exists()


def test_the_version():
    assert here("--version").stdout == f"mlx-autotune {__version__}\n"


def test_a_problem_that_is_too_big_is_skipped_beside_one_that_fits():
    found = {e["m"]: e["note"] for e in data("tune", "4x8x8", "900000x900000x900000", "--budget=3")}
    assert "too big for memory" in found[900000] and "too big" not in found[4]


def test_an_unwritable_database_gets_one_line(tmp_path):
    (tmp_path / "file").touch()
    result = command("tune", "4x8x8", "--db", tmp_path / "file" / "tuning.db", status=2)
    [line] = result.stderr.splitlines()
    assert "tuning.db" in line


def test_a_dry_run_lists_problems_and_makes_no_database(db):
    listed = data_here(
        "tune", "4X64X128", "2,32,128", "--m", "1-2,40", "--dtype", "half", "--dry-run"
    )
    assert {(p["m"], p["n"], p["k"], p["dtype"]) for p in listed} == {
        (m, n, 128, "float16") for m in (1, 2, 40) for n in (32, 64)
    }
    assert len(data_here("tune", "--preset", "llama-3-8b", "--dry-run")) == 20
    assert len(data_here("tune", "--dry-run")) > 5
    assert not db.exists()


def test_explain_names_the_route_of_stock_on_an_apple_chip():
    found = data_here("explain", "4x4096x4096", "--chip", "M2 Pro")
    assert (found["region"], found["kernel"]) == ("skinny", "stock")
    assert found["stock_route"]["tile"] == [16, 32, 16]
    assert found["stock_route"]["padding"] == 0.75
    assert "75% padding" in here("explain", "4x4096x4096", "--chip", "M2 Pro").stdout


def test_show_and_explain_report_what_is_stored(db, tmp_path):
    assert data_here("show") == []
    old = replace(backends.current().environment, mlx="0.1")
    stale = replace(winners.made_up(Matmul(40, 8, 64), "upcast"), environment=old)
    with pytest.warns(RuntimeWarning, match="stale"):
        winners.store(tmp_path / "other.db", winners.made_up(PACKED, "upcast"), stale)
    entries = {e["m"]: e for e in data_here("--db", tmp_path / "other.db", "show")}
    assert [entries[1][key] for key in ("n", "k", "kernel", "speedup")] == [256, 256, "upcast", 2]
    assert (entries[1]["state"], entries[40]["state"]) == ("confirmed", "stale")
    table = here("show", "--db", tmp_path / "other.db").stdout
    assert all(text in table for text in ("2.00x", "33-64", "mlx changed from 0.1"))
    found = data_here("explain", "1x256x256", *KIND, "--db", tmp_path / "other.db")
    assert (found["region"], found["kernel"]) == ("gemv", "upcast")
    assert "2.00x" in found["reason"]


def test_export_then_import_dispatches_elsewhere(db, tmp_path):
    winners.force(db, PACKED, "upcast")
    for end, count in (("json", "1 entry"), ("csv", "1 entry"), ("t4.json", "0 trials")):
        assert f"Wrote {count} to" in here("export", tmp_path / f"results.{end}").stdout
    assert json.loads((tmp_path / "results.json").read_text())["version"] == 3
    [row] = csv.DictReader((tmp_path / "results.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["m"], row["kernel"]) == ("1", "upcast")
    elsewhere = ["--db", tmp_path / "elsewhere.db"]
    assert "1 added" in here("import", tmp_path / "results.json", *elsewhere).stdout
    assert "1 kept" in here("import", tmp_path / "results.json", *elsewhere).stdout
    assert data_here("show", *elsewhere) == data_here("show")


def test_tune_prints_its_table():
    result = command("tune", "1x256x256", *KIND, "--budget", "10")
    header, _, row = result.stdout.splitlines()
    for column in ("shape", "region", "kernel", "stock us", "tuned us", "speed-up", "of limit"):
        assert column in header
    assert row.split()[:5] == ["1x256x256", "float16", "nt", "q4/g64", "gemv"]


def test_bench_times_the_winner_beside_stock(db):
    winners.force(db, PACKED, "upcast")
    found = data("bench")
    [result] = found["results"]
    assert result["kernel"] == "upcast"
    assert 0 < result["low"] <= result["speedup"] <= result["high"]
    assert {"x @ w.T", "tuned_matmul, miss", "tuned_quantized_matmul, hit"} <= set(found["host_us"])


@pytest.mark.slow
def test_selfcheck_verifies_every_family_that_applies():
    checks = data("selfcheck")["checks"]
    assert {check["result"] for check in checks} <= {"ok", "skipped"}
    assert {"upcast", "dequantize", "swap"} <= {c["family"] for c in checks if c["result"] == "ok"}


def test_explain_says_what_bounds_a_shape_and_when_compiling_helps():
    tiny, large = data_here("explain", "2x16x16"), data_here("explain", "4096x4096x4096")
    fused = data_here("explain", "1x28672x4096", "--group", "14336+14336", "--activation", "swiglu")
    assert [found["bound"] for found in (tiny, fused, large)] == ["launch", "memory", "compute"]
    assert "mx.compile" in tiny["advice"]
    assert fused["problem"].endswith("14336+14336 swiglu")


@pytest.mark.parametrize("option", [["--precision", "extended"], ["--batch", "4"], ["--bias"]])
def test_an_option_that_a_workload_file_ignores_is_named_and_changes_nothing(tmp_path, option):
    file = tmp_path / "shapes.csv"
    file.write_text("m,n,k\n4,64,128\n")
    listing = ["tune", "--workload", file, "--dry-run"]
    plain, result = here(*listing), here(*listing, *option)
    assert (result.stdout, plain.stderr) == (plain.stdout, "")
    assert f"{option[0]} does not apply to {file}" in result.stderr


def test_bench_says_why_it_found_nothing_in_a_database_that_exists(db, monkeypatch):
    winners.force(db, PACKED, "upcast")
    monkeypatch.setenv("MLX_AUTOTUNE_DISABLE", "1")
    assert "MLX_AUTOTUNE_DISABLE" in here("bench", status=2).stderr
    monkeypatch.delenv("MLX_AUTOTUNE_DISABLE")
    db.write_text("These are notes, and no database.")
    [line] = here("bench", status=2).stderr.splitlines()
    assert "corrupt" in line


@pytest.mark.parametrize(("name", "file"), [("export", "out.json"), ("report", "out.html")])
def test_writing_from_a_missing_database_says_so(db, tmp_path, name, file):
    assert f"no database at {db}" in here(name, tmp_path / file).stderr
    winners.force(db, PACKED)
    assert "no database" not in here(name, tmp_path / file).stderr
