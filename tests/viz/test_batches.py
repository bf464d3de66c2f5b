"""The views of ragged batches, volumes and regions."""

import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

import numbadcn as nd
from numbadcn import viz

SIZES = [(5, 7), (9, 3), (0, 6), (1, 1)]
BATCH = nd.Ragged.from_list(np.arange(2.0 * h * w).reshape(2, h, w) for h, w in SIZES)
VOLUME = np.arange(2 * 2 * 4 * 5 * 6).reshape(2, 2, 4, 5, 6)


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.mark.parametrize("padded", [False, True])
def test_items_have_their_true_sizes_one_scale_and_room(ax, padded):
    drawn = viz.plot_ragged(BATCH, channel=1, padded=padded, ax=ax)
    assert drawn.pop(2) is None
    boxes = [Bbox.from_extents(*np.array(image.get_extent())[[0, 3, 1, 2]]) for image in drawn]
    np.testing.assert_allclose([(box.height, box.width) for box in boxes], [(5, 7), (9, 3), (1, 1)])
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    np.testing.assert_array_equal(drawn[1].get_array(), BATCH[1][1])
    assert {image.get_clim() for image in drawn} == {(1, 69)}
    assert ("75% padding" in ax.get_title()) == padded


def test_long_empty_and_wild_batches(ax):
    assert len(viz.plot_ragged(nd.Ragged.from_list([np.full((3, 1, 2), np.inf)] * 101), ax=ax)) == 100
    assert ax.get_title() == "the first 100 of 101 items"
    assert viz.plot_ragged(BATCH[:0], padded=True, ax=ax) == []


@pytest.mark.parametrize(("axis", "places"), [(0, [1, 3]), (1, [1, 3]), (2, [1, 4])])
def test_slices(ax, axis, places):
    drawn = viz.plot_slices(VOLUME, axis=axis, item=1, slices=2, ax=ax)
    expected = [VOLUME[1].mean(axis=0).take(place, axis) for place in places]
    np.testing.assert_array_equal([image.get_array() for image in drawn], expected)
    assert [text.get_text() for text in ax.texts] == [f"{'zyx'[axis]} = {place}" for place in places]


def test_regions_are_drawn_where_the_raster_moves():
    regions = nd.im2col3d_regions((1, 1, 2, 3, 3), (1, 2, 2), padding=(0, 1, 1))[3:]
    source, (destination,) = viz.plot_regions(regions, (2, 3, 3), (4, 32), axes=Figure().subplots(2))
    moved = nd.raster(np.ones(18), regions, (4, 32), backend="reference")
    np.testing.assert_array_equal(destination.get_array().filled(-1) + 1, moved)
    assert [plane.get_array().count() for plane in source] == [9, 9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: viz.plot_ragged([VOLUME]), "batch is a list"),
        (lambda: viz.plot_ragged(BATCH, channel=2), "channel"),
        (lambda: viz.plot_slices(VOLUME[0, 0, 0]), r"volume has shape \(5, 6\)"),
        (lambda: viz.plot_slices(VOLUME, axis=3), "axis"),
        (lambda: viz.plot_regions([], (10**5, 10**5), 1), "source_shape .* elements to draw"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
