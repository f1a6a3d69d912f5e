"""A recording is tuned in order of the time that its problems took."""

from autotune import backends
from autotune.ops.matmul.problem import Matmul
from autotune.search.effort import Effort
from autotune.search.schedule import Schedule
from autotune.store.database import open_store
from autotune.store.documents import write_recording
from tests.models.commands import data

# As in Whisper: an encoder, and a decoder whose attention is a new product at each length.
ENCODER = {Matmul(1500, 1536, 384): 8, Matmul(1500, 384, 384): 15}
ONE_OFFS = {Matmul(1, keys, 64, batch=6): 4 for keys in range(4, 124)}


def test_the_heavy_problems_come_first_and_get_far_larger_shares_of_the_budget():
    with open_store() as store:
        effort = Effort(100, by_time=True)
        waiting = Schedule(store, backends.current(), ONE_OFFS | ENCODER, effort).waiting
    assert [*waiting] == [*ENCODER, *reversed(ONE_OFFS)]
    assert min(map(waiting.get, ENCODER)) > 10 * max(map(waiting.get, ONE_OFFS))


def test_tune_orders_a_recording_that_way_unless_it_is_given_other_problems(tmp_path):
    write_recording(file := tmp_path / "calls.json", ONE_OFFS | ENCODER)
    listed = data("tune", "--workload", file, "--dry-run")
    assert [(row["m"], row["n"]) for row in listed[:3]] == [(1500, 1536), (1500, 384), (1, 123)]
    assert data("tune", "1x8x8", "--workload", file, "--dry-run")[0]["m"] == 1
