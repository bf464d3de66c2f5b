"""Accuracy holds for each image, channel and region alone, and a value that is not finite spoils only its own."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.plans import chunks
from tests.cases import (
    LOUDNESS,
    assert_same_wild,
    check_local_gradient,
    exact,
    layer,
    random_array,
    with_grad,
)
from tests.runners import runner_params

RUNNERS = pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-explicit"))
LARGE_RUNNERS = pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit"))


@RUNNERS
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow), "float64"])
def test_quiet_parts_of_a_gradient_keep_their_accuracy(runner, dtype, deterministic):
    arguments = layer(
        dtype, batch=2, channels=2, filters=2, groups=2, size=(2, 16), kernel=(1, 1), padding=0, sigma=0.4
    )
    check_local_gradient(runner, arguments | {"deterministic": deterministic}, 1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("runner", runner_params("gpu-wgmma"))
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("offset_groups", [1, 4, 8])
@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_quiet_parts_of_a_layer_of_a_real_size(runner, dtype, groups, offset_groups, deterministic):
    case = {"groups": groups, "offset_groups": offset_groups, "last": True, "sigma": 0.5}
    arguments = layer(dtype, batch=12, channels=64, filters=64, size=(64, 72), **case)
    check_local_gradient(runner, arguments | {"deterministic": deterministic}, LOUDNESS[dtype], margin=5)


@pytest.mark.parametrize("runner", runner_params("emulated-explicit", "gpu-explicit"))
def test_a_deterministic_item_in_several_chunks(runner, monkeypatch):
    """A later chunk's terms are far larger than those that an earlier one has added to the same pixels."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 600)
    arguments = layer(channels=2, filters=2, groups=2, size=(3, 13), kernel=(2, 2), padding="same", sigma=0.4)
    check_local_gradient(runner, arguments | {"deterministic": True}, 1e-12)


def grouped(groups, axes, dtype, size):
    sides, kernel = (1,) * (axes - 2) + size, (1,) * (axes - 1) + (2,)
    shapes = {"input": (1, 64, *sides), "offset": (1, 2 * axes, *sides), "weight": (64, 64 // groups, *kernel)}
    return {name: (random_array(*shape) / 3).astype(dtype) for name, shape in shapes.items()} | {"padding": "same"}


def check_wild_groups(runner, arguments, operation):
    backward = getattr(nd, f"{operation.__name__}_backward")
    wild = with_grad(operation, arguments)
    wild["grad_output"][0, 21, ..., 1, 1] = np.inf
    assert_same_wild(runner(backward, **wild).input, exact(backward, wild).input)
    arguments["input"][0, 21, ..., 1, 1] = np.inf
    assert_same_wild(runner(operation, **arguments), exact(operation, arguments))


@RUNNERS
@pytest.mark.parametrize(("groups", "axes"), [(4, 2), (16, 3), (64, 2)])
def test_an_infinite_value_stays_in_its_weight_group(runner, groups, axes):
    check_wild_groups(runner, grouped(groups, axes, "float32", (2, 3)), getattr(nd, f"deform_conv{axes}d"))


@pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit", "gpu-wgmma"))
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("groups", [2, 16, 64])
def test_an_infinite_value_stays_in_its_weight_group_of_a_large_layer(runner, groups, dtype):
    check_wild_groups(runner, grouped(groups, 2, dtype, (160, 160) if runner.path else (9, 25)), nd.deform_conv2d)


def off_the_corner(count, dtype="float32", channels=1):
    """Samples that a "replicate" border sends to one pixel, with equal terms, so that every rounding goes one way."""
    return {
        "grad_output": np.full((1, channels, count // 1000, 1000), 0.3, dtype),
        "input": np.zeros((1, channels, 4, 4), dtype),
        "points": np.full((1, 1, 1, count // 1000, 1000, 2), -7.0, "float32"),
        "border": "replicate",
        "only": "input",
    }


@LARGE_RUNNERS
@pytest.mark.parametrize(
    ("dtype", "channels", "bound"),
    [("float32", 1, 4e-5), ("float32", 8, 4e-5), ("float64", 2, 4e-12), ("bfloat16", 8, 3.2e-2)],
)
def test_a_million_samples_on_one_pixel(runner, dtype, channels, bound):
    arguments = off_the_corner(10**6, dtype, channels)
    found = runner(nd.sample_backward, **arguments).input.astype("f8")
    np.testing.assert_allclose(found[..., 0, 0], float(arguments["grad_output"].flat[0]) * 10**6, bound)
    assert np.count_nonzero(found) == channels


@LARGE_RUNNERS
def test_a_million_samples_of_a_convolution_on_one_pixel(runner):
    """Between them are samples that land elsewhere. On the CPU this layer is cut into bands."""
    ones = np.ones((1, 8, 512, 512), np.float32)
    offset = np.zeros((1, 18, 512, 512), np.float32)
    offset[:, :8] = -600
    weight = np.full((8, 8, 3, 3), 0.3 / 8, np.float32)
    options = {"padding": 1, "border": "replicate", "only": "input"}
    found = runner(nd.deform_conv2d_backward, grad_output=ones, input=ones, offset=offset, weight=weight, **options)
    term = 8 * float(weight.flat[0])
    np.testing.assert_allclose(found.input[..., 0, 0], term * (4 * 512**2 + 2), 4e-5)
    np.testing.assert_allclose(found.input[..., 5:-5, 5:-5], term * 5, 4e-5)


def test_a_crowded_pixel_has_the_same_bits_on_any_number_of_threads():
    arguments, found = off_the_corner(10**5, channels=4), set()
    arguments["points"] = 5 * random_array(*arguments["points"].shape)
    try:
        for threads in (1, 2, 5):
            nd.set_num_threads(threads)
            found.add(nd.sample_backward(**arguments).input.tobytes())
    finally:
        nd.set_num_threads(None)
    assert len(found) == 1


@pytest.mark.slow
@pytest.mark.parametrize("runner", runner_params("emulated-explicit"))
@pytest.mark.parametrize(("capacity", "least_list"), [(4, 2048), (10**4, 2048), (10**4, 50), (16, 2)])
def test_carried_sums_are_put_back(runner, monkeypatch, capacity, least_list):
    monkeypatch.setattr("numbadcn.cuda.plans.backward.scatter._PERIOD_BITS", {"float32": 3})
    monkeypatch.setattr("numbadcn.cuda.plans.backward.scatter._MOST_CARRIES", capacity)
    monkeypatch.setattr("numbadcn.cuda.plans.backward.scatter._LEAST_LIST", least_list)
    check_local_gradient(runner, layer(batch=2, channels=4, filters=4, groups=4, size=(2, 16), sigma=0.3), 1e-6, 3)
    assert "backward.add_carries" in [build.kernel.name for build in runner.program.builds(runner.card)]


@LARGE_RUNNERS
def test_many_boxes_on_one_pixel(runner):
    grad, rois = np.full((5000, 4, 7, 7), 0.3, np.float32), np.tile(np.float32([0, -0.4, -0.4, 0.4, 0.4]), (5000, 1))
    arguments = {"input": np.zeros((1, 4, 6, 6), np.float32), "rois": rois, "offset": None, "output_size": 7}
    found = runner(nd.deform_roi_pool_backward, grad_output=grad, **arguments).input
    np.testing.assert_allclose(found[..., 0, 0], float(grad.flat[0]) * 5000 * 49, 4e-5)


@LARGE_RUNNERS
def test_a_million_values_accumulated_in_one_place(runner):
    values, regions = np.full(10**6, 0.3, np.float32), [nd.Region((1, 1, 10**6), 0, (0, 0, 1), 0, (0, 0, 0))]
    found = runner(nd.raster, input=values, regions=regions, shape=(1,), accumulate=True)
    np.testing.assert_allclose(found, float(values[0]) * 10**6, 1e-5)
