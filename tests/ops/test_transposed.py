"""Transposed deformable convolution: against PyTorch's plain one, and as the adjoint of the deformable one."""

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_close, check, check_gradients
from tests.runners import runner_params

pytestmark = pytest.mark.slow_emulation
STEPS = {"stride": 2, "padding": 1, "output_padding": 1}


def layer(size=(3, 4), dtype="float32", groups=1, offset_groups=2, channels=4, filters=6, **options):
    random, kernel = np.random.default_rng(0), (2, 2, 3)[-len(size) :]
    taps, moves = offset_groups * np.prod(kernel), len(options.get("axes", size))
    shapes = {
        "input": (2, channels, *size),
        "offset": (2, moves * taps, *size),
        "mask": (2, taps, *size),
        "weight": (channels, filters // groups, *kernel),
        "bias": (filters,),
    }
    given = {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    return getattr(nd, f"deform_conv_transpose{len(size)}d"), given | options


CASES = {
    "2D": STEPS,
    "in groups, clamped": {"dtype": "float16", "groups": 2, "activation": "relu6", "padding": "same", "stride": 2},
    "1D, circular": {"size": (5,), "dtype": "float64", "border": "circular", "dilation": 3, "output_padding": 2},
    "3D": {"size": (2, 2, 3), "dtype": "bfloat16", "axes": "zx", "offset_groups": 1},
}


@pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-explicit"))
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(runner, name):
    operation, arguments = layer(**CASES[name])
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments)


@pytest.mark.parametrize("size", [(5,), (3, 4), (2, 3, 2)])
@pytest.mark.parametrize("steps", [STEPS, {"dilation": 3, "output_padding": 2}], ids=["strided", "dilated"])
def test_zero_offsets_give_pytorchs(torch, size, steps):
    operation, given = layer(size, "float64", groups=2, **steps)
    given |= {"offset": 0 * given["offset"], "mask": None}
    leaves = {name: torch.tensor(given[name], requires_grad=True) for name in ("input", "weight", "bias")}
    expected = getattr(torch.nn.functional, f"conv_transpose{len(size)}d")(**leaves, groups=2, **steps)
    expected.backward(grad := torch.randn_like(expected))
    assert_close(operation(**given), expected.detach().numpy())
    assert_close(
        operation(**given | {"bias": None}, groups=2) + given["bias"].reshape(-1, *[1] * len(size)),
        expected.detach().numpy(),
    )
    found = getattr(nd, f"{operation.__name__}_backward")(grad.numpy(), **given)
    for name, leaf in leaves.items():
        assert_close(getattr(found, name), leaf.grad.numpy())


def test_it_is_the_input_gradient_of_torchvisions_layer(torch):
    ops, (operation, given) = pytest.importorskip("torchvision.ops"), layer(dtype="float64", **STEPS)
    found = operation(**given | {"bias": None})
    image, tensors = (
        torch.zeros(found.shape).double().requires_grad_(),
        map(torch.tensor, map(given.get, ("offset", "weight"))),
    )
    ops.deform_conv2d(image, *tensors, None, 2, 1, mask=torch.tensor(given["mask"])).backward(
        torch.tensor(given["input"])
    )
    assert_close(found, image.grad.numpy())


def test_an_empty_batch(mover):
    operation, given = layer()
    given |= {name: given[name][:0] for name in ("input", "offset", "mask")}
    result = mover(operation, **given)
    assert result.shape == (0, 6, 4, 6)
    assert not mover(nd.deform_conv_transpose2d_backward, grad_output=result, **given).weight.any()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"weight": np.ones((6, 4, 2, 3))}, r"expected \(4, O / groups\)"),
        ({"offset": np.ones((2, 24, 4, 6))}, "the input's size"),
        ({"offset": np.ones((2, 48, 3, 4)), "mask": None}, "divides the output's 6"),
        ({"bias": np.ones(7)}, "bias has shape"),
        ({"bias": None, "groups": 3}, "groups that divide 4"),
        ({"output_padding": 1}, "output_padding"),
    ],
    ids=range(6),
)
def test_bad_arguments(changed, message):
    operation, given = layer()
    with pytest.raises(ValueError, match=message):
        operation(**given | changed)
