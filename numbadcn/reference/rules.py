"""Applies a rule along one axis. The built-in rules are written out again here, so that they check the kernels'."""

from collections.abc import Callable

import numpy as np

from numbadcn.sampling import rules
from numbadcn.sampling.traced import Border, Interpolation

_A = -0.75


def _cubic(t: np.ndarray, order: int) -> np.ndarray:
    near, far = (np.polyder(each, order) for each in ([_A + 2, -_A - 3, 0, 1], [_A, -5 * _A, 8 * _A, -4 * _A]))
    return np.where(abs(t) <= 1, np.polyval(near, abs(t)), np.polyval(far, abs(t))) * np.where(t < 0, -1, 1) ** order


def _mirrored(index: np.ndarray, period: int, shift: int) -> np.ndarray:
    return np.minimum(index % period, (-shift - index) % period)


_WEIGHTS: dict[Interpolation, Callable[[np.ndarray, int], np.ndarray]] = {  # or, at order 1, the slopes
    rules.nearest: lambda t, order: np.full(t.shape, 1.0 - order),
    rules.linear: lambda t, order: np.where(t < 0, 1.0, -1.0) if order else 1 - abs(t),
    rules.cubic: _cubic,
}
_PIXELS: dict[Border, Callable[[np.ndarray, int], np.ndarray]] = {
    rules.zeros: lambda index, size: index,
    rules.replicate: lambda index, size: np.maximum(np.minimum(index, size - 1), 0),
    rules.reflect: lambda index, size: _mirrored(index, max(2 * size - 2, 1), 0),
    rules.symmetric: lambda index, size: _mirrored(index, max(2 * size, 1), 1),
    rules.circular: lambda index, size: index % max(size, 1),
}


def weights_along(rule: Interpolation, moves: np.ndarray, slopes: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole steps (width, moves) to the pixels that finite `moves` read, and their weights or slopes."""
    whole = np.floor(moves)
    fraction = np.minimum(moves - whole, 1 - 2**-53)  # of the move alone, so it keeps its bits at any position
    steps = np.arange(rule.width)[:, None] - (rule.width - 1) // 2 + (fraction >= 0.5) * (rule.width % 2)
    function = _WEIGHTS.get(rule, lambda t, order: rule.slope(t) if order else rule(t))
    weights, found = function(fraction - steps, 0), function(fraction - steps, slopes)
    if rule.normalize:
        total = weights.sum(axis=0)
        found = (found - slopes * weights * found.sum(axis=0) / total) / total
    return whole.astype(np.int64) + steps, found


def pixels_along(rule: Border, indices: np.ndarray, size: int) -> np.ndarray:
    """Return the pixel that stands for each index, or -1 where the border reads zero."""
    pixels = _PIXELS.get(rule, rule)(indices, size)
    return np.where((pixels >= 0) & (pixels < size), pixels, -1)
