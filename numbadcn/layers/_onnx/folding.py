"""Works out, in NumPy, the nodes that read only constants and shapes."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from numbadcn.core.specs import Shape, numpy_dtype
from numbadcn.layers._onnx.site import Site, check_size

Fold = Callable[[Site], np.ndarray | list[np.ndarray]]


def target_shape(site: Site) -> Shape:
    """Return the shape that a Reshape, Flatten, Squeeze or Unsqueeze gives."""
    shape, operator = site.shape(site[0]), site.node.operator
    if operator == "Flatten":
        axis = site.option("axis", 1)
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    if operator == "Reshape":
        copies = not site.option("allowzero")
        sides = [shape[at] if copies and not side else side for at, side in enumerate(site.option("shape", (), 1))]
        return np.broadcast_to(False, shape).reshape(sides).shape
    axes, dummy = site.option("axes", None, 1), np.broadcast_to(False, shape)
    return (np.squeeze if operator == "Squeeze" else np.expand_dims)(dummy, axes).shape


def slices_of(site: Site) -> list[tuple[int, slice]]:
    """Return each axis that a Slice cuts, with its slice."""
    starts, stops = site.option("starts", (), 1), site.option("ends", (), 2)
    axes, steps = site.option("axes", range(len(starts)), 3), site.option("steps", [1] * len(starts), 4)
    return [(axis, slice(*ends)) for axis, *ends in zip(axes, starts, stops, steps, strict=True)]


def split_sizes(site: Site) -> Sequence[int]:
    side, count = site.shape(site[0])[site.option("axis", 0)], len(site.node.outputs)
    size = -(-side // count)
    return site.option("split", [max(min(size, side - at * size), 0) for at in range(count)], 1)


def _broadcasting(function: Callable[..., np.ndarray], is_variadic: bool = False) -> Fold:
    def fold(site: Site) -> np.ndarray:
        arrays = [site[at] for at in range(len(site.operands))]
        check_size(np.broadcast_shapes(*(each.shape for each in arrays)))
        return functools.reduce(function, arrays) if is_variadic else function(*arrays)

    return fold


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divide as ONNX does, which rounds whole numbers toward zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _constant(site: Site) -> np.ndarray:
    ((name, value),) = site.node.attributes.items()
    if not (isinstance(value, np.ndarray) or name.startswith(("value_int", "value_float"))):
        raise ValueError(f"it has a {name}; expected numbers")
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


def _spread(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    check_size(whole := np.broadcast_shapes(array.shape, tuple(shape)))
    return np.broadcast_to(array, whole)


def _range(site: Site) -> np.ndarray:
    start, stop, step = (site[at].item() for at in range(3))
    check_size([count := max(math.ceil((stop - start) / step), 0)])
    return (start + step * np.arange(count)).astype(site[0].dtype)


def _slice(site: Site) -> np.ndarray:
    index = [slice(None)] * site[0].ndim
    for axis, part in slices_of(site):
        index[axis] = part
    return site[0][tuple(index)]


def _gather(site: Site) -> np.ndarray:
    check_size([site[0].size // max(site[0].shape[axis := site.option("axis", 0)], 1), site[1].size])
    return np.take(site[0], site[1], axis)


def _concat(site: Site) -> np.ndarray:
    arrays = [site[at] for at in range(len(site.operands))]
    check_size([sum(each.size for each in arrays)])
    return np.concatenate(arrays, site.option("axis"))


def _tile(site: Site) -> np.ndarray:
    check_size([site[0].size, *site[1]])
    return np.tile(site[0], site[1])


def _reducing(function: Callable[..., np.ndarray]) -> Fold:
    def fold(site: Site) -> np.ndarray:
        axes = site.option("axes", () if site.option("noop_with_empty_axes") else None, 1)
        return np.asarray(function(site[0], axes, keepdims=bool(site.option("keepdims", 1))), site[0].dtype)

    return fold


# These mean the same for a constant and for a traced value.
UNARY = {
    "Neg": np.negative, "Abs": np.abs, "Floor": np.floor, "Ceil": np.ceil, "Sqrt": np.sqrt, "Exp": np.exp,
    "Log": np.log, "Sin": np.sin, "Cos": np.cos, "Tanh": np.tanh, "Sign": np.sign, "Not": np.logical_not,
}  # fmt: skip
BINARY = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum, "Sum": np.add,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "And": np.logical_and, "Or": np.logical_or,
}  # fmt: skip
RESHAPING = "Reshape", "Flatten", "Squeeze", "Unsqueeze"
OF_SHAPES = "Shape", "Size"  # these read no values

FOLDS: dict[str, Fold] = {
    **{name: _broadcasting(function) for name, function in UNARY.items()},
    **{name: _broadcasting(function, is_variadic=True) for name, function in BINARY.items()},
    **dict.fromkeys(RESHAPING, lambda site: site[0].reshape(target_shape(site))),
    **{f"Reduce{name.title()}": _reducing(getattr(np, name)) for name in ("prod", "sum", "mean", "max", "min")},
    "ReduceL2": _reducing(lambda array, *axes, **options: np.sqrt(np.sum(array * array, *axes, **options))),
    "Shape": lambda site: np.array(site.shape(site[0])[site.option("start") : site.option("end")], np.int64),
    "Size": lambda site: np.array(math.prod(site.shape(site[0])), np.int64),
    "Constant": _constant,
    "ConstantOfShape": lambda site: _spread(np.reshape(site.option("value", np.float32(0)), ()), site[0].tolist()),
    "Identity": lambda site: site[0],
    "Cast": lambda site: site[0].astype(numpy_dtype(site.option("to"))),
    "CastLike": lambda site: site[0].astype(getattr(site[1], "dtype", np.float64)),
    "Div": _broadcasting(_divide),
    "Mod": lambda site: _broadcasting(np.fmod if site.option("fmod") else np.mod)(site),
    "Pow": _broadcasting(lambda base, exponent: np.power(base, exponent).astype(base.dtype)),
    "Reciprocal": _broadcasting(np.reciprocal),
    "Round": _broadcasting(np.rint),
    "Sigmoid": _broadcasting(lambda array: 1 / (1 + np.exp(-array))),
    "Relu": _broadcasting(lambda array: np.maximum(array, 0)),
    "Clip": lambda site: np.clip(site[0], site.option("min", None, 1), site.option("max", None, 2)),
    "Where": _broadcasting(np.where),
    "Range": _range,
    "Expand": lambda site: _spread(site[0], site[1].tolist()),
    "Tile": _tile,
    "Transpose": lambda site: site[0].transpose(site.option("perm")),
    "Slice": _slice,
    "Gather": _gather,
    "Concat": _concat,
    "Split": lambda site: np.split(site[0], np.cumsum(split_sizes(site))[:-1], site.option("axis", 0)),
}
