"""Every family against float64, in the simulator or on a Mac's GPU."""

import random
from dataclasses import replace
from itertools import cycle, product

import mlx.core as mx
import numpy as np
import pytest

from autotune.backends.launch import collecting
from autotune.errors import AutotuneError
from autotune.families import legality
from autotune.families.metal import gemv, tiled_gemm
from autotune.ops.formats import ITEM_BYTES, Quantization
from autotune.ops.matmul import reference, verification
from autotune.ops.matmul.operands import Operands, Weight, random_operands
from autotune.ops.matmul.problem import LAYOUTS, Epilogue, Matmul
from tests.accuracy import assert_matches_float64, offset_view
from tests.metal.device import described
from tests.metal.sampling import (
    FAMILIES,
    QUANTIZED,
    STANDARD,
    check,
    check_drawn,
    draw_point,
    draw_problem,
    rows_for,
    typical,
)
from tests.quantized_cases import FORMATS

pytestmark = [pytest.mark.metal, pytest.mark.filterwarnings("error")]

EPILOGUES = {
    "bias": {"epilogue": Epilogue(bias=True)},
    "residual": {"epilogue": Epilogue(residual=True), "batch": 2},
    "relu": {"epilogue": Epilogue(True, "relu")},
    "gelu": {"epilogue": Epilogue(True, "gelu", True), "dtype": "float32"},
    "silu": {"epilogue": Epilogue(False, "silu", True), "dtype": "float32"},
    "two weights": {"group": (32, 5)},
    "four weights": {"group": (19, 2, 15, 1), "epilogue": Epilogue(True, "relu")},
    "swiglu": {"n": 42, "group": (21, 21), "epilogue": Epilogue(True, "swiglu")},
    "gelu_tanh": {"epilogue": Epilogue(True, "gelu_tanh")},
    "geglu": {"n": 42, "group": (21, 21), "epilogue": Epilogue(False, "geglu")},
    "geglu_tanh": {"n": 42, "group": (21, 21), "epilogue": Epilogue(True, "geglu_tanh")},
}


def pairs(names, options, quick):
    """Each option with `quick` of the families, in rotation, and as a slow test with the rest."""
    turn = cycle(names)
    for option in options:
        chosen = [next(turn) for _ in range(quick)]
        rest = [name for name in names if name not in chosen]
        yield pytest.param(chosen, option, id=f"{option}-{'-'.join(chosen)}")
        yield pytest.param(rest, option, id=f"{option}-rest", marks=pytest.mark.slow)


def roomy_problems(name):
    """Problems on which the family's largest values are legal, in its every layout and dtype."""
    if name.endswith("gemv"):
        base = typical(name, n=75, k=2112 if name.startswith("quantized") else 1096)
    elif name.endswith("_nn"):
        sizes = zip((5, 10, 12, 14, 16), cycle(ITEM_BYTES))
        return [typical(name, m=m, k=140, dtype=dtype) for m, dtype in sizes]
    elif "skinny" in name:
        base = typical(name, m=11, n=70, k=576 if name.startswith("quantized") else 552)
    elif name == "split_k":
        base = typical(name, m=35, n=40, k=1020)
    elif name == "gemm_direct":
        base = typical(name, m=72, n=40, k=264)
    elif name.startswith("nax"):
        base = typical(name, m=72, n=72, k=256 + 136 * ("direct" in name))
    else:
        base = typical(name, m=72, n=72, k=256 if name.startswith("quantized") else 88)
    dtypes = ["float32"] if base.extended else list(ITEM_BYTES)
    layouts = [base.layout] if base.quantization else LAYOUTS
    cases = [
        replace(base, dtype=dtype, layout=layout) for dtype, layout in product(dtypes, layouts)
    ]
    if name == "nax_gemm_direct":
        cases.append(replace(base, k=576, quantization=FORMATS[7]))
    return [
        case for case in cases if not FAMILIES[name].why_unsupported(case.compiled, described())
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_value_of_every_parameter_in_every_dtype_and_layout(name, backend):
    rng, problems = random.Random(name), roomy_problems(name)
    wanted = {(key, value) for key, values in FAMILIES[name].space.items() for value in values}

    def traits(problem):
        return {("dtype", problem.dtype), ("layout", problem.layout)}

    wanted.update(*map(traits, problems))
    for _ in range(200):
        problem = max(rng.sample(problems, len(problems)), key=lambda p: len(traits(p) & wanted))
        params = draw_point(name, problem, rng, wanted)
        if met := wanted & {*params.items(), *traits(problem)}:
            check(name, problem, params, backend)
            wanted -= met
        if not wanted:
            break
    assert not wanted


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 60), marks=pytest.mark.slow)], ids=["one", "many"]
)
def test_a_seeded_sample_of_problems_and_points(name, seeds, backend):
    for seed in seeds:
        check_drawn(name, draw_problem(name, random.Random(f"{name} {seed}")), backend)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_seed(name, backend):
    family = FAMILIES[name]
    for problem in roomy_problems(name)[:2]:
        for params in family.first_guesses(problem.compiled, backend):
            if not legality.why_illegal(family, problem, params, backend):
                check(name, problem, params, backend)


@pytest.mark.parametrize("name", ["quantized_skinny", "quantized_skinny_factored"])
def test_scaling_sums_is_a_choice_for_a_lane_of_four_rows(name, backend):
    problem, params = typical(name, m=4, norm=1e-5), gemv.point(2, 8, 16, 1, 2, 2, 1)
    with collecting() as launches:
        check(name, problem, params, backend)
    assert ("FACTORED = true" in launches[0][0].kernel.header) == name.endswith("factored")


@pytest.mark.parametrize(("names", "packing"), [*pairs(QUANTIZED, FORMATS, quick=1)])
def test_every_format_with_negative_scales_and_extreme_codes(names, packing, backend):
    for name in names:
        dtype = ("float16", "bfloat16")[(FORMATS.index(packing) + QUANTIZED.index(name)) % 2]
        n, k = 18, 9 * packing.group_size
        layout, n, k = ("nn", k // 3 * 2, 37) if name.endswith("_nn") else ("nt", n, k)
        problem = Matmul(rows_for(name), n, k, dtype, layout, packing)
        check_drawn(name, problem, backend)


@pytest.mark.parametrize(("names", "kind"), [*pairs(STANDARD, EPILOGUES, quick=3)])
def test_every_epilogue_and_group(names, kind, backend):
    for name in names:
        changes = EPILOGUES[kind]
        if name.startswith("nax"):
            changes = {**changes, "dtype": "float16"}
        # Only layout nt has groups, and MLX's templates have no gate.
        if not (
            (name.endswith("_nn") and "group" in changes) or (name == "mlx_steel" and "glu" in kind)
        ):
            check_drawn(name, typical(name, **changes), backend)


@pytest.mark.parametrize(
    ("names", "packing"),
    [*pairs(["quantized_gemm", *(n for n in FAMILIES if n == "nax_gemm")], FORMATS[2::3], quick=1)],
)
def test_a_gemm_with_weights_packed_along_n(names, packing, backend):
    for name in names:
        n = max(96, 3 * packing.group_size)
        check_drawn(name, Matmul(35, n, 75, "float16", "nn", packing, batch=2), backend)


@pytest.mark.parametrize(
    "name",
    [name for name in STANDARD if "norm" in FAMILIES[name].features and not name.endswith("_nn")],
)
def test_a_norm_before_the_product(name, backend):
    """An epsilon so large that it shows. Each way of sharing K adds the squares up differently."""
    gated = {"n": 42, "group": (21, 21), "epilogue": Epilogue(True, "geglu_tanh")}
    k = 1088 if name.startswith("quantized") else 523
    for split, changes in ((1, {"epilogue": Epilogue(residual=True)}), (2, gated)):
        problem = typical(name, k=k, dtype="float32", norm=0.25, **changes)
        params = draw_point(name, problem, random.Random(name), {("split", split)})
        assert params["split"] == split
        check(name, problem, params, backend)


@pytest.mark.parametrize("name", STANDARD)
def test_float16_near_its_range(name, backend):
    """Sums that pass 65,504 before the bias, weights near it, and rows whose squares overflow."""
    problem = typical(name, dtype="float16", epilogue=Epilogue(bias=True))
    problems = [problem]
    if name in QUANTIZED and not problem.quantization:
        problems.append(replace(problem, k=320, quantization=FORMATS[7]))
    if "norm" in FAMILIES[name].features and problem.layout == "nt":
        problems.append(replace(problem, norm=1e-5))
    for each in problems:
        plan = FAMILIES[name].plan(each.compiled, draw_point(name, each, random.Random(0)), backend)
        cases = list(verification.near_the_range(each, random_operands(each, 0)))
        assert cases
        for _, operands in cases:
            assert_matches_float64(each, operands, plan(operands))


@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("name", ["gemv", "skinny"])
def test_every_length_of_the_tail_of_k(name, layout, backend):
    """K ends at the first element of a lane's run, just before its last, and a whole run or step
    past the unrolled loop. Products of small whole numbers are exact, so none can go missing."""
    params = gemv.point(2, 8, 4, 2, 2, 2) | ({"passes": 1} if name == "skinny" else {})
    for tail in (0, 1, 3, 4, 5, 63, 64, 65, 127):
        problem = Matmul(rows_for(name), 16, 128 + tail, "float32", layout)
        assert legality.why_illegal(FAMILIES[name], problem, params, backend) is None
        x, (weight,), *_ = random_operands(problem, tail)
        x, w = (mx.ceil(mx.abs(a) * scale) for a, scale in ((x, 2), (weight.values, 30)))
        plan, (wanted,) = (
            FAMILIES[name].plan(problem, params, backend),
            reference.outputs(problem, Operands(x, (Weight(w),))),
        )
        for view in (x, offset_view(x)):
            np.testing.assert_array_equal(plan(Operands(view, (Weight(w),)))[0], wanted)


@pytest.mark.parametrize("name", FAMILIES)
def test_inputs_under_eight_elements(name, backend):
    m = 17 if name in ("gemm_direct", "nax_gemm") else 1 if name.endswith("gemv") else 2
    m += name.endswith("factored")
    k = 64 if name.startswith("quantized") else 17 if name == "split_k" else 3
    epilogue = Epilogue() if name == "extended" else Epilogue(bias=True, residual=True)
    n, k = (64, 3) if name.endswith("_nn") else (1, k)
    problem = typical(name, m=m, n=n, k=k, epilogue=epilogue)
    assert min(array.size for array in random_operands(problem, 0).arrays) < 8
    check_drawn(name, problem, backend)


@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_a_matrix_times_a_column(layout, backend):
    check_drawn("gemv", Matmul(45, 1, 264, layout=layout, epilogue=Epilogue(True)), backend)


@pytest.mark.parametrize("name", ["skinny", "split_k"])
def test_leading_dimensions_fold_into_m(name, backend):
    problem = typical(name, m=6)
    operands = random_operands(problem, 0)
    operands = operands._replace(x=operands.x.reshape(2, 3, -1))
    plan = FAMILIES[name].plan(problem, draw_point(name, problem, random.Random(0)), backend)
    assert_matches_float64(problem, operands, plan(operands))


@pytest.mark.parametrize("name", ["skinny", "quantized_skinny_mma", "gemm"])
def test_any_one_misaligned_or_strided_input_gives_the_same_bits(name, backend):
    problem = typical(name, n=64, k=256, dtype="float16")
    plan = FAMILIES[name].plan(
        problem.compiled, draw_point(name, problem, random.Random(0)), backend
    )
    x, (weight,), *_ = operands = random_operands(problem, 0)
    (expected,) = plan(operands)
    for changed in (
        operands._replace(x=offset_view(x, 4)),
        operands._replace(x=mx.contiguous(x.T).T),
        operands._replace(weights=(weight._replace(values=offset_view(weight.values, 2)),)),
    ):
        assert mx.array_equal(plan(changed)[0], expected)


@pytest.mark.parametrize("name", ["skinny", "skinny_mma", "gemm"])
def test_an_infinity_stays_in_its_own_row_and_column(name, backend):
    problem = typical(name, epilogue=Epilogue(activation="relu"))
    x, (weight,), *_ = random_operands(problem, 0)
    x[-1, -1], weight.values[-1, -1] = np.nan, np.inf
    plan = FAMILIES[name].plan(
        problem.compiled, draw_point(name, problem, random.Random(0)), backend
    )
    y = reference.to_float64(plan(Operands(x, (weight,)))[0])
    assert np.isfinite(y[:-1, :-1]).all()
    assert np.isnan(y[-1]).all()


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_an_activation_over_its_whole_range(activation, backend):
    inputs = mx.concatenate([mx.linspace(-9, 9, 500), mx.array([-3e38, -200.0, 0.0, 200.0, 3e38])])
    problem = Matmul(1, inputs.size, 1, "float32", epilogue=Epilogue(activation=activation))
    operands = Operands(mx.ones((1, 1)), (Weight(inputs[:, None]),))
    plan = FAMILIES["gemv"].plan(problem, draw_point("gemv", problem, random.Random(0)), backend)
    found = reference.to_float64(plan(operands)[0])
    np.testing.assert_allclose(found, reference.outputs(problem, operands)[0], 2e-6, 1e-6)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_every_scale_of_a_floating_format_decodes_exactly(mode, backend):
    packing = Quantization.of(None, None, mode)
    # The codes left out are NaN, or overflow float32, or are denormals that Apple GPUs flush.
    stored = [s for s in range(256) if s & 127 != 127] if mode == "nvfp4" else range(12, 244)
    scales = mx.array(list(stored), mx.uint8)[:, None]
    problem = Matmul(1, scales.size, packing.group_size, "float32", quantization=packing)
    words = mx.full((scales.size, problem.k * packing.bits // 32), 0x01010101, mx.uint32)
    operands = Operands(mx.ones((1, problem.k)), (Weight(words, scales),))
    params = draw_point("quantized_gemv", problem, random.Random(0))
    (y,) = FAMILIES["quantized_gemv"].plan(problem, params, backend)(operands)
    np.testing.assert_array_equal(reference.to_float64(y), reference.outputs(problem, operands)[0])


@pytest.mark.parametrize("bk", FAMILIES["extended"].space["bk"])
@pytest.mark.parametrize("signs", ["mixed", "positive"])
def test_extended_precision_at_depth_4096(bk, signs, backend):
    problem = Matmul(8, 8, 4096, "float32", precision="extended")
    x, (weight,), _, x_low, _ = random_operands(problem, 0)
    if signs == "positive":
        x, weight = mx.abs(x), weight._replace(values=mx.abs(weight.values))
    operands = Operands(x, (weight,), x_low=x_low)
    params = {"bm": 8, "bn": 8, "bk": bk, "tm": 1, "tn": 2}
    high, low = FAMILIES["extended"].plan(problem, params, backend)(operands)
    assert_matches_float64(problem, operands, [high, low])
    assert mx.array_equal(high + low, high)


def test_one_kernel_serves_a_whole_range_of_m_and_no_other(backend):
    problem, kernels = typical("gemm", layout="tn"), set()
    # Whole tiles of a transposed x, whose pitch is M and so is seldom aligned.
    params = tiled_gemm.point((8, 32, 16, 1, 2), pad=0, swizzle=0, widen=0, prefetch=1)
    for m in (17, 24, 31, 32):
        case = replace(problem, m=m)
        plan = FAMILIES["gemm"].plan(case.compiled, params, backend)
        with collecting() as launches:
            outputs = plan(operands := random_operands(case, m))
        assert_matches_float64(case, operands, outputs)
        kernels |= {launch.kernel for launch, _ in launches}
    assert len(kernels) == 1
    with pytest.raises(AutotuneError, match="M of 17 to 32 was given M=33"):
        plan(random_operands(replace(problem, m=33), 0))
