"""`grid_sample`, `splat` and `correlate`, on every backend."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

import numbadcn as nd
from numbadcn.cuda.plans import warping
from tests.cases import (
    LAYOUTS,
    LOUDNESS,
    TOLERANCE,
    assert_close,
    assert_locally_close,
    channels_last,
    check,
    check_gradients,
    exact,
    random_array,
    with_grad,
)
from tests.runners import Emulated, OnGpu, runner_params
from tests.sampling.examples import RULES

pytestmark = pytest.mark.slow_emulation
RUNNERS = pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-explicit"))
LARGE_RUNNERS = pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit"))
FAMILY = pytest.mark.parametrize("name", ["grid_sample", "splat", "correlate"])
MODES = list(itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]))


def member(
    name, dtype="float32", channels=3, size=(3, 5), out=(2, 3), batch=2, groups=1, taps=1, radius=1, dilation=1,
    moves="float32", others=None, last=False, shared=False, sigma=None, seed=0, **rule,
):  # fmt: skip
    """One of the family, and its arguments. Points lie anywhere, or within about `sigma` of their own pixel."""
    random, arrange = np.random.default_rng(seed), channels_last if last else np.asarray
    shape = 1 if shared else batch, groups, taps, *out, len(size)
    points = random.uniform(-1.5, np.add(size, 0.5), shape)
    if sigma is not None:
        points = nd.window_points(out, 1) * np.divide(size, out) + random.normal(0, sigma, shape)
    image, values = (arrange(random.normal(size=(batch, channels, *sides))) for sides in (size, out))
    if name == "grid_sample":
        grid = np.broadcast_to((2 * points[:, 0, 0] + 1) / size - 1, (batch, *shape[3:]))[..., ::-1]
        modes = {"mode": rule.get("interpolation", "bilinear"), "padding_mode": rule.get("border", "zeros")}
        return nd.grid_sample, {"input": image.astype(dtype), "grid": grid.astype(moves, order="C")} | modes
    given = {"points": points.astype(moves)} | rule
    if name == "splat":
        mask = random.random((batch, *shape[1:-1])).astype(others or dtype)
        return nd.splat, given | {"input": values.astype(dtype), "size": size, "mask": mask}
    window = {"radius": radius, "dilation": dilation}
    return nd.correlate, given | {"query": values.astype(others or dtype), "input": image.astype(dtype)} | window


CASES = {
    "three planes": {},
    "one plane, no window": {"channels": 1, "radius": 0},
    "groups and taps": {"channels": 4, "groups": 2, "taps": 2, "shared": True},
    "channels past a vector": {"channels": 21, "batch": 1, "radius": (0, 1)},
    "channels-last": {"channels": 8, "last": True, "batch": 1, "groups": 2},
    "channels-last past a warp's team": {"dtype": "float16", "channels": 72, "last": True, "batch": 1, "radius": 0},
    "three channels, last": {"dtype": "bfloat16", "last": True, "others": "float32"},
    "many outputs of wide channels": {"channels": 16, "size": (2, 2), "out": (1, 35), "batch": 1, "radius": 0},
    "few outputs of wide channels": {"channels": 12, "size": (9, 11), "out": (2,), "radius": 0},
    "outputs past a tile": {"channels": 2, "size": (3, 40), "out": (3, 37), "batch": 1, "sigma": 0.3, "radius": 0},
    "float64": {"dtype": "float64", "moves": "float64", "channels": 10, "batch": 1, "border": "circular"},
    "float64 points": {"moves": "float64", "size": (1, 9000), "channels": 1, "batch": 1, "others": "float16"},
    "half points": {"moves": "float16", "dtype": "float16", "dilation": (3, 2)},
    "a signal at a plane": {"size": (6,), "radius": 2, "dilation": 2, "interpolation": "cubic"},
    "a volume at a list": {"size": (2, 3, 4), "out": (5,), "channels": 2, "batch": 1},
    "a bicubic volume": {"size": (2, 3, 4), "out": (1, 2, 2), "channels": 1, "radius": 0, "interpolation": "bicubic"},
    "an image at a volume": {"out": (2, 1, 3), "interpolation": ("nearest", "cubic"), "border": ("reflect", "zeros")},
}


@RUNNERS
@FAMILY
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(runner, name, case):
    operation, arguments = member(name, **CASES[case])
    result = check(runner, arguments, operation)
    is_last = CASES[case].get("last") and name != "correlate"
    assert (np.moveaxis(result, 1, -1) if is_last else result).flags.c_contiguous
    check_gradients(runner, operation, arguments)


@RUNNERS
@FAMILY
@pytest.mark.parametrize("case", ["three planes", "channels-last", "float64"])
def test_deterministic_sums(runner, name, case):
    operation, arguments = member(name, **CASES[case])
    if name == "splat":
        check(runner, arguments | {"deterministic": True}, operation)
    check_gradients(runner, operation, arguments, deterministic=True)


@RUNNERS
@FAMILY
def test_each_gradient_alone(runner, name):
    operation, arguments = member(name, batch=1)
    for only in {"input", "grid", "points", "mask", "query"} & arguments.keys():
        found = check_gradients(runner, operation, arguments, only=only)
        assert [each for each, gradient in vars(found).items() if gradient is not None] == [only]


@RUNNERS
@FAMILY
@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(runner, name, layout, channels):
    operation, arguments = member(name, channels=channels, radius=(0, 1))
    arguments = with_grad(operation, arguments)
    arguments |= {key: LAYOUTS[layout](each) for key, each in arguments.items() if isinstance(each, np.ndarray)}
    check_gradients(runner, operation, arguments)
    check(runner, {key: each for key, each in arguments.items() if key != "grad_output"}, operation)


@pytest.mark.slow
@RUNNERS
@FAMILY
@pytest.mark.parametrize("rule", RULES)
def test_other_rules(runner, name, rule):
    options = {key: each[-2:] if isinstance(each, tuple) else each for key, each in RULES[rule].items()}
    operation, arguments = member(name, batch=1, channels=2, **options)
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments)


WINDOWS = {
    "a smooth flow": {"channels": 16, "size": (5, 12), "out": (5, 12), "batch": 1, "sigma": 0.5, "radius": 2},
    "scattered points in two items": {"channels": 20, "size": (30, 40), "out": (3, 3)},
    "channels past a slab": {"channels": 72, "last": True, "batch": 1, "others": "float16", "moves": "float64"},
    "groups of halves": {"dtype": "bfloat16", "channels": 32, "groups": 2, "shared": True, "out": (7,)},
    "dilated and cubic": {"dtype": "float16", "channels": 16, "dilation": (5, 2), "interpolation": "cubic"},
    "a row of whole pixels": {"channels": 16, "radius": (0, 5), "interpolation": "nearest", "out": (2, 1, 3)},
    "a patch for one warp": {"channels": 16, "radius": (12, 10), "batch": 1, "out": (1, 2)},
}


@RUNNERS
@pytest.mark.parametrize("case", WINDOWS)
def test_wide_windows(runner, case):
    """On a GPU these go to the tensor cores."""
    operation, arguments = member("correlate", **WINDOWS[case])
    assert nd.explain(operation, **arguments, backend="emulator").instruction == "mma"
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments, deterministic=case == "channels past a slab")


@pytest.mark.slow
@LARGE_RUNNERS
@pytest.mark.parametrize("sigma", [0.3, 4, None])
def test_rafts_lookup(runner, sigma):
    options = {"channels": 256, "size": (17, 22), "out": (17, 22), "radius": 4, "sigma": sigma}
    check(runner, arguments := member("correlate", **options)[1], nd.correlate)
    check_gradients(runner, nd.correlate, arguments)


def test_the_reference_correlates_as_scipy_samples():
    given = member(
        "correlate", "float64", channels=4, groups=2, taps=2, moves="float64", radius=(1, 2), dilation=(2, 1)
    )[1]
    expected = np.zeros((2, 2, 2, 3, 5, 2, 3))
    for item, channel, tap, i, j in np.ndindex(2, 4, 2, 3, 5):
        places = np.moveaxis(given["points"][item, channel // 2, tap] + (2 * (i - 1), j - 2), -1, 0)
        samples = ndimage.map_coordinates(given["input"][item, channel], places, order=1, mode="grid-constant")
        expected[item, channel // 2, tap, i, j] += samples * given["query"][item, channel]
    assert_close(nd.correlate(**given, backend="reference"), expected.reshape(2, 2, 30, 2, 3))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_three_are_derivatives_of_one_sum(backend):
    options = {"dtype": "float64", "channels": 4, "groups": 2, "taps": 3, "interpolation": "cubic", "border": "reflect"}
    given, image = member("splat", **options)[1], member("correlate", **options)[1]["input"]
    query, points, mask, size = map(given.pop, ("input", "points", "mask", "size"))
    given |= {"backend": backend}
    total = np.vdot(query, nd.sample(image, points, mask, **given))
    assert np.vdot(image, nd.splat(query, points, size, mask, **given)) == pytest.approx(total, 1e-12)
    assert np.vdot(mask, nd.correlate(query, image, points, **given)) == pytest.approx(total, 1e-12)


def in_pytorch(torch, arguments):
    """The result and both gradients of PyTorch's `grid_sample`."""
    leaves = [torch.tensor(arguments[key], requires_grad=True) for key in ("input", "grid")]
    result = torch.nn.functional.grid_sample(*leaves, *map(arguments.get, ("mode", "padding_mode", "align_corners")))
    found = result, *torch.autograd.grad(result, leaves, torch.tensor(arguments["grad_output"]))
    return [each.detach().numpy().astype("f8") for each in found]


def check_against_pytorch(torch, runner, image, grid, modes):
    arguments = {"input": image, "grid": grid} | dict(
        zip(("mode", "padding_mode", "align_corners"), modes, strict=True)
    )
    result = runner(nd.grid_sample, **arguments)
    arguments["grad_output"] = random_array(*result.shape).astype(image.dtype)
    gradients, bound = runner(nd.grid_sample_backward, **arguments), 20 * TOLERANCE[image.dtype.name]
    for found, expected in zip((result, gradients.input, gradients.grid), in_pytorch(torch, arguments), strict=True):
        np.testing.assert_allclose(found, expected, bound, bound)


def ties(size, aligned):
    """Coordinates at each half of a pixel, to beyond two mirror images; and some between, and some far away."""
    halves = np.arange(-4 * size, 6 * size + 1) / 2
    on_pixels = 2 * halves / max(size - 1, 1) - 1 if aligned else (2 * halves + 1) / size - 1
    return np.concatenate([on_pixels, [-0.83, 0.41, 1.07, -1, 1, -1025.25, 4096.5]])


@pytest.mark.parametrize("runner", runner_params("reference", "cpu", "emulated-explicit", "gpu-explicit"))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("modes", MODES, ids=str)
def test_ties_and_edges_are_pytorchs(torch, runner, dtype, modes):
    """In float32, a side of 4 or 5 makes every tie exact. PyTorch's own kernels round the others differently."""
    for size in [(5, 3) if modes[2] else (4, 2), (1, 2) if dtype == "float32" else (3, 7)]:
        y, x = (ties(side, modes[2]) for side in size)
        pairs = np.stack(np.meshgrid(x, y), -1).reshape(1, 1, -1, 2)
        grid = pairs[:, :, :: 13 if isinstance(runner, Emulated) else 1].astype(dtype)
        check_against_pytorch(torch, runner, random_array(1, 2, *size).astype(dtype), grid, modes)


@pytest.mark.parametrize("runner", runner_params("reference", "cpu", "gpu-explicit"))
@pytest.mark.parametrize("modes", [each for each in MODES if each[0] != "bicubic"], ids=str)
def test_volumes_are_pytorchs(torch, runner, modes):
    size = (2, 3, 5) if modes[2] else (1, 2, 4)
    grid = np.stack(
        [np.random.default_rng(side).choice(ties(side, modes[2]), (2, 4, 5, 20)) for side in size[::-1]], -1
    )
    check_against_pytorch(torch, runner, random_array(2, 2, *size).astype("f8"), grid, modes)


@LARGE_RUNNERS
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_float32_rounds_to_a_tie_as_pytorch_does(torch, runner, mode, aligned):
    """No tie of these sides is exact. The grid halves the image, or leaves it as it is."""
    sides = [np.arange(1, side - 1) + 0.5 * (mode == "nearest") for side in (14, 22)]
    y, x = ((2 * at + 1 - aligned) / (side - aligned) - 1 for at, side in zip(sides, (14, 22), strict=True))
    grid = np.stack(np.meshgrid(x, y), -1)[None].astype("f4")
    check_against_pytorch(torch, runner, random_array(1, 1, 14, 22), grid, (mode, "zeros", aligned))


@pytest.mark.parametrize("runner", runner_params("reference", "cpu", "emulated-explicit", "gpu-explicit"))
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_any_finite_point_reaches_the_border(runner, mode):
    image, far = random_array(1, 1, 3, 4), np.float32([1e6, 1e12, 3e38])
    grid = np.stack([np.concatenate([far, -far]), np.zeros(6, "f4")], -1)[None]
    found = runner(nd.grid_sample, input=image, grid=grid, mode=mode, padding_mode="border")
    assert_close(found[0, 0], image[0, 0, 1, [-1, -1, -1, 0, 0, 0]])
    assert not runner(nd.grid_sample, input=image, grid=grid, mode=mode).any()
    assert np.isfinite(runner(nd.grid_sample, input=image, grid=grid, mode=mode, padding_mode="reflection")).all()
    periods = np.float64([[[0.25 + 4 * 2.0**38, 0.5 - 4 * 2.0**30], [0.25, 0.5]]])
    mirrored = runner(nd.grid_sample, input=image, grid=periods, mode=mode, padding_mode="reflection")
    assert_close(mirrored[..., 0], mirrored[..., 1])


@RUNNERS
@pytest.mark.parametrize("padding_mode", ["zeros", "reflection"])
def test_a_float32_grid_keeps_its_bits_far_along_an_image(runner, padding_mode):
    arguments = member("grid_sample", size=(2, 30000), channels=1, batch=1, out=(1, 20))[1]
    check(runner, arguments | {"padding_mode": padding_mode}, nd.grid_sample)


def test_our_names_keep_our_conventions():
    image, on_a_half = np.float32([[[1, 3, 7, 15]]]), np.float32([[[-0.5], [-0.75]]])
    assert nd.grid_sample(image, on_a_half, "nearest").tolist() == [[[1, 1]]]
    assert nd.grid_sample(image, on_a_half, nd.interpolation("nearest")).tolist() == [[[3, 1]]]
    slopes = (
        nd.grid_sample_backward(image[..., :2] * 0 + 1, image, on_a_half, "bilinear", each)
        for each in ("border", "replicate")
    )
    assert [each.grid[0, 1, 0] for each in slopes] == [0, 4]


def assert_wild_alike(found, expected):
    np.testing.assert_array_equal(np.isfinite(found), finite := np.isfinite(expected))
    assert_close(found[finite], expected[finite], 4e-5)


def check_wild(runner, operation, arguments):
    backward, forward = getattr(nd, f"{operation.__name__}_backward"), arguments.copy()
    del forward["grad_output"]
    assert_wild_alike(runner(operation, **forward), exact(operation, forward))
    found = runner(backward, **arguments)
    for key, expected in vars(exact(backward, arguments)).items():
        if expected is not None:
            assert_wild_alike(getattr(found, key), expected)


@RUNNERS
@FAMILY
@pytest.mark.parametrize("channels", [2, 16])
@pytest.mark.parametrize("border", ["zeros", "border"])
def test_wild_points(runner, name, channels, border):
    operation, arguments = member(name, channels=channels, batch=1, out=(2, 5), last=channels > 2, border=border)
    arguments = with_grad(operation, arguments)
    points = arguments["grid" if name == "grid_sample" else "points"].reshape(-1, 2)
    points[:7] = [[np.nan, 0.5], [np.inf, 0.5], [0.5, -np.inf], [1e30, 0.5], [np.nan, 1e20], [np.nan] * 2, [-3e9, 0]]
    check_wild(runner, operation, arguments)


@RUNNERS
@FAMILY
@pytest.mark.parametrize("channels", [2, 16])
@pytest.mark.parametrize("operand", ["input", "query", "grad_output"])
def test_an_infinite_value_spoils_only_its_own(runner, name, channels, operand):
    operation, arguments = member(
        name, channels=channels, batch=1, size=(2, 9), out=(2, 9), sigma=0.3, last=channels > 2
    )
    arguments = with_grad(operation, arguments)
    arguments.get(operand, arguments["input"])[0, 0, ..., 0, 0] = np.inf
    check_wild(runner, operation, arguments)


@RUNNERS
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("channels", [2, 8])
def test_quiet_parts_of_a_splat_keep_their_accuracy(runner, channels, deterministic):
    arguments = member("splat", channels=channels, size=(2, 16), out=(2, 16), sigma=0.3, last=channels > 2)[1]
    for quiet in (arguments["input"][0, 0], arguments["input"][1, :, :, 8:]):
        quiet *= LOUDNESS["float32"]
    found = runner(nd.splat, **arguments, deterministic=deterministic)
    assert_locally_close(found, exact(nd.splat, arguments), (slice(0, 6), slice(10, None)), 1e-5)


@LARGE_RUNNERS
@pytest.mark.parametrize(("dtype", "channels"), [("float32", 1), ("float32", 4), ("float32", 16), ("float64", 2)])
def test_a_million_values_splatted_on_one_pixel(runner, dtype, channels):
    values, points = np.full((1, channels, 1000, 1000), 0.3, dtype), np.full((1, 1, 1, 1000, 1000, 2), -7, "f4")
    found = runner(nd.splat, input=values, points=points, size=4, border="replicate")
    np.testing.assert_allclose(found[..., 0, 0], float(values.flat[0]) * 10**6, TOLERANCE[dtype])
    assert np.count_nonzero(found) == channels


@pytest.mark.gpu
@FAMILY
@pytest.mark.parametrize("channels", [3, 16])
def test_a_gpu_gives_the_same_bits_when_asked(name, channels):
    operation, arguments = member(name, channels=channels, size=(4, 5), out=(60, 70))
    if name != "splat":
        operation, arguments = getattr(nd, f"{name}_backward"), with_grad(operation, arguments)
    found = [OnGpu(None)(operation, **arguments, deterministic=True) for _ in range(4)]
    assert len({getattr(each, "input", each).tobytes() for each in found}) == 1


@RUNNERS
@FAMILY
@pytest.mark.parametrize("options", [{"channels": 3, "dtype": "float16"}, {"channels": 16}], ids=str)
def test_a_batch_in_slices(runner, name, options, monkeypatch):
    monkeypatch.setattr(warping, "_SLICE_BYTES", 400)
    operation, arguments = member(name, batch=3, out=(6,), **options)
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments)


@pytest.mark.parametrize("channels", [3, 40])
def test_a_splat_has_the_same_bits_on_any_number_of_threads(channels):
    arguments, found = member("splat", channels=channels, batch=1, out=(300, 300))[1], set()
    try:
        for threads in (1, 2, 5):
            nd.set_num_threads(threads)
            found.add(nd.splat(**arguments).tobytes())
    finally:
        nd.set_num_threads(None)
    assert len(found) == 1


@LARGE_RUNNERS
@FAMILY
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("channels", [3, pytest.param(72, marks=pytest.mark.slow)])
def test_many_tiles(runner, name, channels, last):
    options = {"size": (21, 45), "out": (21, 45), "sigma": 1, "radius": 2}
    operation, arguments = member(name, channels=channels, last=last, **options)
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments)


@FAMILY
@pytest.mark.parametrize("options", [{"out": (0, 3)}, {"size": (0, 4), "border": "border"}, {"batch": 0}], ids=str)
def test_empty_arrays(mover, name, options):
    with np.errstate(all="ignore"):
        operation, arguments = member(name, **options)
    arguments |= {"grid": np.nan_to_num(arguments["grid"])} if "grid" in arguments else {}
    result = mover(operation, **arguments)
    assert result.shape == exact(operation, arguments).shape and not result.any()
    for key, gradient in vars(mover(getattr(nd, f"{name}_backward"), grad_output=result + 1, **arguments)).items():
        assert key not in arguments or (gradient.shape == arguments[key].shape and not gradient.any())


@pytest.mark.parametrize(
    ("name", "changed", "error", "message"),
    [
        ("grid_sample", {"grid": np.ones((2, 2, 3, 3))}, ValueError, r"grid has shape .* expected \(2, \*out, 2\)"),
        ("grid_sample", {"grid": np.ones((1, 2, 3, 2))}, ValueError, "the input's batch"),
        ("grid_sample", {"input": np.ones((2, 3))}, ValueError, "input has shape"),
        ("grid_sample", {"mode": "area"}, ValueError, "mode is 'area'"),
        ("grid_sample", {"mode": ("nearest",) * 3}, ValueError, "mode has 3 values"),
        ("grid_sample", {"padding_mode": 0}, TypeError, "padding_mode is 0"),
        ("grid_sample", {"align_corners": "yes"}, TypeError, "align_corners is 'yes'"),
        ("splat", {"size": (3, 4, 5)}, ValueError, "size is .* each of 2 axes"),
        ("splat", {"size": -1}, ValueError, "size has -1"),
        ("splat", {"size": 2**15}, ValueError, r"less than 2\*\*30 pixels"),
        ("splat", {"input": np.ones((2, 3, 3, 2))}, ValueError, "a value for each point"),
        ("splat", {"points": np.ones((2, 3, 2))}, ValueError, "points has shape"),
        ("splat", {"mask": np.ones((2, 1, 2, 2, 3))}, ValueError, "one value for each point"),
        ("correlate", {"query": np.ones((2, 4, 2, 3))}, ValueError, r"query has shape .* expected \(2, 3, 2, 3\)"),
        ("correlate", {"points": np.ones((2, 2, 1, 2, 3, 2))}, ValueError, "groups to divide"),
        ("correlate", {"radius": -1}, ValueError, "radius has -1"),
        ("correlate", {"radius": 200}, ValueError, "reads 161604 pixels"),
        ("correlate", {"dilation": 0}, ValueError, "dilation has 0"),
    ],
    ids=range(18),
)
def test_bad_arguments(name, changed, error, message):
    operation, arguments = member(name)
    with pytest.raises(error, match=message):
        operation(**arguments | changed)
