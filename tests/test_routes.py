import itertools

import pytest

from autotune.backends.chips import named, of_device
from autotune.backends.device import Device, Environment
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.matmul.stock_kernels import next_quantized_fast_m, stock_route

Q4, Q8 = Quantization(), Quantization(8)
MXFP4, NVFP4 = Quantization.of(None, None, "mxfp4"), Quantization.of(None, None, "nvfp4")
FLOAT, NN = {"dtype": "float32"}, {"layout": "nn"}


def problem_of(shape, **fields):
    return Matmul(*map(int, shape.split("x")), **fields)


def route_of(chip, shape, **fields):
    return stock_route(problem_of(shape, **fields), named(chip))


@pytest.mark.parametrize("text", ["M2 Pro", "Apple M2 Pro", "m2pro", " m2-pro "])
def test_a_name_in_any_spelling(text):
    chip = named(text)
    assert (chip.name, chip.architecture) == ("Apple M2 Pro", "applegpu_g14s")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("M1", (13, "g", False)),
        ("M3 Ultra", (15, "d", False)),
        ("M4 Max", (16, "s", False)),
        ("M5", (17, "g", True)),
        ("applegpu_g17s", (17, "s", True)),
        ("applegpu_g17p", (17, "p", False)),
        ("applegpu_g18p", (18, "p", True)),
        ("air64_v27", (2, "7", False)),
    ],
)
def test_generation_class_and_nax(text, expected):
    chip = named(text)
    assert (chip.generation, chip.size_class, chip.nax) == expected


@pytest.mark.parametrize("text", ["", "Apple", "M9", "M4 Ultra", "sm_90", "applegpu_g1", "M2\nPr"])
def test_an_unknown_chip_lists_the_choices_in_one_line(text):
    with pytest.raises(AutotuneError, match="choose from M1, M1 Pro") as caught:
        named(text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("nax", "tf32", "half", "single"),
    [("on", "on", "nax", "nax"), ("on", "off", "nax", "steel"), ("off", "on", "steel", "steel")],
)
def test_a_device_follows_its_settings(nax, tf32, half, single):
    device = Device("metal", "Apple M5 Max", "applegpu_g17s", 40)
    chip = of_device(device, Environment("0.32.5", nax=nax, tf32=tf32))
    assert stock_route(Matmul(512, 4096, 4096), chip).name == half
    assert stock_route(Matmul(512, 4096, 4096, "float32"), chip).name == single


@pytest.mark.parametrize("architecture", ["air64_v27", "", "x"])
def test_a_virtual_or_unknown_device_takes_the_default_tile(architecture):
    device = Device("metal", "Apple Paravirtual device", architecture, 0)
    route = stock_route(Matmul(4, 8192, 4096), of_device(device, Environment("0.32.5")))
    assert (route.name, route.tile) == ("steel", (64, 64, 16))


@pytest.mark.parametrize(
    ("chip", "shape", "fields", "name", "tile"),
    [
        ("M1", "1x1x64", {}, "dot_product", None),
        ("M1", "1x1x64", {"epilogue": Epilogue(bias=True)}, "gemv", None),
        ("M1", "1x1x64", {"batch": 2}, "gemv", None),
        ("M1", "1x4096x4096", {}, "gemv", None),
        ("M1", "1x4096x4096", NN, "gemv_t", None),
        ("M1", "512x1x4096", NN, "gemv", None),
        ("M1", "512x1x4096", {"layout": "tt"}, "gemv_t", None),
        ("M3", "2x4096x4096", {}, "gemv_wide", None),
        ("M5", "15x4096x4096", {"batch": 3}, "gemv_wide", None),
        ("M3", "16x4096x4096", {}, "steel_split_k", (16, 32, 16)),
        ("M3", "4x4096x4098", {}, "steel_split_k", (16, 32, 16)),
        ("M3", "4x4096x4096", FLOAT, "steel_split_k", (16, 32, 16)),
        ("M3", "4x4096x4096", NN, "steel_split_k", (16, 32, 16)),
        ("M2 Pro", "4x4096x4096", {}, "steel_split_k", (16, 32, 16)),
        ("M2 Pro", "4x4097x4096", {}, "steel", (64, 64, 16)),
        ("M2", "40x39x128", {}, "steel_split_k", (32, 16, 16)),
        ("M2", "40x39x127", {}, "steel", (64, 32, 32)),
        ("M2", "40x39x128", {"batch": 2, **NN}, "steel", (64, 64, 16)),
        ("M2", "65x4096x4096", {}, "steel", (64, 32, 32)),
        ("M2 Max", "128x4096x4096", {}, "steel_split_k", (32, 32, 16)),
        ("M3 Ultra", "1024x1024x2047", {}, "steel", (64, 64, 16)),
        ("M3 Ultra", "1024x1024x2048", {}, "steel", (64, 32, 32)),
        ("M3 Ultra", "1024x1024x2048", NN, "steel", (32, 64, 16)),
        ("M3 Ultra", "1024x1024x2048", FLOAT, "steel", (64, 64, 16)),
        ("M3 Ultra", "1023x1024x64", {}, "steel", (64, 32, 32)),
        ("M3 Ultra", "1023x1024x64", NN, "steel", (64, 64, 16)),
        ("M3 Ultra", "1023x1024x64", FLOAT, "steel", (32, 64, 16)),
        ("M3 Ultra", "1023x1024x64", FLOAT | NN, "steel", (64, 32, 32)),
        ("M5", "64x4096x4096", {}, "thin_nax", (32, 32, 64)),
        ("M5", "4096x64x4096", NN, "thin_nax", (32, 32, 64)),
        ("M5", "64x4096x4096", NN, "nax", (128, 128, 512)),
        ("M5", "64x64x16384", FLOAT, "nax_split_k", (64, 64, 256)),
        ("M5", "1024x1024x2049", {}, "nax_split_k", (64, 64, 256)),
        ("M5", "1024x1024x2048", {}, "nax", (128, 128, 512)),
        ("M5", "1024x1024x8192", {}, "nax_split_k", (128, 128, 512)),
        ("M5 Ultra", "1024x1024x8192", {}, "nax_split_k", (64, 64, 256)),
        ("M5 Ultra", "512x4096x14336", {}, "nax_split_k", (64, 128, 512)),
        ("M5 Ultra", "4096x4096x4096", {}, "nax", (128, 64, 512)),
        ("M5 Max", "512x4096x4096", {}, "nax", (64, 128, 256)),
        ("M5 Max", "512x4096x8192", {}, "nax", (64, 128, 64)),
    ],
)
def test_dense_routes(chip, shape, fields, name, tile):
    route = route_of(chip, shape, **fields)
    assert (route.name, route.tile) == (name, tile)


@pytest.mark.parametrize(
    ("chip", "shape", "packing", "fields", "name"),
    [
        ("M2", "1x4096x4096", Q4, {}, "qmv_fast"),
        ("M2", "2x4096x4352", Q4, {}, "qmv"),
        ("M2", "2x4096x4352", Q8, {}, "qmv_fast"),
        ("M2", "2x4096x4096", MXFP4, {}, "qmv_wide"),
        ("M2", "3x4096x4096", Q4, {}, "qmv_mma"),
        ("M2", "3x4096x4096", Q4, {"batch": 2}, "qmv_fast"),
        ("M2", "16x4096x4096", Q4, {}, "qmv_mma"),
        ("M2", "17x4096x4096", Q4, {}, "qmm_split_k"),
        ("M2", "17x4096x4096", Q4, {"batch": 2}, "qmm"),
        ("M2", "512x4096x4096", Q4, {}, "qmm"),
        ("M2 Pro", "6x8200x4096", Q4, {}, "qmm"),
        ("M1 Pro", "6x8200x4096", Q4, {}, "qmv_fast"),
        ("M4", "3x4096x4096", Q4, {}, "qmv_wide"),
        ("M4", "3x4096x64", Q4, {}, "qmv_quad"),
        ("M4", "1x4096x64", Quantization(1), {}, "qmv"),
        ("M4", "14x4090x4096", Q4, {}, "qmv_wide"),
        ("M4", "14x2040x2048", Q4, {}, "qmm_split_k"),
        ("M5", "4x4096x4096", Q4, {}, "qmv_nax"),
        ("M5", "7x4096x4096", Q4, FLOAT, "qmv_wide"),
        ("M5", "8x4096x4096", Q4, FLOAT, "qmm_nax_split_k"),
        ("M5", "128x4096x4096", Q4, {}, "qmm_nax_split_k"),
        ("M5", "129x4096x4096", Q4, {}, "qmm_nax"),
        ("M2", "3x4096x1023", Q4, NN, "qvm"),
        ("M2", "3x4096x1024", Q4, NN, "qvm_split_k"),
        ("M2", "4x4096x1024", Q4, NN, "qmm"),
        ("M5", "4x4096x1024", Q4, NN, "qmm_nax"),
        ("M5", "4x4096x1024", MXFP4, NN, "qmm"),
    ],
)
def test_quantized_routes(chip, shape, packing, fields, name):
    assert route_of(chip, shape, quantization=packing, **fields).name == name


@pytest.mark.parametrize(
    ("chip", "shape", "fields", "words"),
    [
        ("M4", "11x4096x4096", {}, "reads the weights 3 times"),
        ("M2", "4x4096x4096", {}, "2 parts"),
        ("M2", "4x1024x10240", {}, "32 parts"),
        ("M2", "4x1024x2560", {}, "8 parts"),
        ("M5", "128x128x9000", {}, "3 parts"),
        ("M2", "17x2560x4096", {"quantization": Q4}, "4 parts"),
        ("M2", "4x4096x4096", {"quantization": Q4}, "not established"),
        ("M2", "512x4096x4096", {"quantization": Q4}, "not established"),
        ("M2", "4x4x4", {"precision": "extended", **FLOAT}, "no extended"),
    ],
)
def test_details(chip, shape, fields, words):
    assert words in route_of(chip, shape, **fields).detail


def test_padding_counts_both_edges():
    assert route_of("M2 Pro", "4x14336x4096").padding == 60 / 64
    assert route_of("M2 Pro", "96x96x64").padding == 1 - 9 / 16
    assert route_of("M2 Pro", "512x4096x4096").padding == 0


def test_a_group_is_routed_weight_by_weight():
    gated = Epilogue(activation="swiglu")
    route = route_of("M2", "4x8192x4096", group=(4096, 4096), epilogue=gated)
    assert route.name == "steel_split_k"
    assert route.detail.startswith("For the widest of 2 weights: a tiled")


@pytest.mark.parametrize(
    ("chip", "shape", "packing", "expected"),
    [
        ("M1", "1x4096x4096", Q4, 3),
        ("M1", "3x4096x4096", Q4, None),
        ("M1", "17x4096x4096", Q4, None),
        ("M1", "2x1024x1024", Q4, None),
        ("M1", "2x4104x4096", Q4, None),
        ("M1", "2x4096x4160", Q4, None),
        ("M1", "2x4096x4096", Quantization(1), None),
        ("M1", "2x4096x4096", None, None),
        ("M2 Ultra", "2x4096x4096", Q4, 4),
        ("M4", "2x1024x1024", Q4, 4),
        ("M3 Ultra", "2x2048x4096", Q4, None),
        ("M4", "2x2048x2048", MXFP4, 6),
        ("M4", "2x1024x2048", MXFP4, None),
        ("M3 Ultra", "2x2048x2048", MXFP4, None),
        ("M5", "2x4096x4096", Q8, 6),
        ("M5", "2x4096x4096", Quantization(2), None),
        ("M5", "2x2048x2048", NVFP4, 6),
        ("M5", "2x2048x1024", NVFP4, 8),
        ("M5", "2x1024x1024", NVFP4, 12),
    ],
)
def test_next_quantized_fast_m(chip, shape, packing, expected):
    assert next_quantized_fast_m(problem_of(shape, quantization=packing), named(chip)) == expected


@pytest.mark.parametrize("chip", ["M1", "M3 Ultra", "M5 Pro", "M5 Ultra", "air64_v27"])
def test_every_problem_has_a_route(chip):
    sizes = (1, 2, 3, 65, 2**31 - 1)
    problems = [
        Matmul(m, n, k, dtype, layout)
        for m, n, k in itertools.product(sizes, repeat=3)
        for dtype, layout in itertools.product(("float32", "float16"), ("nt", "nn", "tn", "tt"))
    ]
    problems += [
        Matmul(m, n, 16 * k, quantization=NVFP4)
        for m, n, k in itertools.product(sizes, sizes, (1, 8, 999))
    ]
    for problem in problems:
        route = stock_route(problem, named(chip))
        assert route.detail.endswith(".")
        if route.padding is None:
            assert route.tile is None and "not established" in route.detail
        else:
            assert 0 <= route.padding < 1 and (route.tile or route.padding == 0)
