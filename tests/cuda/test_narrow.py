"""The direct path of deformable layers whose weight groups have few channels."""

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import check, exact, layer
from tests.cuda import test_depthwise
from tests.cuda.test_plans import kernels, plan

direct = test_depthwise.direct


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 3, "filters": 3, "batch": 2, "activation": "relu"},
        {"channels": 1, "filters": 18, "stride": 2, "dtype": "float16", "masked": False, "biased": False},
        {"channels": 3, "filters": 16, "offset_groups": 3, "kernel": (2, 3), "dtype": "bfloat16", "last": True},
        {"channels": 8, "filters": 6, "groups": 2, "offset_groups": 4, "dilation": (1, 2), "size": (4, 39)},
        {"channels": 6, "filters": 3, "groups": 3, "offset_groups": 2, "types": {"weight": "float64"}},
        {"channels": 1, "filters": 48, "kernel": (1, 1), "padding": 0, "last": True},
        {"channels": 1, "filters": 60, "kernel": (1, 2)},
        {"channels": 4, "filters": 20, "kernel": (2, 1), "dtype": "float16"},
        {"channels": 2, "filters": 2, "interpolation": "cubic", "border": "reflect"},
    ],
    ids=str,
)
def test_layers(direct, options):
    check(direct, layer(**options))


def test_wild_values_stay_in_their_own_weight_group(direct):
    arguments = layer(channels=4, filters=4, groups=2, offset_groups=2)
    arguments["offset"][0, :2, 1, 1], arguments["offset"][0, 20, 2, 2] = np.nan, np.inf
    finite = np.isfinite(direct(nd.deform_conv2d, **arguments))
    np.testing.assert_array_equal(finite, np.isfinite(exact(nd.deform_conv2d, arguments)))
    assert finite[0].all(axis=(1, 2)).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("shape", "filters", "is_narrow"),
    [
        ((8, 3, 256, 256), 16, True),
        ((8, 1, 256, 256), 64, True),
        ((8, 1, 256, 256), 72, False),
        ((1, 3, 16, 16), 16, False),
        ((8, 3, 256, 256), 200, False),
        ((8, 8, 256, 256), 8, False),
    ],
)
def test_the_path(shape, filters, is_narrow):
    names = [kernel.name for kernel in kernels(plan(shape, filters, "float32", last=False)[0])]
    assert ("forward.narrow" in names) == is_narrow
