"""A small model's plan and problems, for the tests of `tune --model`."""

from autotune.bench.loading import ModelSpec
from autotune.bench.plan import ModelPlan
from autotune.ops.matmul.problem import Matmul
from autotune.results import Strategy
from tests import winners
from tests.models.forcing import folder

HEAD, UP = Matmul(1, 320, 128, "float32"), Matmul(1, 192, 128, "float32")
REPLAY_WINS = {Strategy.STOCK: [0.01] * 6, Strategy.TUNED: [0.02] * 6, Strategy.REPLAY: [0.004] * 6}


def won(problem):
    return winners.made_up(problem, "split_k", parts=2)


def planned(tmp_path, ms=None, context=None, kv_bits=None, **changes):
    return ModelPlan.of(ModelSpec(folder(tmp_path, **changes)), ms, context, kv_bits)
