"""Finds what in a file no layer can do, as far as that shows without any shapes, and words the one error."""

import collections
from collections.abc import Container, Iterable

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.formats._onnx import Attribute, Node, OnnxFile
from numbadcn.layers._onnx import arithmetic, filtering, moving
from numbadcn.layers._onnx.folding import FOLDS, OF_SHAPES

TRANSLATIONS = arithmetic.TRANSLATIONS | filtering.TRANSLATIONS | moving.TRANSLATIONS

# The operands that may depend on the input's values. Where none are named, only the first may.
_VARYING: dict[str, Container[int]] = {
    **dict.fromkeys((*arithmetic.TRANSLATIONS, "Concat", "GridSample", "CastLike"), range(2**31)),
    "DeformConv": (0, 2, 4),
}
_PADDING: dict[str, tuple[Attribute, ...]] = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER")}
_CHOICES: dict[str, dict[str, tuple[Attribute, ...]]] = {
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _PADDING),
    "ConvTranspose": {"auto_pad": ("NOTSET", "VALID"), "output_shape": ()},
    "BatchNormalization": {"training_mode": (0,)},
    "Gemm": {"transA": (0,)},
    "Cast": {"to": tuple(ITEM_BYTES)},
    "Pad": {"mode": ("constant", "reflect", "edge", "wrap")},
    "DepthToSpace": {"mode": ("DCR", "CRD")},
    "SpaceToDepth": {"mode": ("DCR",)},
    "Resize": {
        "antialias": (0,),
        "cubic_coeff_a": (-0.75,),
        "exclude_outside": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
    },
}
_MOST_NAMED = 3  # of the nodes that are refused for one reason


def is_folded(node: Node, varying: Container[str]) -> bool:
    """Return whether a node's results depend on no values of the input."""
    reads = () if node.operator in OF_SHAPES else node.inputs[:1] if node.operator == "CastLike" else node.inputs
    return not any(name in varying for name in reads)


def _reason(node: Node, varying: Container[str], file: OnnxFile) -> str | None:
    """Return the words that follow a refused node's operator, or `None` if nothing speaks against it."""
    if is_folded(node, varying):
        return None if node.operator in FOLDS else "of constants" * (node.operator in TRANSLATIONS)
    if node.operator not in TRANSLATIONS:
        return ""
    for at, name in enumerate(node.inputs):
        if name in varying and at not in _VARYING.get(node.operator, (0,)):
            return f"whose operand {at} is not a constant"
        if node.operator != "Cast" and any(port.name == name and port.dtype not in ITEM_BYTES for port in file.inputs):
            return "of an input that has not been cast to floats"
    if node.operator in ("Conv", "ConvTranspose", "DeformConv") and node.inputs[0] not in varying:
        return "of a constant"
    if node.operator != "Split" and any(node.outputs[1:]):
        return "whose second result is used"
    if node.operator == "CastLike" and getattr(file.constants.get(node.inputs[1]), "dtype", "f4") in ("i4", "i8", "?"):
        return "to whole numbers"
    if node.operator == "Dropout" and any(node.inputs[2:]) and file.constants.get(node.inputs[2], True):
        return "in training mode"
    choices = _CHOICES.get(node.operator, {})
    wrong = [
        name for name, allowed in choices.items() if name in node.attributes and node.attributes[name] not in allowed
    ]
    return f"with {wrong[0]}={node.attributes[wrong[0]]!r}" if wrong else None


def refused_nodes(file: OnnxFile) -> dict[int, str]:
    """Return the reason against each node that has one, by the node's number."""
    varying, found = {port.name for port in file.inputs}, {}
    for number, node in enumerate(file.nodes):
        if (reason := _reason(node, varying, file)) is not None:
            found[number] = reason
        varying |= set() if is_folded(node, varying) else set(node.outputs) - {""}
    return found


def listed(refusals: Iterable[tuple[Node, str]]) -> str:
    """Return a line for each kind of refused node."""
    names = collections.defaultdict[str, list[str]](list)
    for node, reason in refusals:
        names[f"{node.operator} {reason}".strip()].append(repr(node.name))
    more = {kind: f" and {len(own) - _MOST_NAMED} more" * (len(own) > _MOST_NAMED) for kind, own in names.items()}
    return "\n".join(f"  {kind}: {', '.join(own[:_MOST_NAMED])}{more[kind]}" for kind, own in names.items())
