"""Kernels that work in whole vectors read nothing past the end of an array."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_close, check, check_gradients, random_array, with_grad
from tests.ops.test_warping import member
from tests.runners import Host
from tests.sampling.examples import gaussian

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")


def beside_a_closed_page(values, after=True):
    """Return a dense copy of an array. Any read `after` its last byte, or else before its first, ends the process."""
    nbytes = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, nbytes + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + nbytes):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    copy = memory[mmap.PAGESIZE + (nbytes - values.nbytes) * after :][: values.nbytes].view(values.dtype)
    copy[...] = values.ravel()
    return copy.reshape(values.shape)


def before_a_closed_page(values):
    """Return a channels-last copy of an image, after whose last byte any read would end the process."""
    return np.moveaxis(beside_a_closed_page(np.moveaxis(values, 1, -1)), -1, 1)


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


def check_beside_closed_pages(operation, arguments):
    arguments = with_grad(operation, arguments)
    for after in (True, False):
        arrays = {key: beside_a_closed_page(each, after) for key, each in arguments.items() if hasattr(each, "dtype")}
        check_gradients(Host("cpu"), operation, own := arguments | arrays)
        check(Host("cpu"), {key: each for key, each in own.items() if key != "grad_output"}, operation)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "rule", ["nearest", "linear", gaussian(3), "cubic", gaussian(5)], ids=["1", "2", "3", "4", "5"]
)
def test_strips_at_the_ends_of_a_plane(dtype, rule):
    """Vectors of points go along the first and the last row. Some planes are smaller than one load of a strip."""
    for size in [(1, 1), (1, 3), (2, 2), (7, 12)]:
        arguments = member("correlate", dtype, 1, size, (2 * size[1] + 8, 16), 1, radius=0, interpolation=rule)[1]
        rows, columns = np.meshgrid([0.1, size[0] - 1.1], np.arange(-2, size[1] + 2) + 0.3, indexing="ij")
        arguments["points"][...] = np.stack([rows, columns], -1).reshape(-1, 1, 2)
        check_beside_closed_pages(nd.correlate, arguments)


@pytest.mark.parametrize("name", ["grid_sample", "splat"])
@pytest.mark.parametrize("size", [(9,), (4, 5), (3, 4, 5)], ids=str)
def test_points_that_do_not_fill_a_vector(name, size):
    for count in (1, 15, 16, 17, 97, 257):
        check_beside_closed_pages(*member(name, size=size, out=(count,)))
