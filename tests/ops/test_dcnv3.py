"""DCNv3 and DCNv4, with gradients, on every backend."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.geometry import frozen, make_window
from numbadcn.cpu import mixing as cpu_mixing
from numbadcn.cuda.plans import chunks
from tests.cases import assert_close, check, check_gradients, sliced, with_grad
from tests.cuda.test_plans import T4
from tests.runners import H100, Emulated

pytestmark = pytest.mark.slow_emulation


def operands(version, dtype="float32", batch=1, size=(3, 4), groups=2, channels=4, moves=None, **options):
    """An operation, and random arguments for it. DCNv4's ignored values are NaN."""
    random, options = np.random.default_rng(0), {"kernel_size": 3, "padding": 1, **options}
    geometry = (frozen(name, options.get(name, 1)) for name in ("kernel_size", "stride", "padding", "dilation"))
    window = make_window(size, *geometry)
    pixels, taps = (batch, *window.out_size), window.taps - options.get("remove_center", False)
    image, both = random.normal(size=(batch, *size, groups * channels)), random.normal(size=(*pixels, groups, 3 * taps))
    if version == 3:
        arrays = {
            "offset": both[..., : 2 * taps].reshape(*pixels, 2 * groups * taps),
            "mask": both[..., 2 * taps :].reshape(*pixels, groups * taps),
        }
    else:
        ends = *[(0, 0)] * 3, (0, -3 * groups * taps % 8)
        arrays = {"offset_mask": np.pad(both.reshape(*pixels, 3 * groups * taps), ends, constant_values=np.nan)}
    arrays = {"input": image.astype(dtype)} | {name: array.astype(moves or dtype) for name, array in arrays.items()}
    return getattr(nd, f"dcnv{version}"), arrays | {"groups": groups} | options


CASES = {
    "DCNv3": {"version": 3},
    "32 halves a group": {"version": 4, "dtype": "float16", "channels": 32, "groups": 3},
    "stride 2 on 10x10": {"version": 4, "size": (10, 10), "stride": 2, "groups": 1},
    "kernel 1": {"version": 4, "dtype": "bfloat16", "kernel_size": 1, "padding": 0, "channels": 16},
    "kernel 5, softmax": {"version": 4, "kernel_size": 5, "padding": 2, "softmax": True, "size": (2, 3)},
    "12 channels a group": {"version": 4, "dtype": "float16", "channels": 12, "moves": "float32", "offset_scale": 0.7},
    "one channel a group": {"version": 3, "dtype": "bfloat16", "channels": 1, "groups": 5, "softmax": True},
    "a group past a team": {"version": 3, "channels": 17, "groups": 1, "kernel_size": (2, 1), "moves": "float64"},
    "float64, every option": {
        "version": 3, "dtype": "float64", "batch": 2, "kernel_size": (3, 5), "stride": (2, 1), "dilation": (2, 1),
        "padding": ((3, 1), 1), "offset_scale": 1.3, "remove_center": True, "softmax": True,
    },
    "five groups of 16, softmax": {"version": 4, "dtype": "float16", "channels": 16, "groups": 5, "softmax": True},
    "five groups of 16": {"version": 3, "dtype": "float16", "channels": 16, "groups": 5, "size": (2, 3)},
    "64 halves a group": {"version": 3, "dtype": "bfloat16", "channels": 64, "size": (2, 3)},
    "40 halves a group": {"version": 4, "dtype": "float16", "channels": 40, "groups": 1, "size": (3, 3)},
    "64 floats a group": {"version": 4, "channels": 64, "groups": 1, "size": (2, 3)},
    "no items": {"version": 4, "batch": 0, "softmax": True},
    "all padding": {"version": 3, "size": (0, 2), "padding": 2},
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_table_of_layers(mover, name):
    operation, arguments = operands(**CASES[name])
    assert check(mover, arguments, operation).flags.c_contiguous
    check_gradients(mover, operation, arguments, deterministic="group" in name)


@pytest.mark.parametrize("card", [T4, H100], ids=["no paired halves", "few pixels for the card"])
def test_other_cards(card):
    operation, arguments = operands(4, "float16", size=(2, 3), softmax=True)
    check(Emulated("explicit", card), arguments, operation)


@pytest.mark.parametrize("version", [3, 4])
def test_any_strides_in_many_parts(mover, monkeypatch, version):
    for module, name, value in (
        (chunks, "CHUNK_BYTES", 3),
        (cpu_mixing, "_SLICE_BYTES", 1),
    ):
        monkeypatch.setattr(module, name, value)
    operation, arguments = operands(
        version, batch=2, size=(2, 2), kernel_size=(1, 2), padding="same", softmax=version == 4
    )
    arguments = {name: sliced(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    check(mover, arguments, operation)
    check_gradients(mover, operation, arguments)


@pytest.mark.parametrize(
    ("version", "only"), [(3, "input"), (3, "offset"), (3, "mask"), (4, "input"), (4, "offset_mask")]
)
def test_asking_for_some(mover, version, only):
    found = check_gradients(mover, *operands(version, size=(2, 2), softmax=True), only=only)
    assert [name for name, each in vars(found).items() if each is not None] == [only]


@pytest.mark.parametrize(
    "options", [{}, {"remove_center": True, "softmax": True, "offset_scale": 2, "dilation": 2, "stride": 2}], ids=str
)
def test_the_reference_against_grid_sample(torch, options):
    arguments = with_grad(*operands(3, "float64", 2, (6, 7), **options))
    grad = arguments.pop("grad_output")
    image, offset, mask = leaves = [
        torch.tensor(arguments[name], requires_grad=True) for name in ("input", "offset", "mask")
    ]
    gap, stride = options.get("dilation", 1), options.get("stride", 1)
    taps = torch.tensor([(x, y) for x in (-gap, 0, gap) for y in (-gap, 0, gap) if x or y or not options])
    centres = torch.tensor(np.indices(grad.shape[1:3])[::-1] * stride - 1 + gap).permute(1, 2, 0)[:, :, None, None]
    places = centres + (taps + offset.unflatten(3, (2, -1, 2))) * options.get("offset_scale", 1)
    grid = ((2 * places + 1) / torch.tensor([7, 6]) - 1).movedim(3, 1).flatten(0, 1).flatten(1, 2)
    samples = torch.nn.functional.grid_sample(image.movedim(3, 1).reshape(4, 4, 6, 7), grid, align_corners=False)
    factors = mask.unflatten(3, (2, -1)).softmax(4) if options else mask.unflatten(3, (2, -1))
    result = (
        (samples * factors.movedim(3, 1).reshape(4, 1, -1, len(taps))).sum(3).view(2, 8, *grad.shape[1:3]).movedim(1, 3)
    )
    result.backward(torch.tensor(grad))
    assert_close(nd.dcnv3(**arguments, backend="reference"), result.detach().numpy())
    found = nd.dcnv3_backward(grad, **arguments, backend="reference")
    for each, leaf in zip((found.input, found.offset, found.mask), leaves, strict=True):
        assert_close(each, leaf.grad.numpy())


def test_dcnv4_is_dcnv3_packed():
    (_, three), (_, four) = (operands(version, "float64", groups=3) for version in (3, 4))
    unpadded = four | {"offset_mask": four["offset_mask"][..., :81]}
    assert_close(nd.dcnv4(**four), nd.dcnv3(**three))
    assert_close(nd.dcnv4(**unpadded), nd.dcnv3(**three))


def test_wild_values(mover):
    operation, arguments = operands(3, size=(1, 5), groups=1, kernel_size=1, padding=0)
    arguments["input"][0, 0, 0] = np.inf
    arguments["offset"][0, 0] = [(-1, 0), (1e30, 0), (np.nan, 0), (np.nan, np.inf), (0, 0)]
    result = mover(operation, **arguments)[0, 0]
    assert not result[[0, 1, 3]].any()
    assert np.isnan(result[2]).all()
    assert np.isfinite(result[4]).all()


def test_a_softmax_of_large_logits(mover):
    operation, arguments = operands(3, "float16", softmax=True)
    check(mover, arguments | {"mask": arguments["mask"] * 500}, operation)


@pytest.mark.parametrize(
    ("version", "change", "error", "message"),
    [
        (3, {"groups": 3}, ValueError, "input has shape .* C a multiple of 3 groups"),
        (3, {"stride": 2}, ValueError, r"offset has shape .* expected \(1, 2, 2, 36\)"),
        (3, {"mask": None}, TypeError, "mask is None"),
        (4, {"remove_center": True}, ValueError, r"offset_mask has shape .* expected \(1, 3, 4, 48\)"),
        (4, {"remove_center": True, "kernel_size": 2}, ValueError, "remove_center is set for kernel"),
        (4, {"offset_scale": np.nan}, ValueError, "offset_scale is nan"),
        (4, {"offset_scale": "2"}, TypeError, "offset_scale is '2'"),
        (4, {"softmax": "yes"}, TypeError, "softmax is 'yes'"),
    ],
)
def test_bad_arguments_are_named(version, change, error, message):
    operation, arguments = operands(version)
    with pytest.raises(error, match=message):
        operation(**arguments | change)
