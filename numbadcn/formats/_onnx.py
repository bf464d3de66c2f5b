"""Reads an ONNX file into plain Python and NumPy, so that only reading needs the `onnx` package."""

from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from numbadcn.core.waiting import imported

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, NodeProto, ValueInfoProto

Attribute = int | float | str | tuple[int | float | str, ...] | np.ndarray | None
_OWN_DOMAINS = "", "ai.onnx"
_FIRST_OPSET = 11


class Node(NamedTuple):
    """A node applies an `operator` to named arrays. An absent input or output has an empty name."""

    name: str
    operator: str  # with its domain, unless that is ONNX's own
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Attribute]


class Port(NamedTuple):
    """A port is an input or an output of the file. A side that is not fixed is `None`, as is a shape of no rank."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None


class OnnxFile(NamedTuple):
    """An ONNX file has the nodes that its outputs need, each after those that it reads."""

    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    constants: dict[str, np.ndarray]


def _type_name(onnx: ModuleType, number: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(number).name if number else "unknown"


def _port(onnx: ModuleType, value: "ValueInfoProto") -> Port:
    tensor = value.type.tensor_type
    sides = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
    return Port(value.name, _type_name(onnx, tensor.elem_type), sides if tensor.HasField("shape") else None)


def _attribute(onnx: ModuleType, attribute: "AttributeProto") -> Attribute:
    """Return an attribute's value. That of a kind which no layer takes, such as a subgraph, is `None`."""
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.name == "to" and isinstance(value, int):
        return _type_name(onnx, value)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return tuple(each for each in value if isinstance(each, int | float))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | float) else None


def _node(onnx: ModuleType, node: "NodeProto", context: object) -> Node:
    if node.domain in _OWN_DOMAINS and onnx.defs.has(node.op_type) and not any(map(_has_graph, node.attribute)):
        onnx.checker.check_node(node, context)
    operator = node.op_type if node.domain in _OWN_DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {each.name: _attribute(onnx, each) for each in node.attribute}
    name = node.name or "".join(node.output[:1])
    if not all(isinstance(each, str) for each in (name, operator, *node.input, *node.output)):
        raise ValueError("a name is not UTF-8")
    return Node(name, operator, tuple(node.input), tuple(node.output), attributes)


def _has_graph(attribute: "AttributeProto") -> bool:
    return attribute.HasField("g") or len(attribute.graphs) > 0


def _needed(nodes: list[Node], known: set[str], outputs: list[Port]) -> tuple[list[Node], set[str]]:
    """Check that each name is made once, before it is read. Return the nodes and the names that the outputs need."""
    for node in nodes:
        if missing := set(node.inputs) - known - {""}:
            raise ValueError(f"node {node.name!r} reads {min(missing)!r}, which nothing before it makes")
        if twice := known & set(node.outputs):
            raise ValueError(f"{min(twice)!r} is made twice")
        known |= set(node.outputs) - {""}
    if missing := (wanted := {port.name for port in outputs}) - known:
        raise ValueError(f"nothing makes the output {min(missing)!r}")
    kept = []
    for node in reversed(nodes):
        if wanted & set(node.outputs):
            kept.append(node._replace(outputs=tuple(name * (name in wanted) for name in node.outputs)))
            wanted |= set(node.inputs) - {""}
    return kept[::-1], wanted


def _contents(onnx: ModuleType, model: "ModelProto") -> OnnxFile:
    graph, context = model.graph, onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {each.domain.replace("ai.onnx", ""): each.version for each in model.opset_import}
    if not (graph.output and "" in context.opset_imports):
        raise ValueError("it has no outputs, or no operator set")
    stored = {tensor.name: tensor for tensor in graph.initializer}
    inputs = [_port(onnx, each) for each in graph.input if each.name not in stored]
    outputs, nodes = [_port(onnx, each) for each in graph.output], [_node(onnx, each, context) for each in graph.node]
    nodes, wanted = _needed(nodes, {*stored, *(port.name for port in inputs)}, outputs)
    constants = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in stored.items() if name in wanted}
    return OnnxFile(inputs, outputs, nodes, constants)


def read(path: Path) -> OnnxFile:
    """Return what is in a file, with any weights that it keeps in other files of its folder."""
    try:
        onnx = imported("onnx")
    except ImportError as error:
        raise ImportError(f"reading {path} needs the onnx package: pip install 'numbadcn[onnx]'") from error
    with path.open("rb") as file:  # the system's own error, for a file that cannot be read
        try:
            model = onnx.load(file, format="protobuf")
            model = imported("onnx.inliner").inline_local_functions(model) if model.functions else model
            contents = _contents(onnx, model)
        except MemoryError:
            raise
        except Exception as error:  # protobuf and onnx have their own kinds, and also let NumPy's through
            raise ValueError(f"{path} is damaged, or is not an ONNX file: {error!s:.300}") from None
    if (opset := min(each.version for each in model.opset_import if each.domain in _OWN_DOMAINS)) < _FIRST_OPSET:
        raise ValueError(f"{path} has opset {opset}; expected {_FIRST_OPSET} or later")
    return contents
