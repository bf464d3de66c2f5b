"""MNN's regions, and the raster that runs them."""

import pickle

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import Region
from tests.cases import assert_close

SHAPE = (2, 3, 3, 4, 5)
GEOMETRIES = [
    {"kernel_size": 2},
    {"kernel_size": (2, 3, 2), "stride": (1, 2, 3), "padding": (1, (0, 3), 2), "dilation": (2, 1, 2)},
    {"kernel_size": (3, 1, 1), "stride": 3, "padding": 4, "dilation": (4, 1, 1)},  # some taps read only padding
]


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_regions_are_im2col_and_swapped_they_are_col2im(mover, geometry, dtype):
    image, regions = (
        np.random.default_rng(0).normal(size=SHAPE[::-1]).astype(dtype).T,
        nd.im2col3d_regions(SHAPE, **geometry),
    )
    columns = nd.im2col3d(image, **geometry, backend="reference")
    matrix = columns.swapaxes(0, 1)
    np.testing.assert_array_equal(
        mover(nd.raster, input=image, regions=regions, shape=matrix.shape), matrix, strict=True
    )
    folded = mover(nd.raster, input=matrix, regions=regions.swapped(), shape=SHAPE, accumulate=True)
    assert folded.dtype == dtype
    assert_close(folded, nd.col2im3d(columns.astype("f8"), SHAPE[2:], **geometry, backend="reference"))


def test_the_regions_are_mnns():
    regions = nd.im2col3d_regions((2, 3, 1, 4, 5), (3, 1, 3), stride=(1, 1, 2), padding=(1, 0, 1))
    assert len(regions) == 3 * 2 * 3  # of nine taps, six read only padding
    assert regions[0] == Region((1, 4, 2), 1, (20, 5, 2), 3 * 2 * 12 + 1, (12, 3, 1))
    assert regions[-1] == Region((1, 4, 2), 5 * 20 + 1, (20, 5, 2), ((2 * 9 + 5) * 2 + 1) * 12, (12, 3, 1))
    assert list(nd.Regions(regions)[3:5]) == list(pickle.loads(pickle.dumps(regions)))[3:5]
    assert repr(regions) == "<18 regions that move 168 elements>"


def test_zero_and_negative_strides(mover):
    repeat, reverse = Region((1, 1, 3), 1, (0, 0, 0), 0, (0, 0, 1)), Region((1, 2, 2), 3, (0, -2, -1), 4, (0, 2, 1))
    nothing, source = Region((9, 0, 9), 99, (1, 1, 1), -5, (1, 1, 1)), np.arange(4.0, dtype="f4")
    assert mover(nd.raster, input=source, regions=[repeat, nothing, reverse], shape=8).tolist() == [
        1,
        1,
        1,
        0,
        3,
        2,
        1,
        0,
    ]
    total = nd.Regions([Region((1, 1, 4), 0, (0, 0, 1), 1, (0, 0, 0))] * 2)
    assert mover(nd.raster, input=source, regions=total, shape=2, accumulate=True).tolist() == [0, 12]
    assert mover(nd.raster, input=source, regions=[], shape=(1, 2)).tolist() == [[0, 0]]


FINE = Region((1, 1, 4), 0, (0, 0, 1), 0, (0, 0, 1))


@pytest.mark.parametrize(
    ("region", "error", "message"),
    [
        (FINE._replace(source_offset=1), ValueError, "region 1 reaches element 4 of the source; expected one of 4"),
        (FINE._replace(destination_strides=(0, 0, -1)), ValueError, "region 1 reaches element -3 of the destination"),
        (FINE._replace(size=(1, 5, 1), source_strides=(0, 2**62, 0)), ValueError, "region 1 reaches element 1844"),
        (FINE._replace(size=(1, -1, 1)), ValueError, "region 1 has size .* no negative side"),
        (FINE._replace(size=(1, 4)), ValueError, "region 1 is .* three values"),
        (FINE._replace(source_offset=0.5), TypeError, "expected whole numbers"),
        (tuple(FINE), TypeError, "region 1 is a tuple; expected a numbadcn.Region"),
    ],
)
def test_bad_regions_are_named(region, error, message):
    with pytest.raises(error, match=message):
        nd.raster(np.zeros(4), [FINE, region], 4)
