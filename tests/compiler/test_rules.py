"""What the rules find, and that a fused step equals the step."""

import io

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.core import matmul

from autotune.ops.formats import Quantization
from tests.compiler import steps
from tests.compiler.steps import fused, of_model, summary
from tests.cuda import cards
from tests.metal.conftest import backend  # noqa: F401
from tests.models.forcing import tiny

pytest.importorskip("mlx_lm")

Q4 = Quantization(4, 64)
LLAMA = {"norm 3w": 2, "rope": 2, "1w residual": 4, "norm 2w swiglu": 2, "norm 1w": 1}
# Stock's own float32 products round to TF32 on a GPU, by one rule or another.
ROUNDING = 1e-5 if mx.default_device() == mx.cpu else 5e-3


@pytest.fixture(autouse=True)
def families(monkeypatch):
    steps.add_stock_like_families(monkeypatch)


@pytest.fixture
def parts():
    mx.random.seed(0)
    layers = [*(nn.Linear(64, 64, bias=False) for _ in range(4)), nn.RMSNorm(64)]
    layers[-1].weight = mx.random.uniform(0.5, 2, (64,))
    mx.eval([layer.parameters() for layer in layers])
    return layers


def found(db, function):
    inputs = [mx.random.normal((1, 2, 64), key=mx.random.key(1))]
    return summary(fused(db, lambda x: [function(x)], inputs, tolerance=ROUNDING))


@pytest.mark.parametrize("packing", [None, Q4], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_llama_block_is_five_launches_beside_attention(db, tmp_path, packing, batch):
    step, inputs = of_model(tiny(tmp_path, packing), batch)
    assert summary(fused(db, step, inputs, tolerance=ROUNDING)) == LLAMA


def test_what_was_replaced_is_never_run(db, tmp_path):
    step, inputs = of_model(tiny(tmp_path, Q4))
    fused(db, step, inputs, tolerance=ROUNDING)

    def products(outputs):
        mx.export_to_dot(graph := io.StringIO(), *outputs)
        return graph.getvalue().count("QuantizedMatmul")

    assert products(steps.run(step, inputs)[0]) == products(step(*inputs)) == 15


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"model_type": "qwen2"}, {"norm 3w bias": 2, "rope": 2}),
        ({"model_type": "qwen3"}, {"norm 3w": 2, "norm rope": 2}),
        ({"rope_traditional": True, "rope_scaling": {"type": "linear", "factor": 4.0}}, LLAMA),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, LLAMA),
        (
            {"model_type": "gemma3_text", "sliding_window_pattern": 2},
            {"norm 3w": 2, "norm rope": 2, "norm 2w geglu_tanh": 2, "1w": 4, "post-norm": 4},
        ),
    ],
    ids=["bias", "head norms", "scaled", "freqs", "geglu"],
)
def test_no_architecture_is_named(db, tmp_path, changes, wanted):
    step, inputs = of_model(tiny(tmp_path, Q4, **changes))
    assert wanted.items() <= summary(fused(db, step, inputs, tolerance=10 * ROUNDING)).items()


def test_a_residual_is_whatever_is_added(db, parts):
    a, b, _, _, norm = parts

    def block(x):
        h = x + a(x)
        return x + b(norm(h))

    assert found(db, block) == {"1w residual": 1, "norm 1w residual": 1}


def test_a_product_that_is_read_twice_keeps_its_own_output(db, parts):
    a = parts[0]
    assert found(db, lambda x: (x + (y := a(x))) * y) == {"1w": 1}


def test_a_norm_that_something_else_reads_is_not_folded(db, parts):
    a, *_, norm = parts
    assert found(db, lambda x: a(y := norm(x)) * y) == {"1w": 1}


def test_an_update_in_place_changes_no_earlier_operand(db, parts):
    a, b, *_ = parts

    def block(x):
        h = x * 1.5
        y = a(h)
        h *= 3
        return b(h) * (y + x)

    assert found(db, block) == {"1w residual": 1, "1w": 1}


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("silu", nn.silu),
        ("gelu", nn.gelu),
        ("gelu_tanh", nn.gelu_approx),
        ("relu", nn.relu),
        ("relu2", nn.relu2),
    ],
)
def test_an_activation_and_a_residual(db, parts, name, activation):
    assert found(db, lambda x: activation(parts[0](x)) + x) == {f"1w {name} residual": 1}


def test_gates_are_told_by_their_formula(db, parts):
    a, b, *_ = parts
    assert found(db, lambda x: b(x) * nn.gelu(a(x))) == {"2w geglu": 1}
    assert found(db, lambda x: mx.sigmoid(y := a(x)) * y * b(x)) == {"2w swiglu": 1}
    assert found(db, lambda x: mx.sigmoid(1.702 * (y := a(x))) * y * b(x)) == {"2w": 1}
    assert found(db, lambda x: nn.silu(a(x)) * b(x + 1)) == {"1w silu": 1, "1w": 1}


def test_five_products_of_one_input_are_two_launches(db, parts):
    *layers, norm = parts
    layers.append(nn.Linear(64, 64, bias=False))
    mx.eval(layers[-1].weight)

    def block(x):
        y = norm(x)
        return mx.stack([layer(y) for layer in layers])

    assert found(db, block) == {"norm 4w": 1, "norm 1w": 1}


def test_one_bias_does_not_keep_a_product_from_the_others(db, parts):
    *layers, norm = parts

    def block(x):
        first, *others = (layer(y) for y in [norm(x)] for layer in layers)
        return mx.stack([first + norm.weight, *others])

    assert found(db, block) == {"norm 4w": 1}


def test_an_addend_that_broadcasts_or_widens_is_no_residual(db, parts):
    a = parts[0]
    assert found(db, lambda x: a(x) + x[:, :1]) == {"1w": 1}
    a.set_dtype(mx.float16)
    assert found(db, lambda x: a(x.astype(mx.float16)) + x) == {"1w": 1}


def test_a_weight_is_multiplied_as_it_is_stored(db, parts):
    a = parts[0]
    a.weight = a.weight.T
    mx.eval(a.weight)
    [problem] = fused(db, lambda x: [a(x)], [mx.ones((2, 64))], tolerance=ROUNDING)
    assert problem.layout == "nn"


def test_with_no_fused_winner_the_parts_run_tuned(db, tmp_path):
    step, inputs = of_model(tiny(tmp_path, Q4))
    steps.force(db, [p for p in steps.run(step, inputs)[2] if p.op == "quantized_matmul"])
    [logits], tuned, missed = steps.run(step, inputs)
    assert (summary(tuned), summary(missed)) == ({"1w": 15}, LLAMA)
    assert mx.allclose(logits, step(*inputs)[0], atol=10 * ROUNDING)


SPELLINGS = {
    "operator": lambda x, w, r: nn.silu(x @ w.T) + r,
    "einsum": lambda x, w, r: nn.silu(mx.einsum("btk,nk->btn", x, w)) + r,
    "bound early": lambda x, w, r: nn.silu(matmul(x, w.swapaxes(0, 1))) + r,
    "tensordot": lambda x, w, r: nn.silu(mx.tensordot(x, w, [[2], [1]])) + r,
    "flattened": lambda x, w, r: r + nn.silu((x.reshape(2, 64) @ w.T).reshape(1, 2, 32)),
    "in place": lambda x, w, r: nn.silu(x @ w.T).__iadd__(r),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_product_is_found_however_it_is_spelled(db, name):
    inputs = [mx.random.normal(shape) for shape in ((1, 2, 64), (32, 64), (1, 2, 32))]
    tuned = fused(db, lambda *arrays: [SPELLINGS[name](*arrays)], inputs, tolerance=ROUNDING)
    assert summary(tuned) == {"1w silu residual": 1}
    assert [problem.layout for problem in tuned] == ["nt"]


@pytest.mark.parametrize("quantized", [False, True])
def test_mixed_dtypes_pose_the_problem_that_mlx_promotes_them_to(db, quantized):
    layer = nn.Linear(64, 32)
    layer.set_dtype(mx.bfloat16)
    layer = layer.to_quantized() if quantized else layer
    mx.eval(layer.parameters())
    [problem] = fused(db, lambda x: [layer(x)], [mx.ones((2, 64))], tolerance=ROUNDING)
    assert (problem.dtype, problem.layout, problem.epilogue.bias) == ("float32", "nt", True)


def test_two_rotations_in_a_row_do_not_share_a_launch(db):
    def rotated(x, offset):
        heads = x.reshape(1, 2, 2, 32).transpose(0, 2, 1, 3)
        heads = mx.fast.rope(heads, 32, traditional=False, base=1e4, scale=1.0, offset=offset)
        return mx.tanh(heads.transpose(0, 2, 1, 3).reshape(1, 2, 64))

    inputs = [mx.random.normal((1, 2, 64)), mx.array(3)]
    assert not fused(db, lambda x, offset: [rotated(rotated(x, offset), offset)], inputs)


@pytest.mark.parametrize(("length", "transposes"), [(1, 0), (3, 1)])
def test_two_views_that_only_reshape_become_one(db, length, transposes):
    def step(x):
        return [mx.exp(x).reshape(2, length, 4, -1).transpose(0, 2, 1, 3)]

    x = mx.random.normal((2, length, 24))
    [y], _, _ = steps.run(step, [x])
    mx.export_to_dot(graph := io.StringIO(), y)
    assert graph.getvalue().count("Transpose") == transposes
    assert mx.array_equal(y, step(x)[0])


def test_a_programs_own_patch_is_still_called(db, parts, monkeypatch):
    a, *_, norm = parts
    found(db, lambda x: a(norm(x)))
    own = mx.fast.rms_norm
    monkeypatch.setattr(mx.fast, "rms_norm", lambda *arguments: 2 * own(*arguments))
    assert found(db, lambda x: a(norm(x))) == {"1w": 1}


def check_on_kernels(db, tmp_path, device):
    model = tiny(tmp_path, Q4, model_type="qwen3", num_hidden_layers=1, torch_dtype="bfloat16")
    tuned = fused(db, *of_model(model), backend=device, tolerance=3e-2)
    wanted = {"norm 3w": 1, "norm rope": 1, "1w residual": 2, "norm 2w swiglu": 1, "norm 1w": 1}
    assert summary(tuned) == wanted


@pytest.mark.metal
def test_a_fused_step_on_metal(db, tmp_path, backend):  # noqa: F811
    check_on_kernels(db, tmp_path, backend)


@pytest.mark.parametrize("where", cards.WHERE)
def test_a_fused_step_on_cuda(db, tmp_path, where):
    check_on_kernels(db, tmp_path, cards.running(where))
