"""Plain and transposed convolution, im2col3d and col2im3d, on every backend and path."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbadcn as nd
from numbadcn.cpu.forward import tiles
from numbadcn.cuda.plans import grid
from numbadcn.cuda.plans.paths import explicit
from tests.cases import LAYOUTS, assert_close, channels_last, check
from tests.runners import H100, RUNNERS, Emulated, OnGpu, runner_params


def volume(
    dtype="float32", batch=1, channels=4, filters=3, size=(3, 3, 4), kernel=(2, 3, 2), transposed=False,
    biased=True, last=False, **options,
):  # fmt: skip
    """An operation, and random arguments for it."""
    random, groups = np.random.default_rng(0), options.get("groups", 1)
    ends = (channels, filters // groups) if transposed else (filters, channels // groups)
    arrays = {
        "input": random.normal(size=(batch, channels, *size)),
        "weight": random.normal(0, (channels // groups * np.prod(kernel)) ** -0.5, (*ends, *kernel)),
    }
    arrays = {name: channels_last(array) if last else array for name, array in arrays.items()}
    arrays |= {"bias": random.normal(0, 0.2, filters)} if biased else {}
    operation = nd.conv_transpose3d if transposed else nd.conv3d if len(size) == 3 else nd.conv2d
    return operation, {name: array.astype(dtype) for name, array in arrays.items()} | {"padding": 1} | options


UP = {"transposed": True, "size": (2, 2, 3)}
CASES = {
    "no bias": {"biased": False},
    "float64, every option": {
        "dtype": "float64", "batch": 2, "channels": 6, "filters": 4, "groups": 2, "stride": (2, 1, 3),
        "dilation": (2, 1, 2), "padding": ((0, 2), 1, (3, 0)), "activation": "relu",
    },
    "128-byte slots": {"dtype": "float16", "channels": 128, "kernel": (2, 1, 2), "padding": 0, "last": True},
    "64-byte slots": {"dtype": "bfloat16", "channels": 32, "kernel": (3, 1, 1), "padding": "same", "last": True},
    "32-byte slots": {"channels": 8, "filters": 40, "padding": "valid", "last": True, "activation": "relu6"},
    "float32 planes, read in place": {"channels": 32, "filters": 40, "kernel": (1, 2, 2), "padding": (0, 1, 0)},
    "an RGB stem": {"dtype": "float16", "channels": 3, "filters": 8, "size": (2, 5, 9), "stride": (1, 2, 2)},
    "one channel": {"channels": 1, "filters": 2, "stride": 2, "padding": "same"},
    "depthwise, whole fragments": {
        "dtype": "float16", "channels": 8, "filters": 8, "groups": 8, "kernel": (2, 1, 2), "stride": 3, "last": True,
    },
    "depthwise, two filters each": {"channels": 3, "filters": 6, "groups": 3, "stride": 3},
    "images": {"dtype": "float16", "batch": 2, "channels": 16, "size": (2, 19), "kernel": (1, 3), "padding": (0, 1)},
    "images, 1x1": {"channels": 67, "filters": 9, "size": (3, 5), "kernel": (1, 1), "padding": 0, "last": True},
    "all padding": {"size": (0, 1, 1), "kernel": (1, 1, 1)},
    "transposed, kernel as the stride": UP | {"kernel": (2, 1, 2), "stride": (2, 1, 2), "padding": 0, "filters": 8},
    "transposed, twice the stride": UP | {
        "dtype": "float16", "channels": 8, "filters": 16, "kernel": (1, 4, 4), "stride": (1, 2, 2),
        "padding": (0, 1, 1), "last": True, "activation": "relu",
    },
    "transposed, uneven phases": UP | {
        "kernel": (1, 3, 5), "stride": (1, 2, 3), "padding": (0, 1, 0), "output_padding": (0, 1, 0),
    },
    "transposed, with gaps": UP | {
        "kernel": (1, 2, 3), "stride": (2, 3, 2), "dilation": (1, 1, 2), "padding": (0, 0, (1, 2)),
        "activation": "relu",
    },
    "transposed, groups, same": UP | {
        "dtype": "bfloat16", "batch": 2, "channels": 6, "filters": 16, "groups": 2, "kernel": (2, 2, 1),
        "stride": (1, 2, 1), "padding": "same",
    },
    "transposed, depthwise": UP | {
        "dtype": "float64", "channels": 2, "filters": 2, "groups": 2, "stride": (1, 1, 2), "dilation": (1, 2, 3),
    },
}  # fmt: skip


def check_volume(runner, tolerance=None, **case):
    operation, arguments = volume(**case)
    return check(runner, arguments, operation, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_convolution(plain_runner, case):
    result = check_volume(plain_runner, **CASES[case])
    assert (np.moveaxis(result, 1, -1) if CASES[case].get("last") else result).flags.c_contiguous


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(plain_runner, name):
    operation, arguments = volume(batch=2, channels=8, filters=4, size=(2, 1, 8), kernel=(2, 1, 2), padding=0)
    check(
        plain_runner, arguments | {key: LAYOUTS[name](arguments[key]) for key in ("input", "weight", "bias")}, operation
    )


def test_operands_of_other_types(plain_runner):
    operation, arguments = volume("float16", padding=0)
    check(plain_runner, arguments | {"weight": arguments["weight"].astype("f4"), "bias": np.arange(3.0)}, operation)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("empty", [{"batch": 0}, {"filters": 0}, {"size": (2, 0, 3), "padding": 0}], ids=str)
def test_empty(plain_runner, empty, transposed):
    assert not check_volume(plain_runner, transposed=transposed, **empty | {"kernel": (1, 1, 1), "padding": 0}).size


@pytest.mark.parametrize("transposed", [False, True])
def test_an_infinite_voxel_touches_only_its_group_and_windows(plain_runner, transposed):
    operation, arguments = volume(
        filters=4, groups=2, size=(1, 2, 5), kernel=(1, 1, 3), stride=(1, 1, 2), padding=0, transposed=transposed
    )
    arguments["input"][0, 3, 0, 1, 1] = np.inf
    touched = np.argwhere(~np.isfinite(plain_runner(operation, **arguments))[0, :, 0]).tolist()
    assert touched == [[channel, 1, x] for channel in (2, 3) for x in ((2, 3, 4) if transposed else (0,))]


@pytest.mark.parametrize("runner", [Emulated("staged", H100), pytest.param(OnGpu("staged"), marks=pytest.mark.gpu)])
def test_the_staged_path(runner):
    check_volume(runner, dtype="float16", batch=2, channels=128, filters=8, kernel=(2, 1, 2), stride=2, last=True)


@pytest.mark.parametrize("runner", [RUNNERS["cpu"], pytest.param(RUNNERS["emulated-wgmma"], marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{"stride": (2, 1, 1)}, {"transposed": True, "stride": (2, 1, 1)}], ids=str)
@pytest.mark.parametrize("voxels", [9, 40])
def test_volumes_in_slabs(monkeypatch, runner, options, voxels):
    monkeypatch.setattr(tiles, "COPY_BYTES", 12 * voxels)
    monkeypatch.setattr(grid, "_COPY_BYTES", 16 * voxels)
    check_volume(
        runner, channels=3, batch=1 + voxels // 40, size=(4, 2, 3), kernel=(3, 1, 2), padding=(1, 0, 0), **options
    )
    assert runner.path is None or [step.kernel.name for step in runner.program.steps].count("fused.pack_image") > 1


def test_the_explicit_path_in_chunks(monkeypatch):
    monkeypatch.setattr(explicit, "SCRATCH_LIMIT", 2**20 + 8 * (4 * 12 + 3) * 4)
    runner = Emulated("explicit")
    check_volume(runner, batch=2, stride=(2, 1, 1))
    assert len(runner.program.steps) > 12


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_columns_and_their_adjoint(mover, dtype):
    image = volume(dtype, batch=2, channels=2, size=(3, 4, 5), last=True)[1]["input"]
    geometry = {"kernel_size": (2, 3, 2), "stride": (1, 2, 3), "padding": (1, (0, 3), 2), "dilation": (2, 1, 2)}
    columns = check(mover, {"input": image} | geometry, nd.im2col3d, tolerance=1e-300)
    assert columns.flags.c_contiguous
    weights = np.random.default_rng(1).normal(size=columns.shape).astype(dtype)[::-1]
    folded = mover(nd.col2im3d, columns=weights, output_size=image.shape[2:], **geometry)
    exact = nd.col2im3d(weights.astype("f8"), image.shape[2:], **geometry, backend="reference")
    assert folded.dtype == dtype
    assert_close(folded, exact)
    assert np.vdot(exact, image.astype("f8")) == pytest.approx(np.vdot(weights.astype("f8"), columns.astype("f8")))


def test_col2im_sums_halves_in_float32(mover):
    """In float16, a sum of ones stops at 2048."""
    geometry = {"output_size": 1, "kernel_size": (1, 1, 3000), "padding": (0, 0, 2999)}
    assert mover(nd.col2im3d, columns=np.broadcast_to(np.float16(1), (1, 3000, 3000)), **geometry).item() == 3000


def test_columns_of_nothing(mover):
    assert mover(nd.im2col3d, input=np.ones((0, 2, 3, 3, 3)), kernel_size=2).shape == (0, 16, 8)
    assert mover(nd.col2im3d, columns=np.ones((0, 16, 8)), output_size=3, kernel_size=2).shape == (0, 2, 3, 3, 3)
    assert not mover(nd.im2col3d, input=np.ones((1, 1, 0, 1, 1)), kernel_size=1, padding=1).any()


@st.composite
def volumes(draw):
    transposed = draw(st.booleans())
    axes = 3 if transposed else draw(st.integers(2, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    groups, stride = draw(st.sampled_from([1, 1, 2, 3, 8, 70])), each(1, 3)
    counts = st.sampled_from([1, 1, 2] if groups > 3 else [1, 3, 8, 16, 23, 64, 72])
    options = {"output_padding": tuple(draw(st.integers(0, step - 1)) for step in stride)} if transposed else {}
    return options | {
        "dtype": draw(st.sampled_from(["float64", "float32", "float16", "bfloat16"])),
        "batch": draw(st.integers(1, 2)), "channels": groups * draw(counts), "filters": groups * draw(counts),
        "size": each(5, 7) if transposed else each(7, 17), "kernel": each(1, 4), "groups": groups, "stride": stride,
        "padding": tuple(zip(each(0, 2), each(0, 2), strict=True)), "dilation": each(1, 2),
        "last": draw(st.booleans()), "transposed": transposed, "activation": draw(st.sampled_from([None, "relu"])),
    }  # fmt: skip


def pytorch_result(torch, operation, input, weight, bias, padding, activation, **options):
    image, weight, bias = (torch.from_numpy(array.astype("f8")) for array in (input, weight, bias))
    function = getattr(torch.nn.functional, operation.__name__)
    pads = [pad for pair in reversed(padding) for pad in pair]
    if operation is nd.conv_transpose3d:
        result = torch.nn.functional.pad(function(image, weight, bias, **options), [-pad for pad in pads])
    else:
        result = function(torch.nn.functional.pad(image, pads), weight, bias, **options)
    return (result.relu() if activation else result).numpy()


@pytest.mark.parametrize(
    "runner", [*runner_params("reference", "cpu"), pytest.param(OnGpu(None), marks=pytest.mark.gpu)]
)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(case=volumes())
def test_random_geometries_against_pytorch(runner, case):
    torch, (operation, arguments) = pytest.importorskip("torch"), volume(**case)
    assert_close(runner(operation, **arguments), pytorch_result(torch, operation, **arguments))


@pytest.mark.filterwarnings("ignore:.*even kernel")
def test_same_padding_is_pytorchs_and_any_stride_rounds_up(torch):
    _, arguments = volume(size=(5, 6, 7), kernel=(2, 3, 4), padding="same", dilation=(1, 2, 1))
    tensors = {
        name: torch.from_numpy(value) if np.ndim(value) > 0 and name != "dilation" else value
        for name, value in arguments.items()
    }
    torch.testing.assert_close(nd.conv3d(**tensors), torch.conv3d(**tensors))
    assert nd.conv3d(**arguments, stride=(2, 4, 3)).shape[2:] == (3, 2, 3)
    assert nd.conv_transpose3d(**volume(transposed=True, padding="same", stride=(3, 2, 1))[1]).shape[2:] == (9, 6, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "case",
    [
        {"channels": 32, "filters": 32},
        {"channels": 64, "filters": 64},
        {"channels": 128, "filters": 256},
        {"channels": 3, "filters": 96},
        {"channels": 64, "filters": 64, "groups": 64},
        {"channels": 64, "filters": 32, "transposed": True, "stride": 2, "kernel": (4, 4, 4)},
    ],
    ids=str,
)
def test_layers_that_fill_the_card(torch, dtype, case):
    """Some faults show only when warps wait for the tensor cores."""
    operation, arguments = volume(dtype, **{"batch": 2, "size": (12, 40, 56), "kernel": (3, 3, 3), "last": True} | case)
    there = arguments | {name: torch.from_numpy(arguments[name]).cuda() for name in ("input", "weight", "bias")}
    result = operation(**there)
    doubles = {name: value.double() if torch.is_tensor(value) else value for name, value in there.items()}
    assert_close(result.cpu().numpy(), getattr(torch, operation.__name__)(**doubles).cpu().numpy())
    assert torch.equal(operation(**there), result)


def zeros(*shape):
    return np.zeros(shape, np.float32)


REFUSED = [
    (False, {"input": zeros(4, 3, 3, 4)}, r"input has shape \(4, 3, 3, 4\); expected \(N, C, D, H, W\)"),
    (False, {"weight": zeros(3, 4, 3, 3)}, r"weight has shape .* \(O, C / groups, kd, kh, kw\)"),
    (False, {"weight": zeros(4, 1, 1, 1, 1)}, "weight .* groups is 1, which make 1 channels; expected the input's 4"),
    (False, {"weight": zeros(3, 2, 1, 1, 1), "groups": 2}, "expected a multiple of 2 filters"),
    (False, {"groups": 0}, "groups has 0"),
    (False, {"bias": zeros(4)}, r"bias has shape \(4,\); expected \(3,\)"),
    (False, {"stride": (1, 1)}, "stride is .* each of 3 axes"),
    (False, {"dilation": 3}, "input of size .* expected at least 7"),
    (True, {"weight": zeros(3, 4, 1, 1, 1)}, r"weight has shape .* expected \(4, O / groups"),
    (True, {"groups": 3}, "groups is 3; expected it to divide the input's 4"),
    (True, {"output_padding": 1}, r"output_padding is \(1, 1, 1\); expected less than stride"),
    (True, {"output_padding": 1, "stride": 2, "padding": "same"}, "0 with padding 'same'"),
    (True, {"padding": 2}, "padding has .* crops all"),
    (True, {"stride": 2**29}, r"expected less than 2\*\*30"),
]


@pytest.mark.parametrize(("transposed", "change", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_bad_arguments_are_named(transposed, change, message):
    operation, arguments = volume(transposed=transposed)
    with pytest.raises(ValueError, match=message):
        operation(**arguments | change)


def test_bad_columns_are_named():
    with pytest.raises(ValueError, match=r"columns has shape \(1, 8, 9\); expected \(N, C \* 8, 8\)"):
        nd.col2im3d(zeros(1, 8, 9), 3, 2)
    with pytest.raises(ValueError, match=r"output_size of size \(1, 1, 1\)"):
        nd.col2im3d(zeros(1, 8, 1), 1, 2)


@pytest.mark.parametrize("channels", [48, 70])
@pytest.mark.parametrize(
    "options", [{"dilation": (1, 1, 2), "padding": (1, 2, 5)}, {"transposed": True, "last": True}], ids=str
)
def test_depthwise_layers_in_whole_vectors_and_not(channels, options):
    check_volume(
        RUNNERS["cpu"],
        batch=2,
        channels=channels,
        filters=channels,
        groups=channels,
        size=(3, 4, 19),
        stride=(1, 2, 2),
        **options,
    )


def test_the_bits_do_not_depend_on_the_threads():
    operation, arguments = volume(
        channels=16, filters=16, size=(8, 16, 16), kernel=(4, 4, 4), stride=2, transposed=True
    )
    try:
        results = [nd.set_num_threads(count) or RUNNERS["cpu"](operation, **arguments) for count in (1, 3)]
    finally:
        nd.set_num_threads(None)
    np.testing.assert_array_equal(*results)
