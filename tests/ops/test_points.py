"""`sample`, `sample_conv` and `window_points`, on every backend and path."""

import numpy as np
import pytest
from scipy import ndimage

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from tests.cases import LAYOUTS, assert_close, channels_last, check, check_gradients, layer
from tests.runners import Emulated, runner_params

pytestmark = pytest.mark.slow_emulation
RUNNERS = pytest.mark.parametrize(
    "runner", runner_params("cpu", "emulated-explicit", "emulated-wgmma", "gpu-explicit", "gpu-wgmma")
)


def scattered(
    dtype="float32",
    channels=4,
    size=(3, 5),
    out=(2, 3),
    groups=(2, 2),
    taps=2,
    filters=0,
    moves="float32",
    last=False,
    **rule,
):
    """An operation and its arguments, for a batch of two. `groups` are the points' first two sides."""
    random = np.random.default_rng(0)
    image = random.normal(size=(2, channels, *size)).astype(dtype)
    arrays = {
        "input": channels_last(image) if last else image,
        "points": random.uniform(-1.5, np.add(size, 0.5), (*groups, taps, *out, len(size))).astype(moves),
        "mask": random.random((2, 2, taps, *out)).astype(dtype),
    }
    if filters:
        arrays |= {
            "weight": random.normal(size=(filters, channels, taps)).astype(dtype),
            "bias": np.ones(filters, dtype),
        }
    return (nd.sample_conv if filters else nd.sample), arrays | rule


CASES = {
    "an image": {},
    "one tap, channels-last": {"dtype": "float16", "channels": 32, "taps": 1, "last": True},
    "a signal at a plane of points": {"size": (6,), "moves": "float64"},
    "a volume at a list": {"dtype": "bfloat16", "size": (2, 3, 4), "out": (5,), "channels": 16},
    "an image at a volume, shared points": {"out": (2, 1, 3), "groups": (1, 1), "interpolation": "cubic"},
    "float64": {"dtype": "float64", "moves": "float64", "border": "circular"},
}


@RUNNERS
@pytest.mark.parametrize("filters", [0, 3], ids=["sum", "product"])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(runner, name, filters):
    operation, arguments = scattered(**CASES[name], filters=filters)
    result = check(runner, arguments, operation)
    assert (np.moveaxis(result, 1, -1) if "channels-last" in name else result).flags.c_contiguous
    if runner.path in (None, "explicit"):
        check_gradients(runner, operation, arguments, deterministic=bool(filters))


@RUNNERS
@pytest.mark.parametrize("layout", ["sliced", "flipped", "Fortran", "broadcast and read-only"])
def test_points_of_any_strides(runner, layout):
    operation, arguments = scattered(filters=3)
    arguments |= {name: LAYOUTS[layout](arguments[name]) for name in ("points", "mask", "weight")}
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments)


@RUNNERS
@pytest.mark.parametrize("filters", [0, 3], ids=["sum", "product"])
def test_a_float64_point_keeps_its_fraction_far_along_a_float32_image(runner, filters):
    operation, arguments = scattered(size=(1, 9000), moves="float64", filters=filters)  # float32 has 1e-3 px there
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments, only="points")


@pytest.mark.parametrize("name", ["an image", "a signal at a plane of points", "a volume at a list"])
def test_the_reference_against_scipy(name):
    given = scattered(**CASES[name] | {"dtype": "float64"})[1]
    expected = np.zeros((*given["input"].shape[:2], *given["mask"].shape[3:]))
    for item, channel in np.ndindex(expected.shape[:2]):
        own = item, 2 * channel // expected.shape[1]
        places = np.moveaxis(given["points"][own], -1, 0).astype("f8")
        samples = ndimage.map_coordinates(given["input"][item, channel], places, order=1, mode="grid-constant")
        expected[item, channel] = (samples * given["mask"][own]).sum(axis=0)
    assert_close(nd.sample(**given, backend="reference"), expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_windows_points_give_a_deformable_convolution_and_its_gradients(backend):
    geometry = {"stride": (2, 1), "padding": ((0, 2), (1, 1)), "dilation": (1, 2)}
    given = layer("float64", batch=2, groups=2, filters=4, offset_groups=2, kernel=(2, 3), **geometry)
    expected, out = nd.deform_conv2d(**given, activation="relu"), given["offset"].shape[2:]
    grads = nd.deform_conv2d_backward(expected, **given, activation="relu", output=expected)
    points = nd.window_points((5, 6), (2, 3), **geometry) + np.moveaxis(
        given["offset"].reshape(2, 2, 6, 2, *out), 3, -1
    )
    arguments = (
        given["input"],
        points,
        given["weight"].reshape(4, 2, 6),
        given["bias"],
        given["mask"].reshape(points.shape[:-1]),
    )
    assert_close(nd.sample_conv(*arguments, activation="relu", backend=backend), expected)
    found = nd.sample_conv_backward(expected, *arguments, activation="relu", output=expected, backend=backend)
    assert_close(np.moveaxis(found.points, -1, 3).reshape(grads.offset.shape), grads.offset)
    for name in ("input", "weight", "bias", "mask"):
        assert_close(getattr(found, name).ravel(), getattr(grads, name).ravel())


def test_shared_points_get_the_sum_of_their_gradients():
    given, grad = scattered("float64", groups=(1, 1), moves="float64")[1], np.ones((2, 4, 2, 3))
    apart = nd.sample_backward(grad, **given | {"points": np.tile(given["points"], (2, 2, 1, 1, 1, 1))})
    assert_close(nd.sample_backward(grad, **given).points, apart.points.sum((0, 1), keepdims=True))


def test_a_planar_result_in_several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64)
    check(Emulated(None), scattered()[1], nd.sample)


@pytest.mark.parametrize("filters", [0, 3], ids=["sum", "product"])
@pytest.mark.parametrize(
    "options", [{"out": (0, 3)}, {"size": (0, 4), "border": "circular"}], ids=["no points", "no pixels"]
)
def test_empty_arrays(mover, options, filters):
    operation, arguments = scattered(**options, filters=filters)
    result = mover(operation, **arguments)
    np.testing.assert_array_equal(result, np.full((2, filters or 4, *options.get("out", (2, 3))), filters > 0))
    assert not mover(getattr(nd, f"{operation.__name__}_backward"), grad_output=result + 1, **arguments).points.any()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"input": np.ones((2, 4))}, "input has shape"),
        ({"points": np.ones((2, 2, 2, 2, 3, 3))}, "a coordinate for each axis"),
        ({"points": np.ones((3, 2, 2, 2, 3, 2))}, "batch of 2, or 1"),
        ({"points": np.ones((2, 3, 2, 2, 3, 2)), "mask": None}, "groups to divide"),
        ({"mask": np.ones((2, 2, 2, 3, 2))}, "one value for each point"),
        ({"weight": np.ones((3, 4, 1, 2))}, r"expected \(O, C / groups, 2\)"),
        ({"points": np.broadcast_to(0.0, (2, 2, 2, 2**14, 2**14, 2)), "mask": None}, "2\\*\\*30 values"),
    ],
    ids=range(7),
)
def test_bad_shapes(changed, message):
    with pytest.raises(ValueError, match=message):
        nd.sample_conv(**scattered(filters=3)[1] | changed)


def test_a_signals_errors_have_its_own_shapes():
    with pytest.raises(ValueError, match=r"offset has shape \(1, 3, 5\); expected \(1, 3 \* offset groups, 3\)"):
        nd.deform_conv1d(np.ones((1, 2, 5)), np.ones((1, 3, 5)), np.ones((1, 2, 3)))
