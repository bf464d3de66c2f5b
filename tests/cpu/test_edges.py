"""Kernels that work in whole vectors read nothing past the end of an array."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_close, random_array

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")


def before_a_closed_page(values):
    """Return a channels-last copy of an image, after whose last byte any read would end the process."""
    nbytes = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, nbytes + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + nbytes), mmap.PAGESIZE, 0) == 0
    last = np.moveaxis(values, 1, -1)
    copy = memory[nbytes - values.nbytes : nbytes].view(values.dtype).reshape(last.shape)
    copy[...] = last
    return np.moveaxis(copy, -1, 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels", [2, 7, 24, 63, 72, 600])
def test_channels_that_do_not_fill_a_vector(dtype, channels):
    image = before_a_closed_page(random_array(1, channels, 9, 11).astype(dtype))
    for operation, options in [
        (nd.conv2d, {"weight": random_array(channels, 1, 3, 3), "groups": channels, "padding": 1}),
        (nd.max_pool2d, {"kernel_size": 3, "stride": 2, "padding": 1}),
        (nd.avg_pool2d, {"kernel_size": 3, "stride": 2, "padding": 1}),
    ]:
        expected = operation(image.astype("f8"), **options, backend="reference")
        assert_close(operation(image, **options, backend="cpu"), expected)
