"""The views follow an operation from its declaration alone, whatever its arguments are called."""

import numpy as np
import pytest

from numbadcn import viz
from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import make_window
from numbadcn.core.specs import Spec
from numbadcn.ops.declaration import DECLARED, declared, run
from numbadcn.ops.deform import checked_taps
from numbadcn.ops.gradients import backward_of
from numbadcn.problems import Forward, Operation
from numbadcn.sampling.rules import DEFAULT

torch = pytest.importorskip("torch")
operations = pytest.importorskip("torchvision.ops")


def check(given, side):
    items, channels, *size = given.input.shape
    window = make_window(tuple(size), side, 2, 1, 1)
    operation = Operation(checked_taps(given, window, DEFAULT), channels, sums_taps=True)
    return Forward(operation, Spec.dense((items, channels, *window.out_size), given.input.dtype))


@pytest.fixture(scope="module")
def halve():
    from numbadcn.torch.binding.twins import OPERATORS, twin

    @declared(check, {"image": "input", "moves": "offset"})
    def halve_for_views(image: ArrayT, moves: Array, side: int, *, backend: str | None = None) -> ArrayT:
        return run(halve_for_views, locals())

    backward_of(halve_for_views)
    yield (function := twin(halve_for_views))
    del DECLARED[halve_for_views], OPERATORS[function]


def theirs(image, moves, side):
    return operations.deform_conv2d(image, moves, image.new_ones(image.shape[1], 1, side, side), stride=2, padding=1)


class Halving(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.moves = function, torch.nn.Conv2d(2, 18, 3, 2, 1, dtype=torch.float64)

    def forward(self, image):
        return self.function(image, self.moves(image), 3)


def network(function):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Halving(function), Halving(function))
    return model, torch.randn(2, 2, 9, 11, dtype=torch.float64)


def test_it_is_recorded_and_traced_as_torchvisions_convolution_with_weights_of_one(halve):
    found, expected = viz.record(*network(halve)), viz.record(*network(theirs))
    for own, other in zip(found, expected, strict=True):
        assert (own.name, own.input_size) == (other.name, other.input_size)
        np.testing.assert_allclose(own.points(), other.points(), atol=1e-9)
    np.testing.assert_allclose(viz.trace(found, (1, 1)).points, viz.trace(expected, (1, 1)).points, atol=1e-9)


@pytest.mark.parametrize("transform", ["none", "grad", "vmap"])
def test_an_edit_reaches_it_under_a_function_transform(halve, transform):
    def edited(function, transform):
        model, image = network(function)
        with viz.intervene(model, lambda name, offset, mask: (offset / 2, mask)):
            if transform == "grad":
                return torch.func.grad(lambda image: model(image).square().sum())(image)
            if transform == "autograd":
                return torch.autograd.grad(model(image.requires_grad_()).square().sum(), image)[0]
            return torch.func.vmap(model)(image[:, None])[:, 0] if transform == "vmap" else model(image)

    torch.testing.assert_close(edited(halve, transform), edited(theirs, "autograd" if transform == "grad" else "none"))


def test_a_mask_is_refused_where_the_operation_takes_none(halve):
    model, image = network(halve)
    with pytest.raises(ValueError, match="has none"), viz.intervene(model, lambda name, offset, mask: (offset, 1)):
        model(image)
