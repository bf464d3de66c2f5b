"""Tests the two ways around the scatter in half precision: patches for wide groups, and a window for narrow ones."""

import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.plans.backward import patches, window
from numbadcn.ops import declaration
from tests.cases import (
    LOUDNESS,
    assert_close,
    assert_same_wild,
    check,
    check_gradients,
    check_local_gradient,
    check_wild_gradients,
    exact,
    layer,
    random_array,
    with_grad,
)
from tests.cuda.test_plans import A100, RTX, T4, kernels, plan_family
from tests.ops.test_attention import pyramid
from tests.runners import H100, Emulated, OnGpu

SMALL = {"dtype": "float16", "channels": 32, "filters": 8, "size": (5, 6), "kernel": (1, 2), "last": True}
KERNELS = {"patches": "backward.collect", "window": "backward.resample_window"}


class Way(NamedTuple):
    """A way is a runner that must launch one kernel. It also makes layers whose groups suit that kernel."""

    name: str
    runner: object

    def __call__(self, operation, **arguments):
        if isinstance(self.runner, Emulated):
            result, programs = self.runner(operation, **arguments), [self.runner.program]
        else:
            from numbadcn.cuda.runtime.driver import Gpu

            with mock.patch.object(Gpu, "run", autospec=True, side_effect=Gpu.run) as run:
                result = self.runner(operation, **arguments)
            programs = [each.args[1] for each in run.call_args_list]
        assert KERNELS[self.name] in [kernel.name for program in programs for kernel in kernels(program)]
        return result

    def layer(self, **case):
        case = SMALL | case
        return layer(**{"offset_groups": case["channels"] // 8 if self.name == "window" else 1} | case)


@pytest.fixture(params=[pytest.param("emulated", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)])
def taking(request, monkeypatch):
    """Give a function that makes the `Way` of a name, however small the layer. The GPU stays what it is."""
    monkeypatch.setattr(patches, "_LAUNCHES_NS", -math.inf)
    monkeypatch.setattr(patches, "_MOST_PIXEL_SAMPLES", math.inf)
    monkeypatch.setattr(window, "_SAMPLE_NS", dict.fromkeys(window._SAMPLE_NS, math.inf))
    monkeypatch.setattr(window, "_BLOCK_NS", 10**9)  # for the fewest blocks
    declaration._PREPARED.cache_clear()
    card = H100._replace(multiprocessors=1)
    yield lambda name, card=card: Way(name, OnGpu(None) if request.param == "gpu" else Emulated(None, card))
    declaration._PREPARED.cache_clear()


@pytest.fixture(params=KERNELS)
def way(request, taking):
    return taking(request.param)


QUICKLY = pytest.mark.parametrize("taking", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@QUICKLY
def test_patches_weigh_each_corner_and_keep_an_infinite_gradient_to_its_own(taking):
    """The patch with the infinite entry is summed one entry at a time, and the other on the tensor cores."""
    way = taking("patches")
    arguments = with_grad(nd.deform_conv2d, way.layer(size=(3, 8), kernel=(1, 1), padding=0, sigma=0.4))
    arguments["grad_output"][0, 0, 1, 1] = np.inf
    found = way(nd.deform_conv2d_backward, **arguments, only="input").input
    assert_same_wild(found, exact(nd.deform_conv2d_backward, arguments).input)


@QUICKLY
@pytest.mark.parametrize(
    ("dtype", "groups"), [("bfloat16", 1), *(pytest.param("float16", each, marks=pytest.mark.slow) for each in (1, 32))]
)
def test_a_window_keeps_the_accuracy_of_quiet_parts(taking, dtype, groups):
    way = taking("window")
    case = {"filters": 32, "groups": groups, "size": (4, 16), "kernel": (1, 1), "padding": 0, "sigma": 0.3}
    check_local_gradient(way, way.layer(dtype=dtype, **case), LOUDNESS[dtype])


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"channels": 40, "batch": 2, "size": (3, 5), "last": False, "dtype": "bfloat16"},
        {"size": (2, 19), "kernel": (1, 1), "padding": 0, "sigma": 9.0, "masked": False},
        {"size": (18, 1), "kernel": (2, 1), "padding": 0, "stride": (1, 2), "types": {"offset": "float32"}},
        {"size": (5, 77), "stride": 7, "groups": 2},
        {"border": ("replicate", "circular"), "dilation": 2},
    ],
    ids=["plain", "planar", "two strips", "one column", "strided", "remapped"],
)
def test_layers(way, case):
    check_gradients(way, nd.deform_conv2d, way.layer(**case))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("patches", {"channels": 160, "offset_groups": 2, "kernel": (1, 1)}),
        ("patches", {"interpolation": "cubic", "border": "reflect"}),
        ("patches", {"size": (2, 140), "kernel": (1, 1), "padding": 0}),
        ("window", {"channels": 48, "offset_groups": 3}),
    ],
    ids=["two slices of two groups", "wide rule", "patches that share a bin", "two lanes for a sample"],
)
def test_layers_that_one_way_takes(taking, name, case):
    check_gradients(way := taking(name), nd.deform_conv2d, way.layer(**case))


@pytest.mark.parametrize(("name", "card"), [("patches", T4), ("window", A100)])
def test_older_cards(taking, name, card):
    check_gradients(way := taking(name, card), nd.deform_conv2d, way.layer())


@pytest.mark.parametrize("only", ["input", ("input", "weight"), ("input", "mask")], ids=str)
def test_some_of_the_gradients(way, only):
    check_gradients(way, nd.deform_conv2d, way.layer(), only=only)


def test_a_transposed_layer_is_as_accurate_as_any_forward_pass(way):
    groups = 4 if way.name == "window" else 1
    shapes = {"input": (1, 8, 3, 3), "offset": (1, 4 * groups, 3, 3), "weight": (8, 32, 1, 2)}
    arguments = {name: random_array(*shape).astype("f2") for name, shape in shapes.items()}
    check(way, arguments | {"stride": 2}, nd.deform_conv_transpose2d)


def test_sums_over_the_taps(way):
    groups = 2 if way.name == "window" else 1
    shapes = {"input": (2, 32, 3, 5), "points": (2, groups, 3, 2, 2, 3, 2), "mask": (2, groups, 3, 2, 2, 3)}
    check_gradients(
        way, nd.sample, {name: abs(2 * random_array(*shape)).astype("f2") for name, shape in shapes.items()}
    )


@pytest.mark.parametrize(
    "case",
    [{}, {"queries": 37, "softmax": True, "dtype": "bfloat16"}, {"channels": 72, "heads": 1, "interpolation": "cubic"}],
    ids=["a decoder", "an encoder", "wide"],
)
def test_attentions_patches_run_across_levels_and_items(taking, case):
    arguments = pyramid(**{"dtype": "float16", "channels": 32, "sizes": ((5, 7), (2, 1))} | case)
    check_gradients(taking("patches"), nd.deform_attention, arguments)


def test_slices_of_the_batch(way, monkeypatch):
    """The last slice is the shortest."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(chunks, "_SLICE_BYTES", 8000)
    check_gradients(way, nd.deform_conv2d, way.layer(batch=3, kernel=(1, 1), padding=0, last=False))


def test_a_window_over_parts_of_an_item(taking, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    monkeypatch.setattr(chunks, "_SLICE_BYTES", 300)
    check_gradients(way := taking("window"), nd.deform_conv2d, way.layer(kernel=(1, 1), stride=2, padding=0))


def aimed(way, size, point):
    """Return a layer of nine taps, which all land on one point."""
    arguments = way.layer(size=size, kernel=(3, 3), masked=False)
    rows, columns, y, x = np.indices((3, 3, *size))
    offset = np.stack([point[0] + 1 - rows - y, point[1] + 1 - columns - x], 2).reshape(18, *size)
    arguments["offset"][0] = np.tile(offset, (arguments["offset"].shape[1] // 18, 1, 1))
    return arguments


def test_long_lists(taking):
    """The point's corners are in four patches, so three lists start within a stretch."""
    way = taking("patches")
    check_gradients(way, nd.deform_conv2d, aimed(way, (11, 12), (3.25, 3.5)), only="input")


def test_equal_terms_at_one_pixel_do_not_overflow(taking, monkeypatch):
    """Under the emulator, each term is just under the limit on a term."""
    monkeypatch.setattr("numbadcn.cuda.kernels.backward.window._BITS_ABOVE", 1)
    way = taking("window")
    arguments = with_grad(nd.deform_conv2d, aimed(way, (16, 16), (3, 4)))
    arguments["grad_output"][:], arguments["weight"][:] = 1, 0
    arguments["weight"][0, ::8] = 1.99
    check_gradients(way, nd.deform_conv2d, arguments, only="input")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_small_gradient_beside_a_large_one_keeps_its_bits(way, dtype):
    arguments = with_grad(nd.deform_conv2d, way.layer(dtype=dtype, size=(3, 16), kernel=(1, 1), padding=0, sigma=0.2))
    scales = np.repeat([2.0**10, 1, 1, 2.0**-10], 4) * (1 if dtype == "float16" else 2.0**-70)
    arguments["grad_output"] = (arguments["grad_output"] * scales).astype(dtype)
    wide = {name: value.astype("f8") if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    expected = nd.deform_conv2d_backward(**wide, only="input", backend="reference").input
    found = way(nd.deform_conv2d_backward, **arguments, only="input").input
    for part in (slice(0, 3), slice(6, 10), slice(13, 16)):
        assert_close(found[..., part], expected[..., part], 4e-3 if dtype == "float16" else 3.2e-2)


@pytest.mark.parametrize("name", ["input", "offset", "mask", "grad_output"])
def test_a_wild_value_spoils_only_what_it_should(way, name):
    arguments = with_grad(nd.deform_conv2d, way.layer(sigma=0.3, padding="same"))
    arguments[name][0, 1, 2, 2] = np.nan if name in ("offset", "mask") else np.inf
    arguments["offset"][0, 0, -1, -3:] = np.inf, -60000, -5
    check_wild_gradients(way, arguments)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "patches"),
        ({"card": T4}, "patches"),
        ({"shape": (1, 64, 16, 16)}, None),
        ({"shape": (1, 64, 512, 512)}, None),
        ({"backward": True}, None),
        ({"dtype": "float32"}, None),
        ({"offset_groups": 2}, None),
        ({"offset_groups": 8}, "window"),
        ({"offset_groups": 4, "card": A100}, "window"),
        ({"offset_groups": 8, "card": RTX}, None),
        ({"offset_groups": 8, "shape": (1, 64, 16, 16)}, None),
        ({"offset_groups": 8, "backward": True}, None),
        ({"offset_groups": 8, "dtype": "float32"}, None),
    ],
    ids=str,
)
def test_where_each_is_chosen(change, expected):
    names = {kernel.name for kernel in kernels(plan_family("deform", **{"backward": False} | change)[0])}
    assert names & {*KERNELS.values(), "backward.scatter"} == {KERNELS.get(expected, "backward.scatter")}
