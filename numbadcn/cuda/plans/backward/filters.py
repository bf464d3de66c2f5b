"""Defines the part of a backward plan that involves the weights. Each way of doing that work is a subclass."""

from typing import NamedTuple

from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.records.backward import Columns, Rows, Samples
from numbadcn.cuda.runtime.program import Step, View
from numbadcn.problems import Operands


class Chunk(NamedTuple):
    """A chunk of the output is described to the kernels by these records."""

    samples: Samples
    pixels: Numbering
    grad: Rows  # of the output
    image: Rows


class Opened(NamedTuple):
    """An opened chunk has the columns' gradient in `columns` after these `steps`, and still needs the `grads`."""

    steps: list[Step]
    columns: Columns
    grads: Operands[View]


class Filters:
    """This base class plans an operation with no weights, whose output's gradient is that of its columns.

    Attributes:
        route: The path and the instruction that the program reports.
        has_columns: Whether a chunk needs scratch for its columns.
        pixel_bytes: Any other scratch that each pixel of a chunk needs.
        is_split: Whether the columns are to be written as pairs of bfloat16 parts.
    """

    has_columns, pixel_bytes, is_split = False, 0, False

    def __init__(self, chunks: Chunks, path: str = "explicit") -> None:
        self.chunks = chunks
        self.route: tuple[str, str | None] = path, None

    def repeatable(self) -> "Filters":
        """Return filters that give the same bits of the columns' gradient, whichever other gradients are wanted."""
        return self

    def begin(self, grads: Operands[View]) -> list[Step]:
        """Take scratch once the chunks are laid out, and return the steps that lay out the weights."""
        return []

    def open(self, chunk: Chunk, grads: Operands[View]) -> Opened:
        """Plan a chunk's work up to the columns' gradient. Some kernels find other `grads` on the way."""
        pitch = chunk.grad.pixel_bytes // self.chunks.output.item_bytes
        return Opened([], self.chunks.columns._replace(start=chunk.grad.start, pitch=pitch), grads)

    def add_columns(self, target: View) -> list[Step]:
        """Return the steps that add the open chunk's columns to the weight's gradient, which is to be `target`."""
        return []

    def store(self, target: View) -> list[Step]:
        """Return the steps that fill the weight's gradient, after the last chunk."""
        return []
