"""What `tune` prints, and its status, for each way in which a search can end."""

import json

import pytest

from autotune.cli import outcomes
from autotune.errors import AutotuneError
from autotune.ops.matmul.problem import Matmul
from autotune.search.outcome import Outcome, Reason
from tests import winners

PROBLEM = Matmul(4, 64, 64)
TUNED = Outcome(PROBLEM, Reason.TUNED, entry=winners.made_up(PROBLEM, "upcast"))


def test_unreached_problems_get_one_line(capsys):
    unreached = [Outcome(PROBLEM.at(m), Reason.UNREACHED) for m in range(5, 15)]
    assert outcomes.report([TUNED, *unreached], as_json=False) == 0
    printed = capsys.readouterr()
    assert printed.out.count("x64x64") == 1
    assert printed.err == "The budget ran out before 10 problems; the same command carries on.\n"
    outcomes.report([TUNED, *unreached], as_json=True)
    assert len(json.loads(capsys.readouterr().out)) == 11


def test_the_status_is_1_when_no_kernel_ran(capsys):
    assert outcomes.report([TUNED, Outcome(PROBLEM, Reason.KERNELS_FAILED, "why")], False) == 1
    assert "no kernel ran" in capsys.readouterr().out


def test_what_was_finished_is_printed_before_an_error(capsys):
    def search():
        yield TUNED
        raise AutotuneError("the database is gone")

    with pytest.raises(AutotuneError, match="is gone"):
        outcomes.report(search(), as_json=True)
    assert [record["kernel"] for record in json.loads(capsys.readouterr().out)] == ["upcast"]
