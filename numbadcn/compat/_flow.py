"""Gives the correlation and the splatting that models of optical flow and of frame interpolation import."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from numbadcn.compat._rows import StandIn, Work
from numbadcn.core.geometry import PerAxis, make_window, per_axis
from numbadcn.torch import functions
from numbadcn.torch.binding.twins import ArgumentError

_EPSILON = 1e-7
_DIVISORS = {
    "addeps": lambda weights: weights + _EPSILON,
    "zeroeps": lambda weights: weights.masked_fill(weights == 0, 1),
    "clipeps": lambda weights: weights.clamp(min=_EPSILON),
}
_FAR = 2.0**31


def _pixels(like: Tensor, steps: tuple[int, ...] = (1, 1)) -> Tensor:
    """Return the (y, x) of every `steps`-th pixel of a map, as (2, H, W)."""
    kind, sides = torch.promote_types(like.dtype, torch.float32), zip(like.shape[2:], steps, strict=True)
    along = [torch.arange(0, side, step, dtype=kind, device=like.device) for side, step in sides]
    return torch.stack(torch.meshgrid(*along, indexing="ij"))


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: PerAxis = 1,
    patch_size: PerAxis = 1,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dilation_patch: PerAxis = 1,
) -> Tensor:
    """Return the cost volume of two maps (N, C, H, W), as (N, *patch_size, Ho, Wo).

    An entry sums `input1` times `input2` over the channels and a convolution's window, with `input2` shifted by
    `(index - (patch_size - 1) // 2) * dilation_patch`. Each option is an int or a pair.
    """
    if input1.dim() != 4 or input1.shape != input2.shape:
        raise ArgumentError(
            f"input1 has shape {tuple(input1.shape)} and input2 {tuple(input2.shape)}; expected one (N, C, H, W)"
        )
    pads, patch = per_axis("padding", padding, 2, least=0), per_axis("patch_size", patch_size, 2)
    window = make_window(tuple(map(int, input1.shape[2:])), kernel_size, stride, pads, dilation, name="input1")
    skips = tuple(step if (side, pad) == (1, 0) else 1 for side, step, pad in zip(*window[1:4], strict=True))
    arguments = {
        "query": input1[..., :: skips[0], :: skips[1]],
        "input": input2,
        "points": _pixels(input1, skips).movedim(0, -1)[None, None, None],
        "radius": (radius := tuple(side // 2 for side in patch)),
        "dilation": per_axis("dilation_patch", dilation_patch, 2),
        "interpolation": "nearest",
    }
    costs = Work(functions.correlate, arguments).result()[:, 0].unflatten(1, [2 * each + 1 for each in radius])
    costs = costs[:, -patch[0] :, -patch[1] :]
    costs = functional.pad(costs, (pads[1], pads[1], pads[0], pads[0])) if any(pads) else costs
    for axis, (side, step, gap, skip) in enumerate(
        zip(window.kernel, window.stride, window.dilation, skips, strict=True)
    ):
        if side > 1 or step > skip:
            costs = costs.unfold(3 + axis, (side - 1) * gap + 1, step)[..., ::gap].sum(-1)
    return costs.contiguous()


class SpatialCorrelationSampler(nn.Module):
    """This module takes two maps (N, C, H, W) to their cost volume, (N, *patch_size, Ho, Wo).

    An entry sums the first map times the shifted second map, over the channels and over a window. Each argument is an
    int, or one for each axis.

    Args:
        kernel_size: The size of the window. Its `stride`, `padding` and `dilation` are those of a convolution.
        patch_size: The number of shifts. Shift `i` is `(i - (patch_size - 1) // 2) * dilation_patch` pixels.
        dilation_patch: The pixels from one shift to the next.

    Examples:
        >>> correlation = nd.compat.SpatialCorrelationSampler(patch_size=3)
        >>> with nd.use_backend("reference"):
        ...     correlation(torch.ones(1, 4, 8, 8), torch.ones(1, 4, 8, 8)).shape
        torch.Size([1, 3, 3, 8, 8])
    """

    def __init__(
        self,
        kernel_size: PerAxis = 1,
        patch_size: PerAxis = 1,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        dilation_patch: PerAxis = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.patch_size, self.stride = kernel_size, patch_size, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        options = self.kernel_size, self.patch_size, self.stride, self.padding, self.dilation, self.dilation_patch
        return spatial_correlation_sample(input1, input2, *options)


def correlation(input1: Tensor, input2: Tensor, **given: PerAxis) -> Work:
    """Return the work of mmcv's correlation."""
    options = [given[name] for name in ("kernel", "patch", "stride", "pad", "dilation", "gap")]
    return Work(lambda: spatial_correlation_sample(input1, input2, *options), {})


def _lookup(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int, **_: object) -> Work:
    """Return the work of RAFT's lookup. With the map transposed, (x, y) is the array's order and x the slow axis."""
    arguments = {"query": fmap1.permute(0, 3, 1, 2), "input": fmap2.permute(0, 3, 2, 1), "radius": radius}
    return Work(functions.correlate, arguments | {"points": coords.detach()[:, None]})


_LOOK_UP = StandIn("forward", _lookup, "fmap1 fmap2 coords radius -> output")
_SPREAD = StandIn("backward", _lookup, "fmap1 fmap2 coords grad_output radius -> grad_fmap1 grad_fmap2")


def look_up(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """Do what `alt_cuda_corr.forward` does."""
    return [cast(Tensor, _LOOK_UP(fmap1, fmap2, coords, radius))[:, 0].unflatten(1, (coords.shape[1], -1))]


def look_up_backward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    """Do what `alt_cuda_corr.backward` does, which gives the coordinates no gradient."""
    gradients = cast(list[Tensor], _SPREAD(fmap1, fmap2, coords, corr_grad.flatten(1, 2)[:, None], radius))
    return [*(each.contiguous() for each in gradients), torch.zeros_like(coords)]


def softsplat(tenIn: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strMode: str) -> Tensor:
    """Warp an image forward along a flow, as softmax splatting does. Under autocast it computes in float32.

    Args:
        tenIn: (N, C, H, W).
        tenFlow: (N, 2, H, W), as (x, y) in pixels. A pixel that lands outside, or whose flow is not finite, is dropped.
        tenMetric: (N, 1, H, W) for "linear", which weighs each pixel by it, and for "soft", which takes its
            exponential. It is `None` for "sum" and "avg".
        strMode: One of those four. All but "sum" divide by the splatted weights plus 1e-7. With the suffix "-zeroeps"
            a weight of 0 is taken as 1 instead, and with "-clipeps" a weight is at least 1e-7.

    Examples:
        >>> nd.compat.softsplat(torch.ones(1, 3, 8, 8), torch.ones(1, 2, 8, 8), None, "avg").shape
        torch.Size([1, 3, 8, 8])
    """
    mode, _, suffix = str(strMode).partition("-")
    if mode not in ("sum", "avg", "linear", "soft") or (suffix or "addeps") not in _DIVISORS:
        raise ArgumentError(
            f"strMode is {strMode!r}; expected 'sum', 'avg', 'linear' or 'soft', "
            "with or without '-addeps', '-zeroeps' or '-clipeps'"
        )
    if tenIn.dim() != 4:
        raise ArgumentError(f"tenIn has shape {tuple(tenIn.shape)}; expected (N, C, H, W)")
    batch, _, *size = tenIn.shape
    for name, given, channels in (("tenFlow", tenFlow, 2), ("tenMetric", tenMetric, mode in ("linear", "soft"))):
        shape, expected = None if given is None else tuple(given.shape), (batch, int(channels), *size)
        if shape != (expected if channels else None):
            found = "is None" if shape is None else f"has shape {shape}"
            raise ArgumentError(f"{name} {found}; expected {expected if channels else None} for {strMode!r}")

    kind = torch.promote_types(tenIn.dtype, torch.float32)  # half precision would lose the epsilon
    values, mask = tenIn.to(kind), None
    points = (tenFlow.flip(1) + _pixels(values)).nan_to_num(_FAR).movedim(1, -1)[:, None, None]
    if mode != "sum":
        values = functional.pad(values, (0, 0, 0, 0, 0, 1), value=1)
    if tenMetric is not None:
        mask = (tenMetric.to(kind).exp() if mode == "soft" else tenMetric)[:, None]
    sums = Work(functions.splat, {"input": values, "points": points, "size": size, "mask": mask}).result()
    sums = sums if mode == "sum" else sums[:, :-1] / _DIVISORS[suffix or "addeps"](sums[:, -1:])
    return (
        sums if torch.is_autocast_enabled(tenIn.device.type) or not tenIn.is_floating_point() else sums.to(tenIn.dtype)
    )
