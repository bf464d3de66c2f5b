"""Maps the arguments of other codebases' deformable functions, in the words of `_stand_ins`, to our operations.

Arguments that follow from the shapes are checked against them.
"""

import functools

import torch
from torch import Tensor

from numbadcn.compat._rows import Work
from numbadcn.ops import roi
from numbadcn.ops.declaration import Arguments
from numbadcn.sampling.boxes import bin_graph
from numbadcn.torch import functions
from numbadcn.torch.binding.gathers import evaluate
from numbadcn.torch.binding.twins import ArgumentError
from numbadcn.torch.conversion.moves import as_read
from numbadcn.torch.conversion.originals import mixing_options, unpacked
from numbadcn.torch.modules.starts import sizes_with_starts

Sides = tuple[int, ...]


def convolution(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    kernel: Sides,
    stride: Sides,
    pad: Sides,
    dilation: Sides,
    deformable_group: int,
    group: int | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    with_bias: bool = True,
    **_: object,
) -> Work:
    if weight.shape[2:] != kernel:
        raise ArgumentError(f"weight has shape {tuple(weight.shape)}; expected a kernel of {kernel}")
    offset, mask = as_read(input, offset, mask, weight, (stride, pad, dilation), group, deformable_group)
    operands = {"input": input, "offset": offset, "weight": weight, "bias": bias if with_bias else None, "mask": mask}
    function = functions.deform_conv2d if len(kernel) == 2 else functions.deform_conv3d
    return Work(function, operands | {"stride": stride, "padding": pad, "dilation": dilation})


def roi_pooling(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    pooled: Sides,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
    **_: object,
) -> Work:
    options = {"output_size": pooled, "spatial_scale": spatial_scale, "sampling_ratio": sampling_ratio, "gamma": gamma}
    operands = {"input": input, "rois": rois, "offset": offset if offset.numel() else None}
    return Work(functions.deform_roi_pool, operands | options)


def _kept_samples(input: Tensor, rois: Tensor, offset: Tensor | None, options: Arguments) -> Tensor:
    """Return how many samples each bin of a position-sensitive pooling keeps."""
    boxes, filters = roi.sensitive_boxes(**options)
    edges, counts = rois.double()[:, :, None, None, None], rois.new_ones(())
    places = torch.meshgrid(*[torch.arange(count, device=input.device) for count in boxes.bins], indexing="ij")
    parts = [each * count // bins for each, count, bins in zip(places, boxes.parts, boxes.bins, strict=True)]
    for axis, index in enumerate(places):
        move = 0 if offset is None else offset[:, 1 - axis :: 2, *parts]
        where = edges[:, 2 - axis], edges[:, 4 - axis], move, index, boxes.bins[axis], input.shape[2 + axis]
        counts = counts * evaluate(bin_graph(True), edges, *where, *boxes[-3:]).total
    return counts.repeat_interleave(filters // counts.shape[1], 1).to(input.dtype)


def sensitive_pooling(input: Tensor, rois: Tensor, offset: Tensor, no_trans: bool, **rest: object) -> Work:
    names = "spatial_scale", "pooled_size", "output_dim", "group_size", "part_size", "sample_per_part", "trans_std"
    moves, options = None if no_trans or not offset.numel() else offset, {name: rest[name] for name in names}
    counts = {"output_count": functools.partial(_kept_samples, input, rois, moves, options)}
    return Work(functions.deform_psroi_pool, {"input": input, "rois": rois, "offset": moves} | options, counts)


def attention(value: Tensor, sizes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, **_: object) -> Work:
    operands = {"value": value, "locations": locations, "weights": weights}
    return Work(functions.deform_attention, operands | {"sizes": sizes_with_starts(sizes, starts)})


def packed_attention(value: Tensor, sizes: Tensor, starts: Tensor, packed: Tensor, points: int, **_: object) -> Work:
    """Return FlashDeformAttn's work, whose locations and logits are one tensor."""
    work = attention(value, sizes, starts, *unpacked(packed, len(sizes), (0, points)))
    return work._replace(arguments=work.arguments | {"softmax": True})


def mixing(input: Tensor, remove_center: int | None, softmax: bool = False, **rest: object) -> Work:
    """Return DCNv3's work, or DCNv4's if the offsets and the mask are one tensor."""
    steps = (f"{name}_{axis}" for name in ("kernel", "stride", "pad", "dilation") for axis in "hw")
    numbers = [rest[name] for name in (*steps, "group", "group_channels", "offset_scale")]
    names = "kernel_size", "stride", "padding", "dilation", "groups", "offset_scale", "remove_center"
    options = dict(zip(names, mixing_options(input, numbers, remove_center), strict=True))
    moves = {name: rest[name] for name in ("offset", "mask", "offset_mask") if name in rest}
    function = functions.dcnv4 if "offset_mask" in moves else functions.dcnv3
    return Work(function, {"input": input, "softmax": bool(softmax)} | moves | options)
