"""Makes a ragged operation's operators, which take a batch as its data and a host tensor of its items' sizes."""

import functools
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from numbadcn.core.lod import Sizes
from numbadcn.ops.calls import Call
from numbadcn.ops.declaration import Arguments
from numbadcn.torch.binding import shapes
from numbadcn.torch.binding.operators import Operator
from numbadcn.torch.binding.schemas import Coding

# An operator finds a batch's own sizes here, and so their table, which stays on the GPU as long as the batch lives.
_live_sizes: weakref.WeakValueDictionary[bytes, Sizes] = weakref.WeakValueDictionary()


def _as_tensor(name: str, sizes: Sizes) -> tuple[Tensor]:
    if not torch.compiler.is_compiling():
        _live_sizes[sizes.sides.tobytes()] = sizes
    return (torch.from_numpy(sizes.sides),)


@functools.lru_cache(maxsize=64)
def _new_sizes(sides: bytes) -> Sizes:
    return Sizes.checked(np.frombuffer(sides, np.int64).reshape(-1, 2))


class RaggedOperator(Operator):
    """A ragged check needs the items' sizes, which are data. So these operators have fake rules of their own."""

    more_arguments = {"sizes": Coding("Tensor {}", _as_tensor), "channels": int, "offset_groups": int}  # noqa: RUF012

    def _call(self, arguments: Arguments) -> Call:
        if isinstance(arguments["sizes"], Tensor):
            sides = arguments["sizes"].numpy().tobytes()
            arguments = arguments | {"sizes": _live_sizes.get(sides) or _new_sizes(sides)}
        return super()._call(arguments)

    def _check(self, arguments: Arguments) -> None:
        """Leave the checks to `unwrapped`, which has seen the batches."""

    def _fake(self, arguments: Arguments) -> Tensor:
        data = arguments["batch"]
        if max(arguments["stride"]) > 1:
            return data.new_empty(torch.library.get_ctx().new_dynamic_size())
        return data.new_empty(data.shape[0] // arguments["channels"] * arguments["weight"].shape[0])

    def _fake_backward(self, grad: Tensor, arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
        found = {name: arguments[name].new_empty(arguments[name].shape) for name in names}
        if "weight" in names:
            found["weight"] = shapes.empty(grad, shapes.outline(arguments["weight"]).like())
        return found
