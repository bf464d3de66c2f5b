"""Finds in a graph the operations whose offsets and mask are a plain convolution's result, and makes each one call."""

import contextlib
import inspect
import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from numbadcn.core.geometry import per_axis
from numbadcn.ops.declaration import Arguments
from numbadcn.torch.binding import predicted
from numbadcn.torch.binding.routing import PLAIN
from numbadcn.torch.conversion.joining.facts import Untraceable, is_constant
from numbadcn.torch.conversion.joining.tracing import Source, part_of
from numbadcn.torch.conversion.recognition import is_unpatched

_STEPS = "stride", "padding", "dilation"
_RULE = {"interpolation": "linear", "border": "zeros", "activation": None}
_IMPLIED = "groups", "deformable_groups", "tuning"  # arguments that the shapes settle, or that change nothing
_ALL = slice(None)
_READS = getattr, part_of, "numel", operator.eq, operator.ne, operator.gt  # which change nothing, and can go if unused
# Where each function or method has its `dim`.
_CUTS = {"chunk": 2, "split": 2, "tensor_split": 2, "narrow": 1, "cat": 1, "concat": 1, "concatenate": 1}
# The modules whose `Conv2d` is PyTorch's while some of its attributes are `None`.
_PLAIN_SUBCLASSES = {"detectron2.layers.wrappers": ("norm", "activation"), "mmcv.cnn.bricks.wrappers": ()}


class Channel(NamedTuple):
    """This is one channel of a predictor's result, perhaps put through a sigmoid, and then times `scale`."""

    predictor: fx.Node
    filter: int
    is_squashed: bool = False
    scale: float = 1


Channels = list[Channel]


def _name_of(node: fx.Node) -> str:
    """Return the name of a method, or of a function of PyTorch's own, that a node calls."""
    if node.op == "call_method":
        return node.target
    name = getattr(node.target, "__name__", "")
    return name if any(node.target is getattr(each, name, None) for each in (torch, functional, operator)) else ""


def _source(node: object) -> Source:
    if not isinstance(node, fx.Node) or "source" not in node.meta:
        raise Untraceable("it is not a part of the layer")
    return node.meta["source"]


def _shape(source: Source) -> tuple[int, ...]:
    if type(source.value) not in PLAIN:
        raise Untraceable("it is not an ordinary tensor")
    return () if source.value is None else source.member("shape").value


def _plain_convolution(node: fx.Node) -> Source:
    """Return the module that a node calls on one input, if that is a convolution and nothing more."""
    source = _source(node.args[0])
    forward = source.check_only_runs_forward()
    home = next((name for name in _PLAIN_SUBCLASSES if is_unpatched(forward, name)), "")
    if not isinstance(source.value, nn.Conv2d) or len(node.args) != 2 or node.kwargs:
        raise Untraceable("it is not a convolution")
    if not (home or is_unpatched(forward, nn.Conv2d.__module__)):
        raise Untraceable("it has a forward of its own")
    if not is_unpatched(source.member("_conv_forward").member("__func__").value, nn.Conv2d.__module__):
        raise Untraceable("it convolves in its own way")
    for name, value in (
        {"groups": 1, "padding_mode": "zeros"} | dict.fromkeys(_PLAIN_SUBCLASSES.get(home, ()))
    ).items():
        source.facts.expect(source.value, name, value)
    return source


class _Pattern:
    """A pattern follows offsets and masks back to predictors, and collects the nodes on the way."""

    def __init__(self) -> None:
        self.nodes: dict[fx.Node, Channels | list[Channels]] = {}
        self.predictors: dict[fx.Node, Source] = {}

    def _found(self, node: object) -> Channels | list[Channels]:
        if not isinstance(node, fx.Node):
            raise Untraceable("it is a constant")
        if node not in self.nodes:
            self.nodes[node] = self._follow(node)
        return self.nodes[node]

    def channels(self, node: object) -> Channels:
        """Return what each channel of a tensor is."""
        if not isinstance((found := self._found(node))[0], Channel):
            raise Untraceable("it is a tuple of tensors")
        return cast(Channels, found)

    def _follow(self, node: fx.Node) -> Channels | list[Channels]:
        name, args = _name_of(node), node.args
        if node.target is operator.call and isinstance(_source(args[0]).value, nn.Sigmoid):
            is_plain = is_unpatched(_source(args[0]).check_only_runs_forward(), nn.Sigmoid.__module__)
            name, args = "sigmoid" * is_plain, args[1:]
        elif node.target is operator.call:
            source = self.predictors[node] = _plain_convolution(node)
            return [Channel(node, index) for index in range(_shape(source.member("weight"))[0])]
        if name in _CUTS:
            return self._cut(node, name)
        if node.kwargs:
            raise Untraceable("it has other arguments")
        if name == "contiguous":
            return self.channels(args[0])
        if name == "sigmoid" and all(each[2:] == (False, 1) for each in self.channels(args[0])):
            return [each._replace(is_squashed=True) for each in self.channels(args[0])]
        if name == "mul" and len(factors := [each for each in args if type(each) in (int, float)]) == 1:
            tensor = args[args[0] is factors[0]]
            return [each._replace(scale=each.scale * factors[0]) for each in self.channels(tensor)]
        if name == "getitem":
            return _indexed(self._found(args[0]), args[1])
        raise Untraceable(f"{node.target} changes the offsets or the mask")

    def _cut(self, node: fx.Node, name: str) -> Channels | list[Channels]:
        """Return the result of cutting or joining along the channels, which PyTorch itself does on their numbers."""
        first, *rest = node.args
        dim = node.kwargs.get("dim", node.args[_CUTS[name]] if len(node.args) > _CUTS[name] else 0)
        if dim not in (1, -3) or not all(map(_is_fixed, (*rest, *node.kwargs.values()))):
            raise Untraceable("it does not cut the channels at fixed places")
        if isinstance(first, Sequence):
            return [channel for each in first for channel in self.channels(each)]
        given = self.channels(first)
        numbers = torch.arange(len(given), device="cpu").view(1, -1, 1, 1)
        function = getattr(Tensor, name) if node.op == "call_method" else node.target
        parts = function(numbers, *rest, **node.kwargs)
        found = [[given[place] for place in part.flatten().tolist()] for part in parts]
        return found[0] if isinstance(parts, Tensor) else found


def _is_fixed(value: object) -> bool:
    return is_constant(tuple(value) if isinstance(value, list) else value)


def _indexed(given: Channels | list[Channels], index: object) -> Channels:
    """Return an item of a tuple of tensors, or a slice of a tensor's channels."""
    if isinstance(given[0], list) and type(index) is int:
        return given[index]
    if isinstance(given[0], Channel) and isinstance(index, tuple) and isinstance(cut := index[1], slice):
        others_are_whole = index[0] == _ALL and all(each in (_ALL, ...) for each in index[2:])
        if others_are_whole and is_constant((cut.start, cut.stop, cut.step)):
            return given[cut]
    raise Untraceable("it does not index the channels alone")


def _check_is_alone(operation: fx.Node, pattern: _Pattern, given: Arguments) -> None:
    """Raise `Untraceable` if anything else uses the predictors' results, or runs between them and the operation."""
    first = next(node for node in operation.graph.nodes if node in pattern.nodes)
    own, node = {operation, *pattern.nodes}, first
    if any(not own.issuperset(each.users) for each in pattern.nodes) or given["input"] in own:
        raise Untraceable("something else sees the offsets or the mask")
    while (node := node.next) is not operation:
        if node not in own and "source" not in node.meta:
            raise Untraceable("something runs between the predictor and the operation, and could change the input")


def _check_fits(operation: fx.Node, pattern: _Pattern, given: Arguments, counts: dict[str, int]) -> None:
    """Raise an error unless each predictor reads the operation's own window of its input, and the call is valid."""
    shapes = {name: _shape(_source(given[name])) for name in ("weight", "bias") if given.get(name) is not None}
    steps = [per_axis(name, given[name], 2, least=0) for name in _STEPS]
    for node, source in pattern.predictors.items():
        filters = _shape(source.member("weight"))
        if node.args[1] is not given["input"] or filters[2:] != shapes["weight"][2:]:
            raise Untraceable("a predictor has another input or another kernel")
        for name, value in zip(_STEPS, steps, strict=True):
            source.facts.expect(source.value, name, value)
    image = torch.empty(1, filters[1], *map(operator.mul, filters[2:], steps[2]), device="meta")
    size = functional.conv2d(image, image.new_empty(filters), None, *steps).shape[2:]
    shapes |= {"input": image.shape} | {name: (1, count, *size) for name, count in counts.items()}
    blanks = {given[name]: image.new_empty(shape) for name, shape in shapes.items()}
    operation.target(
        *fx.map_arg(operation.args, blanks.__getitem__), **fx.map_arg(operation.kwargs, blanks.__getitem__)
    )


def _joined(parts: list[Source]) -> fx.Node | None:
    """Return the node of some predictors' weights, or of their biases, as one tensor."""
    if not any(shapes := [_shape(each) for each in parts]):
        return None
    if not all(shapes):
        raise Untraceable("only some of the predictors have a bias")
    nodes = [each.symbol.node for each in parts if each.symbol is not None]
    return nodes[0].graph.call_function(torch.cat, (nodes,)) if nodes[1:] else nodes[0]


def _join(operation: fx.Node) -> None:
    """Replace an operation and its predictors by one call, or raise an error that says why that could be wrong."""
    bound = inspect.signature(operation.target).bind(*operation.args, **operation.kwargs)
    if "parameter" in bound.arguments and bound.arguments["parameter"] is None:  # as our modules pass it
        del bound.arguments["parameter"]
    if bound.arguments.keys() - {"input", "offset", "mask", "weight", "bias", *_STEPS, *_RULE, *_IMPLIED}:
        raise Untraceable("the operation has other options")
    bound.apply_defaults()
    given, pattern, graph = bound.arguments, _Pattern(), operation.graph
    with graph.inserting_before(operation):
        offset, mask = (
            pattern.channels(given["offset"]),
            [] if given.get("mask") is None else pattern.channels(given["mask"]),
        )
        order = list(dict.fromkeys(each.predictor for each in offset + mask))
        every, scale = [each for node in order for each in pattern.channels(node)], mask[0].scale if mask else 1
        expected = every[: len(offset)] + [
            each._replace(is_squashed=True, scale=scale) for each in every[len(offset) :]
        ]
        if offset + mask != expected or len(order) != len(pattern.predictors):
            raise Untraceable("the offsets and then the mask's logits are not the predictors' channels, in order")
        _check_is_alone(operation, pattern, given)
        _check_fits(operation, pattern, given, {"offset": len(offset)} | ({"mask": len(mask)} if mask else {}))
        filters = [_joined([pattern.predictors[node].member(name) for node in order]) for name in ("weight", "bias")]
        operands = given["input"], (*filters, given["weight"], given.get("bias")), scale
        named = _RULE | given | {"modulated": bool(mask), "axes": "yx"}
        options = predicted.hashable(map(named.get, predicted.OPTIONS))
        operation.replace_all_uses_with(graph.call_function(predicted.convolve, (*operands, options)))
    for node in (operation, *reversed(pattern.nodes)):
        graph.erase_node(node)


def _drop_unused_reads(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.target in _READS and not node.users:
            graph.erase_node(node)


def join_operations(graph: fx.Graph, operations: list[fx.Node]) -> bool:
    """Join each of a graph's operations to its predictors where that is sure to change nothing. Return if any was."""
    _drop_unused_reads(graph)
    for operation in operations:
        with contextlib.suppress(Untraceable, ValueError, TypeError, LookupError, AttributeError, RuntimeError):
            _join(operation)
    _drop_unused_reads(graph)
    return any(node.target is predicted.convolve for node in graph.nodes)
