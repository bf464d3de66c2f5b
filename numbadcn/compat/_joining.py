"""Joins the deformable layers that are built while we are installed to their predictors, as `convert` does."""

import inspect
import re
import sys

from torch import Tensor, nn

from numbadcn.compat import _torchvision
from numbadcn.compat._mending import Mender, is_stand_in
from numbadcn.core.settings import get_backend
from numbadcn.torch import DeformConv2d, functions
from numbadcn.torch.conversion.joining import Joiner, may_predict, own_forward
from numbadcn.torch.conversion.rebinding import methods_of, names_in
from numbadcn.torch.conversion.recognition import tried_for
from numbadcn.torch.conversion.trials import Operation

_OPERATIONS_NAME = re.compile("deform_?conv|dcn_?v2", re.IGNORECASE)


class _InstalledJoiner(Joiner):
    """This joiner also knows torchvision's function while that is ours, and an `autograd.Function` over a stand-in."""

    def operation_for(self, value: object) -> Operation | None:
        if getattr(value, "__code__", None) is _torchvision.deform_conv2d.__code__:
            return functions.deform_conv2d
        owner = getattr(value, "__self__", None)
        if inspect.isclass(owner) and any(map(is_stand_in, vars(sys.modules[owner.__module__]).values())):
            value = tried_for(value)
        return super().operation_for(value)

    def suits(self, input: Tensor) -> bool:
        return super().suits(input) and bool(get_backend() or not _torchvision.compiler_fault(input.get_device()))


def _may_deform(layer: nn.Module) -> bool:
    """Return whether a layer's methods name an operation. This only saves work: the trace is what decides."""
    names = (name for kind in type(layer).__mro__ for each in methods_of(kind).values() for name in names_in(each))
    return isinstance(layer, DeformConv2d) or any(map(_OPERATIONS_NAME.search, names))


def notice(mender: Mender, parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Give the class of a layer that gains a child a `forward` that joins, if the layer may now have a pair to join."""
    if forward := own_forward(parent):
        children = [each for each in (*parent._modules.values(), child) if each is not None]
        if any(map(may_predict, children)) and any(map(_may_deform, (parent, *children))):
            owner = next(kind for kind in type(parent).__mro__ if "forward" in vars(kind))
            mender.set(owner, "forward", _InstalledJoiner(forward).forward())
