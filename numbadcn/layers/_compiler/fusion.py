"""Rewrites a trace so that fewer values cross memory."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from numbadcn.layers._activations import sigmoid, traced
from numbadcn.layers._compiler.kernels import Convolve, Deform
from numbadcn.layers._compiler.values import Cut, Join, Map, Scale, Value, in_order, readers_of
from numbadcn.problems.elementwise import MOST_OPERANDS
from numbadcn.problems.network import Constant
from numbadcn.sampling.graph import Graph
from numbadcn.sampling.tracing import Symbol, inline

_MOST_STEPS = 200  # of a function that is made by merging others
_AFFINE = traced(lambda value, shift, scale: value * scale + shift, 3)


@functools.lru_cache(256)
def _composed(outer: Graph, inner: Graph, outers: tuple[int, ...], inners: tuple[int, ...]) -> Graph:
    """Return `outer` of `inner`. Both take some of the new arguments, by number; -1 stands for `inner`'s result."""

    def both(*arguments: Symbol) -> Symbol:
        given = *arguments, inline(inner, *(arguments[at] for at in inners))
        return inline(outer, *(given[at] for at in outers))

    return traced(both, max(*outers, *inners) + 1)


@functools.lru_cache(256)
def _reordered(function: Graph, order: tuple[int, ...]) -> Graph:
    return traced(lambda *arguments: inline(function, *(arguments[at] for at in order)), max(order) + 1)


@functools.lru_cache(256)
def _sigmoids_gain(function: Graph) -> float | None:
    """Return k if the function is k times a sigmoid."""
    gain = float(function(np.inf))
    forms = sigmoid, lambda x: gain * sigmoid(x), lambda x: sigmoid(x) * gain
    return gain if math.isfinite(gain) and function in [traced(form, 1) for form in forms] else None


class _Rewriting:
    """Each method rewrites one value in its place. A value that nothing reads afterwards drops out."""

    def __init__(self, ends: Sequence[Value]) -> None:
        self.order = in_order(ends)
        self._readers, self._depths = readers_of(self.order, ends), dict[Value, int]()
        for value in self.order:
            self._depths[value] = 1 + max((self._depths[each] for each in value.reads), default=0)

    def _become(self, value: Value, other: Value) -> None:
        """Let a value take over the step of an `other`, whose only reader it was."""
        value.step, value.inputs, value.finish, value.name = other.step, other.inputs, other.finish, other.name
        self._take_over(value, other)

    def _take_over(self, value: Value, other: Value) -> None:
        for each in other.reads:
            self._readers[each] = [value if reader is other else reader for reader in self._readers[each]]

    def _only_feeds(self, source: Value, value: Value) -> bool:
        return set(self._readers[source]) == {value} and source.shape == value.shape

    def _has_open_store(self, source: Value, value: Value) -> bool:
        has_filters = isinstance(source.step, Convolve | Deform)
        return has_filters and not source.finish.function and self._only_feeds(source, value)

    def rejoin(self, value: Value) -> None:
        """Turn a concatenation of adjacent slices of one array into one slice."""
        cuts = [each.step for each in value.inputs if isinstance(each.step, Cut)]
        if not isinstance(value.step, Join) or len(cuts) < len(value.inputs):
            return
        if len({each.inputs[0] for each in value.inputs}) > 1 or {cut.axis for cut in cuts} != {value.step.axis}:
            return
        runs = [cut.indices for cut in cuts]
        if {run.step for run in runs} == {1} and all(a.stop == b.start for a, b in itertools.pairwise(runs)):
            value.step, value.inputs = Cut(cuts[0].axis, range(runs[0].start, runs[-1].stop)), value.inputs[0].inputs

    def fold_scale(self, value: Value) -> None:
        """Fold a scale and shift into the convolution before it, or else make it a function of two constants."""
        if not isinstance(value.step, Scale):
            return
        terms, source = value.step.terms, value.inputs[0]
        if self._has_open_store(source, value) and not cast(Convolve | Deform, source.step).filters.activation:
            self._become(value, source)
            value.finish = value.finish._replace(scales=(*value.finish.scales, terms))
            return
        shape = 1, -1, *[1] * (len(value.shape) - 2)
        if shape not in terms.derived:
            terms.derived[shape] = [Constant(row.reshape(shape)) for row in terms.values]
        constants = [value.beside(each, value.name) for each in terms.derived[shape]]
        for each in constants:
            each.number = -1
        value.step, value.inputs = Map(_AFFINE), [source, *constants]

    def merge_maps(self, value: Value) -> None:
        """Take into an elementwise function those before it that nothing else reads."""
        queue = list(value.inputs) if isinstance(value.step, Map) else []
        for source in queue:  # which grows
            if source not in value.inputs or not isinstance(source.step, Map) or not self._only_feeds(source, value):
                continue
            assert isinstance(value.step, Map)
            outer, inner = value.step.function, source.step.function
            inputs = list(dict.fromkeys(each for each in (*source.inputs, *value.inputs) if each is not source))
            if len(inputs) <= MOST_OPERANDS and len(outer.steps) + len(inner.steps) <= _MOST_STEPS:
                outers = tuple(-1 if each is source else inputs.index(each) for each in value.inputs)
                value.step = Map(_composed(outer, inner, outers, tuple(map(inputs.index, source.inputs))))
                value.inputs = inputs
                self._take_over(value, source)
                queue += inputs

    def take_sigmoid(self, value: Value) -> None:
        """Leave a mask's sigmoid to the sampler, and its scale to the store."""
        if isinstance(value.step, Deform) and len(value.inputs) == 3 and not value.step.sigmoid:
            mask = value.inputs[2]
            if isinstance(mask.step, Map) and len(mask.inputs) == 1 and (gain := _sigmoids_gain(mask.step.function)):
                value.step, value.inputs = value.step._replace(sigmoid=True), [*value.inputs[:2], *mask.inputs]
                value.finish = value.finish._replace(gain=gain)

    def finish_in_store(self, value: Value) -> None:
        """Apply a function of a convolution's result, and of one more array, as the convolution stores it."""
        if not isinstance(value.step, Map) or len(inputs := list(dict.fromkeys(value.inputs))) > 2:
            return
        able = [each for each in inputs if self._has_open_store(each, value) and not getattr(each.step, "gaps", False)]
        if able and all(each.shape == value.shape for each in inputs):
            source = max(able, key=self._depths.__getitem__)  # the other can run beside the longer way
            function = _reordered(value.step.function, tuple(int(each is not source) for each in value.inputs))
            self._become(value, source)
            value.finish = value.finish._replace(function=function)
            value.residual = next((each for each in inputs if each is not source), None)


_PASSES: tuple[Callable[[_Rewriting, Value], None], ...] = (
    _Rewriting.rejoin,
    _Rewriting.fold_scale,
    _Rewriting.merge_maps,
    _Rewriting.take_sigmoid,
    _Rewriting.finish_in_store,
)


def fused(ends: Sequence[Value]) -> list[Value]:
    """Rewrite the trace that leads to some `ends`, and return its values in order."""
    for rewrite in _PASSES:
        rewriting = _Rewriting(ends)
        for value in rewriting.order:
            rewrite(rewriting, value)
    return in_order(ends)
