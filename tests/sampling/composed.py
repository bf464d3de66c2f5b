"""Every operation under a rule with a parameter, composed of PyTorch's own, so that autograd gives its gradients.

A sample is a product with a dense row of weights for each axis. Nothing here comes from numbadcn.
"""

import itertools
import math

import torch

# Each rule's weight, its width and whether it is normalised. The slope of `abs` would be 0 at 0.
GAUSSIAN = lambda t, sigma: torch.exp(-0.5 * (t / sigma) ** 2), 6, True
TEMPERED = lambda t, heat: torch.exp(torch.where(t < 0, t, -t) / heat), 2, True
BUMP = lambda t, gain: gain * torch.cos(t) / (1 + gain * t * t), 3, False
LINEAR = lambda t, _: 1 - t.abs(), 2, False


def rows(rule, coordinates, parameter, size):
    """Return each coordinate's weight for each of `size` pixels. Pixels outside count in the sum, and read zero."""
    weight, width, normalize = rule
    pixels = (coordinates.detach() + width % 2 / 2).floor()[..., None] - (width - 1) // 2 + torch.arange(width)
    weights = weight(coordinates[..., None] - pixels, parameter[..., None])
    weights = weights / weights.sum(-1, keepdim=True) if normalize else weights
    return (weights[..., None] * (pixels[..., None] == torch.arange(size))).sum(-2)


def matrix(rules, points, parameter, size):
    """Return the weight of each pixel, in row order, for `points` (..., A). An axis whose rule is None is not moved."""
    moved, whole = [axis for axis, rule in enumerate(rules) if rule], torch.ones(1, dtype=points.dtype)
    parameter = parameter.expand(*points.shape[:-1], len(moved))
    for axis, (rule, side) in enumerate(zip(rules, size, strict=True)):
        own = rows(rule or LINEAR, points[..., axis], parameter[..., moved.index(axis) if rule else 0], side)
        whole = (whole[..., None] * own[..., None, :]).flatten(-2)
    return whole


def samples(rules, input, points, parameter, mask=None):
    """Return (N, C, T, *out), for `points` (N, G, T, *out, A)."""
    points = points.expand(len(input), *points.shape[1:])
    weights = matrix(rules, points, parameter, input.shape[2:]) * (1 if mask is None else mask[..., None])
    return torch.einsum("ngcp,ng...p->ngc...", input.flatten(2).unflatten(1, (points.shape[1], -1)), weights).flatten(
        1, 2
    )


def adjoint(function, shape, values):
    return torch.func.vjp(function, values.new_zeros(shape))[1](values)[0]


def window(rules, offset, kernel, padding, stride=1):
    """Return the points of a deformable convolution."""
    taps = torch.tensor(list(itertools.product(*map(range, kernel))))
    places = torch.stack(torch.meshgrid(*map(torch.arange, offset.shape[2:]), indexing="ij"), -1) * stride - padding
    moved = torch.eye(len(rules), dtype=offset.dtype)[[rule is not None for rule in rules]]
    moves = offset.unflatten(1, (-1, len(taps), len(moved))).movedim(3, -1) @ moved
    return moves + places + taps.view(len(taps), *[1] * len(kernel), -1)


def columns(rules, input, offset, parameter, kernel, padding=0, mask=None, stride=1):
    mask = None if mask is None else mask.unflatten(1, (-1, math.prod(kernel)))
    return samples(rules, input, window(rules, offset, kernel, padding, stride), parameter, mask)


def multiplied(columns, weight):
    groups = columns.shape[1] // weight.shape[1]
    filters = weight.flatten(2).unflatten(0, (groups, -1))
    return torch.einsum("goct,ngct...->ngo...", filters, columns.unflatten(1, (groups, -1))).flatten(1, 2)


def deform_conv(rules, input, offset, weight, parameter, axes=None, **rest):
    rules = [rule if name in axes else None for name, rule in zip("zyx", rules, strict=True)] if axes else rules
    return multiplied(columns(rules, input, offset, parameter, weight.shape[2:], **rest), weight)


def deform_im2col(rules, kernel_size, **rest):
    return columns(rules, kernel=kernel_size, **rest).flatten(1, 2).flatten(2)


def deform_conv_transpose(rules, input, weight, **rest):
    size = [side + taps - 1 for side, taps in zip(input.shape[2:], weight.shape[2:], strict=True)]
    shape = len(input), weight.shape[1], *size
    return adjoint(lambda image: deform_conv(rules, image, weight=weight, **rest), shape, input)


def sample(rules, **rest):
    return samples(rules, **rest).sum(2)


def sample_conv(rules, weight, **rest):
    return multiplied(samples(rules, **rest), weight)


def splat(rules, input, size, **rest):
    return adjoint(lambda image: sample(rules, input=image, **rest), (*input.shape[:2], *size), input)


def correlate(rules, query, input, points, radius, parameter):
    steps = itertools.product(range(-radius, radius + 1), repeat=points.shape[-1])
    found = torch.stack([samples(rules, input, points + torch.tensor(step), parameter) for step in steps], 3)
    return (found * query[:, :, None, None]).unflatten(1, (points.shape[1], -1)).sum(2).flatten(2, 3)


def grid_sample(rules, input, grid, parameter):
    points = ((grid.flip(-1) + 1) * torch.tensor(input.shape[2:]) - 1) / 2
    return samples(rules, input, points[:, None, None], parameter.expand_as(grid).flip(-1)[:, None, None]).sum(2)


def dcnv3(rules, input, offset, mask, parameter, kernel_size, padding, groups, offset_scale, remove_center):
    taps = [(i, j) for j in (-1, 0, 1) for i in (-1, 0, 1) if i or j or not remove_center]
    moves = (offset.unflatten(3, (groups, len(taps), 2)).flip(-1) + torch.tensor(taps)) * offset_scale
    places = torch.stack(torch.meshgrid(*map(torch.arange, offset.shape[1:3]), indexing="ij"), -1)
    masks = mask.unflatten(3, (groups, len(taps))).permute(0, 3, 4, 1, 2)
    found = samples(rules, input.movedim(3, 1), moves.permute(0, 3, 4, 1, 2, 5) + places, parameter, masks)
    return found.sum(2).movedim(1, 3)


def dcnv4(rules, offset_mask, groups, softmax, **rest):
    offset, logits = offset_mask.unflatten(3, (groups, -1)).split([18, 9], 4)
    return dcnv3(rules, offset=offset.flatten(3), mask=logits.softmax(4).flatten(3), groups=groups, **rest)


def deform_attention(rules, value, sizes, locations, weights, parameter):
    levels, total = value.split([math.prod(size) for size in sizes], 1), 0
    for level, (pixels, size) in enumerate(zip(levels, sizes, strict=True)):
        image = pixels.flatten(2).transpose(1, 2).unflatten(2, size)
        own = (each.expand_as(locations)[:, :, :, level].movedim(1, 3).flip(-1) for each in (locations, parameter))
        points = next(own) * torch.tensor(size) - 0.5
        total = total + samples(rules, image, points, next(own), weights[:, :, :, level].movedim(1, 3)).sum(2)
    return total.transpose(1, 2)
