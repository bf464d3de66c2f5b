"""A warp's planar code, and the plan that a prepared call keeps for it."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cpu import warping
from tests.cases import LAYOUTS, assert_close, check, check_gradients, exact, random_array, with_grad
from tests.ops.test_warping import FAMILY, check_wild, member
from tests.runners import Host
from tests.sampling.examples import RULES

CPU = Host("cpu")
SMOOTH = {"size": (12, 40), "out": (12, 40), "sigma": 0.4}  # most vectors load whole strips, and a tile ends in a row


def check_both_passes(operation, arguments):
    check(CPU, arguments, operation)
    check_gradients(CPU, operation, arguments)


@FAMILY
@pytest.mark.parametrize(
    ("dtype", "moves"),
    [("float32",) * 2, ("float64",) * 2, ("float32", "float64"), ("float64", "float32"), ("float16",) * 2],
)
def test_every_type_over_many_tiles(name, dtype, moves):
    check_both_passes(*member(name, dtype, moves=moves, taps=2, radius=(1, 0), **SMOOTH))


@FAMILY
@pytest.mark.parametrize("size", [(70,), (9, 20), (4, 5, 18)], ids=str)
def test_points_with_a_plane_for_each_axis(name, size):
    operation, arguments = member(name, channels=2, size=size, out=size, sigma=0.4, radius=0)
    key = "grid" if name == "grid_sample" else "points"
    check_both_passes(operation, arguments | {key: np.moveaxis(np.moveaxis(arguments[key], -1, 0).copy(), 0, -1)})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_strips_of_any_strides(layout, mode):
    arguments = member("grid_sample", interpolation=mode, **SMOOTH)[1]
    check_both_passes(nd.grid_sample, arguments | {"input": LAYOUTS[layout](arguments["input"])})


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_strips_under_other_rules(rule):
    check_both_passes(*member("grid_sample", channels=2, **SMOOTH, **RULES[rule]))


@pytest.mark.parametrize("name", ["grid_sample", "correlate"])
@pytest.mark.parametrize("rule", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("column", [0, -1])
def test_a_load_past_the_end_of_a_row_brings_nothing(name, rule, column):
    operation, arguments = member(name, channels=1, radius=0, interpolation=rule, **SMOOTH)
    arguments = with_grad(operation, arguments)
    arguments["input"][..., column] = np.nan
    check_wild(CPU, operation, arguments)


@FAMILY
@pytest.mark.parametrize("channels", [4, 5, 7, 16, 17])
def test_channels_around_the_change_from_planes_to_rows(name, channels):
    check_both_passes(*member(name, channels=channels, radius=0, **SMOOTH))


@pytest.mark.parametrize(("dtype", "channels"), [("float16", 2), ("float32", 20)])
def test_an_input_that_is_copied_in_slices(dtype, channels, monkeypatch):
    monkeypatch.setattr(warping, "_COPY_BYTES", 2 * channels * 3 * 5 * 4)
    check_both_passes(*member("grid_sample", dtype, channels, out=(4, 5), batch=5))


def test_one_plan_serves_other_arrays_of_its_specs():
    """The last two have the specs of the first, but kernels cannot read them in place."""
    arguments = member("grid_sample", **SMOOTH)[1]
    shape, images = arguments["input"].shape, [arguments["input"]]
    misaligned = np.zeros(4 * np.prod(shape) + 1, "u1")[1:].view("f4").reshape(shape)
    misaligned[...] = 3 * images[0]
    images += random_array(*shape).astype("f4"), (2 * images[0]).astype(np.dtype("f4").newbyteorder()), misaligned
    for image in images:
        given = arguments | {"input": image, "grid": arguments["grid"][::-1].copy()}
        assert_close(CPU(nd.grid_sample, **given), exact(nd.grid_sample, given))


@pytest.mark.parametrize("channels", [1, 3, 6, 12])
def test_the_same_bits_on_any_number_of_threads(channels):
    options = {"size": (150, 200), "out": (150, 200), "sigma": 1, "batch": 1}
    arguments, found = with_grad(*member("grid_sample", channels=channels, **options)), set()
    try:
        for threads in (1, 2, 5):
            nd.set_num_threads(threads)
            gradients = nd.grid_sample_backward(**arguments)
            found.add((gradients.input.tobytes(), gradients.grid.tobytes()))
    finally:
        nd.set_num_threads(None)
    assert len(found) == 1
