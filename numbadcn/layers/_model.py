"""Provides `Model`, the layer that is any graph of other layers."""

from collections.abc import Sequence
from typing import NamedTuple

from numbadcn.layers._base import Layer, Wiring, check_part
from numbadcn.layers._compiler.values import Traced, Value, as_tuple
from numbadcn.layers._nodes import Application, Input, Node


class _Wire(NamedTuple):
    """A wire applies a layer to earlier arrays. Those are numbered from the model's inputs on."""

    name: str
    layer: Layer
    reads: tuple[int, ...]


def _nodes(name: str, given: Node | Sequence[Node], kind: type[Node]) -> tuple[Node, ...]:
    nodes = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not nodes or not all(isinstance(each, kind) for each in nodes):
        raise TypeError(f"{name} is {given!r:.200}; expected a numbadcn.layers.{kind.__name__}, or a tuple of them")
    return nodes


def _applications(ends: Sequence[Node]) -> list[Application]:
    found, queue = set[Application](), list(ends)
    for node in queue:  # which grows
        if node._source and node._source not in found:
            found.add(node._source)
            queue += node._source.inputs
    return sorted(found, key=lambda each: each.number)


class Model(Wiring):
    """A model is the graph of layers that leads from some input nodes to some output nodes.

    Args:
        inputs: An `Input`, or a tuple of up to six. The model is called with one array for each.
        outputs: A node, or a tuple of nodes. For a tuple, the model returns a tuple of arrays.

    Examples:
        >>> image = nd.layers.Input()
        >>> hidden = nd.layers.Activation("relu")(nd.layers.Conv2d(np.ones((4, 4, 3, 3)), padding=1)(image) + image)
        >>> model = nd.layers.Model(image, (hidden, nd.layers.GlobalAvgPool2d()(hidden)))
        >>> [result.shape for result in model(np.ones((2, 4, 8, 8)))]
        [(2, 4, 8, 8), (2, 4)]
    """

    def __init__(self, inputs: Input | Sequence[Input], outputs: Node | Sequence[Node]) -> None:
        starts, ends = _nodes("inputs", inputs, Input), _nodes("outputs", outputs, Node)
        if len(set(starts)) < len(starts):
            raise ValueError("inputs has one node twice; expected different ones")
        super().__init__(len(starts), None if isinstance(outputs, Node) else len(ends))
        firsts: dict[Application | Node, int] = {node: at for at, node in enumerate(starts)}

        def number(node: Node) -> int:
            if (node._source or node) not in firsts:
                raise ValueError("outputs depend on an Input that is not among inputs")
            return firsts[node._source or node] + node._index

        self._wires, count = list[_Wire](), len(starts)
        for each in _applications(ends):
            check_part("a layer", each.layer)
            self._wires.append(_Wire(each.name or f"[{len(self._wires)}]", each.layer, tuple(map(number, each.inputs))))
            firsts[each], count = count, count + (each.layer._results or 1)
        self._ends = tuple(map(number, ends))

    def _trace(self, name: str, *inputs: Value) -> Traced:
        values = list(inputs)
        for own, layer, reads in self._wires:
            called = name + own if own.startswith("[") else own
            try:
                values += as_tuple(layer._trace(called, *(values[at] for at in reads)))
            except ValueError as error:
                raise ValueError(f"{called} ({type(layer).__name__}): {error}") from None
        return tuple(values[at] for at in self._ends) if self._results else values[self._ends[0]]

    def _settings(self) -> list[str]:
        return [f"inputs={len(self._INPUTS)}", f"layers={len(self._wires)}", f"outputs={len(self._ends)}"]
