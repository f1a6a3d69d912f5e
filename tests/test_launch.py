"""A launch is data that can be collected and run again, and that MLX is told in full."""

import mlx.core as mx

from autotune.backends import cuda, launch, nvrtc
from autotune.families import digest, registry
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Matmul
from autotune.results import Config
from autotune.search.selfcheck import first_config
from tests.attention.test_kernels import backend, metal_backend  # noqa: F401 (fixtures)
from tests.cuda import cards
from tests.metal.device import described


def test_collected_launches_run_again_on_other_arrays(backend):  # noqa: F811
    problem = Matmul(16, 32, 1024, "float16")
    family = registry.for_backend(backend.name)[f"{backend.name}_split_k"]
    plan = family.plan(problem, first_config(family, problem, backend).params, backend)
    with launch.collecting() as launches:
        plan(random_operands(problem, 0))
    other = random_operands(problem, 1)
    (wanted,) = plan(other)
    (multiply, partials), (add, _) = launches
    assert add.inputs[0] is partials[0]
    partials = launch.run(multiply._replace(inputs=other.arrays))
    assert mx.array_equal(*launch.run(add._replace(inputs=partials)), wanted)


def test_what_mlx_is_told_of_a_cuda_launch(monkeypatch):
    monkeypatch.setattr(nvrtc, "cubin", lambda *arguments: b"code")
    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", lambda **arguments: arguments)
    kernel, x = cuda.build(cards.H100, "cuda/link.cu", {"AFTER": 1}, 64, 16), mx.zeros(8)
    told = kernel([x], [(2,), (3,)], mx.float16, (7, 0.1), (5, 2))
    assert told.pop("inputs")[0] is x
    assert told == {
        "name": kernel.name,
        "compiled_source": b"code",
        "output_shapes": [(2,), (3,)],
        "output_dtypes": [mx.float16, mx.float16],
        "scalars": [7, mx.array(0.1).item()],
        "grid": (320, 2, 1),
        "threadgroup": (64, 1, 1),
        "shared_memory": 16,
        "init_value": None,
        "ensure_row_contiguous": True,
    }


def test_a_metal_digest_is_the_one_that_release_0_1_stored():
    """Renew this value only with a change to the GEMV's source or launch."""
    family, problem = registry.for_backend("metal")["metal_skinny"], Matmul(5, 301, 520)
    point = dict.fromkeys(family.space, 1) | {"lanes": 8, "vector": 2}
    found = digest.of(family, problem, Config.of(family.name, point), described())
    assert found == "a2069d43e3b72019"
