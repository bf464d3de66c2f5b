"""What is particular to the CPU backend: threads, blocking and half precision."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.specs import sum_type
from numbadcn.cpu.forward import few_pixels, tiles
from numbadcn.cpu.forward.product import Packed
from numbadcn.cpu.runtime import atomics, threads
from numbadcn.cpu.samplers import addresses
from tests.cases import CASES, assert_close, channels_last, check, for_columns, layer, random_array
from tests.runners import RUNNERS

LARGE = {"batch": 3, "channels": 130, "filters": 70, "size": (20, 23), "offset_groups": 2}


@pytest.fixture(autouse=True)
def _three_threads():
    nd.set_num_threads(3)
    yield
    nd.set_num_threads(None)


def test_threads_do_not_change_a_bit():
    several = check(RUNNERS["cpu"], layer(**LARGE))
    nd.set_num_threads(1)
    assert nd.get_num_threads() == 1
    np.testing.assert_array_equal(nd.deform_conv2d(**layer(**LARGE)), several)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError)])
def test_bad_thread_counts(count, error):
    with pytest.raises(error, match="threads has"):
        nd.set_num_threads(count)


@threads.Kernel
def _meet(arrived, places, scratch, first, stop):
    """Wait, for some seconds at most, until three tasks have begun. Then note whose scratch this one had."""
    atomics.add(arrived, 1)
    for turn in range(2 * 10**9):
        if atomics.load(arrived) == 3:
            atomics.add(places + 8 * first, scratch)
            return
        atomics.pause(turn)


def test_workers_sleep_and_wake_for_the_next_job():
    for _ in range(3):
        assert any(threads._pool.settle() or threads._pool.asleep() for _ in range(30))
        arrived, places = np.zeros(1, np.int64), np.zeros(3, np.int64)
        _meet.parallel_for((arrived.ctypes.data, places.ctypes.data), 3, 1e8, scratch_bytes=64)
        assert np.diff(np.sort(places)).tolist() == [64, 64]


def test_a_call_works_when_no_thread_can_be_started(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threads, "_start_thread", lambda *_: -1)
    check(RUNNERS["cpu"], layer(**LARGE))
    assert threads._pool.asleep()


def test_several_callers_at_once():
    layers = [layer(**LARGE, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda arguments: nd.deform_conv2d(**arguments), layers))
    for arguments, result in zip(layers, results, strict=True):
        np.testing.assert_array_equal(result, nd.deform_conv2d(**arguments))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works():
    expected = nd.deform_conv2d(**layer(**LARGE))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(nd.deform_conv2d, kwds=layer(**LARGE)).get(60), expected)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer")
@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_interrupt_ends_a_long_call_and_the_next_works(backward):
    """The whole call would take hours, and the test with it."""

    def convolve(image, weight):
        if backward:
            return nd.conv2d_backward(image, image, weight, padding="same", only="weight").weight
        return nd.conv2d(image, weight)

    expected = convolve(*(small := (random_array(1, 64, 30, 30), random_array(64, 64, 3, 3))))
    side, kernel = (1000, 31) if backward else (4000, 101)
    image = np.broadcast_to(random_array(1, 1, 1, 64), (100 if backward else 1, side, side, 64)).transpose(0, 3, 1, 2)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 1 if backward else 0.2)
        with pytest.raises(KeyboardInterrupt):
            convolve(image, np.ones((64 if backward else 1, 64, kernel, kernel), np.float32))
    finally:
        signal.signal(signal.SIGALRM, previous)
    np.testing.assert_array_equal(convolve(*small), expected)


@pytest.mark.parametrize("count", [2, 7, 40])
def test_threads_share_the_filters_of_a_few_pixels(count):
    image, weight, bias = random_array(1, 256, 3, 5), random_array(300, 128, 3, 3), random_array(300)
    nd.set_num_threads(1)
    alone = nd.conv2d(image, weight, bias, padding=1, groups=2)
    nd.set_num_threads(count)
    for _ in range(20):
        np.testing.assert_array_equal(nd.conv2d(image, weight, bias, padding=1, groups=2), alone)


@pytest.mark.parametrize("name", CASES)
def test_the_table_of_layers_by_dot_products(monkeypatch, name):
    monkeypatch.setattr(few_pixels, "suits", lambda *_: True)
    arguments = layer(**CASES[name])
    check(RUNNERS["cpu"], arguments | {"weight": arguments["weight"].astype(sum_type(arguments["input"].dtype.name))})


@pytest.mark.parametrize("layout", [np.asarray, channels_last, np.flip])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(243, 125, 1), (486, 250, 2)])
def test_large_weights_that_meet_few_pixels_are_not_packed(monkeypatch, layout, channels, filters, groups):
    arguments = layer(batch=2, channels=channels, filters=filters, size=(3, 5), groups=groups, offset_groups=3)
    arguments["weight"] = layout(arguments["weight"])
    monkeypatch.delattr(Packed, "filters")
    several = check(RUNNERS["cpu"], arguments)
    nd.set_num_threads(1)
    np.testing.assert_array_equal(nd.deform_conv2d(**arguments), several)


@pytest.mark.parametrize(("channels", "width"), [(8, 8), (13, 257), (9, 523), (263, 9)])
def test_planes_are_transposed_across_strips_and_partial_blocks(channels, width):
    image = np.arange(channels * 2 * width, dtype=np.float32).reshape(1, channels, 2, width)
    offset, weight = np.zeros((1, 2, 2, width), np.float32), np.eye(channels, dtype=np.float32)[..., None, None]
    np.testing.assert_array_equal(nd.deform_conv2d(image, offset, weight, backend="cpu"), image)


def test_a_batch_in_slices_and_short_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "COPY_BYTES", 2 * 130 * 20 * 23 * 4)
    monkeypatch.setattr(tiles, "_SUMS_BYTES", 1000)
    check(RUNNERS["cpu"], layer(**LARGE))
    check(RUNNERS["cpu"], for_columns(layer(**LARGE)), nd.deform_im2col)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scale", [1, 0.75, 1.5, 1.37e-3, 1 + 2**-11])
def test_every_half_value_is_read_and_rounded_as_numpy_does(dtype, scale):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1, 1, 1)
    offset, mask = (np.broadcast_to(np.float32(v), (2**16, size, 1, 1)) for v, size in ((0, 2), (scale, 1)))
    with np.errstate(all="ignore"):
        expected = (values.astype(np.float32) * np.float32(scale)).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(
            nd.deform_im2col(values, offset, 1, mask=mask).astype(np.float32), expected[..., 0]
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        pytest.param((2, 3, 9, 23), (70, 3, 3, 7), {"stride": (1, 2), "padding": (1, 3)}, id="joined taps"),
        pytest.param((1, 2, 5, 3), (112, 2, 2, 5), {"padding": (2, 6)}, id="a kernel wider than the image"),
        pytest.param((1, 4, 14, 13), (48, 4, 9, 9), {"padding": 7, "dilation": (1, 2)}, id="over a block of taps"),
        pytest.param((1, 600, 4, 5), (16, 300, 2, 2), {"groups": 2}, id="a group across blocks"),
        pytest.param((1, 1024, 4, 5), (80, 1024, 1, 3), {"padding": 1}, id="pixels that share a cache set"),
        pytest.param((2, 624, 5, 6), (624, 1, 3, 3), {"padding": 1, "groups": 624}, id="depthwise across blocks"),
    ],
)
def test_a_plain_layer_reads_its_image_in_place(shape, weight, options, dtype, monkeypatch):
    monkeypatch.setattr(addresses, "_REORDER_PIXELS", 0)
    random = np.random.default_rng(0)
    image, weight, bias = (random.normal(size=each).astype(dtype) for each in (shape, weight, weight[:1]))
    expected = nd.conv2d(image.astype("f8"), weight, bias, **options, backend="reference")
    last = channels_last(image), channels_last(weight)
    assert_close(nd.conv2d(image, weight, bias, **options), expected)
    assert_close(nd.conv2d(*last, bias, **options), expected)
    assert_close(nd.conv2d(last[0][..., ::-1], last[1][..., ::-1], bias, **options)[..., ::-1], expected)
