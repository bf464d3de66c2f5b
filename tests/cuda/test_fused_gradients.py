"""Tests `resample_fused`, which on Hopper finds the gradients of a layer with up to 256 filters."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.plans.backward import fused
from tests.cases import assert_close, check_gradients, check_wild_gradients, layer, random_array, with_grad
from tests.cuda.test_plans import A100, kernels, plan_family
from tests.ops.test_grid import volume
from tests.runners import H100, Emulated, runner_params

pytestmark = pytest.mark.slow_emulation

SMALL = {"dtype": "float16", "channels": 32, "filters": 8, "size": (3, 4), "kernel": (1, 3), "last": True}


def is_fused(program):
    return "backward.resample_fused" in [kernel.name for kernel in kernels(program)]


@pytest.fixture(
    params=[{}, {"dtype": "float32"}, {"dtype": "float32", "channels": 16, "offset_groups": 2}],
    ids=["float16", "float32", "narrow"],
)
def small(request):
    return SMALL | request.param


@pytest.fixture(params=runner_params("emulated-wgmma", "gpu-wgmma"))
def fusing(request):
    yield request.param
    assert not isinstance(request.param, Emulated) or is_fused(request.param.program)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"channels": 64, "filters": 64, "batch": 2, "size": (5, 7), "kernel": (1, 1), "padding": 0},
        {"channels": 128, "filters": 72, "kernel": (1, 1), "last": False, "dtype": "bfloat16"},
        {"channels": 96, "offset_groups": 3, "filters": 24, "kernel": (1, 1), "stride": 2},
        {"channels": 64, "filters": 128, "kernel": (1, 1), "types": {"offset": "float32", "weight": "float32"}},
        {"border": "circular", "dilation": 2},
        {"channels": 192, "filters": 136, "kernel": (1, 1)},
        {"channels": 128, "filters": 256, "batch": 2, "size": (5, 7), "kernel": (1, 1), "padding": 0},
    ],
    ids=[
        "half a step",
        "two tiles",
        "two steps a tap",
        "three groups",
        "mixed types",
        "remapped",
        "three panels",
        "wide",
    ],
)
def test_layers(fusing, case):
    check_gradients(fusing, nd.deform_conv2d, layer(**SMALL | case))


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"channels": 64, "filters": 72, "batch": 2, "size": (5, 7), "kernel": (1, 1), "padding": 0, "last": False},
        {"channels": 48, "offset_groups": 3, "kernel": (1, 1), "stride": 2},
        {"channels": 24, "offset_groups": 3, "filters": 24},
        {"channels": 16, "offset_groups": 2, "batch": 2, "size": (5, 7), "kernel": (1, 1), "border": "reflect"},
        {"channels": 8, "filters": 64},
        {"filters": 128, "kernel": (1, 1), "types": {"weight": "float16"}},
    ],
    ids=[
        "one slot",
        "two tiles",
        "two slots",
        "narrow groups",
        "narrow and remapped",
        "one narrow group",
        "mixed types",
    ],
)
def test_float32_layers(fusing, case):
    check_gradients(fusing, nd.deform_conv2d, layer(**SMALL | {"dtype": "float32"} | case))


@pytest.mark.parametrize("runner", runner_params("emulated-wgmma", "gpu-wgmma"))
def test_bundled_weight_groups_are_left_to_cublas(runner):
    check_gradients(runner, nd.deform_conv2d, layer(**SMALL | {"channels": 64, "groups": 8, "kernel": (1, 1)}))
    assert not (isinstance(runner, Emulated) and is_fused(runner.program))


@pytest.mark.parametrize("only", ["weight", ("weight", "input"), ("weight", "mask")], ids=str)
def test_some_of_the_gradients(fusing, small, only):
    check_gradients(fusing, nd.deform_conv2d, layer(**small), only=only)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "channels"), [("float16", 32), ("float32", 32), ("float32", 8)])
def test_a_plain_volume(fusing, dtype, channels, transposed):
    case = {"channels": channels, "filters": channels, "size": (2, 2, 3), "kernel": (2, 1, 2), "padding": 0}
    check_gradients(fusing, *volume(**case, dtype=dtype, transposed=transposed), only="weight")


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_deformed_volume(fusing, dtype):
    shapes = {"input": (1, 32, 3, 3, 4), "offset": (1, 6, 3, 3, 3), "weight": (8, 32, 1, 1, 2)}
    arguments = {name: random_array(*shape).astype(dtype) for name, shape in shapes.items()}
    check_gradients(fusing, nd.deform_conv3d, arguments)


def test_a_ragged_batch(fusing, small):
    arguments = layer(**small | {"batch": 2, "padding": "same"})
    batches = {
        name: nd.Ragged.from_list([arguments[name][0], arguments[name][1, :, :2, :3]])
        for name in ("input", "offset", "mask")
    }
    check_gradients(fusing, nd.var_conv2d, {"batch": batches.pop("input"), "weight": arguments["weight"]} | batches)


def test_chunks_and_parts_add_up(fusing, small, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100 * 100)
    monkeypatch.setattr(fused, "_BLOCK_TILES", 1)
    arguments = layer(**small | {"batch": 3, "size": (5, 9), "kernel": (1, 1), "padding": 0})
    check_gradients(fusing, nd.deform_conv2d, arguments, deterministic=True)


def test_the_inputs_gradient_in_chunks(fusing, small, monkeypatch):
    """The later ones have the columns' gradient from cuBLAS."""
    monkeypatch.setattr(chunks, "_SLICE_BYTES", 300)
    check_gradients(fusing, nd.deform_conv2d, layer(**small | {"size": (5, 6), "kernel": (1, 1), "stride": 2}))


def test_a_part_of_several_rounds(fusing, small):
    """Five tiles end in the middle of a round of two."""
    arguments = layer(**small | {"batch": 1, "size": (15, 19), "kernel": (1, 1), "padding": 0})
    check_gradients(fusing, nd.deform_conv2d, arguments)


def test_a_rules_parameter(fusing, small):
    tempered = nd.interpolation(width=2, normalize=True)(lambda t, heat: np.exp(-heat * t * t))
    heat = np.array([1.5, 2.5], np.float32)
    check_gradients(fusing, nd.deform_conv2d, layer(**small) | {"interpolation": tempered, "parameter": heat})


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_transposed_layer(fusing, dtype):
    shapes = {"input": (1, 8, 3, 3), "offset": (1, 4, 3, 3), "mask": (1, 2, 3, 3), "weight": (8, 32, 1, 2)}
    arguments = {name: random_array(*shape).astype(dtype) for name, shape in shapes.items()}
    check_gradients(fusing, nd.deform_conv_transpose2d, arguments | {"stride": 2}, only=("offset", "mask", "weight"))


@pytest.mark.parametrize("name", ["input", "offset", "grad_output"])
def test_a_wild_value_at_the_last_pixel_spoils_only_what_it_should(fusing, small, name):
    """The rest of a tile is past that pixel."""
    arguments = with_grad(nd.deform_conv2d, layer(**small | {"sigma": 0.3, "padding": "same"}))
    arguments[name][0, 2, -1, -1] = np.nan if name == "offset" else np.inf
    check_wild_gradients(fusing, arguments)


@pytest.mark.parametrize("runner", runner_params("gpu-wgmma"))
@pytest.mark.parametrize(("kind", "bound"), [(np.float16, 1e-3), (np.float32, 4e-5)])
@pytest.mark.parametrize("values", [(0.3, 0.7), (0.999, 0.123), (1.01, 1.9)], ids=str)
def test_a_long_sum_of_equal_terms(runner, kind, bound, values):
    """Tensor cores truncate as they add."""
    image, grad = (np.broadcast_to(kind(value), (3, 64, 1024, 1024)) for value in values)
    weight = np.ones((64, 64, 1, 1), np.float32)
    found = runner(nd.conv2d_backward, grad_output=grad, input=image, weight=weight, only="weight").weight
    assert_close(found, np.full(weight.shape, float(image.flat[0]) * float(grad.flat[0]) * 3 * 2**20), bound)


@pytest.mark.parametrize(
    ("change", "fuses"),
    [
        ({}, True),
        ({"card": A100}, False),
        ({"filters": 136}, False),
        ({"filters": 256, "shape": (8, 128, 48, 48)}, True),
        ({"filters": 264, "shape": (8, 128, 48, 48)}, False),
        ({"filters": 136, "shape": (1, 128, 8, 8, 8)}, False),
        ({"dtype": "float32", "filters": 128}, True),
        ({"dtype": "float32", "filters": 136}, False),
        ({"dtype": "float32", "offset_groups": 8}, True),
        ({"dtype": "float32", "offset_groups": 8, "filters": 72}, False),
        ({"dtype": "float32", "shape": (8, 24, 96, 96)}, False),
        ({"dtype": "float64"}, False),
        ({"offset_groups": 8}, False),
        ({"path": "explicit"}, False),
        ({"shape": (8, 48, 96, 96)}, False),
    ],
    ids=str,
)
def test_where_it_is_chosen(change, fuses):
    assert is_fused(plan_family("deform", **{"card": H100, "backward": False} | change)[0]) == fuses
