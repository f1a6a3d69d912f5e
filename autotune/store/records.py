"""Former names of what is now in codec.py and ops.registry."""

from autotune.ops.problem import Problem, Record
from autotune.ops.registry import from_record as problem_from_dict
from autotune.store.codec import device_to_record as device_to_dict
from autotune.store.codec import entry_to_record as winner_to_dict

__all__ = ["Record", "device_to_dict", "problem_from_dict", "problem_to_dict", "winner_to_dict"]


def problem_to_dict(problem: Problem) -> Record:
    return problem.to_record()
