"""Tests `spread_taps`, which finds the gradients of DCNv3 and DCNv4 in half precision."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from tests.cases import assert_close, assert_same_wild, check_gradients, with_grad
from tests.cuda.test_plans import A100, RTX, T4, kernels
from tests.ops.test_dcnv3 import operands
from tests.runners import TINY, Emulated, runner_params

pytestmark = pytest.mark.slow_emulation

SMALL = {"version": 3, "dtype": "float16", "channels": 16, "groups": 1, "size": (5, 6)}


def spreads(program):
    return "backward.spread_taps" in [kernel.name for kernel in kernels(program)]


@pytest.fixture(params=runner_params("emulated-explicit", "gpu-explicit"))
def spreading(request):
    yield request.param
    assert not isinstance(request.param, Emulated) or spreads(request.param.program)


@pytest.mark.parametrize(
    "case",
    [
        {"size": (9, 11)},
        {"version": 4, "channels": 32, "groups": 2, "batch": 2},
        {"version": 4, "dtype": "bfloat16", "groups": 3, "softmax": True, "remove_center": True},
        {"groups": 2, "kernel_size": (5, 3), "padding": 0, "moves": "float32"},
        {"channels": 32, "offset_scale": 2.0, "padding": ((3, 1), 2)},
    ],
    ids=["four squares", "two groups of 32", "softmax", "15 taps", "scaled"],
)
def test_layers(spreading, case):
    check_gradients(spreading, *operands(**SMALL | case))


@pytest.mark.parametrize(("spread", "shift"), [(6, 0), (1, (9, -7)), (0, (40, 0))], ids=["wide", "shifted", "far"])
def test_samples_outside_the_window_or_that_move_it(spreading, spread, shift):
    operation, arguments = operands(**SMALL | {"size": (12, 50) if spread == 0 else (12, 14)})
    moves = arguments["offset"].reshape(-1, 2) * spread + shift + 0.25
    check_gradients(spreading, operation, arguments | {"offset": moves.reshape(arguments["offset"].shape).astype("f2")})


@pytest.mark.parametrize("name", ["grad_output", "mask", "offset"])
def test_a_wild_value_reaches_only_what_depends_on_it(spreading, name):
    arguments = with_grad(*operands(**SMALL | {"size": (7, 8)}))
    arguments[name][0, 3, 3, 5] = np.nan if name == "offset" else np.inf
    with np.errstate(all="ignore"):
        expected = nd.dcnv3_backward(**arguments, backend="reference")
    found = spreading(nd.dcnv3_backward, **arguments)
    for each in ("input", "offset", "mask"):
        right = getattr(expected, each).astype("f8")
        (assert_close if np.isfinite(right).all() else assert_same_wild)(getattr(found, each), right)


def test_quiet_channels_and_pixels_keep_their_accuracy(spreading):
    arguments = with_grad(*operands(**SMALL | {"size": (8, 16)}))
    arguments["grad_output"][..., 3] *= 1e-3
    arguments["grad_output"][:, :, :12] *= 1e-2
    found = spreading(nd.dcnv3_backward, **arguments).input
    wide = {name: each.astype("f8") if isinstance(each, np.ndarray) else each for name, each in arguments.items()}
    expected = nd.dcnv3_backward(**wide, backend="reference").input
    for region in np.s_[:, :, 12:, 3], np.s_[:, :, :5]:
        assert_close(found[region], expected[region], 4e-3)


def test_masks_whose_sum_is_past_float16(spreading):
    operation, arguments = operands(**SMALL | {"offset_scale": 0.01})
    arguments = with_grad(operation, arguments | {"input": arguments["input"] / 100})
    arguments["mask"][:], arguments["grad_output"] = 30000, arguments["grad_output"] / 100
    check_gradients(spreading, operation, arguments)


def test_an_item_in_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    check_gradients(runner := Emulated(None), *operands(**SMALL | {"size": (9, 5)}))
    assert [kernel.name for kernel in kernels(runner.program)].count("backward.spread_taps") > 1


@pytest.mark.parametrize("runner", runner_params("gpu-explicit"))
def test_every_tap_at_one_pixel(runner):
    operation, arguments = operands(**SMALL | {"size": (200, 200), "moves": "float32"})
    y, x, tap = np.ogrid[:200, :200, :9]
    moves = np.stack(np.broadcast_arrays(100.25 - x - tap // 3, 100.25 - y - tap % 3), -1)
    arguments |= {"offset": moves.reshape(1, 200, 200, 18).astype("f4"), "mask": np.full((1, 200, 200, 9), 0.3, "f4")}
    check_gradients(runner, operation, arguments | {"grad_output": np.full((1, 200, 200, 16), 0.3, "f2")})


@pytest.mark.parametrize(
    ("card", "change", "options", "is_chosen"),
    [
        (A100, {}, {}, True),
        (RTX, {"groups": 2, "channels": 32}, {}, True),
        (T4, {}, {}, False),
        (TINY, {"dtype": "float32"}, {}, False),
        (TINY, {"channels": 24}, {}, False),
        (TINY, {"stride": 2}, {}, False),
        (TINY, {"dilation": 3, "padding": 3}, {}, False),
        (TINY, {}, {"deterministic": True}, False),
        (TINY, {}, {"only": "input"}, False),
    ],
)
@pytest.mark.slow
def test_where_it_is_chosen(card, change, options, is_chosen):
    check_gradients(runner := Emulated(None, card), *operands(**SMALL | {"size": (2, 3)} | change), **options)
    assert spreads(runner.program) == is_chosen
