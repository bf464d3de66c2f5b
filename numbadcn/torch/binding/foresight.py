"""Starts building every GPU kernel that a training run can need, side by side, when its first step begins."""

import weakref

from torch import nn

from numbadcn.ops.calls import Call

layers: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # every deformable module


def foresee(call: Call, wanted: tuple[str, ...]) -> None:
    """Request the candidates of a call and of its backward pass."""
