"""Deformable convolution of volumes and of ragged batches, with gradients, on every backend and path."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.geometry import frozen, make_window
from numbadcn.cpu.backward import schedule
from numbadcn.cpu.forward import tiles
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.plans.backward import scatter
from tests.cases import LAYOUTS, assert_close, channels_last, check, check_gradients, layer, with_grad
from tests.ops import test_ragged
from tests.runners import H100, Emulated, OnGpu, runner_params

pytestmark = pytest.mark.slow_emulation


@pytest.fixture(
    params=runner_params(
        "reference", "cpu", "emulated-explicit", "emulated-wgmma", "gpu-explicit", "gpu-mma", "gpu-wgmma"
    )
)
def runner(request):
    """The emulator has one product, as both take any sampler."""
    return request.param


def volume(
    dtype="float32", batch=1, channels=4, filters=3, size=(3, 2, 4), kernel=(2, 1, 2), groups=1, offset_groups=1,
    masked=True, last=False, sigma=0.8, **options,
):  # fmt: skip
    random, options = np.random.default_rng(0), {"padding": (1, 0, 0), **options}
    window = make_window(
        size, kernel, *(frozen(name, options.get(name, 1)) for name in ("stride", "padding", "dilation"))
    )
    samples = offset_groups * window.taps
    arrays = {
        "input": random.normal(size=(batch, channels, *size)),
        "offset": random.normal(0, sigma, (batch, len(options.get("axes", "zyx")) * samples, *window.out_size)),
        "weight": random.normal(0, (channels // groups * window.taps) ** -0.5, (filters, channels // groups, *kernel)),
        "bias": random.normal(0, 0.2, filters),
    } | ({"mask": random.random((batch, samples, *window.out_size))} if masked else {})
    arrays |= {name: channels_last(arrays[name]) for name in ("input", "weight") if last}
    return {name: array.astype(dtype) for name, array in arrays.items()} | options


VOLUMES = {
    "no mask": {"masked": False},
    "float64, every option": {
        "dtype": "float64", "batch": 2, "channels": 12, "filters": 4, "groups": 2, "offset_groups": 3,
        "kernel": (2, 2, 1), "stride": (2, 1, 3), "dilation": (2, 1, 2), "padding": ((0, 2), 1, (1, 0)),
        "activation": "relu",
    },
    "128-byte slots": {"dtype": "float16", "channels": 64, "filters": 16, "last": True},
    "8 channels a group": {"dtype": "bfloat16", "channels": 16, "offset_groups": 2, "last": True},
    "depthwise": {"channels": 3, "groups": 3, "offset_groups": 3},
    "video": {"dtype": "float16", "channels": 32, "axes": "yx", "activation": "relu6"},
    "z and x": {"axes": "zx", "channels": 8},
    "z alone": {"axes": "z"},
    "x alone": {"axes": "x", "dtype": "float16"},
    "no items": {"batch": 0},
    "all padding": {"size": (0, 1, 2)},
}  # fmt: skip


@pytest.mark.parametrize("name", VOLUMES)
def test_volumes(runner, name):
    result = check(runner, volume(**VOLUMES[name]), nd.deform_conv3d)
    assert (np.moveaxis(result, 1, -1) if VOLUMES[name].get("last") else result).flags.c_contiguous


@pytest.mark.parametrize("name", VOLUMES)
def test_gradients_of_volumes(mover, name):
    check_gradients(mover, nd.deform_conv3d, volume(**VOLUMES[name]), deterministic="8" in name)


@pytest.mark.parametrize("runner", runner_params("emulated-explicit", "gpu-explicit"))
@pytest.mark.parametrize("case", [{"channels": 16, "offset_groups": 2}, {"dtype": "bfloat16", "channels": 40}], ids=str)
def test_gradients_of_samples_that_are_sorted_together(runner, monkeypatch, case):
    monkeypatch.setattr(scatter, "_LEAST_PRESORTED", 0)
    check_gradients(runner, nd.deform_conv3d, volume(**case, batch=2))


@pytest.mark.parametrize("runner", [Emulated("staged", H100), pytest.param(OnGpu("staged"), marks=pytest.mark.gpu)])
def test_the_staged_path(runner):
    check(runner, volume("float16", channels=128, filters=8, last=True), nd.deform_conv3d)


@pytest.mark.parametrize("name", ["sliced", "flipped", "misaligned slice of channels-last"])
def test_volumes_of_any_strides(runner, name):
    arguments = volume(channels=8)
    check(
        runner,
        arguments | {key: LAYOUTS[name](arguments[key]) for key in ("input", "offset", "mask")},
        nd.deform_conv3d,
    )


@pytest.mark.parametrize("axes", ["zyx", "yx", "zy", "y"])
def test_the_reference_against_grid_sample(torch, axes):
    arguments = volume("float64", 2, 6, 4, (4, 5, 6), (2, 3, 2), 2, 3, axes=axes, stride=(1, 2, 1), padding=1, sigma=2)
    arguments = with_grad(nd.deform_conv3d, arguments)
    grad = arguments.pop("grad_output")
    image, offset, weight, bias, mask = leaves = [
        torch.tensor(arguments[name], requires_grad=True) for name in list(arguments)[:5]
    ]
    places = torch.tensor(np.indices((2, 3, 2, *grad.shape[2:]))).double().flatten(1, 3)
    moves = dict(zip(axes, offset.unflatten(1, (3, 12, -1)).unbind(3), strict=True))
    steps = zip("zyx", places[:3], places[3:], (1, 2, 1), (4, 5, 6), strict=True)
    grid = [(2 * (tap + out * step - 1 + moves.get(axis, 0)) + 1) / side - 1 for axis, tap, out, step, side in steps]
    grid = torch.stack(torch.broadcast_tensors(*grid[::-1]), -1).flatten(0, 1).flatten(1, 2)
    samples = torch.nn.functional.grid_sample(image.view(6, 2, 4, 5, 6), grid, align_corners=False)
    columns = (samples.view(2, 3, 2, 12, -1) * mask.view(2, 3, 1, 12, -1)).view(2, 2, 36, -1)
    result = ((weight.view(2, 2, 36) @ columns).flatten(1, 2) + bias[:, None]).view(grad.shape)
    result.backward(torch.tensor(grad))
    assert_close(nd.deform_conv3d(**arguments, backend="reference"), result.detach().numpy())
    found = nd.deform_conv3d_backward(grad, **arguments, backend="reference")
    for name, leaf in zip(arguments, leaves, strict=False):
        assert_close(getattr(found, name), leaf.grad.numpy())


def test_one_slice_is_an_image(runner):
    flat = layer(offset_groups=2, size=(3, 4))
    thick = {name: value[:, :, None] if np.ndim(value) == 4 else value for name, value in flat.items()}
    result = runner(nd.deform_conv3d, **thick | {"padding": (0, 1, 1), "axes": "yx"})
    assert_close(result[:, :, 0], nd.deform_conv2d(**flat, backend="reference"))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("move", "expected"), [(-1, 0), (1, 0), (1e30, 0), (-np.inf, 0), (-0.5, np.inf), (np.nan, np.nan)]
)
def test_wild_values_in_a_volume(runner, axis, move, expected):
    """The one voxel is infinite, and a sample that is outside must not read it."""
    one, offset = np.ones((1, 1, 1, 1, 1), np.float32), np.zeros((1, 3, 1, 1, 1), np.float32)
    offset[0, axis] = move
    found = runner(nd.deform_conv3d, input=one * np.inf, offset=offset, weight=one).item()
    assert found == 0 if expected == 0 else not np.isfinite(found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axes": "xy"}, "axes is 'xy'; expected one of 'zyx', 'yx'"),
        ({"axes": "yx"}, r"offset has shape .* expected \(1, 8 \* offset groups, 4, 2, 3\).*\(dy, dx\)"),
        ({"mask": np.zeros((1, 6, 4, 2, 3))}, "mask has shape"),
        ({"input": np.zeros((1, 4, 3, 2))}, r"input has shape .* expected \(N, C, D, H, W\)"),
    ],
)
def test_bad_volumes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        nd.deform_conv3d(**volume() | change)


def ragged(offset_groups=1, masked=True, **case):
    arguments, random = test_ragged.layer(**case), np.random.default_rng(2)
    sizes = nd.var_conv2d(**arguments, backend="reference").sizes
    samples, dtype = offset_groups * arguments["weight"][0, 0].size, arguments["weight"].dtype
    for name, channels in (("offset", 2 * samples), ("mask", samples))[: 1 + masked]:
        arguments[name] = nd.Ragged.from_list(
            [random.normal(size=(channels, *size)).astype(dtype) for size in sizes], channels
        )
    return arguments


BATCHES = {
    name: case | {"offset_groups": 1 + (case.get("channels") in (6, 64)), "masked": "one" not in name}
    for name, case in test_ragged.CASES.items()
}


@pytest.mark.parametrize("name", BATCHES)
def test_ragged_batches(runner, name):
    test_ragged.check(runner, ragged(**BATCHES[name]))


@pytest.mark.parametrize("name", [name for name in BATCHES if "mark" not in name])
def test_gradients_of_ragged_batches(mover, name):
    check_gradients(mover, nd.var_conv2d, ragged(**BATCHES[name]), deterministic="slots" in name)


def test_a_ragged_batch_is_a_torchvision_loop(torch):
    operations = pytest.importorskip("torchvision.ops")
    arguments = with_grad(nd.var_conv2d, ragged(2, dtype="float64", stride=2))
    grad, names = arguments.pop("grad_output"), ("batch", "offset", "mask")
    result, found = nd.var_conv2d(**arguments), nd.var_conv2d_backward(grad, **arguments)
    weight, bias = (torch.tensor(arguments[name], requires_grad=True) for name in ("weight", "bias"))
    for item in range(3):
        image, offset, mask = leaves = [torch.tensor(arguments[name][item][None], requires_grad=True) for name in names]
        expected = operations.deform_conv2d(image, offset, weight, bias, 2, 1, mask=mask)
        expected.backward(torch.tensor(grad[item][None]))
        assert_close(result[item], expected[0].detach().numpy())
        for each, leaf in zip((found.input, found.offset, found.mask), leaves, strict=True):
            assert_close(each[item], leaf.grad[0].numpy())
    assert_close(found.weight, weight.grad.numpy())


def test_a_sample_never_crosses_into_another_item(runner):
    arguments = ragged()
    arguments["offset"].data[...] *= 4
    arguments["batch"][1][...] = np.nan
    assert [np.isnan(item).any() for item in runner(nd.var_conv2d, **arguments)] == [False, True, False, False]


@pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-explicit"))
def test_problems_in_many_parts(runner, monkeypatch):
    for module, name, nbytes in (
        (chunks, "CHUNK_BYTES", 900),
        (tiles, "COPY_BYTES", 100),
        (schedule, "SLICE_BYTES", 100),
    ):
        monkeypatch.setattr(module, name, nbytes)
    check(runner, volume(batch=2), nd.deform_conv3d)
    check_gradients(runner, nd.deform_conv3d, volume(batch=2))
    test_ragged.check(runner, arguments := ragged(kernel=(1, 2)))
    check_gradients(runner, nd.var_conv2d, arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"offset": None}, TypeError, "offset is a NoneType; expected a Ragged"),
        ({"stride": 2}, ValueError, "offset is Ragged.*expected 18 channels, and items of the result's sizes"),
        ({"mask": ragged()["offset"]}, ValueError, "mask is Ragged.*expected 9 channels"),
        ({"offset": ragged(3)["offset"]}, ValueError, "make 3 offset groups"),
    ],
)
def test_bad_ragged_offsets_are_named(change, error, message):
    with pytest.raises(error, match=message):
        nd.var_conv2d(**ragged() | change)
