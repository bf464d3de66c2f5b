"""With another rule in `sampling.rules`, every path, gradient and view follows it.

The reference knows only bilinear sampling with zeros. It still gives the right values: smoothstep is bilinear at a
warped offset, and a border is a padded image.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import viz
from numbadcn.cuda.plans.paths import deform_columns
from numbadcn.ops import dcn, deform, ragged
from numbadcn.sampling import rules
from tests.cases import TOLERANCE, assert_close, flat, for_columns, layer, random_array
from tests.ops.test_dcnv3 import operands
from tests.ops.test_deform3d import volume
from tests.runners import Emulated, OnGpu, runner_params

pytestmark = pytest.mark.slow_emulation

MARGIN = 8  # no offset here reaches further


@rules.interpolation
def smoothstep(t):
    near = 1 - np.abs(t)
    return near * near * (3 - 2 * near)


RULES = {  # by the mode of `np.pad` that stands for the border
    "constant": rules.Rule(smoothstep, rules.zeros),
    "wrap": rules.Rule(smoothstep, rules.border(lambda index, size: index % size)),
    "edge": rules.Rule(smoothstep, rules.border(lambda index, size: np.clip(index, 0, size - 1))),
}


@contextlib.contextmanager
def changed_rule(mode):
    with mock.patch.object(rules, "DEFAULT", RULES[mode]), contextlib.ExitStack() as afterwards:
        for check in (deform.check_columns, deform.check_convolution, dcn.check, ragged.check_deformed):
            check.cache_clear()
            afterwards.callback(check.cache_clear)
        yield


@pytest.fixture(params=RULES)
def mode(request):
    with changed_rule(request.param):
        yield request.param


def warped(offset):
    """The offset at which bilinear sampling gives smoothstep's value, and its slope."""
    whole, fraction = np.divmod(offset.astype(np.float64), 1)
    return whole + fraction**2 * (3 - 2 * fraction), 6 * fraction * (1 - fraction)


def expected(operation, arguments, mode):
    """The result, a gradient for it, and the operands' gradients. The stride is 1."""
    assert np.abs(arguments["offset"]).max() < MARGIN - 1
    axes = (1, 2) if operation is nd.dcnv3 else tuple(range(2, arguments["input"].ndim))
    widths = [(MARGIN, MARGIN) if axis in axes else (0, 0) for axis in range(arguments["input"].ndim)]
    middle = tuple(slice(before, -after or None) for before, after in widths)
    image, (offset, slope) = arguments["input"].astype(np.float64), warped(arguments["offset"])
    given = arguments | {name: np.pad(arguments[name], widths) for name in ("mask",) if name in arguments}
    given |= {"input": np.pad(image, widths, mode), "offset": np.pad(offset, widths), "backend": "reference"}

    result = operation(**given)[middle]
    grad = random_array(*result.shape).astype(arguments["input"].dtype)
    backward = getattr(nd, f"{operation.__name__}_backward")
    grads = {name: each for name, each in vars(backward(np.pad(grad, widths), **given)).items() if each is not None}
    sources = np.pad(np.arange(1, image.size + 1).reshape(image.shape), widths, mode)  # 0 for a zero
    grads["input"] = np.bincount(sources.ravel(), grads["input"].ravel())[1:].reshape(image.shape)
    grads["offset"] = grads["offset"][middle] * slope
    return result, grad, grads | {name: grads[name][middle] for name in ("mask",) if name in grads}


def assert_gradients(found, grads):
    for name, values in grads.items():
        own = flat(getattr(found, name))
        assert_close(own, values, 4 * TOLERANCE[own.dtype.name])


LAYERS = {
    "narrow groups": lambda: (nd.deform_conv2d, layer(offset_groups=2, size=(3, 4), sigma=1.5)),
    "wide, channels-last": lambda: (nd.deform_conv2d, layer("float16", channels=32, size=(3, 4), last=True, sigma=1.5)),
    "volume": lambda: (nd.deform_conv3d, volume()),
    "video": lambda: (nd.deform_conv3d, volume(axes="yx")),
    "DCNv3": lambda: operands(3),
}
RUNNERS = runner_params("cpu", "emulated-explicit", "emulated-wgmma", "gpu-explicit", "gpu-mma", "gpu-wgmma")
BACKWARD_RUNNERS = runner_params("cpu", "emulated-explicit", "gpu-explicit")


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", LAYERS)
def test_results(runner, name, mode):
    operation, arguments = LAYERS[name]()
    assert_close(runner(operation, **arguments), expected(operation, arguments, mode)[0])


@pytest.mark.parametrize("kind", [Emulated, pytest.param(OnGpu, marks=pytest.mark.gpu)], ids=["emulated", "gpu"])
@pytest.mark.parametrize(("path", "options"), [("staged", {"channels": 128}), ("direct", {"channels": 8, "groups": 8})])
def test_the_other_gpu_paths(kind, path, options, mode):
    arguments = layer("float16", filters=8, size=(3, 4), last=True, sigma=1.5, **options)
    assert_close(kind(path)(nd.deform_conv2d, **arguments), expected(nd.deform_conv2d, arguments, mode)[0])


@pytest.mark.parametrize("runner", BACKWARD_RUNNERS)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", ["narrow groups", "wide, channels-last", "volume", "DCNv3"])
def test_gradients(runner, name, deterministic, mode):
    operation, arguments = LAYERS[name]()
    _, grad, grads = expected(operation, arguments, mode)
    backward = getattr(nd, f"{operation.__name__}_backward")
    assert_gradients(runner(backward, grad_output=grad, **arguments, deterministic=deterministic), grads)


@pytest.mark.parametrize("runner", BACKWARD_RUNNERS)
@pytest.mark.parametrize("narrow_channels", [0, 4])
def test_columns(runner, mode, monkeypatch, narrow_channels):
    monkeypatch.setattr(deform_columns, "_MOST_NARROW_CHANNELS", narrow_channels)
    arguments = layer(channels=2 + bool(narrow_channels), biased=False, sigma=1.5)
    result = arguments["weight"].reshape(3, -1) @ runner(nd.deform_im2col, **for_columns(arguments))
    assert_close(result.reshape(1, 3, 5, 6), expected(nd.deform_conv2d, arguments, mode)[0])


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_ragged_batch(runner, mode):
    weight = layer()["weight"]
    items = [layer(size=size, biased=False, sigma=1.5) | {"weight": weight} for size in ((2, 5), (3, 1))]
    results, grad_outputs, grads = zip(*(expected(nd.deform_conv2d, item, mode) for item in items), strict=True)

    def packed(arrays):
        return nd.Ragged.from_list([array[0] for array in arrays])

    batch, offset, mask = (packed(item[name] for item in items) for name in ("input", "offset", "mask"))
    arguments = {"batch": batch, "weight": weight, "offset": offset, "mask": mask}
    assert_close(runner(nd.var_conv2d, **arguments).data, packed(results).data)
    if runner.path in (None, "explicit"):
        joined = {name: packed(each[name] for each in grads).data for name in ("input", "offset", "mask")}
        assert_gradients(runner(nd.var_conv2d_backward, grad_output=packed(grad_outputs), **arguments), joined)


@pytest.mark.parametrize("name", ["narrow groups", "video", "DCNv3"])
def test_pytorchs_differentiable_gradients(torch, name, mode):
    """They come from the composites, not from the kernels."""
    import numbadcn.torch

    operation, arguments = LAYERS[name]()
    _, grad, grads = expected(operation, arguments, mode)
    leaves = {name: torch.tensor(arguments[name], requires_grad=True) for name in grads}
    result = getattr(numbadcn.torch, operation.__name__)(**arguments | leaves)
    found = torch.autograd.grad(result, list(leaves.values()), torch.tensor(grad), create_graph=True)
    assert all(each.requires_grad for each in found[:2])
    assert_gradients(
        nd.Gradients(**{name: each.detach().numpy() for name, each in zip(leaves, found, strict=True)}), grads
    )


def test_the_views(mode):
    arguments = layer("float64", channels=1, filters=1, biased=False, sigma=1.5) | {"weight": np.ones((1, 1, 3, 3))}
    shown = viz.Layer(arguments["offset"], 3, padding=1, mask=arguments["mask"])
    impulse = np.zeros((1, 1, 5, 6))
    impulse[..., 0, 5] = 1
    response = functools.partial(expected, nd.deform_conv2d, mode=mode)
    np.testing.assert_allclose(viz.readers(shown, (0, 5)), response(arguments | {"input": impulse})[0][0, 0], atol=1e-6)

    # Behind a layer that copies its input, a trace's points are the pixels that the samples read.
    copy = viz.Layer(np.zeros((1, 2, 5, 6)), 1)
    points, weights = viz.trace([copy, shown], (1, 4), exact=True)
    found = weights @ arguments["input"][0, 0][tuple(points.astype(int).T)]
    np.testing.assert_allclose(found, response(arguments)[0][0, 0, 1, 4], atol=1e-6)
