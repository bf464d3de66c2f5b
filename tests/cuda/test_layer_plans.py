"""The plans that only layers get: a first layer's joined rows, and a depthwise transposed layer's merged phases."""

import ml_dtypes
import numpy as np
import pytest

import numbadcn as nd
from numbadcn import layers
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans.costs import NS
from numbadcn.cuda.plans.paths import rows
from numbadcn.ops.explaining import prepare
from numbadcn.problems.network import in_order
from tests.cases import assert_close, assert_same_wild, channels_last, random_array
from tests.runners import H100, Emulated, OnGpu

RUNNERS = [
    pytest.param(Emulated(None, H100), id="emulated"),
    pytest.param(OnGpu(None, guard_bytes=256), id="gpu", marks=pytest.mark.gpu),
]


def kernels_of(layer, shape, dtype="float16"):
    (program,) = prepare(layer, Spec.dense(shape, dtype, True), backend="emulator").programs(H100)
    return [step.kernel.name.partition(".")[2] for step in in_order(program.steps)]


@pytest.fixture
def always_joined(monkeypatch):
    monkeypatch.setitem(NS, "staged byte", -1e12)


@pytest.mark.usefixtures("always_joined")
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("dtype", "layout", "shape", "kernel", "options"),
    [
        ("float16", channels_last, (2, 3, 5, 9), (7, 7), {"stride": 2, "padding": 3}),
        ("float16", np.asarray, (1, 4, 3, 8), (2, 3), {"dilation": (1, 2), "padding": ((0, 1), (3, 0))}),
        (ml_dtypes.bfloat16, lambda image: image[..., ::-1], (1, 1, 2, 3, 19), (2, 1, 17), {}),
    ],
)
def test_joined_rows(runner, dtype, layout, shape, kernel, options):
    image, weight = layout(random_array(*shape).astype(dtype)), random_array(16, shape[1], *kernel).astype(dtype)
    kind, operation = (layers.Conv2d, nd.conv2d) if len(kernel) == 2 else (layers.Conv3d, nd.conv3d)
    layer = kind(weight, **options)
    assert kernels_of(layer, shape)[0] == "pack_rows"
    assert_close(runner(layer, input=image), operation(image.astype("f8"), weight, **options, backend="reference"))


@pytest.mark.usefixtures("always_joined")
@pytest.mark.parametrize("runner", RUNNERS)
def test_joined_rows_go_in_slices_and_keep_a_wild_value_in_its_window(runner, monkeypatch):
    monkeypatch.setattr(rows, "COPY_BYTES", 7000)
    image, weight = random_array(3, 3, 2, 24).astype("f2"), random_array(8, 3, 1, 7).astype("f2")
    image[0, 0, 0, 12], image[1, 2, 1, 0] = np.nan, np.inf
    layer = layers.Conv2d(weight, padding=(0, 3))
    assert kernels_of(layer, image.shape).count("pack_rows") > 1
    with np.errstate(invalid="ignore"):
        expected = nd.conv2d(image.astype("f8"), weight, padding=(0, 3), backend="reference")
    assert_same_wild(runner(layer, input=image), expected)


def test_rows_are_joined_only_where_that_saves_steps():
    stem, small = (layers.Conv2d(np.ones((64, 3, side, side)), stride=2) for side in (7, 2))
    assert kernels_of(stem, (1, 3, 512, 512)) == ["pack_rows", "convolve"]
    assert (
        kernels_of(small, (1, 3, 512, 512))
        == kernels_of(stem, (1, 3, 512, 512), "float32")
        == ["pack_image", "convolve"]
    )


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("dtype", "layout", "channels", "kernel", "options", "launches"),
    [
        ("float16", channels_last, 8, (1, 4, 4), {"stride": (1, 2, 2), "padding": (0, 1, 1)}, 1),
        ("float32", np.asarray, 3, (2, 2, 3), {"stride": (2, 2, 3)}, 1),
        ("float64", channels_last, 9, (1, 3, 5), {"stride": (1, 2, 2), "dilation": (1, 1, 3), "padding": (0, 1, 2)}, 4),
    ],
)
def test_a_depthwise_layers_phases_share_launches(runner, dtype, layout, channels, kernel, options, launches):
    image, weight = layout(random_array(2, channels, 2, 2, 3).astype(dtype)), random_array(channels, 1, *kernel)
    given = {"weight": weight, "bias": random_array(channels), "groups": channels, "activation": "relu", **options}
    layer = layers.ConvTranspose3d(**given)
    assert kernels_of(layer, image.shape, dtype) == ["direct"] * launches
    assert_close(runner(layer, input=image), nd.conv_transpose3d(image.astype("f8"), **given, backend="reference"))
