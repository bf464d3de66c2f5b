"""Provides the layer that an ONNX file describes. For each shape of input it folds the file's arithmetic anew."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from numbadcn.core.files import FilePath
from numbadcn.core.specs import ITEM_BYTES
from numbadcn.formats import _onnx
from numbadcn.formats._onnx import OnnxFile
from numbadcn.layers._base import Layer, Wiring
from numbadcn.layers._checkpoints import blaming
from numbadcn.layers._compiler.values import Traced, Value, inputs_of
from numbadcn.layers._onnx.folding import FOLDS
from numbadcn.layers._onnx.refusals import TRANSLATIONS, is_folded, listed, refused_nodes
from numbadcn.layers._onnx.site import Operand, Refused, Site

_TRIAL_BATCH, _TRIAL_SIDE = 2, 256  # that stand for what a file leaves open, when it is tried as it is loaded
_FAULTS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError  # of a node with senseless operands


def _results(site: Site) -> dict[str, Operand]:
    """Fold or translate a node, and return its results by name."""
    node = site.node
    varying = {name for name, each in zip(node.inputs, site.operands, strict=True) if isinstance(each, Value)}
    try:
        with np.errstate(all="ignore"):
            found = (FOLDS if is_folded(node, varying) else TRANSLATIONS)[node.operator](site)
        results = list(found) if isinstance(found, list | tuple) else [found]
        named = {name: results[at] for at, name in enumerate(node.outputs) if name}
    except Refused:
        raise
    except _FAULTS as error:
        raise ValueError(f"{node.operator} {node.name!r}: {error}") from None
    return {name: each if isinstance(each, Value) else np.asarray(each) for name, each in named.items()}


def _folded(file: OnnxFile) -> OnnxFile:
    """Return a file without the nodes that give the same constants for any input, and with those that are read."""
    constants, nodes = dict(file.constants), []
    for node in file.nodes:
        try:
            if node.operator in FOLDS and all(name in constants for name in node.inputs if name):
                constants |= cast(dict[str, np.ndarray], _results(Site(node, list(map(constants.get, node.inputs)))))
                continue
        except Refused:  # the trial lists it with the others
            pass
        nodes.append(node)
    read = {name for node in nodes for name in node.inputs} | {port.name for port in file.outputs}
    return file._replace(nodes=nodes, constants={name: each for name, each in constants.items() if name in read})


class OnnxModel(Wiring):
    """This is the layer that `from_onnx` returns.

    Attributes:
        input_names: In the order in which it takes them.
        input_shapes: For each input, `None` for the batch and for any other side that the file leaves open.
        output_names: In the order in which it returns them.
    """

    def __init__(self, file: OnnxFile) -> None:
        if not file.inputs or not all(port.shape for port in file.inputs):
            raise ValueError("it has no input, or one of no known rank; expected each to be a batch")
        super().__init__(len(file.inputs), len(file.outputs) if len(file.outputs) > 1 else None)
        self.input_names, self.output_names = (tuple(port.name for port in each) for each in file[:2])
        self.input_shapes = tuple((None, *(port.shape or ())[1:]) for port in file.inputs)
        self._file, self._kept = _folded(file), dict[Hashable, Layer]()
        self._try()

    def _try(self) -> None:
        """Refuse, in one error, all that the layer could not do."""
        shapes = [(_TRIAL_BATCH, *(side or _TRIAL_SIDE for side in shape[1:])) for shape in self.input_shapes]
        refused, file = refused_nodes(self._file), self._file
        try:
            found = self._interpret(inputs_of(shapes), refused)
        except ValueError:
            if not refused and all(all(shape[1:]) for shape in self.input_shapes):  # else another size may suit
                raise
            found = {}
        if refused:
            lines = listed((file.nodes[number], refused[number]) for number in sorted(refused))
            raise ValueError(f"{len(refused)} node(s) are not those of a convolutional network:\n{lines}")
        for port in file.outputs:
            is_constant = port.name in file.constants or isinstance(found.get(port.name), np.ndarray)
            if port.dtype not in ITEM_BYTES or is_constant:
                raise ValueError(f"output {port.name!r} is {port.dtype}, or constant; expected floats from the input")

    def _interpret(self, inputs: Sequence[Value], refused: dict[int, str] | None = None) -> dict[str, Operand]:
        """Return every array by name. Given what is `refused`, add to that, and pass over all that depends on it."""
        file, fixed = self._file, frozenset(map(id, self._file.constants.values()))
        batch = next((port.shape[0] for port in file.inputs if port.shape and port.shape[0]), inputs[0].shape[0] or 1)
        found: dict[str, Operand] = {**file.constants, **dict(zip(self.input_names, inputs, strict=True))}
        for number, node in enumerate(file.nodes):
            if refused and (number in refused or not all(name in found for name in node.inputs if name)):
                continue
            try:
                found |= _results(Site(node, list(map(found.get, node.inputs)), batch, fixed, self._kept))
            except Refused as reason:
                if refused is None:
                    raise ValueError(f"for this input there is a {node.operator} {reason}: {node.name!r}") from None
                refused[number] = str(reason)
        return found

    def _trace(self, name: str, *inputs: Value) -> Traced:
        for own, value, shape in zip(self.input_names, inputs, self.input_shapes, strict=True):
            sides = zip(value.shape, shape, strict=False)
            if len(value.shape) != len(shape) or any(needs not in (None, has) for has, needs in sides):
                expected = ", ".join(["N", *(str(side or "any") for side in shape[1:])])
                raise ValueError(
                    f"input {own!r} has shape {value.shape}; expected ({expected}), as the file says. "
                    "For other sizes, export it with dynamic ones"
                )
        found = self._interpret(inputs)
        results = tuple(each for own in self.output_names if isinstance(each := found[own], Value))
        if len(results) < len(self.output_names):
            raise ValueError("an output depends only on the input's shape; expected it to depend on its values")
        return results if self._results else results[0]

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_kept": {}}

    def _settings(self) -> list[str]:
        inputs = (f"{name}: {shape}" for name, shape in zip(self.input_names, self.input_shapes, strict=True))
        return [f"{', '.join(inputs)} -> {', '.join(self.output_names)}"]


def from_onnx(path: FilePath) -> OnnxModel:
    """Return the convolutional network in the ONNX file at `path` as a layer, which takes any batch size.

    Several outputs come as a tuple, in the file's order. If the file has nodes that no layer stands for, one
    `ValueError` lists them all. This function needs the `onnx` package, and does not need PyTorch.

    Examples:
        >>> import onnx.parser
        >>> text = '<opset_import: ["" : 19]> net (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }'
        >>> onnx.save(onnx.parser.parse_model(text), "net.onnx")
        >>> nd.layers.from_onnx("net.onnx")(np.array([[-1.0, 2.0]]))
        array([[0., 2.]])
    """
    file = _onnx.read(Path(path))
    with blaming(path):
        return OnnxModel(file)
