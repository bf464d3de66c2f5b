"""Every operation, backend and path under other rules, against the reference; and that against `grid_sample`."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

import numbadcn as nd
from tests.cases import assert_close, check, check_gradients, for_columns, layer, random_array, with_grad
from tests.ops.test_dcnv3 import operands
from tests.ops.test_deform3d import volume
from tests.runners import Emulated, OnGpu, runner_params
from tests.sampling.examples import RULES, gaussian, lanczos, straight_through

pytestmark = pytest.mark.slow_emulation

FORWARD = pytest.mark.parametrize(
    "runner", runner_params("cpu", "emulated-explicit", "emulated-wgmma", "gpu-explicit", "gpu-mma", "gpu-wgmma")
)
BACKWARD = pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-explicit"))


def image(*dtype, **options):
    return nd.deform_conv2d, layer(*dtype, **{"size": (3, 4), "kernel": (2, 2), "sigma": 3, **options})


def signal():
    arrays = {"input": (2, 4, 7), "offset": (2, 6, 4), "mask": (2, 6, 4), "weight": (4, 2, 3), "bias": (4,)}
    return nd.deform_conv1d, {name: random_array(*shape) for name, shape in arrays.items()} | {
        "stride": 2,
        "padding": 1,
    }


def ragged():
    items = [layer(size=size, sigma=3) for size in ((2, 5), (3, 1))]
    batch, offset, mask = (
        nd.Ragged.from_list([item[name][0] for item in items]) for name in ("input", "offset", "mask")
    )
    return nd.var_conv2d, {"batch": batch, "weight": items[0]["weight"], "offset": offset, "mask": mask}


LAYERS = {
    "narrow groups": lambda: image(offset_groups=2),
    "128-byte slots": lambda: image("float16", channels=64, last=True),
    "64-byte slots": lambda: image("bfloat16", channels=32, last=True),
    "float64": lambda: image("float64", masked=False),
    "volume": lambda: (nd.deform_conv3d, volume("float16", size=(2, 2, 3), kernel=(1, 1, 2), padding=0)),
    "video": lambda: (nd.deform_conv3d, volume(axes="zx")),
    "signal": signal,
    "ragged": ragged,
    "DCNv4": lambda: operands(4, "float16", channels=8, offset_scale=1.5, softmax=True),
}
CASES = pytest.mark.parametrize(
    ("name", "rule"),
    [
        *(("narrow groups", rule) for rule in ("nearest", "straight through", "lanczos", "by axis")),
        *(("128-byte slots", rule) for rule in ("cosine, circular", "cubic", "widest")),
        *(("64-byte slots", "quadratic"), ("float64", "lanczos"), ("video", "quadratic"), ("signal", "cubic, reflect")),
        *itertools.product(("volume", "ragged", "DCNv4"), ("linear, symmetric", "cubic, reflect")),
    ],
)


@FORWARD
@CASES
def test_results(runner, name, rule):
    operation, arguments = LAYERS[name]()
    if name == "ragged":
        found = runner(operation, **arguments, **RULES[rule])
        assert_close(found.data, operation(**arguments, **RULES[rule], backend="reference").data)
    else:
        check(runner, arguments | RULES[rule], operation)


@BACKWARD
@CASES
def test_gradients(runner, name, rule):
    operation, arguments = LAYERS[name]()
    check_gradients(runner, operation, arguments | RULES[rule], deterministic=len(rule) % 2)


@pytest.mark.parametrize("kind", [Emulated, pytest.param(OnGpu, marks=pytest.mark.gpu)], ids=["emulated", "gpu"])
@pytest.mark.parametrize(("path", "options"), [("staged", {"channels": 128}), ("direct", {"channels": 8, "groups": 8})])
@pytest.mark.parametrize("rule", ["cosine, circular", "cubic, reflect"])
def test_the_other_gpu_paths(kind, path, options, rule):
    check(kind(path), image("float16", filters=8, last=True, **options)[1] | RULES[rule])


@BACKWARD
@pytest.mark.parametrize("rule", [{}, RULES["lanczos"]], ids=["default", "lanczos"])
def test_columns_and_their_adjoint(runner, rule):
    arguments = for_columns(image()[1]) | rule
    check(runner, arguments, nd.deform_im2col)
    arguments = with_grad(nd.deform_im2col, arguments)
    expected, columns = check_gradients(runner, nd.deform_im2col, arguments).input, arguments.pop("grad_output")
    assert_close(
        runner(nd.deform_col2im, columns=columns, output_size=arguments.pop("input").shape[2:], **arguments), expected
    )


@FORWARD
@pytest.mark.parametrize("rule", ["cosine, circular", "cubic", "cubic, reflect"])
def test_wild_offsets(runner, rule):
    arguments = image("float16", channels=64, last=True, types={"offset": "float32"})[1] | RULES[rule]
    arguments["offset"][0, 0, 0] = np.inf, -np.inf, 2**30, -3e38, 2**29
    arguments["offset"][0, :2, 1, :2] = [[np.nan, np.nan], [np.inf, 0.5]]
    found, expected = runner(nd.deform_conv2d, **arguments), nd.deform_conv2d(**arguments, backend="reference")
    assert np.isnan(found).any(axis=1).sum() == 1
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    assert_close(np.nan_to_num(found), np.nan_to_num(expected))


@BACKWARD
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_deterministic_sums_have_room_for_any_weights_on_one_pixel(runner, scale):
    rule = {"interpolation": nd.interpolation(lambda t: scale + 0 * t, width=3), "border": "replicate"}
    arguments = image(size=(1, 1), channels=1, filters=1, masked=False)[1] | rule
    check_gradients(runner, nd.deform_conv2d, arguments, deterministic=True, only="input")


@BACKWARD
@pytest.mark.parametrize(
    "read",
    [
        lambda i, n: i * 2**30,
        lambda i, n: i + 2**40,
        lambda i, n: n,
        lambda i, n: (i - 2**62 - 2**62) // (i % 3 - 1),
        lambda i, n: 0,
    ],
)
def test_no_border_reads_out_of_bounds(runner, read):
    check(runner, image()[1] | {"border": nd.border(read)})


@pytest.mark.parametrize("border", ["replicate", "reflect", "symmetric", "circular"])
@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
def test_zero_offsets_give_a_padded_convolution(interpolation, border):
    arguments = layer("float64", padding=2, sigma=0, masked=False)
    found = nd.deform_conv2d(**arguments, interpolation=interpolation, border=border)
    padded = np.pad(
        arguments["input"],
        [(0, 0), (0, 0), (2, 2), (2, 2)],
        {"replicate": "edge", "circular": "wrap"}.get(border, border),
    )
    assert_close(found, nd.conv2d(padded, arguments["weight"], arguments["bias"]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("border", ["zeros", "replicate", "reflect", "symmetric"])
@pytest.mark.parametrize(("interpolation", "axes"), [("nearest", 2), ("bilinear", 2), ("bicubic", 2), ("bilinear", 3)])
def test_against_grid_sample(torch, backend, interpolation, border, axes):
    random, size, aligned = np.random.default_rng(0), np.array([4, 5, 6][:axes]), border == "reflect"
    given = {"input": random.normal(size=(2, 3, *size)), "points": random.uniform(-9, 14, (2, 1, 1, *[7] * axes, axes))}
    given["points"][..., :4, :] /= 4  # so that many are near the image
    image, points = (torch.tensor(each, requires_grad=True) for each in given.values())
    grid = 2 * points / torch.tensor(size - 1) - 1 if aligned else (2 * points + 1) / torch.tensor(size) - 1
    padding = {"zeros": "zeros", "replicate": "border"}.get(border, "reflection")
    expected = torch.nn.functional.grid_sample(image, grid[:, 0, 0].flip(-1), interpolation, padding, aligned)
    expected.backward(grad := torch.tensor(random.normal(size=expected.shape)))

    given |= {"interpolation": interpolation, "border": border, "backend": backend}
    found = nd.sample_backward(grad.numpy(), **given)
    for own, theirs in (
        (nd.sample(**given), expected.detach()),
        (found.input, image.grad),
        (found.points, points.grad),
    ):
        np.testing.assert_allclose(own, theirs, atol=1e-12)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_against_scipys_quadratic_spline_on_a_torus(backend):
    plane, points = random_array(4, 5).astype("f8"), 9 * random_array(50, 2).astype("f8")
    rule = RULES["quadratic"] | {"border": "circular", "backend": backend}
    expected = ndimage.map_coordinates(plane, points.T, order=2, mode="grid-wrap", prefilter=False)
    assert_close(nd.sample(plane[None, None], points[None, None, None], **rule)[0, 0], expected)


@pytest.mark.parametrize("backend", ["reference", "cpu", "emulator"])
def test_ties_and_kinks(backend):
    squares, points = np.arange(6.0)[None, None] ** 2, np.array([1.5, 2, 2.5]).reshape(1, 1, 1, 3, 1)

    def values_and_slopes(interpolation):
        given = {"input": squares, "points": points, "interpolation": interpolation, "backend": backend}
        return nd.sample(**given).ravel().tolist(), nd.sample_backward(
            np.ones((1, 1, 3)), **given
        ).points.ravel().tolist()

    assert values_and_slopes("nearest") == ([4, 4, 9], [0, 0, 0])
    assert values_and_slopes(straight_through) == ([4, 4, 9], [3, 5, 5])
    for tent in (
        "linear",
        nd.interpolation(lambda t: np.maximum(1 - np.abs(t), 0), width=3),
        nd.interpolation(lambda t: np.where(t > 0, 1 - t, 1 + t)),
    ):
        assert values_and_slopes(tent) == ([2.5, 4, 6.5], [3, 5, 5])


@BACKWARD
@pytest.mark.parametrize("rule", [lanczos, gaussian(2)], ids=["lanczos", "gaussian"])
def test_slopes_are_accurate_at_the_tiny_offsets_with_which_training_starts(runner, rule):
    check_gradients(
        runner, nd.deform_conv2d, image(offset_groups=2, sigma=1e-5)[1] | RULES["lanczos"] | {"interpolation": rule}
    )
