"""The gradients of plain, transposed and ragged convolution, on every backend."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cpu.backward import schedule
from numbadcn.cuda.plans import chunks
from tests.cases import LAYOUTS, assert_close, check_gradients, with_grad
from tests.ops import test_grid, test_ragged
from tests.ops.test_grid import volume

pytestmark = pytest.mark.slow_emulation


@pytest.mark.parametrize("case", test_grid.CASES)
def test_convolution(mover, case):
    operation, arguments = volume(**test_grid.CASES[case])
    assert (
        check_gradients(mover, operation, arguments).input.strides == arguments["input"].strides
        or not arguments["input"].size
    )


@pytest.mark.parametrize("case", [name for name, case in test_grid.CASES.items() if name != "all padding"])
def test_the_reference_against_pytorch(torch, case):
    """PyTorch has fewer kinds of padding, so its convolution is padded or cropped by hand."""
    from numbadcn.torch.binding import composites

    operation, arguments = volume(**test_grid.CASES[case] | {"dtype": "float64", "activation": None})
    axes, grad = arguments["input"].ndim - 2, with_grad(operation, arguments)["grad_output"]
    leaves = {
        name: torch.tensor(value, requires_grad=True)
        for name, value in arguments.items()
        if isinstance(value, np.ndarray)
    }
    usual = {"stride": 1, "padding": 1, "dilation": 1, "output_padding": 0}
    steps = {name: arguments.get(name, value) for name, value in usual.items()}
    steps = {name: value if isinstance(value, tuple) else (value,) * axes for name, value in steps.items()}
    composite = composites.transposed if operation is nd.conv_transpose3d else composites.plain
    composite(**{"bias": None} | leaves, **steps, groups=arguments.get("groups", 1)).backward(torch.tensor(grad))
    found = getattr(nd, f"{operation.__name__}_backward")(grad, **arguments, backend="reference")
    for name, leaf in leaves.items():
        assert_close(getattr(found, name), leaf.grad.numpy())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "change", [{"batch": 0}, {"filters": 0}, {"only": "bias"}, {"only": "input"}, {"only": "weight"}], ids=str
)
def test_empty_problems_and_asking_for_some(mover, transposed, change):
    operation, arguments = volume(transposed=transposed, **{key: change[key] for key in change.keys() - {"only"}})
    check_gradients(mover, operation, arguments, only=change.get("only"))


@pytest.mark.parametrize("name", ["sliced", "flipped", "misaligned slice of channels-last"])
def test_any_strides(mover, name):
    arguments = with_grad(*volume(batch=2, channels=8, filters=4, size=(2, 2, 3), kernel=(2, 1, 2), padding=0))
    check_gradients(
        mover, nd.conv3d, arguments | {key: LAYOUTS[name](arguments[key]) for key in ("input", "weight", "grad_output")}
    )


@pytest.mark.parametrize("case", test_ragged.CASES)
def test_ragged_convolution(mover, case):
    arguments = test_ragged.layer(**test_ragged.CASES[case])
    found = check_gradients(mover, nd.var_conv2d, arguments, deterministic="slots" in case)
    assert found.input.lod == arguments["batch"].lod


def test_a_ragged_batch_in_many_parts_with_a_flat_weight(mover, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(schedule, "SLICE_BYTES", 100)
    arguments = test_ragged.layer(
        kernel=(2, 3), kernel_size=(2, 3), sizes=[(0, 1), (5, 7), (0, 0), (9, 3), (2, 2), (3, 0)]
    )
    check_gradients(mover, nd.var_conv2d, arguments | {"weight": arguments["weight"].reshape(3, 24)})


def test_nothing_leaks_between_items(mover):
    arguments = with_grad(nd.var_conv2d, test_ragged.layer())
    arguments["grad_output"][1][...] = np.nan
    found = mover(nd.var_conv2d_backward, **arguments).input
    assert [np.isnan(item).sum() for item in found] == [0, found[1].size, 0, 0]


@pytest.mark.parametrize(
    ("grad", "error"),
    [
        (np.zeros(189), TypeError),
        (nd.Ragged.from_list(test_ragged.items(3)[::-1]), ValueError),
        (nd.Ragged.from_list(test_ragged.items(2)), ValueError),
    ],
)
def test_a_ragged_gradient_must_match_the_result(grad, error):
    with pytest.raises(error, match="grad_output is"):
        nd.var_conv2d_backward(grad, **test_ragged.layer())
