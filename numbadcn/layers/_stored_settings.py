"""Stores what a layer needs beyond its weights, as one more entry of a state dict.

The settings are JSON, and the entry is that text's bits as a flat array of zeros and ones. So it fits every weight
file, and says the same after a cast to any float type, a sum, or a moving average.
"""

import functools
import json
from collections.abc import Mapping

import numpy as np

from numbadcn.core.geometry import Padding
from numbadcn.ops.declaration import Option
from numbadcn.sampling.rules import BUILT_IN, Borders, Interpolations, along_axes
from numbadcn.sampling.traced import Border, Interpolation, from_data

Settings = dict[str, Option]  # by the name of the layer's argument

ENTRY = "numbadcn_settings"  # the last part of its key; in PyTorch's metadata, the key of the text itself
_VERSION = 1


def rule_settings(interpolation: Interpolations, border: Borders, axes: int) -> Settings:
    """Return a rule in the one form that settings hold: an interpolation and a border for each axis."""
    given = {"interpolation": interpolation, "border": border}
    return {role: along_axes(role, value, axes)[3 - axes :] for role, value in given.items()}


def padding_setting(padding: Padding, kernel: tuple[int, ...], dilation: tuple[int, ...]) -> Padding:
    """Return `padding` as a number for each axis, wherever that says the same."""
    reaches = [step * (side - 1) for side, step in zip(kernel, dilation, strict=True)]
    if padding == "same" and not any(reach % 2 for reach in reaches):
        return tuple(reach // 2 for reach in reaches)
    padding = 0 if padding == "valid" else padding
    return (padding,) * len(kernel) if isinstance(padding, int) else padding


def _built_in_name(part: Interpolation | Border) -> str | None:
    return next((name for named in BUILT_IN.values() for name, each in named.items() if each == part), None)


def as_text(settings: Settings) -> str:
    """Return the settings as JSON. A built-in rule is its name, and a user's is its traced steps."""
    return json.dumps(
        {"version": _VERSION, **settings},
        separators=(",", ":"),
        default=lambda part: _built_in_name(part) or json.loads(part._text),
    )


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=64)
def from_text(text: str) -> Settings:
    """Return the settings that `as_text` wrote. Reading them runs nothing that they hold."""
    try:
        data = json.loads(text)
        if (version := data.pop("version")) != _VERSION:
            raise ValueError(f"they are of version {version!r:.20}, from a later numbadcn")
        rule = {
            role: tuple(named[each] if isinstance(each, str) else from_data(each) for each in data[role][:4])
            for role, named in BUILT_IN.items()
        }
        return {name: _with_tuples(value) for name, value in data.items()} | rule
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the stored settings cannot be read ({error!s:.200})") from None


def as_bits(settings: Settings) -> np.ndarray:
    """Return the values of the state dict's entry for these settings."""
    return np.unpackbits(np.frombuffer(as_text(settings).encode(), np.uint8))


def from_bits(values: np.ndarray) -> Settings:
    """Return the settings in an entry, whose values may have been scaled or rounded."""
    with np.errstate(all="ignore"):
        shares = values.ravel() / values.max(initial=0)
    if not np.all(abs(shares - (shares > 0.5)) < 0.25):
        raise ValueError("the stored settings are damaged, or are an average of different ones")
    return from_text(np.packbits(shares > 0.5).tobytes().decode("ascii", "replace"))


def from_metadata(metadata: Mapping[str, Option]) -> Settings:
    """Return what PyTorch's metadata for one module says. Release 0.2.0 wrote only the mask's scale there."""
    if ENTRY in metadata:
        return from_text(metadata[ENTRY])
    return {"modulated": True, "mask_scale": metadata["mask_scale"]} if "mask_scale" in metadata else {}


def _shown(value: object) -> object:
    if isinstance(value, tuple) and len(set(value)) == 1:
        return _shown(value[0])
    if isinstance(value, Interpolation | Border):
        return _built_in_name(value) or value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return tuple(map(_shown, value)) if isinstance(value, tuple) else value


def differences(stored: Settings, own: Settings) -> tuple[str, str] | None:
    """Return the settings in which the two disagree, as each one's keyword arguments; or `None` if there are none."""
    names = [name for name in stored if name in own and stored[name] != own[name]]
    first, second = (", ".join(f"{name}={_shown(each[name])!r}" for name in names) for each in (stored, own))
    return (first, second) if names else None
