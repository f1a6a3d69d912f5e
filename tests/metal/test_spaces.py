"""What the Metal families offer and refuse. No kernel runs here."""

import pickle
import shutil
from dataclasses import replace
from itertools import product
from math import prod

import pytest

from autotune.backends.launch import collecting, dry_run
from autotune.families import legality, registry
from autotune.families.metal import mlx_steel, tiled_gemm
from autotune.ops import registry as operations
from autotune.ops.append.problem import Append
from autotune.ops.attention.problem import PROMPT, Attention
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.formats import ITEM_BYTES, Quantization
from autotune.ops.matmul.problem import LAYOUTS, Epilogue, Matmul
from autotune.ops.matmul.regions import classify
from autotune.ops.router.problem import Router
from autotune.results import Config
from tests.metal.device import described
from tests.metal.sampling import FAMILIES, typical
from tests.quantized_cases import FORMATS

pytestmark = pytest.mark.metal

BACKEND = described()
MLX_TILES = [
    (64, 32, 32, 2, 2),
    (64, 64, 16, 1, 2),
    (64, 64, 16, 2, 2),
    (32, 64, 16, 1, 2),
    (64, 32, 8, 4, 1),
]
FLASH_ATTENTION_TILES = [
    (48, 48, 24, 2, 2),
    (48, 48, 32, 2, 2),
    (32, 32, 32, 2, 2),
    (32, 32, 8, 1, 1),
]
LLAMA_CPP_TILES = [(8, 64, 32, 1, 4), (16, 32, 32, 2, 2), (128, 64, 32, 4, 2), (64, 128, 32, 2, 4)]
SWIGLU = {"group": (7168, 7168), "epilogue": Epilogue(activation="swiglu")}


def legal_seeds(name, problem):
    """Only those that the store would take back, which checks them against the space."""
    family = FAMILIES[name]
    for params in family.first_guesses(problem.compiled, BACKEND):
        registry.resolve(Config.of(family.name, params), "metal")
        if not legality.why_illegal(family, problem, params, BACKEND):
            yield params


def admits(name, problem, tile):
    family = FAMILIES[name]
    params = {key: values[0] for key, values in family.space.items()} | tiled_gemm.point(tile)
    params |= {"pad": tiled_gemm.PAD} if "pad" in params else {}
    registry.resolve(Config.of(family.name, params), "metal")
    return legality.why_illegal(family, problem, params, BACKEND) is None


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_small_and_reaches_a_child_process(name):
    family = FAMILIES[name]
    assert prod(map(len, family.space.values())) <= 20_000
    assert vars(pickle.loads(pickle.dumps(family))) == vars(family)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_the_gemm_spaces_span_other_libraries_tiles(dtype, layout):
    problem = Matmul(2048, 4096, 4096, dtype, layout)
    tiles = MLX_TILES + FLASH_ATTENTION_TILES + LLAMA_CPP_TILES
    assert [tile for tile in tiles if not admits("gemm", problem, tile)] == []
    assert [tile for tile in MLX_TILES if not admits("mlx_steel", problem, tile)] == []


def test_the_other_spaces_span_other_libraries_tiles():
    for tile in [(bm, bn, 16, 2, 2) for bm in (16, 32) for bn in (16, 32)]:
        assert admits("split_k", Matmul(64, 64, 16384), tile)
    for tile in [(8, 64, 32, 1, 2), (16, 32, 32, 2, 2), (32, 32, 32, 2, 2), (128, 32, 64, 4, 1)]:
        assert admits("quantized_gemm", Matmul(512, 4096, 4096, quantization=Quantization()), tile)


@pytest.mark.parametrize("m", [1, 2, 3, 5, 8, 9, 16, 17, 48, 512, 4096])
def test_each_family_of_a_model_product_has_a_modest_legal_seed(m):
    base = Matmul(m, 14336, 4096)
    problems = [replace(base, dtype=d, layout=a) for d in ITEM_BYTES for a in LAYOUTS]
    problems += [replace(base, quantization=packing) for packing in FORMATS]
    problems += [replace(base, layout="nn", quantization=packing) for packing in FORMATS]
    problems += [replace(base, **SWIGLU), replace(base, **SWIGLU, quantization=Quantization())]
    problems += [Matmul(m, 64, 16384), replace(base, dtype="float32", precision="extended")]
    for problem in problems:
        region = classify(problem.m, problem.n, problem.k)
        serving = [
            n for n, f in FAMILIES.items() if not f.why_unsupported(problem.compiled, BACKEND)
        ]
        assert serving, problem
        for name in (name for name in serving if region in FAMILIES[name].regions):
            seeds = list(legal_seeds(name, problem))
            assert seeds, f"{name} on {problem}"
            for seed in seeds:
                assert seed.get("simdgroups", seed.get("wm", 1) * seed.get("wn", 1)) <= 8


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemv", {"m": 2}, "M of 1 or N of 1"),
        ("skinny", {"m": 17}, "M of 2 to 16"),
        ("skinny_mma", {"layout": "tn"}, "not transposed"),
        ("gemm", {"k": 64, "quantization": Quantization()}, "these are quantized"),
        ("gemm", {"dtype": "float32", "precision": "extended"}, "extended precision"),
        ("gemm", {"k": 2**22 + 1}, "at most 4194304"),
        ("split_k", {"k": 16}, "too short"),
        ("quantized_gemv", {"quantization": None}, "these are dense"),
        ("quantized_skinny", {"quantization": Quantization(1)}, "1-bit"),
        ("quantized_skinny", {"n": 64, "layout": "nn"}, "transpose=False"),
        ("quantized_gemv_nn", {"m": 17}, "M up to 16"),
        ("mlx_steel", {"n": 14336, **SWIGLU}, "swiglu"),
        ("extended", {"precision": "standard"}, "extended precision only"),
    ],
)
def test_a_refusal_names_what_is_not_covered(name, changes, words):
    assert FAMILIES[name].why_unsupported(typical(name), BACKEND) is None
    assert words in FAMILIES[name].why_unsupported(typical(name, **changes), BACKEND)


def test_a_point_over_the_hardware_limits_is_illegal():
    problem, family = Matmul(512, 512, 512, "float32"), FAMILIES["gemm"]
    params = tiled_gemm.point((128, 128, 64, 4, 4), pad=0, swizzle=0, widen=0, prefetch=0)
    assert "threadgroup memory" in family.why_illegal(problem, params, BACKEND)
    narrow = replace(BACKEND, limits=replace(BACKEND.limits, threads=256))
    assert "512 threads" in family.why_illegal(problem, params | {"bk": 16}, narrow)


@pytest.fixture
def loader_header(tmp_path, monkeypatch):
    """The loader's header in a copy of MLX's, from which the family now reads."""
    steel = "mlx/backend/metal/kernels/steel"
    shutil.copytree(mlx_steel.INCLUDE_FOLDER / steel, tmp_path / steel)
    monkeypatch.setattr(mlx_steel, "INCLUDE_FOLDER", tmp_path)
    for function in ("header_text", "headers_unsupported"):
        monkeypatch.setattr(mlx_steel, function, getattr(mlx_steel, function).__wrapped__)
    return tmp_path / steel / "gemm/loader.h"


def test_mlx_steel_drops_out_when_its_headers_change(loader_header):
    family, problem = FAMILIES["mlx_steel"], typical("mlx_steel")
    source, borrowed = loader_header.read_text(encoding="utf-8"), mlx_steel.header_text()
    assert borrowed.isascii()
    loader_header.write_text(f"// A new comment.\n{source}", encoding="utf-8")
    assert family.why_unsupported(problem, BACKEND) is None
    loader_header.write_text(source.replace("load_safe", "load_checked"), encoding="utf-8")
    assert "are not ones tested" in family.why_unsupported(problem, BACKEND)
    assert mlx_steel.header_text() != borrowed
    loader_header.unlink()
    assert "without readable steel headers" in family.why_unsupported(problem, BACKEND)


def test_the_m5_spaces_span_other_libraries_tiles():
    dense, packed = Matmul(512, 4096, 4096), Matmul(512, 4096, 4096, quantization=Quantization())
    assert admits("nax_gemm", dense, (32, 64, 48, 1, 2))
    for problem, tile in product((dense, packed), [(64, 32, 256, 4, 1), (64, 64, 256, 2, 2)]):
        assert admits("nax_gemm", problem, tile)
    for problem in (dense.at(8), packed.at(8)):
        assert any(
            (p["bn"], p["split"]) == (16, 8) for p in legal_seeds("nax_gemm_direct", problem)
        )


REAL_SIZES = (
    Attention(32, 8, 128, 32768),
    Attention(16, 1, 576, 4096, value_size=512, mask="additive"),
    Attention(16, 2, 512, 4096),
    Append(16, 2, 512, 4096, dims=128),
    Router(tokens=1, experts=128, top_k=8, k=2048, norm=1e-6),
    ExpertProduct(4096, 768, 2048, 128, quantization=Quantization(), sorted=True),
)


WITH_KERNELS = [each for name, each in operations.every().items() if name != "gated_delta"]


def is_fused_on_cuda_only(problem):
    if problem.operation == "experts":
        return problem.combine and problem.shared > 1
    return problem.features & {"relu2", "value_norm"}


@pytest.mark.parametrize("operation", WITH_KERNELS, ids=lambda each: each.name)
def test_first_guesses_use_at_most_256_threads(operation):
    """A Mac may refuse a larger threadgroup to a kernel that needs many registers."""
    real = [problem for problem in REAL_SIZES if problem.operation == operation.name]
    dry = replace(BACKEND, launcher=dry_run)
    for problem in (p for p in (*operation.examples, *real) if PROMPT not in p.features):
        operands = operation.inputs(problem, 0, None)
        with collecting() as launches:
            for family in registry.serving("metal", operation.name).values():
                if legality.why_unsupported(family, problem, BACKEND):
                    continue
                for params in (
                    family.first_guesses(problem.compiled, BACKEND) if family.space else [{}]
                ):
                    if not legality.why_illegal(family, problem, params, BACKEND):
                        family.plan(problem.compiled, params, dry)(operands)
        assert bool(launches) != bool(is_fused_on_cuda_only(problem)), problem
        assert all(launch.kernel.threads <= 256 for launch, _ in launches), problem
