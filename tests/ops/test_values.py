"""Results that can be worked out on paper, and wild values, on every backend and path."""

import numpy as np
import pytest
from scipy import signal

import numbadcn as nd
from numbadcn.cuda.plans.paths import deform_columns
from tests.cases import assert_close, exact, layer


@pytest.fixture(params=["narrow", "planar", "resample"], autouse=True)
def _each_im2col_kernel(request, runner, monkeypatch):
    """These few channels would only reach the first."""
    if request.param != "narrow":
        if runner.path != "explicit":
            pytest.skip("no im2col kernel")
        monkeypatch.setattr(deform_columns, "_MOST_NARROW_CHANNELS", 0)
        by_pixel = request.param == "resample"
        monkeypatch.setattr(deform_columns, "_by_pixel", lambda _, layer: by_pixel and layer.product.groups == 1)


ONE = np.ones((1, 1, 1, 1), np.float32)


@pytest.mark.parametrize(("moved", "centre"), [(None, 7), (2, 12), (3, 8)])
def test_offsets_are_dy_then_dx_for_each_tap(runner, moved, centre):
    weight, offset = np.zeros((1, 1, 3, 3), np.float32), np.zeros((1, 18, 5, 5), np.float32)
    weight[0, 0, 0, 1] = 1
    if moved:
        offset[:, moved] = 1
    image = np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5)
    assert runner(nd.deform_conv2d, input=image, offset=offset, weight=weight, padding=1)[0, 0, 2, 2] == centre


@pytest.mark.parametrize("axis", [0, 1])
def test_samples_fade_at_the_border(runner, axis):
    offset = np.zeros((5, 2, 1, 1), np.float32)
    offset[:, axis, 0, 0] = -0.5, -1, 0, 1, 0.75
    result = runner(nd.deform_conv2d, input=ONE.repeat(5, axis=0), offset=offset, weight=ONE)
    assert result.ravel().tolist() == [0.5, 0, 1, 0, 0.25]


def test_zero_offsets_give_the_plain_convolution(runner):
    arguments = layer(sigma=0, masked=False, biased=False)
    padded = np.pad(arguments["input"][0].astype(np.float64), ((0, 0), (1, 1), (1, 1)))
    plain = np.concatenate([signal.correlate(padded, kernel, "valid", "direct") for kernel in arguments["weight"]])
    assert_close(runner(nd.deform_conv2d, **arguments), plain[None])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_far_offsets_sample_zero(runner, dtype):
    arguments = layer(dtype, size=(4, 6), biased=False, types={"offset": "float32"})
    arguments["input"][...] = np.inf  # nothing may read the image, even with a weight of zero
    far = [65000, 1e30, np.inf, 2**31, 2**32, 2**30]
    arguments["offset"][0, 0::2, 0], arguments["offset"][0, 0::2, 1] = far, np.negative(far)
    arguments["offset"][0, 1::2, 2], arguments["offset"][0, 1::2, 3] = far, np.negative(far)
    assert not runner(nd.deform_conv2d, **arguments).any()


@pytest.mark.parametrize(("dtype", "activation"), [("float32", None), ("bfloat16", "relu6"), ("float64", "relu")])
def test_a_nan_offset_spoils_only_its_outputs(runner, dtype, activation):
    arguments = layer(dtype, channels=2, filters=2, groups=2, offset_groups=2, size=(7, 7), activation=activation)
    offset, spoiled = arguments["offset"], np.zeros((1, 2, 7, 7), bool)
    offset[0, 8:10, 3, 3] = np.nan, 0
    offset[0, 0:2, 0, 3] = np.nan, 0  # the plain tap is in the padding
    offset[0, 18:20, 0, 0] = np.nan, np.nan
    offset[0, 34:36, 2, 5] = 0.5, np.nan  # the last tap, which the fused kernel's padding repeats
    spoiled[0, 0, 3, 3] = spoiled[0, 0, 0, 3] = spoiled[0, 1, 0, 0] = spoiled[0, 1, 2, 5] = True
    offset[0, 8:10, 5, 5] = np.nan, 50  # these three are outside along the other axis
    offset[0, 8:10, 5, 1] = -np.inf, np.nan
    offset[0, 8:10, 6, 0] = np.nan, -1
    result, expected = runner(nd.deform_conv2d, **arguments), exact(nd.deform_conv2d, arguments)
    np.testing.assert_array_equal(np.isnan(result), spoiled)
    assert_close(result[~spoiled], expected[~spoiled])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("pixel", [(0, 0), (2, 3), (4, 5)])
def test_an_infinite_pixel_touches_only_samples_with_it_as_a_corner(runner, dtype, pixel):
    arguments = layer(dtype, batch=2, channels=2, filters=2, groups=2, kernel=(1, 1), padding=0, sigma=1)
    places = np.random.default_rng(1).choice([-1.5, -1, -0.5, 0, 0.5, 1], (2, 2, 5, 6)) + np.reshape(pixel, (2, 1, 1))
    arguments["offset"] = (places - np.indices((5, 6))).astype(dtype)
    arguments["input"][(1, 0, *pixel)] = np.inf
    distance = np.reshape(pixel, (2, 1, 1)) - np.floor(places[1])
    touched = np.zeros((2, 2, 5, 6), bool)
    touched[1, 0] = (((distance == 0) | (distance == 1)) & (places[1] > -1)).all(axis=0)
    assert touched.any()
    np.testing.assert_array_equal(~np.isfinite(runner(nd.deform_conv2d, **arguments)), touched)


def test_an_infinite_channel_stays_in_its_group_where_that_does_not_fill_a_slot(runner):
    arguments = layer("float16", channels=48, filters=2, groups=2, size=(3, 4), kernel=(1, 1), padding=0, last=True)
    arguments["input"][0, 24] = np.inf
    assert np.isfinite(runner(nd.deform_conv2d, **arguments)).all(axis=(0, 2, 3)).tolist() == [True, False]


@pytest.mark.parametrize(("dtype", "width"), [("float16", 2100), ("bfloat16", 600), ("float32", 2**18)])
def test_the_fraction_keeps_its_bits_far_along_a_row(runner, dtype, width):
    stride, fraction = width // 40 | 1, 0.25 + (dtype == "float32") / 1024
    count = -(-width // stride)
    image = (np.arange(width) % 2).astype(dtype).repeat(8).reshape(1, 1, width, 8).transpose(0, 3, 1, 2)
    offset = np.broadcast_to(np.array([0, fraction], dtype)[:, None, None], (1, 2, 1, count))
    weight = np.eye(1, 8, dtype=dtype)[..., None, None]
    result = runner(nd.deform_conv2d, input=image, offset=offset, weight=weight, stride=(1, stride))
    assert result.ravel().tolist() == np.resize([fraction, 1 - fraction], count).tolist()


def test_offsets_are_not_rounded_to_the_images_type(runner):
    image = np.zeros((1, 1, 1, 200), np.float16)
    image[..., 151] = 1
    offset = np.array([0, 150 + 1 / 64], np.float32).reshape(1, 2, 1, 1)
    assert runner(nd.deform_conv2d, input=image, offset=offset, weight=ONE, stride=200) == 1 / 64


def test_half_precision_is_summed_in_float32(runner):
    image = np.full((1, 256, 1, 1), 30000, np.float16)
    weight = np.repeat(np.array([1, -1], np.float16), [129, 127]).reshape(1, 256, 1, 1)
    assert runner(nd.deform_conv2d, input=image, offset=np.zeros((1, 2, 1, 1), np.float16), weight=weight) == 60000
