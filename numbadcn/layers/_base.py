"""Defines what every layer does: trace itself once for each shape of input, and run the trace on a backend."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, cast, overload

from numbadcn.core.arrays import Array, ArrayT, Native, library_of
from numbadcn.core.arrays.base import GpuLibrary, check_real
from numbadcn.core.geometry import checked_shape
from numbadcn.core.specs import ITEM_BYTES, Spec, sum_type
from numbadcn.layers._compiler import compiled
from numbadcn.layers._compiler.values import Traced, Value, inputs_of
from numbadcn.layers._nodes import Application, Node
from numbadcn.ops.calls import new_cache
from numbadcn.ops.checks import finish_options
from numbadcn.ops.declaration import Arguments, Check, Declaration, Option
from numbadcn.problems import Operands
from numbadcn.problems.network import Network, Place

if TYPE_CHECKING:
    from numbadcn.cuda.runtime.program import Program

Shape = tuple[int, ...]

_ARENA_BYTES = 256 * 10**6  # of what passes between layers, unless one item needs more
_MOST_INPUTS = 6


class Layer(ABC):
    """A layer is a function of arrays, with weights that never change. Its subclasses are numbadcn's own.

    Call a layer on its input arrays. Every call also takes `precision`, `backend` and `path`, as `deform_conv2d` does.
    """

    _INPUTS: tuple[str, ...] = ("input",)
    _results: int | None = None  # their number, if they come as a tuple

    @overload
    def __call__(self, input: Node, *more: Node) -> Node: ...

    @overload
    def __call__(
        self,
        input: ArrayT,
        *more: Array,
        precision: str | None = None,
        backend: str | None = None,
        path: str | None = None,
    ) -> ArrayT: ...

    def __call__(
        self,
        input: Native,
        *more: Native,
        precision: str | None = None,
        backend: str | None = None,
        path: str | None = None,
    ) -> Native:
        """Return the layer's result, which has the input's kind, float type, place and memory layout.

        A layer of several arrays takes `more`. `precision`, `backend` and `path` are as in `numbadcn.deform_conv2d`.
        Given nodes of a `Model` that is being composed, it returns nodes.
        """
        return self._run(input, *more, precision=precision, backend=backend, path=path)

    def output_shape(self, input_shape: Sequence[int], *more: Sequence[int]) -> Shape | tuple[Shape, ...]:
        """Return the shape of the result, or a tuple of several, for an input of `input_shape` and any `more`."""
        shapes = [checked_shape("input_shape", each) for each in self._counted(input_shape, *more)]
        traced = self._trace(type(self).__name__, *inputs_of(shapes))
        return tuple(each.shape for each in traced) if isinstance(traced, tuple) else traced.shape

    def capture(self, *example: Array, precision: str | None = None) -> "Graph":
        """Return the layer as one CUDA graph, for device arrays of the same shape, type and device as `example`."""
        return Graph(self, example, finish_options(None, precision)[1])

    @abstractmethod
    def _trace(self, name: str, *inputs: Value) -> Traced:
        """Check the shapes of the inputs, and return what the layer makes of them. Its steps get this `name`."""

    @abstractmethod
    def _settings(self) -> list[str]:
        """Return the words that the layer's repr shows."""

    def _counted(self, *inputs: Native) -> tuple[Native, ...]:
        if len(inputs) != len(self._INPUTS):
            raise TypeError(f"there are {len(inputs)} inputs; expected {', '.join(self._INPUTS)}")
        return inputs

    def _run(self, *inputs: Native, **options: Option) -> Native:
        if not any(isinstance(each, Node) for each in self._counted(*inputs)):
            return self._declaration.run(dict(zip(self._INPUTS, inputs, strict=True)) | options)
        if not all(isinstance(each, Node) for each in inputs) or any(options.values()):
            raise TypeError("a node is given beside an array or an option; expected only nodes. See layers.Constant")
        source = Application(self, inputs, None)
        return tuple(Node(source, at) for at in range(self._results)) if self._results else Node(source)

    @functools.cached_property
    def _declaration(self) -> Declaration:
        """Return the layer's declaration. It has its own cache, as prepared calls keep the weights on a GPU."""
        return _OfLayer(self._network, dict(zip(self._INPUTS, Operands._fields, strict=False)), self._results)

    def _network(self, given: Operands[Spec], precision: str | None) -> Network:
        trace = functools.partial(self._trace, type(self).__name__)
        return compiled(trace, given[: len(self._INPUTS)], finish_options(None, precision)[1], _ARENA_BYTES)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_declaration"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._settings())})"


class Wiring(Layer):
    """This kind of layer learns how many inputs and results it has when it is made."""

    def __init__(self, inputs: int, results: int | None) -> None:
        if inputs > _MOST_INPUTS:
            raise ValueError(f"there are {inputs} inputs; expected at most {_MOST_INPUTS}")
        self._INPUTS, self._results = ("input", *(f"input {at}" for at in range(1, inputs))), results


def check_part(name: str, layer: object, is_simple: bool = False) -> None:
    """Refuse what cannot be part of a container. One that `is_simple` takes one array, and gives one."""
    if not isinstance(layer, Layer) or hasattr(layer, "_TAKES_RAGGED"):
        raise TypeError(f"{name} is a {type(layer).__name__}; expected a numbadcn layer of one array")
    if is_simple and (len(layer._INPUTS) > 1 or layer._results):
        raise TypeError(f"{name} is a {type(layer).__name__}; expected a numbadcn layer of one array, or a Model")


def _results_in(output: Native, network: Network) -> Native:
    """Return a network's result, or views of the several that lie in its `output`."""

    def view(place: Place, xp: ModuleType, flat: Native) -> Native:
        (shape, strides, dtype, *_), first = place.spec, place.offset_bytes // ITEM_BYTES[place.spec.dtype]
        part = flat[first : first + place.spec.nbytes // ITEM_BYTES[dtype]]
        if strides == Spec.dense(shape, dtype).strides:
            return part.reshape(shape)
        return xp.moveaxis(part.reshape(shape[0], *shape[2:], shape[1]), -1, 1)

    library = library_of("result", output)
    return tuple(library.compute(functools.partial(view, each), output) for each in network.results) or output


class _OfLayer(Declaration):
    """This is a layer's declaration. If the layer has several `results`, it finds them in the one output."""

    def __init__(self, check: Check, operands: dict[str, str], results: int | None) -> None:
        super().__init__(check, operands, cache=new_cache(64))
        self._results = results

    def unwrapped(self, arguments: Arguments) -> Arguments:
        """Return the arguments with any inputs that came as `more` under their names, as `explain` needs."""
        rest = {name: value for name, value in arguments.items() if name != "more"}
        return rest | dict(zip(list(self.operands)[1:], arguments.get("more", ()), strict=False))

    def wrapped(self, result: Native, arguments: Arguments) -> Native:
        if not self._results:
            return result
        return _results_in(result, cast(Network, self.call(arguments).prepared()[0].tasks[0].problem))


class Graph:
    """`Layer.capture` returns this object, which replays a layer as one CUDA graph. Call it as you would the layer."""

    def __init__(self, layer: Layer, example: Sequence[Array], precision: str | None) -> None:
        self._layer = layer
        arrays, library, specs = self._taken(example)
        if specs[0].device is None:
            raise ValueError("input is on the host; expected a device array, as a CUDA graph runs on a GPU")
        from numbadcn.cuda.runtime import driver

        self._library = library
        self._specs = tuple(spec.like()._replace(device=spec.device) for spec in specs)
        self._device, gpu = specs[0].device, driver.gpu(specs[0].device)
        self._inputs = [library.empty(array, spec) for array, spec in zip(arrays, self._specs, strict=True)]
        # This is the program of an ordinary call too, which can then be made inside a capture of the caller's own.
        arguments = dict(zip(layer._INPUTS, self._inputs, strict=True)) | {"precision": precision, "backend": None}
        prepared = layer._declaration.call(arguments).prepared()[0]
        (program,), self._output_spec = prepared.programs(gpu.card), prepared.outputs["result"]
        self._network = cast(Network, prepared.tasks[0].problem)
        self._output = library.empty(arrays[0], self._output_spec)
        self._scratch_at, self._scratch = library.scratch(arrays[0], program.scratch_bytes)
        addresses, stream = self._addresses(program), library.stream(arrays[0], self._device)
        gpu.run(program, addresses, [stream])  # loads the kernels, which a capture cannot
        gpu.wait(stream)
        self._graph = driver.Graph(gpu, program, addresses)

    def _addresses(self, program: "Program") -> list[int]:
        """Return the addresses of the buffers of the network's program, or of a program of some of its calls."""
        from numbadcn.cuda.runtime import driver, residents
        from numbadcn.cuda.runtime.program import FIRST_RESIDENT

        library = self._library
        addresses = [library.address(self._output), self._scratch_at, *map(library.address, self._inputs)]
        addresses += [0] * (FIRST_RESIDENT - len(addresses))
        return addresses + residents.addresses(program, driver.gpu(self._device), library, self._inputs[0])

    def _taken(self, inputs: Sequence[Array]) -> tuple[list[Native], GpuLibrary, list[Spec]]:
        """Check the inputs, and return them as floats, with their library and specs."""
        names, inputs = self._layer._INPUTS, self._layer._counted(*inputs)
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

    def __call__(self, *inputs: Array) -> Native:
        """Replay the graph on `inputs`, and return a new array or a tuple of them, which later replays leave alone."""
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
        return _results_in(result, self._network)

    def __repr__(self) -> str:
        return f"<CUDA graph of a {type(self._layer).__name__} for {self._specs[0].dtype} {self._specs[0].shape}>"
