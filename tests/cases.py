"""One table of layers for every backend, and how their results are judged."""

import numpy as np

import numbadcn as nd
from numbadcn.core.geometry import frozen, make_window

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def random_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def batch_norm(channels, **options):
    weight, bias, mean, variance = random_array(4, channels) / 2
    return nd.layers.BatchNorm(weight + 1, bias, mean, variance**2 + 0.5, **options)


def normalised(array, norm):
    weight, bias, mean, variance = (values.astype("f8") for values in list(vars(norm).values())[:4])
    return np.moveaxis(weight * (np.moveaxis(array, 1, -1) - mean) / np.sqrt(variance + norm.eps) + bias, -1, 1)


def layer(
    dtype="float32", batch=1, channels=4, filters=3, size=(5, 6), kernel=(3, 3), groups=1, offset_groups=1,
    masked=True, biased=True, last=False, sigma=2.0, seed=0, types=None, **options,
):  # fmt: skip
    """Random arguments for `deform_conv2d`."""
    random, options = np.random.default_rng(seed), {"padding": 1, **options}
    geometry = (frozen(name, options.get(name, 1)) for name in ("stride", "padding", "dilation"))
    window = make_window(size, kernel, *geometry)
    samples, depth = offset_groups * window.taps, channels // groups * window.taps
    arrays = {
        "input": random.normal(size=(batch, channels, *size)),
        "offset": random.normal(0, sigma, (batch, 2 * samples, *window.out_size)),
        "weight": random.normal(0, depth**-0.5, (filters, channels // groups, *kernel)),
    }
    if masked:
        arrays["mask"] = random.random((batch, samples, *window.out_size))
    if biased:
        arrays["bias"] = random.normal(0, 0.2, filters)
    arrays = {name: array.astype((types or {}).get(name, dtype)) for name, array in arrays.items()}
    if last:
        arrays.update({name: channels_last(arrays[name]) for name in ("input", "weight")})
    return arrays | options


def for_columns(arguments):
    """The arguments of `deform_im2col` for a layer."""
    kept = {name: arguments[name] for name in arguments.keys() - {"weight", "bias", "activation", "precision"}}
    return kept | {"kernel_size": arguments["weight"].shape[2:]}


def leading(arguments):
    """The name of the operand whose type the result has."""
    return next((name for name in ("batch", "value") if name in arguments), "input")


def exact(operation, arguments):
    name = leading(arguments)
    return operation(**arguments | {name: arguments[name].astype(np.float64)}, backend="reference")


def assert_close(result, expected, tolerance=None):
    """The promised L2 error, and a bound on every element, which one wrong pixel would break."""
    tolerance = tolerance or TOLERANCE[result.dtype.name]
    assert result.shape == expected.shape
    error, size = result.astype(np.float64) - expected, np.linalg.norm(expected)
    assert np.linalg.norm(error) <= tolerance * size
    assert (np.abs(error) <= 8 * tolerance * (np.abs(expected) + size / max(expected.size, 1) ** 0.5)).all()


# A slot is the bytes of one group's channels that the fused kernel samples together.
CASES = {
    "DCNv1 without bias": {"masked": False, "biased": False},
    "float64, every option": {
        "dtype": "float64", "batch": 2, "channels": 12, "filters": 4, "groups": 2, "offset_groups": 3,
        "kernel": (2, 3), "stride": (2, 1), "dilation": (1, 2), "padding": ((0, 2), (3, 1)), "activation": "relu",
    },
    "float64 channels-last, float32 offsets": {"dtype": "float64", "last": True, "types": {"offset": "float32"}},
    "128-byte slots, two lines": {"dtype": "float16", "channels": 128, "filters": 16, "kernel": (1, 3), "last": True},
    "128-byte slots, float32": {"channels": 32, "filters": 8, "kernel": (3, 2), "last": True, "activation": "relu"},
    "64-byte slots": {"dtype": "bfloat16", "channels": 64, "offset_groups": 2, "kernel": (2, 2), "last": True},
    "16 channels a group": {"dtype": "float16", "channels": 32, "filters": 40, "offset_groups": 2, "last": True},
    "24 channels a group, in slots for 32": {
        "dtype": "float16", "channels": 48, "offset_groups": 2, "kernel": (1, 3), "size": (3, 4), "last": True,
    },
    "36 channels, in three slots for 16": {"channels": 36, "kernel": (2, 1), "size": (3, 4), "last": True},
    "8 channels a group": {"dtype": "float16", "channels": 24, "filters": 8, "offset_groups": 3, "last": True},
    "8 channels a group, float32": {"channels": 16, "offset_groups": 2, "kernel": (3, 1)},
    "RGB, channels-last": {"dtype": "float16", "channels": 3, "filters": 8, "last": True},
    "odd channels past a CPU block": {"dtype": "bfloat16", "channels": 67, "filters": 5, "kernel": (1, 2)},
    "groups that cut each other": {"channels": 12, "filters": 6, "groups": 2, "offset_groups": 3, "kernel": (2, 2)},
    "weight groups, whole fragments": {"dtype": "float16", "channels": 16, "filters": 16, "groups": 2, "last": True},
    "depthwise": {"channels": 3, "filters": 6, "groups": 3, "offset_groups": 3, "kernel": (2, 2)},
    "items of one channel and one pixel": {"batch": 8, "channels": 1, "filters": 1, "size": (1, 1), "sigma": 0.4},
    "1x1, filters past a panel": {"dtype": "float16", "channels": 8, "filters": 264, "kernel": (1, 1), "padding": 0},
    "filters past a panel, float32": {"filters": 136, "kernel": (1, 1), "padding": 0, "last": True},
    "pixels past a tile and a strip": {"dtype": "float16", "batch": 2, "size": (2, 19), "kernel": (1, 3)},
    "taps past a CPU block": {"dtype": "float16", "channels": 32, "kernel": (5, 4), "size": (4, 4), "padding": "same"},
    "same padding at a stride": {"size": (7, 8), "stride": (2, 3), "dilation": 2, "padding": "same"},
    "valid padding": {"dtype": "bfloat16", "padding": "valid", "activation": "relu6"},
    "float16 image, wider operands": {
        "dtype": "float16", "types": {"offset": "float32", "mask": "float64", "weight": "float32", "bias": "float32"},
    },
    "float32 image, other operands": {
        "types": {"offset": "float64", "mask": "float16", "weight": "bfloat16", "bias": "float64"},
    },
}  # fmt: skip


def sliced(array):
    room = np.full([2 * size + 1 for size in array.shape], np.nan, array.dtype)
    view = room[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def channel_slice(skipped):
    def cut(array):
        if array.ndim == 1:
            return array
        borders = (0, 0), (skipped, 8 - skipped), *[(0, 0)] * (array.ndim - 3), (0, 1)
        return channels_last(np.pad(array, borders, constant_values=np.nan))[:, skipped : skipped - 8, ..., :-1]

    return cut


LAYOUTS = {
    "sliced": sliced,
    "flipped": lambda array: np.flip(np.flip(array).copy()),
    "mirrored channels-last": lambda array: channels_last(array)[::-1, :, ::-1, ::-1] if array.ndim > 1 else array,
    "Fortran": np.asfortranarray,
    "broadcast and read-only": lambda array: np.broadcast_to(
        array[:1, ..., :1] if array.ndim > 1 else array[0], array.shape
    ),
    "aligned slice of channels-last": channel_slice(4),
    "misaligned slice of channels-last": channel_slice(1),
}


def check(runner, arguments, operation=nd.deform_conv2d, tolerance=None):
    """Run a layer, compare it with the reference, and return the result."""
    before = {name: value.tobytes() for name, value in arguments.items() if isinstance(value, np.ndarray)}
    result = runner(operation, **arguments)
    assert result.dtype == arguments[leading(arguments)].dtype
    assert_close(result, exact(operation, arguments), tolerance)
    assert all(arguments[name].tobytes() == content for name, content in before.items())
    return result


def flat(value):
    return value.data if isinstance(value, nd.Ragged) else value


def mapped(function, value):
    return value.with_data(function(value.data)) if isinstance(value, nd.Ragged) else function(value)


def with_grad(operation, arguments):
    """The arguments of an operation's backward pass."""
    if "grad_output" in arguments:
        return arguments
    output = operation(**arguments, backend="reference")
    grad = mapped(lambda array: random_array(*array.shape).astype(array.dtype), output)
    return arguments | {"grad_output": grad} | ({"output": output} if arguments.get("activation") else {})


def check_gradients(runner, operation, arguments, **options):
    """Run a backward pass, compare it with the reference in float64, and return it."""
    backward, arguments = getattr(nd, f"{operation.__name__}_backward"), with_grad(operation, arguments) | options
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray | nd.Ragged)}
    arrays.pop("sizes", None)
    before = [flat(value).tobytes() for value in arrays.values()]
    wide = {name: mapped(lambda array: array.astype(np.float64), value) for name, value in arrays.items()}
    found, expected = runner(backward, **arguments), backward(**arguments | wide, backend="reference")
    arrays["input"] = arrays[leading(arrays)]
    for name, gradient in vars(found).items():
        assert (gradient is None) == (getattr(expected, name) is None), name
        if gradient is not None:
            assert flat(gradient).dtype == flat(arrays[name]).dtype, name
            tolerance = 4 * max(TOLERANCE[flat(each).dtype.name] for each in (gradient, arrays["input"]))
            assert_close(flat(gradient), flat(getattr(expected, name)), tolerance)
    assert [flat(value).tobytes() for value in arrays.values()][: len(before)] == before
    return found


def check_wild_gradients(runner, arguments):
    """Those of a float16 `deform_conv2d` are finite where the reference's are, and right there."""
    with np.errstate(all="ignore"):
        expected = nd.deform_conv2d_backward(**arguments, backend="reference")
    found = runner(nd.deform_conv2d_backward, **arguments)
    for each in ("input", "offset", "mask", "weight"):
        finite = np.isfinite(right := getattr(expected, each))
        np.testing.assert_array_equal(np.isfinite(getattr(found, each)), finite, each)
        assert_close(getattr(found, each)[finite], right[finite].astype("f8"), 4e-3)


def assert_same_wild(result, expected):
    """The result is finite exactly where it should be, and right there."""
    finite = np.isfinite(expected)
    assert finite.any() and not finite.all()
    np.testing.assert_array_equal(np.isfinite(result.astype("f8")), finite)
    assert_close(result[finite], expected[finite], 4 * TOLERANCE[result.dtype.name])


LOUDNESS = {"float16": 1e-3, "bfloat16": 1e-6, "float32": 1e-9}  # of a quiet part, which the type can still hold


def assert_locally_close(result, expected, regions, tolerance):
    """The promised L2 error in each channel of each image, within each of some `regions` of its last axis."""
    for region in regions:
        axes, right = tuple(range(2, result.ndim)), expected[..., region]
        errors = np.sqrt(((result[..., region].astype("f8") - right) ** 2).sum(axes) / (right**2).sum(axes))
        assert errors.max() <= tolerance, f"{region} of (image, channel) {np.argwhere(~(errors <= tolerance))[:5]}"


def check_local_gradient(runner, arguments, quiet, margin=2):
    """Make a channel, an image, a region, and a region of one channel `quiet` in turn, and check each part alone.

    Loud samples reach at most `margin` pixels into a quiet region.
    """
    forward = {name: value for name, value in arguments.items() if name != "deterministic"}
    arguments = arguments | {"grad_output": random_array(*nd.deform_conv2d(**forward).shape)}
    grad, weight = arguments["grad_output"].astype("f8") * 30, arguments["weight"].astype("f8")
    middle, is_depthwise = grad.shape[-1] // 2, weight.shape[1] == 1
    if is_depthwise:
        grad[0, 0] *= quiet
        grad[0, 1, :, :middle] *= quiet
    else:
        weight[:, 3] *= quiet * 30
    grad[1::2, ..., middle:] *= quiet if is_depthwise else quiet**0.5
    grad[2::4] *= quiet if is_depthwise else quiet**0.5
    dtype = arguments["input"].dtype
    arguments |= {"grad_output": grad.astype(dtype), "weight": weight.astype(dtype)}
    found = runner(nd.deform_conv2d_backward, **arguments).input
    expected = exact(nd.deform_conv2d_backward, arguments | {"only": "input"}).input
    regions = slice(0, middle - margin), slice(middle + margin, None)
    assert_locally_close(found, expected, regions, 4 * TOLERANCE[dtype.name])
