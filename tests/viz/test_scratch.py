"""The views of a large layer work on a tile at a time."""

import tracemalloc

import numpy as np
import pytest

from numbadcn import viz
from numbadcn.viz import _sampler

RANDOM = np.random.default_rng(0)


def convolution():
    return viz.Layer(RANDOM.standard_normal((1, 18, 632, 632), np.float32), 3, 1, 1)


def attention():
    locations = RANDOM.random((1, 28_000, 8, 4, 4, 2), np.float32)
    return viz.attention_layer([(64, 64)] * 4, locations, locations[..., 0])


@pytest.mark.filterwarnings("ignore:To fit the page")
@pytest.mark.parametrize("make", [convolution, attention])
@pytest.mark.parametrize(("view", "most"), [(viz.summary, 20e6), (lambda layer: viz.explore(np.eye(8), layer), 60e6)])
def test_the_scratch_of_29_megabytes_of_offsets(make, view, most):
    """The explorer's figure includes copies of its page, which has 10 MB."""
    layer = make()
    tracemalloc.start()
    try:
        view(layer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert layer.offset.nbytes > 28e6 and peak < most


@pytest.mark.parametrize("taps", [1, 100, 500])
def test_tiles_of_any_size_give_the_whole_layers_figures(taps, monkeypatch):
    monkeypatch.setattr(_sampler, "_TILE_TAPS", taps)
    offset, mask = RANDOM.normal(0, 2, (2, 36, 7, 9)), RANDOM.random((2, 18, 7, 9))
    (row,) = viz.summary(layer := viz.Layer(offset, 3, 1, 1, 1, mask))
    sizes, points = np.linalg.norm(offset.reshape(2, 2, 9, 2, 7, 9), axis=3), layer.points()
    outside = ((points <= -1) | (points >= (7, 9))).any(axis=-1)
    expected = sizes.mean(), sizes.max(), *sizes.mean(axis=(0, 2, 3, 4)), mask.mean(), outside.mean()
    np.testing.assert_allclose((row.mean_size, row.largest_size, *row.group_sizes, row.mask, row.outside), expected)
    np.testing.assert_allclose(layer.size_map(item=1), sizes[1].mean(axis=(0, 1)))
