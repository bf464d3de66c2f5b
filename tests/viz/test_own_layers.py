"""`record` and `explore` on a graph of `numbadcn.layers`."""

import numpy as np
import pytest
from scipy import special

import numbadcn as nd
from numbadcn import layers, viz
from tests.cases import assert_close, random_array

IMAGES, WEIGHT, PREDICTOR = random_array(2, 3, 8, 10), random_array(3, 3, 3, 3) / 5, random_array(27, 3, 3, 3) / 5
DCN, X = layers.DCN(WEIGHT, None, PREDICTOR, padding=1, mask_scale=2), layers.Input()


def sources(layer):
    return {link.source: bool(link.lost_at) for link in layer._origin.links}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_each_layer_has_the_offsets_that_it_ran_with(dtype):
    images, hidden = IMAGES.astype(dtype), layers.Activation("relu")(DCN(X) + X)
    moves = layers.Conv2d(PREDICTOR[:18], stride=2, padding=1)(hidden)
    model = layers.Model(X, layers.DeformConv2d(WEIGHT, stride=2, padding=1, modulated=False)(hidden, moves))
    first, second = viz.record(model, images)

    predicted = nd.conv2d(exact := images.astype("f8"), PREDICTOR, padding=1)
    assert_close(first.offset, predicted[:, :18])
    assert_close(first.mask, mask := 2 * special.expit(predicted[:, 18:]))
    values = np.maximum(nd.deform_conv2d(exact, predicted[:, :18], WEIGHT, padding=1, mask=mask) + exact, 0)
    assert_close(second.offset, nd.conv2d(values, PREDICTOR[:18], stride=2, padding=1))
    assert (second.mask, second.input_size, second.output_size) == (None, (8, 10), (4, 5))
    assert sources(second) == {0: False, -1: False}
    assert all(name in viz.explore(model, images)._page for name in ("Model[0]", "Model[4]"))


@pytest.mark.parametrize(
    ("between", "is_lost"),
    [
        (lambda x: layers.Resize(scale_factor=2)(layers.MaxPool2d(2)(x)), False),
        (lambda x: layers.concatenate([x[:, 1:], x[:, :1]]), False),
        (lambda x: x * layers.Reshape(3, 1, 1)(layers.GlobalAvgPool2d()(x)), False),
        (lambda x: X * layers.Reshape(3, 1, 1)(layers.GlobalAvgPool2d()(x)), True),
        (lambda x: x[:, :, ::-1], True),
        (layers.Permute(0, 1, 3, 2), True),
    ],
)
def test_a_trace_stops_where_pixels_are_moved(between, is_lost):
    assert sources(viz.record(layers.Model(X, DCN(between(DCN(X)))), IMAGES)[1])[0] == is_lost


def test_a_grid_sample_is_shown_and_a_resize_is_not():
    grid, grids = random_array(2, 4, 5, 2) / 2, layers.Input()
    model = layers.Model((X, grids), layers.Resize(9)(layers.GridSample(align_corners=True)(X, grids)))
    (layer,) = viz.record(model, IMAGES, grid)
    assert_close(layer.points()[:, 0, 0], (grid[..., ::-1] + 1) / 2 * (7, 9), 1e-5)
    with pytest.raises(ValueError, match="has no DCN"):
        viz.record(layers.Resize(9), IMAGES)
