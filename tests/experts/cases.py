"""Expert products that reach every path of a family, and the check that all back ends share."""

import random

import numpy as np
import pytest

from autotune.families import legality
from autotune.ops import accuracy
from autotune.ops.experts import verification
from autotune.ops.experts.operands import of_shared, output_shapes, random_operands, unflatten
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.formats import Quantization
from autotune.ops.matmul import reference
from tests.cuda import cards

Q4, MXFP4 = Quantization(4, 64), Quantization.of(None, None, "mxfp4")
EDGES = [
    ExpertProduct(1, 1, 1, 1, "float16", sorted=True),
    ExpertProduct(6, 35, 320, 9, quantization=Q4),
    ExpertProduct(37, 19, 131, 3, "float16", bias=True, sorted=True),
    ExpertProduct(12, 21, 288, 4, quantization=MXFP4, bias=True, activation=CLAMPED, sorted=True),
    ExpertProduct(75, 35, 192, 2, quantization=Q4, activation="swiglu", sorted=True),
    ExpertProduct(45, 320, 192, 3, quantization=Q4, sorted=True, layout="nn"),
    ExpertProduct(33, 96, 160, 2, "float16", MXFP4, sorted=True, layout="nn"),
    ExpertProduct(3, 19, 67, 4, "float32"),
    ExpertProduct(2, 9, 72, 4, activation="geglu_tanh"),
    ExpertProduct(3, 37, 320, 5, quantization=Q4, combine=4, residual=True, bias=True),
    ExpertProduct(1, 7, 67, 2, "float16", combine=1),
    ExpertProduct(9, 19, 128, 3, quantization=Q4, activation="relu2", sorted=True),
    ExpertProduct(11, 19, 192, 40, quantization=Q4, activation="swiglu", shared=1, fanout=3),
    ExpertProduct(3, 37, 128, 4, quantization=Q4, activation="relu2", shared=2, fanout=2),
    ExpertProduct(2, 9, 67, 2, "float16", activation="geglu_tanh", shared=3, fanout=1),
    ExpertProduct(5, 37, 192, 5, quantization=Q4, combine=3, shared=1, shared_gate=True),
    ExpertProduct(3, 19, 320, 4, quantization=Q4, combine=2, residual=True, shared=2),
]


def one_point_each(family, problems, backend, seed=0):
    """A seeded legal point for each of the problems that the family covers."""
    rng = random.Random(seed)
    found = ((p, list(legality.legal_points(family, p, backend))) for p in problems)
    return [(problem, rng.choice(legal)) for problem, legal in found if legal]


def every_value(family, problems, backend):
    """Few cases that hold every value of every parameter."""
    cases = [(p, point) for p in problems for point in legality.legal_points(family, p, backend)]
    random.Random(1).shuffle(cases)
    missing = {(key, value) for key, values in family.space.items() for value in values}
    while missing:
        problem, point = max(cases, key=lambda case: len(missing & case[1].items()))
        assert missing & point.items(), f"{family.name} never allows {missing}"
        missing -= point.items()
        yield problem, point


def exhaustive(names, emulated):
    """Each CUDA family on a GPU. The emulator is slow, and sees most of their loops elsewhere."""
    return [
        pytest.param(*where.values, name, marks=where.marks)
        for where in cards.WHERE
        for name in (names if where.values == ("gpu",) else emulated)
    ]


def assert_matches_float64(problem, operands, outputs):
    """Every element, with no help from stock."""
    accuracy.check_shapes(outputs, output_shapes(problem, operands), operands.x.dtype)
    rows, columns = np.arange(problem.output_rows), np.arange(problem.n)
    wanted = verification.reference(problem, operands, rows, columns)
    found = accuracy.to_float64(outputs[0]).reshape(wanted.shape)
    accuracy.check_values(found, wanted, accuracy.LIMITS[problem.dtype])
    if problem.fanout:
        [wanted] = reference.outputs(problem.shared_product, of_shared(problem, operands))
        found = accuracy.to_float64(outputs[1])
        accuracy.check_values(found, wanted, accuracy.LIMITS[problem.dtype])


def check(family, backend, chosen, hard=False):
    chosen = list(chosen)
    assert chosen
    for problem, params in chosen:
        plan = family.plan(problem.compiled, params, backend)
        operands = random_operands(problem, 7)
        cases = {"a random routing": operands}
        if hard:
            cases["misaligned views"] = unflatten(problem, accuracy.misaligned(operands.arrays))
            cases.update(verification.hard_cases(problem, operands))
        for name, case in cases.items():
            print(problem, params, name)
            assert_matches_float64(problem, case, plan(case))
