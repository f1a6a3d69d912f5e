"""The replayed step of `selfcheck` passes only if it was replayed, ran candidates and was right."""

import pytest

from autotune import backends
from autotune.errors import Fallback
from autotune.lm import runner
from autotune.measure.harness import Harness
from autotune.measure.session import Session
from autotune.ops.accuracy import WrongResult
from autotune.search import selfcheck


def compare():
    return selfcheck._compare(None, backends.current())


def test_it_passes_here():
    assert compare() < 0.05


def test_a_wrong_replay_fails_it_even_if_replay_does_not_notice(monkeypatch):
    replay = runner.Replayer.step

    def doubled(*arguments):
        return 2 * replay(*arguments)

    monkeypatch.setattr(runner.Replayer, "step", doubled)
    with pytest.raises(WrongResult):
        compare()


def test_a_step_that_is_not_replayed_fails_it(monkeypatch):
    def refuse(*arguments):
        raise Fallback("this MLX differs")

    monkeypatch.setattr(runner.Replayer, "step", refuse)
    with pytest.raises(RuntimeError, match="not replayed: this MLX differs"):
        compare()


def test_a_step_with_no_candidate_in_it_fails_it(monkeypatch):
    monkeypatch.setattr(selfcheck, "first_config", lambda *arguments: None)
    with pytest.raises(RuntimeError, match="no candidate"):
        compare()


def test_it_is_skipped_without_mlx_lm(monkeypatch):
    monkeypatch.setattr(selfcheck, "find_spec", lambda name: None)
    with Session(Harness(backends.current(), ())) as session:
        found = selfcheck.replayed_step(session)
    assert (found.result, found.failed) == ("skipped", False)
    assert "mlx-lm" in found.detail
