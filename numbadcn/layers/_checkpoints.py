"""Finds a layer's arrays in a state dict, under the names that each library gives them."""

import contextlib
import difflib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from numbadcn._arrays import Array, to_host
from numbadcn.layers._filters import BatchNorm


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Say where the arrays came from, if they turn out wrong."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def joined(*parts: str) -> str:
    return ".".join(filter(None, (part.strip(".") for part in parts)))


class RandomWeights(dict[str, Array]):
    """Makes up each entry when a model asks for it with a shape, so that sums keep their size from layer to layer."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def make(self, key: str, shape: tuple[int, ...]) -> None:
        noise = 2 * self._random.random(shape, np.float32) - 1
        if len(shape) > 1:
            self[key] = noise * math.sqrt(6 / math.prod(shape[1:]))
        else:
            self[key] = noise / 8 + key.endswith(("weight", "running_var"))


def _source(state: Mapping[str, Array]) -> str:
    return str(getattr(state, "path", "the weights"))


def entry(state: Mapping[str, Array], key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """One array. Given its `shape`, it may be flat, as in a `.wts` file."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the weights are a {type(state).__name__}; expected a mapping of names to arrays")
    if shape and isinstance(state, RandomWeights):
        state.make(key, shape)
    if key not in state:
        near = difflib.get_close_matches(key, list(map(str, state)), n=1, cutoff=0.8)
        raise ValueError(
            f"{_source(state)}: entry {key!r} is missing" + "".join(f"; the nearest is {name!r}" for name in near)
        )
    values = to_host(f"{_source(state)}: entry {key!r}", state[key])
    if shape and values.shape not in (shape, (math.prod(shape),)):
        raise ValueError(
            f"{_source(state)}: entry {key!r} has shape {values.shape}; expected {shape}, or {math.prod(shape)} values"
        )
    return values.reshape(shape or values.shape)


def find_norm(state: Mapping[str, Array], prefix: str | None, eps: float, channels: int) -> BatchNorm | None:
    if prefix is None:
        return None
    weight, bias, mean, variance = (
        entry(state, joined(prefix, name), (channels,)) for name in ("weight", "bias", "running_mean", "running_var")
    )
    with blaming(f"{_source(state)}: {prefix!r}"):
        return BatchNorm(weight, bias, mean, variance, eps)


class Found(NamedTuple):
    arrays: tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray | None]  # as `DCN` takes them
    offset_groups: int
    padding: tuple[int, ...]
    norm: str | None


def find_dcn(state: Mapping[str, Array], prefix: str, dilation: tuple[int, ...], offset_groups: int | None) -> Found:
    weight = entry(state, joined(prefix, "weight"))
    centernet, *others = joined(prefix, "conv_offset_mask"), joined(prefix, "conv_offset"), joined(prefix) + "_offset"
    predictor = next((name for name in (centernet, *others) if f"{name}.weight" in state), None)
    if predictor is None:
        raise ValueError(
            f"{_source(state)}: there is no offset convolution; expected the weight of one of {[centernet, *others]}"
        )
    moves = entry(state, f"{predictor}.weight")
    for name, array in ((prefix, weight), (predictor, moves)):
        if array.ndim != 4 or not array.size:
            raise ValueError(
                f"{_source(state)}: entry {joined(name, 'weight')!r} has shape {array.shape}; expected (O, C, kh, kw). "
                "A .wts file holds no shapes: reshape its arrays first"
            )
    if predictor == centernet and max(dilation) > 1:
        raise ValueError(f"dilation is {dilation}; expected 1, as CenterNet never dilates its offset convolution")
    bias, offset_bias = (
        entry(state, key) if key in state else None for key in (joined(prefix, "bias"), f"{predictor}.bias")
    )

    if offset_groups is None:
        taps, masked = math.prod(weight.shape[2:]), predictor == centernet or bias is not None
        options = {each: len(moves) // (each * taps) for each in (3, 2) if len(moves) % (each * taps) == 0}
        options = {each: groups for each, groups in options.items() if moves.shape[1] % groups == 0}
        if len(options) > 1 and not masked:
            raise ValueError(
                f"{_source(state)}: entry '{predictor}.weight' has {len(moves)} filters; expected offset_groups too: "
                f"{options[3]} if the layer has a mask, or {options[2]} if not"
            )
        offset_groups = next(iter(options.values()), 1)
    padding = tuple(step * (side // 2) for side, step in zip(weight.shape[2:], dilation, strict=True))
    norm = joined(prefix, "norm")
    return Found(
        (weight, bias, moves, offset_bias), offset_groups, padding, norm if f"{norm}.weight" in state else None
    )
