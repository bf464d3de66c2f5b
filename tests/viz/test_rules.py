"""The views show the pixels that a layer's rule reads."""

import numpy as np
import pytest
from matplotlib import pyplot

import numbadcn as nd
from numbadcn import viz
from tests.cases import layer
from tests.sampling.examples import RULES

ARGUMENTS = layer("float64", channels=1, filters=1, biased=False) | {"weight": np.ones((1, 1, 3, 3))}


def shown(name):
    return viz.Layer(ARGUMENTS["offset"], 3, padding=1, mask=ARGUMENTS["mask"], **RULES[name])


@pytest.mark.parametrize("name", RULES)
def test_readers_traces_and_footprints_are_the_operations_own(name):
    def response(image):
        return nd.deform_conv2d(**ARGUMENTS | {"input": image}, **RULES[name], backend="reference")[0, 0]

    impulse, image = np.zeros((1, 1, 5, 6)), ARGUMENTS["input"]
    impulse[..., 0, 5] = 1
    np.testing.assert_allclose(viz.readers(shown(name), (0, 5)), response(impulse), atol=1e-12)
    np.testing.assert_allclose((shown(name).footprint((1, 4)) * image).sum(), response(image)[1, 4], atol=1e-12)

    # Behind a layer that copies its input, a trace's points are the pixels that the samples read.
    points, weights = viz.trace([viz.Layer(np.zeros((1, 2, 5, 6)), 1), shown(name)], (1, 4), exact=True)
    np.testing.assert_allclose(weights @ image[0, 0][tuple(points.astype(int).T)], response(image)[1, 4], atol=1e-12)


def test_a_trace_ends_where_the_border_leads():
    offset = np.broadcast_to(np.array([-1.25, 7.25])[:, None, None], (1, 2, 5, 6))
    assert viz.trace(viz.Layer(offset, 1, border=("reflect", "circular")), (0, 0)).points.tolist() == [[0.75, 1.25]]


def test_plotted_taps_over_their_footprint():
    taps = viz.plot_taps(None, shown("cubic"), (2, 2), footprint=True)
    shades = taps.moved.axes.images[-1].get_array()
    np.testing.assert_array_equal(np.sign(shades.filled(0)), np.sign(shown("cubic").footprint((2, 2))))
    pyplot.close("all")
