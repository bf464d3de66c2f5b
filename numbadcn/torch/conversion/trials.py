"""Runs another codebase's operation beside ours on small inputs, as forks keep a name and change what it computes."""

import contextlib
import functools
import itertools
import random
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from numbadcn.core.settings import use_backend

Operation = Callable[..., Tensor]
Arguments = dict[str, object]
Example = Callable[[Callable[..., Tensor]], Iterator[Arguments]]  # takes a maker of numbers from 0 to 1, by shape

_TOLERANCE = 1e-4
_SIZES = [(4, 6), (3, 2)]  # one level is wide and one is tall, so that neither side can pass for the other
# An operation that has one of these arguments must take the value, and agree, on every example that it takes at all.
_VARIANTS: Arguments = {"method": "discrete", "value_spatial_shapes_hw": _SIZES}
_NO_EXTENSION = NotImplementedError, ImportError, NameError, AttributeError, OSError
_NO_KERNEL = re.compile(r"cuda|gpu|cpu|device|compile|extension|implement", re.IGNORECASE)


def _convolutions(uniform: Callable[..., Tensor]) -> Iterator[Arguments]:
    for groups, stride, padding, dilation, size in ((1, 1, 1, 1, (5, 7)), (2, 2, 2, 2, (3, 4))):
        yield {
            "input": uniform(2, 4, 5, 7) - 0.5,
            "offset": 12 * uniform(2, 18 * groups, *size) ** 3 - 3,
            "mask": 3 * uniform(2, 9 * groups, *size) - 1,
            "weight": uniform(6, 4, 3, 3) - 0.5,
            "bias": uniform(6),
            **{"stride": stride, "padding": padding, "dilation": dilation},
            **{"groups": 1, "deformable_groups": groups, "im2col_step": 2},
        }


def _poolings(uniform: Callable[..., Tensor]) -> Iterator[Arguments]:
    """Yield a pooling whose samples stay inside the image, as mmcv's slope is not the true one outside it."""
    yield {
        "input": uniform(2, 8, 9, 11),
        "rois": torch.tensor([[1, 4.3, 5.1, 15.2, 11.9], [0, 6.6, 4.2, 13.1, 12.3]]),
        "offset": uniform(2, 2, 2, 2) - 0.5,
        **{"output_size": (2, 2), "spatial_scale": 0.5, "sampling_ratio": 2, "gamma": 0.25, "trans_std": 0.25},
        **{"pooled_size": 2, "output_dim": 2, "no_trans": False, "group_size": 2, "part_size": 2, "sample_per_part": 2},
    }


def _mixings(uniform: Callable[..., Tensor]) -> Iterator[Arguments]:
    steps = {"kernel": 3, "stride": 1, "pad": 1, "dilation": 1}
    yield {
        "input": uniform(2, 4, 8, 128) - 0.5,
        "offset": 5 * uniform(2, 4, 8, 8 * 18) - 2.5,
        "mask": uniform(2, 4, 8, 8 * 9),
        "offset_mask": 5 * uniform(2, 4, 8, 8 * 27) - 2.5,
        **{f"{name}_{axis}": step for name, step in steps.items() for axis in "hw"},
        **{"group": 8, "group_channels": 16, "offset_scale": 1.5, "im2col_step": 2, "remove_center": 0},
    }


def _attentions(uniform: Callable[..., Tensor]) -> Iterator[Arguments]:
    """Yield attention in Deformable DETR's layout, and then in those of forks, some of which take several."""
    value = uniform(2, 30, 2, 16) - 0.5
    locations, weights = 1.6 * uniform(2, 8, 2, 2, 4, 2) - 0.3, 2 * uniform(2, 8, 2, 2, 4) - 0.5
    usual: Arguments = {
        **{"value": value, "sampling_locations": locations, "attention_weights": weights},
        **{"value_spatial_shapes": torch.tensor(_SIZES), "value_spatial_shapes_list": _SIZES},
        **dict.fromkeys(("value_level_start_index", "level_start_index"), torch.tensor([0, 24])),
        **{"sampling_loc_attn": torch.cat([locations.flatten(3), weights.flatten(3)], 3)},
        **{"im2col_step": 2, "K": 4, "num_points_list": None, "method": "default", "value_spatial_shapes_hw": None},
    }
    merged = {"sampling_locations": locations.flatten(3, 4), "attention_weights": weights.flatten(3)}
    points = [{}, {"attention_weights": weights.flatten(3)}, merged, merged | {"num_points_list": [5, 3]}]
    planes = value.permute(0, 2, 3, 1).contiguous()
    values, tables = (value, planes, planes.split([24, 6], 3)), (usual["value_spatial_shapes"], _SIZES)
    for pixels, table, places in itertools.product(values, tables, points):
        yield usual | {"value": pixels, "value_spatial_shapes": table} | places


def _examples(names: tuple[str, ...]) -> list[Arguments]:
    numbers = np.random.default_rng(0)
    kinds: dict[str, Example] = {"value": _attentions, "rois": _poolings, "weight": _convolutions, "input": _mixings}
    make = next(each for name, each in kinds.items() if name in names)
    flags = {} if "mask" in names else {"bias": False}  # where there is no mask, mmcv's `bias` is a flag
    return [
        {name: (each | flags)[name] for name in names}
        for each in make(lambda *shape: torch.from_numpy(numbers.random(shape)))
    ]


def _outcome(operation: Operation, example: Arguments, device: str, dtype: torch.dtype) -> list[Tensor]:
    """Return the result and, if the operation has a backward pass, the gradients of its operands."""
    leaves = []

    def copied(name: str, each: object) -> object:
        if isinstance(each, tuple):
            return tuple(copied(name, part) for part in each)
        if not isinstance(each, Tensor):
            return each
        tensor = each.to(device, dtype if each.is_floating_point() else None, copy=True)
        if each.is_floating_point() and name != "rois":
            leaves.append(tensor.requires_grad_())
        return tensor.clone()  # it may be written to

    given = [copied(*each) for each in example.items()]
    with use_backend("reference"):  # which compiles nothing
        found = [result := operation(*given)]
        with contextlib.suppress(RuntimeError):
            grad = torch.arange(result.numel()).sin().view(result.shape).to(result)
            found += torch.autograd.grad(result, leaves, grad, materialize_grads=True)
    return [each.detach().to("cpu", torch.float64) for each in found]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= _TOLERANCE * expected.norm())


def _lacks_a_kernel(error: Exception) -> bool:
    """Return whether an error, or the line that raised it, speaks of a missing extension or of the wrong device."""
    line = traceback.extract_tb(error.__traceback__)[-1].line if isinstance(error, AssertionError) else ""
    return isinstance(error, _NO_EXTENSION) or bool(_NO_KERNEL.search(f"{error} {line}"))


def _matches(ours: Operation, example: Arguments, expected: list[Tensor]) -> bool:
    return all(map(_is_close, _outcome(ours, example, "cpu", torch.float64), expected))


def _compare(theirs: Operation, ours: Operation, names: tuple[str, ...], is_compiled: bool) -> bool | None:
    examples, errors = _examples(names), list[Exception]()
    for device in ["cpu", "cuda"][: 1 + (is_compiled and torch.cuda.is_available())]:
        for dtype in (torch.float64, torch.float32):
            errors, compared = [], 0
            for example in examples:
                if is_compiled and "value" in names and example is not examples[0]:
                    break  # a kernel might read another layout out of bounds
                try:
                    expected = _outcome(theirs, example, device, dtype)
                except Exception as error:
                    errors.append(error)
                    continue
                variants = [example | {name: each} for name, each in _VARIANTS.items() if name in names]
                try:
                    if not _matches(ours, example, expected) or not all(
                        _matches(ours, each, _outcome(theirs, each, device, dtype)) for each in variants
                    ):
                        return False
                except Exception:  # ours refuses this layout, or theirs refuses a variant
                    return False
                compared += 1
            if compared:
                return True
    return None if is_compiled and all(map(_lacks_a_kernel, errors)) else False


@functools.cache
def agrees(
    theirs: Operation,
    ours: Operation,
    names: tuple[str, ...],
    is_compiled: bool,
    keywords: tuple[tuple[str, object], ...] = (),
) -> bool | None:
    """Return whether `ours` gives the results and gradients of `theirs`, whose first arguments are called `names`.

    `keywords` are the names and values of any more arguments, which `theirs` alone is given.
    The answer is `None` if `theirs` may rest on a compiled extension, and says that it cannot run on this machine.
    The trial has a thread of its own, where none of the caller's modes apply, and leaves the random states alone.
    """
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(cards), warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        pool = undo.enter_context(ThreadPoolExecutor(1))
        return pool.submit(_compare, functools.partial(theirs, **dict(keywords)), ours, names, is_compiled).result()
