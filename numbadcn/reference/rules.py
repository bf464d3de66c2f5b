"""Applies a rule along one axis. The built-in rules are written out again here, so that they check the kernels'."""

from collections.abc import Callable

import numpy as np

from numbadcn.sampling import rules
from numbadcn.sampling.traced import BY_PARAMETER, Border, Interpolation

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


def _gaussian(t: np.ndarray, by: int | None, sigma: np.ndarray) -> np.ndarray:
    """Return the Gaussian or a derivative, over its value at the nearest pixel. Normalising cancels that factor."""
    weights = np.exp(((t * t).min(axis=0) - t * t) / (2 * sigma * sigma))
    return weights if by is None else weights * (t * t / sigma**3 if by == BY_PARAMETER else -t / sigma**2)


def _before_normalising(rule: Interpolation, t: np.ndarray, by: int | None, parameter: np.ndarray | None) -> np.ndarray:
    if rule == rules.gaussian and parameter is not None:
        return _gaussian(t, by, parameter)
    if by == BY_PARAMETER:
        return rule.parameter_slope(t, parameter) if rule.has_parameter else np.zeros(t.shape)
    if rule in _WEIGHTS:
        return _WEIGHTS[rule](t, int(by is not None))
    return (rule if by is None else rule.slope)(t, parameter if rule.has_parameter else None)


@np.errstate(divide="ignore")
def weights_along(
    rule: Interpolation, moves: np.ndarray, by: int | None, parameter: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole steps (width, moves) to the pixels that finite `moves` read, and their weights.

    With `by`, those are the weights' derivatives by the point or by the `parameter`, which has a value for each move.
    """
    whole = np.floor(moves)
    fraction = np.minimum(moves - whole, 1 - 2**-53)  # of the move alone, so it keeps its bits at any position
    steps = np.arange(rule.width)[:, None] - (rule.width - 1) // 2 + (fraction >= 0.5) * (rule.width % 2)
    weights, found = (_before_normalising(rule, fraction - steps, each, parameter) for each in (None, by))
    if rule.normalize:
        total = weights.sum(axis=0)
        found = (found - (by is not None) * weights * found.sum(axis=0) / total) / total
    return whole.astype(np.int64) + steps, found


def pixels_along(rule: Border, indices: np.ndarray, size: int) -> np.ndarray:
    """Return the pixel that stands for each index, or -1 where the border reads zero."""
    pixels = _PIXELS.get(rule, rule)(indices, size)
    return np.where((pixels >= 0) & (pixels < size), pixels, -1)
