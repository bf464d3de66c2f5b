"""Finds a layer's arrays in a state dict, under the names that each library gives them."""

import contextlib
import difflib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from numbadcn.core.arrays import Array, to_host
from numbadcn.layers import _stored_settings
from numbadcn.layers._filters import BatchNorm
from numbadcn.layers._stored_settings import ENTRY, Settings


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Prefix any `ValueError` in the block with the `source` that the arrays came from."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def joined(*parts: str) -> str:
    return ".".join(filter(None, (part.strip(".") for part in parts)))


class RandomWeights(dict[str, np.ndarray]):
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
    """Return one array of a state dict. Given its `shape`, it may be stored flat, as in a `.wts` file."""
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


def find_parameter(state: Mapping[str, Array], prefix: str) -> float | None:
    """Return the rule's parameter that `numbadcn.torch` stored with the layer under `prefix`, if any."""
    if (key := joined(prefix, "parameter")) not in state:
        return None
    if (values := entry(state, key)).size != 1:
        raise ValueError(
            f"entry {key!r} has shape {values.shape}; expected one number, in a layer for inference. "
            "Run it with numbadcn.torch, or as a Conv2d and a call of deform_conv2d"
        )
    return values.item()


def find_settings(state: Mapping[str, Array], prefix: str) -> Settings:
    """Return the settings that `numbadcn.torch` stored with the layer under `prefix`, if any."""
    if not isinstance(state, Mapping) or (key := joined(prefix, ENTRY)) not in state:
        return _stored_settings.from_metadata(getattr(state, "_metadata", {}).get(joined(prefix), {}))
    values = entry(state, key)
    try:
        return _stored_settings.from_bits(values)
    except ValueError as error:
        raise ValueError(f"{_source(state)}: entry {key!r}: {error}; ignore_settings=True leaves them out") from None


class Found(NamedTuple):
    arrays: tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray | None]  # as `DCN` takes them
    is_centernets: bool
    norm: str | None


def find_dcn(state: Mapping[str, Array], prefix: str) -> Found:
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
    bias, offset_bias = (
        entry(state, key) if key in state else None for key in (joined(prefix, "bias"), f"{predictor}.bias")
    )
    norm = joined(prefix, "norm")
    return Found(
        (weight, bias, moves, offset_bias), predictor == centernet, norm if f"{norm}.weight" in state else None
    )


def count_offset_groups(moves: tuple[int, ...], modulated: bool | None) -> int:
    """Return the offset groups that the offset convolution's shape gives, with a mask, without, or if unknown."""
    filters, channels, taps = *moves[:2], math.prod(moves[2:])
    widths = (3, 2) if modulated is None else (2 + modulated,)
    options = [filters // (each * taps) for each in widths if filters % (each * taps) == 0]
    options = [groups for groups in options if channels % groups == 0]
    if len(options) > 1:
        raise ValueError(
            f"the offset convolution has {filters} filters; expected offset_groups too: "
            f"{options[0]} if the layer has a mask, or {options[1]} if not"
        )
    return options[0] if options else 1
