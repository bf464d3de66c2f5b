"""Checks the `level_start_index` that other codebases pass beside the sizes of their levels."""

import itertools
import weakref
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from numbadcn.torch.binding.routing import is_watched
from numbadcn.torch.binding.twins import ArgumentError

Numbers: TypeAlias = Tensor | Sequence[int] | Sequence[Sequence[int]]

# The last pair of tensors on a GPU, their versions and stream, and whether they agree. A step's layers share a pair.
_last: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor], tuple[int, ...], Tensor]] = []


def _agree(sizes: Tensor, starts: Tensor) -> Tensor:
    pixels = sizes[:, 0].long() * sizes[:, 1]
    return (pixels.cumsum(0) - pixels == starts[: sizes.size(0)]).all()


def _remembered(sizes: Tensor, starts: Tensor) -> Tensor:
    """Return `_agree(sizes, starts)`, which is worked out again only if either tensor may have changed."""
    if sizes.is_inference() or starts.is_inference() or torch.cuda.is_current_stream_capturing():
        return _agree(sizes, starts)  # the first two count no changes, and a graph must check each replay's own
    state = sizes._version, starts._version, torch._C._cuda_getCurrentRawStream(sizes.get_device())
    for last_sizes, last_starts, last_state, verdict in _last[:]:
        if last_sizes() is sizes and last_starts() is starts and last_state == state:
            return verdict
    verdict = _agree(sizes, starts)
    _last[:] = [(weakref.ref(sizes), weakref.ref(starts), state, verdict)]
    return verdict


def _beside(like: Tensor, numbers: Numbers | int) -> Tensor:
    """Return `numbers` on the device of `like`. Host numbers are filled in, as a copy from there would wait."""
    if isinstance(numbers, Tensor) and (like.is_cpu or not numbers.is_cpu or torch.compiler.is_compiling()):
        return numbers.to(like.device)
    numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    if isinstance(numbers, Sequence):
        return torch.stack([_beside(like, each) for each in numbers])
    return like.new_full((), numbers, dtype=torch.int64)


def _checked(sizes: Numbers, starts: Numbers) -> Numbers:
    if len(getattr(sizes, "shape", "LS")) != 2 or not len(sizes):
        return sizes  # the operation refuses them
    if len(getattr(starts, "shape", "L")) != 1 or len(starts) < len(sizes):
        shape = tuple(getattr(starts, "shape", [len(starts)]))
        raise ArgumentError(f"level_start_index has shape {shape}; expected a start for each of {len(sizes)} levels")
    listed = [each for each in (sizes, starts) if isinstance(each, list | tuple)]
    members = [sizes, starts, *(member for each in listed for member in each)]
    members += [side for each in members[2:] if isinstance(each, list | tuple) for side in each]
    tensors = sorted([each for each in members if isinstance(each, Tensor)], key=lambda each: each.is_cpu)
    is_traced = bool(tensors) and is_watched(tensors)
    if is_traced or (tensors and not tensors[0].is_cpu):
        table, given = _beside(tensors[0], sizes), _beside(tensors[0], starts)
        return torch.where((_remembered if table.is_cuda and not is_traced else _agree)(table, given), table, -1)
    sides, found = (np.asarray(each).tolist() for each in (sizes, starts))
    expected = [0, *itertools.accumulate(size[0] * size[-1] for size in sides[:-1])]
    if list(found[: len(expected)]) != expected:
        raise ArgumentError(
            f"level_start_index is {found}; expected {expected}, as the value's levels lie end to end in the order of "
            "their sizes. Put the value's levels in that order"
        )
    return sizes


def sizes_with_starts(sizes: Tensor | list[tuple[int, int]], starts: Tensor | None) -> Tensor | list[tuple[int, int]]:
    """Return the levels' sizes, if `starts` are the running totals of their pixels. Other starts raise an error.

    Where they cannot be read, on a GPU or in a traced program, they give negative sizes, for which results are NaN.
    """
    if starts is None:
        return sizes
    if not torch.jit.is_scripting():
        return _checked(sizes, starts)
    if isinstance(sizes, Tensor):
        table = sizes.to(starts.device) if starts.is_cuda else sizes
    else:
        table = torch.tensor([[size[0], size[1]] for size in sizes], device=starts.device)
    return torch.where(_agree(table, starts.to(table.device)), table, -1)
