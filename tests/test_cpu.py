"""What is particular to the CPU backend: threads, blocking and half precision."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import check, for_columns, layer
from runners import RUNNERS

import numbadcn as nd
from numbadcn.cpu import threads, tiles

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


def test_several_callers_at_once():
    layers = [layer(**LARGE, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda arguments: nd.deform_conv2d(**arguments), layers))
    for arguments, result in zip(layers, results, strict=True):
        np.testing.assert_array_equal(result, nd.deform_conv2d(**arguments))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works():
    expected = nd.deform_conv2d(**layer(**LARGE))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(nd.deform_conv2d, kwds=layer(**LARGE)).get(60), expected)


def test_an_interrupt_stops_every_thread():
    begun = []

    def work(first, stop):
        begun.append(first)
        if first == 3:
            raise KeyboardInterrupt
        time.sleep(0.005)

    with pytest.raises(KeyboardInterrupt):
        threads.spread(5000, 1e12, lambda: work)
    assert len(begun) < 5000


def test_a_batch_in_slices_and_short_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "COPY_BYTES", 2 * 130 * 20 * 23 * 4)
    monkeypatch.setattr(tiles, "_SCRATCH_BYTES", 1000)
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
