"""Whatever is wrong with the database, the call is MLX's and the file is left alone."""

import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import backends, explain, reload, stats, tuned_matmul
from autotune.dispatch import dispatcher, table
from autotune.ops.matmul.problem import Matmul
from autotune.results import Config, State
from autotune.store.database import open_store
from tests import winners
from tests.dispatch.forcing import counting, force_any, normal
from tests.models.commands import cli

PROBLEM = Matmul(4, 24, 128, "float16")


def falls_back(db, reason, warns):
    x, w = normal(4, 128), normal(24, 128)
    before = db.read_bytes() if db.is_file() else None
    with warnings.catch_warnings(record=True) as caught, counting(tuned=0, fallback=3):
        warnings.simplefilter("always")
        reload()
        for rows in (4, 4, 3):
            assert mx.array_equal(tuned_matmul(x[:rows], w.T), x[:rows] @ w.T)
    assert len(caught) == warns
    assert explain(x, w.T).kernel == "stock"
    assert reason in explain(x, w.T).reason
    assert (db.read_bytes() if db.is_file() else None) == before


def put(db, **changes):
    with open_store(db) as store:
        store.put_entry(replace(winners.made_up(PROBLEM, "upcast"), **changes))


def test_a_missing_database_is_silent(db):
    falls_back(db, "no database", warns=0)
    assert stats()["untuned"]["4x24x128 float16 nt"] >= 2


def test_a_corrupt_database_warns_once(db):
    db.write_bytes(b"not a database" * 100)
    falls_back(db, "no winner could be read", warns=1)


def test_a_folder_for_a_database_warns_once(db):
    db.mkdir()
    falls_back(db, "no winner could be read", warns=1)


def test_a_newer_database_warns_once(db):
    put(db)
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("update alembic_version set version_num = '9999'")
    falls_back(db, "newer", warns=1)


@pytest.mark.parametrize("field", ["mlx", "os", "driver", "tf32", "nax", "blas"])
def test_a_change_of_software_makes_a_winner_stale(db, field):
    put(db, environment=replace(backends.current().environment, **{field: "other"}))
    falls_back(db, f"{field} changed from other", warns=1)


def test_a_change_of_source_makes_a_winner_stale(db):
    put(db, source="0" * 16)
    falls_back(db, "source of upcast changed", warns=1)


def test_a_config_outside_its_space_never_runs(db):
    put(db, config=Config.of("upcast", {"extra": 1}))
    falls_back(db, "parameters of upcast", warns=1)


def test_a_config_that_is_illegal_for_the_shape_never_runs(db):
    winners.force(db, PROBLEM, "split_k", parts=16)
    falls_back(db, "not legal", warns=0)


def test_unconfirmed_winners_and_other_devices_do_not_dispatch(db):
    put(db, device=replace(backends.current().device, cores=9999))
    falls_back(db, "not been tuned", warns=0)
    put(db, state=State.UNCONFIRMED)
    falls_back(db, "came from elsewhere", warns=0)


def test_stock_is_best_is_explained(db):
    winners.force(db, PROBLEM)
    falls_back(db, "no candidate beat stock", warns=0)


def test_a_winner_that_saves_less_than_dispatch_costs_serves_only_compiled_steps(db):
    put(db, stock_us=20.0, tuned_us=18.0)
    falls_back(db, "would cost the host more than it saves", warns=0)
    assert dispatcher.plan(PROBLEM) is not None


@pytest.mark.parametrize(
    ("stock_us", "tuned_us", "pays"), [(14.2, 6.4, False), (18.8, 6.5, True), (43.6, 42.1, False)]
)
def test_on_cuda_no_call_is_quicker_than_the_host_can_issue_it(stock_us, tuned_us, pays):
    winner = replace(winners.made_up(PROBLEM), stock_us=stock_us, tuned_us=tuned_us)
    assert table.pays_for_dispatch(winner, "cuda") == pays


def test_dispatch_can_be_disabled(db, monkeypatch):
    put(db)
    monkeypatch.setenv("MLX_AUTOTUNE_DISABLE", "1")
    falls_back(db, "MLX_AUTOTUNE_DISABLE", warns=0)


def test_dispatch_loads_neither_optuna_nor_sqlalchemy(db):
    force_any(db, PROBLEM)
    program = """
import sys, autotune, mlx.core as mx
y = autotune.tuned_matmul(mx.ones((4, 128), mx.float16), mx.ones((24, 128), mx.float16).T)
print(y[0, 0].item(), autotune.stats()["tuned"], {"optuna", "sqlalchemy"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("128.0 1 set()\n", "")


def test_without_mlx_the_error_says_what_to_install():
    program = "import sys; sys.modules['mlx'] = None; import autotune"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "cpu, cuda12 and cuda13" in result.stderr.splitlines()[-1]


def test_no_padding_is_given_for_a_tile_that_is_not_known():
    told = cli("explain", "24x6656x6656", "--bits", 4, "--chip", "M5").stdout
    assert "not established" in told and "% padding" not in told
