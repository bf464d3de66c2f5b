"""Defines what every layer does: trace itself once for each shape of input, and run the trace on a backend."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, cast

from numbadcn.core.arrays import Array, ArrayT, Native, library_of
from numbadcn.core.arrays.base import GpuLibrary, check_real
from numbadcn.core.geometry import checked_shape
from numbadcn.core.specs import ITEM_BYTES, Spec, sum_type
from numbadcn.layers._tracer import Tracer
from numbadcn.ops.calls import new_cache
from numbadcn.ops.checks import finish_options
from numbadcn.ops.declaration import Declaration, Option
from numbadcn.problems import Operands
from numbadcn.problems.network import FIRST_INPUT, RESULT, Network, Place
from numbadcn.problems.parts import chunks_of

Shape = tuple[int, ...]

_ARENA_BYTES = 256 * 10**6  # of what passes between layers, unless one item needs more


class Layer(ABC):
    """A layer is a function of an array, with weights that never change. Its subclasses are numbadcn's own."""

    _INPUTS: ClassVar[tuple[str, ...]] = ("input",)

    def __call__(
        self, input: ArrayT, *, precision: str | None = None, backend: str | None = None, path: str | None = None
    ) -> ArrayT:
        """Return the layer's result, which has the input's kind, float type, place and memory layout.

        `precision`, `backend` and `path` are as in `numbadcn.deform_conv2d`.
        """
        return self._run(input=input, precision=precision, backend=backend, path=path)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """Return the shape of the result for an input of `input_shape`."""
        return self._shape(checked_shape("input_shape", input_shape))

    def capture(self, *example: Array, precision: str | None = None) -> "Graph":
        """Return the layer as one CUDA graph, for device arrays of the same shape, type and device as `example`."""
        return Graph(self, example, finish_options(None, precision)[1])

    @abstractmethod
    def _shape(self, shape: Shape) -> Shape:
        """Check an input's shape, and return the output's."""

    @abstractmethod
    def _trace(self, tracer: Tracer, output: Place, input: Place) -> None: ...

    @abstractmethod
    def _settings(self) -> list[str]:
        """Return the words that the layer's repr shows."""

    def _run(self, **arguments: Option) -> Native:
        return self._declaration.run(arguments)

    @functools.cached_property
    def _declaration(self) -> Declaration:
        """Return the layer's declaration. It has its own cache, as prepared calls keep the weights on a GPU."""
        return Declaration(self._network, dict(zip(self._INPUTS, Operands._fields, strict=False)), cache=new_cache(64))

    def _network(self, given: Operands[Spec], precision: str | None) -> Network:
        specs, precision = given[: len(self._INPUTS)], finish_options(None, precision)[1]
        first, tracer = specs[0], Tracer(precision)
        shape = self._shape(first.shape)
        output = Spec.dense(shape, first.dtype, len(shape) > 2 and first.channels_last)
        places = [Place(RESULT, 0, output)] + [Place(FIRST_INPUT + at, 0, spec) for at, spec in enumerate(specs)]
        self._trace(tracer, *places)
        if tracer.arena_bytes > _ARENA_BYTES:  # the batch goes in slices
            most, tracer = shape[0] * _ARENA_BYTES // tracer.arena_bytes, Tracer(precision)
            for (items,) in chunks_of(shape[:1], most):
                self._trace(tracer, *(place.items(items.start, items.stop) for place in places))
        return Network(tracer.steps, output, tracer.arena_bytes)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_declaration"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._settings())})"


class Graph:
    """This is a layer captured as one CUDA graph, whose branches run side by side. Call it as you would the layer."""

    def __init__(self, layer: Layer, example: Sequence[Array], precision: str | None) -> None:
        self._layer = layer
        arrays, library, specs = self._taken(example)
        if specs[0].device is None:
            raise ValueError("input is on the host; expected a device array, as a CUDA graph runs on a GPU")
        from numbadcn.cuda.runtime import driver, residents
        from numbadcn.cuda.runtime.program import FIRST_RESIDENT

        self._library = library
        self._specs = tuple(spec.like()._replace(device=spec.device) for spec in specs)
        self._device, gpu = specs[0].device, driver.gpu(specs[0].device)
        self._inputs = [library.empty(array, spec) for array, spec in zip(arrays, self._specs, strict=True)]
        # This is the program of an ordinary call too, which can then be made inside a capture of the caller's own.
        arguments = dict(zip(layer._INPUTS, self._inputs, strict=True)) | {"precision": precision, "backend": None}
        prepared = layer._declaration.call(arguments).prepared()[0]
        (program,), self._output_spec = prepared.programs(gpu.card), prepared.outputs["result"]
        self._output = library.empty(arrays[0], self._output_spec)
        scratch, self._scratch = library.scratch(arrays[0], program.scratch_bytes)
        addresses = [library.address(self._output), scratch, *map(library.address, self._inputs)]
        addresses += [0] * (FIRST_RESIDENT - len(addresses))
        addresses += residents.addresses(program, gpu, library, arrays[0])
        stream = library.stream(arrays[0], self._device)
        gpu.run(program, addresses, [stream])  # loads the kernels, which a capture cannot
        gpu.wait(stream)
        self._graph = driver.Graph(gpu, program, addresses)

    def _taken(self, inputs: Sequence[Array]) -> tuple[list[Native], GpuLibrary, list[Spec]]:
        """Check the inputs, and return them as floats, with their library and specs."""
        names = self._layer._INPUTS
        if len(inputs) != len(names):
            raise TypeError(f"there are {len(inputs)} inputs; expected {', '.join(names)}")
        if len(libraries := set(map(library_of, names, inputs))) > 1:
            raise TypeError(f"{', '.join(names)} are arrays of different libraries; expected one kind in a graph")
        library, arrays, specs = cast(GpuLibrary, libraries.pop()), list(inputs), list[Spec]()
        for at, name in enumerate(names):
            specs.append(library.describe(name, arrays[at]))
            check_real(name, specs[at].dtype)
            if specs[at].dtype not in ITEM_BYTES:
                arrays[at] = library.cast(arrays[at], sum_type(specs[0].dtype))
                specs[at] = library.describe(name, arrays[at])
        return arrays, library, specs

    def __call__(self, *inputs: Array) -> Array:
        """Replay the graph on `inputs`, and return a new array, which later replays leave alone."""
        arrays, library, specs = self._taken(inputs)
        for name, array, has, needs in zip(self._layer._INPUTS, arrays, specs, self._specs, strict=True):
            if (library, has.device, has.shape, has.dtype) != (self._library, self._device, needs.shape, needs.dtype):
                raise ValueError(
                    f"{name} is a {has.dtype} {type(array).__name__} of shape {has.shape}; expected a {needs.dtype} "
                    f"{type(self._output).__name__} of shape {needs.shape} on GPU {self._device}, as was captured"
                )
        first = arrays[0]
        result = library.empty(first, self._output_spec)
        with self._graph.turn(library.stream(first, self._device)) as replay:
            for held, array in zip(self._inputs, arrays, strict=True):
                library.assign(held, array, first)
            replay()
            library.assign(result, self._output, first)
        return result

    def __repr__(self) -> str:
        return f"<CUDA graph of a {type(self._layer).__name__} for {self._specs[0].dtype} {self._specs[0].shape}>"
