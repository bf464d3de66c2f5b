"""Repeats a call on a GPU without checking or planning it again, as the host sets the pace of a small training step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from numbadcn._problem import Operands
from numbadcn._settings import get_backend
from numbadcn.ops.dispatch import WatchedCall, watching_gpu_calls

_MOST_KNOWN = 4096  # a detector has hundreds of sizes, and several shapes of layer at each


def _signature(tensor: Tensor) -> Any:
    """Everything about a tensor that a check or a plan looks at."""
    if tensor.layout is not torch.strided or tensor.is_neg():
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def _place(wanted: Any, among: Sequence[Any]) -> int | None:
    return next((at for at, each in enumerate(among) if each is wanted and each is not None), None)


def _replay(watched: WatchedCall, tensors: Sequence[Any], returned: Any) -> Callable[[Sequence[Any]], Any] | None:
    """What a call did, for other tensors like these. `None` unless it was all that `run` did."""
    call, arrays, result = watched
    several = isinstance(result, Operands)
    results, given = list(result) if several else [result], [each for each in tensors if each is not None]
    returned = returned if several else [returned]
    sources, picks = [_place(each, tensors) for each in arrays], [_place(each, results) for each in returned]
    took = all(each is None or at is not None for each, at in zip(arrays, sources, strict=True))
    gave = all(at is not None or each is None or each.shape == (0,) for each, at in zip(returned, picks, strict=True))
    apart = len(set(map(id, given))) == len(given) and len({each.device for each in given}) == 1
    if not (took and gave and apart and call.program.steps):
        return None

    def replay(tensors: Sequence[Any]) -> Any:
        like, inputs = tensors[0], [0 if at is None else tensors[at].data_ptr() for at in sources]
        result = call.run(like, inputs, [call.library.stream(like, call.gpu.number)])
        return tuple([None if at is None else result[at] for at in picks]) if several else result

    return replay


class Replayed:
    """`run`, whose first `count` arguments are tensors or `None`. It may give `None` for a result that is empty."""

    def __init__(self, run: Callable[..., Any], count: int) -> None:
        self._run, self._count = run, count
        self._known = functools.lru_cache(_MOST_KNOWN)(lambda *key: [])  # empty, or with what `_replay` gave

    def __call__(self, *arguments: Any) -> Any:
        tensors = arguments[: self._count]
        switches = (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cuda.matmul.fp32_precision,
            get_backend(),
        )
        signatures = [False if each is None else _signature(each) for each in tensors]
        if known := self._known(switches, arguments[self._count :], *signatures):
            return known[0](tensors) if known[0] else self._run(*arguments)

        with watching_gpu_calls() as calls:
            returned = self._run(*arguments)
        known.append(_replay(calls[0], tensors, returned) if len(calls) == 1 else None)
        return returned
