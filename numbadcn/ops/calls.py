"""Finds the `Prepared` pass that suits a call's arrays, or checks the call and makes one."""

import functools
import math
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from numbadcn.core.arrays import Library, Native, gpu_library_for, library_of
from numbadcn.core.arrays.base import CallbackLibrary, GpuLibrary, check_real
from numbadcn.core.lod import Sizes
from numbadcn.core.settings import get_backend
from numbadcn.core.specs import ITEM_BYTES, Spec, sum_type
from numbadcn.core.tables import Table
from numbadcn.core.waiting import imported
from numbadcn.ops import parameters, passes
from numbadcn.ops.backends import check_path, chosen_backend
from numbadcn.ops.prepared import Prepared
from numbadcn.ops.selections import Selections
from numbadcn.ops.views import NeedsCopy, Viewed, viewed
from numbadcn.problems import Operands
from numbadcn.sampling.traced import Border, Interpolation

if TYPE_CHECKING:
    from numbadcn.ops.declaration import Declaration

Convert = Callable[[Library, Native], Native]
Cache = Callable[..., list["Prepared | Selections | dict[str, Convert]"]]
_PLAIN = frozenset({int, str, type(None), Interpolation, Border})
_SCALARS = _PLAIN | {bool, float}


def new_cache(size: int) -> Cache:
    """Return a function that gives, for each recent key, the list in which to keep what is known about it."""
    return functools.lru_cache(size)(lambda *key: [])


def options_key(*values: object) -> Hashable:
    """Return what tells some options from all others that a check might treat differently, as 1.0 is from 1."""
    if _SCALARS.issuperset(kinds := tuple(map(type, values))):
        return values, kinds
    key = []
    for each in values:
        if type(each) in _PLAIN or (type(each) is tuple and len(each) == 2 and type(each[0]) is type(each[1]) is int):
            key.append(each)  # as are all of a module's options, for which each call pays
        else:
            key.append(_key_of(each))
    return tuple(key)


def _key_of(value: object) -> Hashable:
    if isinstance(value, tuple | list):
        return options_key(*value)
    if isinstance(value, float | int | str | np.generic):
        return cast(Hashable, (type(value), value))
    if isinstance(value, Sizes):  # a ragged batch's intake gives the counts that matter
        return Sizes
    return (type(value), options_key(value.tolist())) if hasattr(value, "tolist") else object()


class Wanted(NamedTuple):
    """A backward pass is asked for some gradients, and may have to give the same bits on every run."""

    names: tuple[str, ...]  # of `Operands`
    deterministic: bool


class Call(NamedTuple):
    """A call has its arguments sorted into arrays, under the names of `Operands`, and options."""

    declaration: "Declaration"
    given: dict[str, Native]
    tables: dict[str, Table]
    options: dict[str, object]
    backend: str | None
    path: str | None
    key: Hashable  # of the last three

    def arguments(self) -> dict[str, object]:
        """Return `unwrapped` arguments that would make this call again."""
        names, absent = self.declaration.names, dict.fromkeys(self.declaration.operands)
        arrays = {names[place]: array for place, array in self.given.items()}
        return absent | self.options | arrays | {"backend": self.backend, "path": self.path}

    def run(self, wanted: Wanted | None = None) -> dict[str, Native]:
        """Return the forward pass's outputs, or the `wanted` gradients."""
        prepared, given = self.prepared(wanted)
        outputs = prepared.run(given, self.tables)
        if given is self.given or prepared.device is None:
            return outputs
        library, carrier = library_of("input", like := self.given["input"]), library_of("input", given["input"])
        if library.outline("input", like).device is None:  # the arrays were taken to the GPU
            return {name: library.from_numpy(carrier.to_numpy(array), None) for name, array in outputs.items()}
        return outputs

    def prepared(self, wanted: Wanted | None = None, cached: bool = True) -> tuple[Prepared, dict[str, Native]]:
        """Return the `Prepared` pass, and the arrays to run it on. Those are copies of any that kernels cannot read."""
        declaration, given = self.declaration, self.given
        while True:
            library = library_of(declaration.names["input"], given["input"])
            arrays = library.quick_key(given.values()) or _described(declaration.names, given)
            known = declaration.cache(declaration, self.key, get_backend(), wanted, arrays, *given) if cached else []
            if not known:
                known.append(self._prepare(given, wanted))
            if isinstance(found := known[0], Prepared):
                return found, given
            conversions = cast(dict[str, Convert], found).items()
            given = given | {name: convert(library_of(name, given[name]), given[name]) for name, convert in conversions}

    def with_backward(self, wanted: Wanted) -> tuple[Prepared, Prepared]:
        """Return the forward pass, and the backward pass for a gradient that is laid out as the result is."""
        forward, given = self.prepared()
        outputs = {name: spec._replace(device=forward.device) for name, spec in forward.results.items()}
        outputs["grad"] = outputs.pop("result")
        return forward, self._replace(given=given | outputs).prepared(wanted)[0]

    def _prepare(self, arrays: dict[str, Native], wanted: Wanted | None) -> Prepared | dict[str, Convert]:
        """Bind or check the call. Return the conversions that its arrays need first, if there are any."""
        names, libraries = self.declaration.names, {name: library_of(name, array) for name, array in arrays.items()}
        specs = {name: libraries[name].describe(names[name], array) for name, array in arrays.items()}
        image = specs["input"]
        for name, spec in specs.items():
            check_real(names[name], spec.dtype)
            if spec.device != image.device:
                raise ValueError(
                    f"{names[name]} is on {_place(spec)}; expected it on {_place(image)}, as {names['input']} is"
                )
        check_path(self.path, backend := chosen_backend(self.backend, image.device))
        if integers := [name for name, spec in specs.items() if spec.dtype not in ITEM_BYTES and name != "sizes"]:
            return dict.fromkeys(integers, functools.partial(_cast, sum_type(image.dtype)))
        check = functools.partial(Call(self.declaration, {}, {}, *self[3:])._checked, libraries, backend, wanted)
        if backend != "cuda" or not self.declaration.is_public:
            return check(specs)
        kinds = [(name, libraries[name], len(spec.shape), *spec[2:]) for name, spec in specs.items()]
        known = self.declaration.cache(Selections, self.declaration, self.key, wanted, specs.get("weight"), *kinds)
        known += [] if known else [Selections(specs)]
        if bound := (selections := cast(Selections, known[0])).bound(specs):
            return bound
        if isinstance(prepared := check(specs), Prepared):
            prepared.on_planning = functools.partial(selections.record, check, specs)
        return prepared

    def _checked(
        self, libraries: dict[str, Library], backend: str, wanted: Wanted | None, specs: dict[str, Spec]
    ) -> Prepared | dict[str, Convert]:
        names, image = self.declaration.names, specs["input"]
        try:
            checked = self.declaration.check(given := Operands(**specs), **self.options)
            problem, seen, shape = checked if isinstance(checked, Viewed) else (checked, given, checked.output.shape)
            for name in specs.keys() & {"grad", "result"}:
                if specs[name].shape != shape:
                    raise ValueError(
                        f"{names[name]} has shape {specs[name].shape}; expected {shape}, as the result has"
                    )
            spread, parameter = parameters.checked_parameter(problem, given, names.get("offset", ""))
            seen = viewed(seen._replace(parameter=parameter), grad=problem.output.shape)  # type: ignore[arg-type]
        except NeedsCopy as needed:
            return {needed.args[0]: _contiguous}
        if given.grad and given.grad.dtype != problem.output.dtype:
            return {"grad": functools.partial(_cast, problem.output.dtype)}
        if backend == "cuda" and image.device is None and not isinstance(libraries["input"], CallbackLibrary):
            return dict.fromkeys(specs, functools.partial(_uploaded, libraries["input"]))

        if wanted is None:
            work = passes.forward_pass(problem, seen)
            outputs = passes.present(work.outputs) | {"result": cast(Spec, problem.output.viewed(shape))}
            return Prepared(work, libraries, seen, outputs, outputs, backend, self.path, spread)
        layouts = {
            name: parameters.gradient_specs(spread, specs[name])
            if spread and name == "parameter"
            else _gradient_specs(specs[name], own)
            for name in wanted.names
            if (own := getattr(seen, name))
        }
        written, outputs, results = ({name: each[at] for name, each in layouts.items()} for at in range(3))
        work = passes.backward_pass(problem, seen, Operands(**written), wanted.deterministic)
        for name in results:
            if name == "parameter":
                work.finishes[name] = functools.partial(parameters.summed, results[name].dtype)
            elif results[name] is not outputs[name]:
                work.finishes[name] = functools.partial(_summed, name)
        return Prepared(work, libraries, seen, outputs, results, backend, self.path, spread)


def _described(names: dict[str, str], given: dict[str, Native]) -> Hashable:
    key: list[object] = []
    for place, array in given.items():
        key += (library := library_of(names[place], array)), library.describe(names[place], array)
    return tuple(key)


def _place(spec: Spec) -> str:
    return "the host" if spec.device is None else f"GPU {spec.device}"


def _cast(dtype: str, library: Library, array: Native) -> Native:
    return library.cast(array, dtype)


def _contiguous(library: Library, array: Native) -> Native:
    return library.contiguous(array)


def _uploaded(inputs_library: Library, library: Library, array: Native) -> Native:
    imported("numbadcn.cuda.runtime.driver").gpu(0)  # says what is missing, before any library is asked for a GPU
    carrier = cast(GpuLibrary, gpu_library_for(inputs_library))
    return carrier.from_numpy(library.borrow(array), carrier.current_device())


def _gradient_specs(given: Spec, seen: Spec) -> tuple[Spec, Spec, Spec]:
    """Return the specs of an operand's gradient: as the kernels write it, as it is allocated, and as it comes out."""
    if seen.shape[:2] != given.shape[:2] and math.prod(seen.shape) != math.prod(given.shape):  # it was broadcast
        return (dense := Spec.dense(seen.shape, seen.dtype)), dense, Spec.dense(given.shape, given.dtype)
    if own := (written := seen.like()).viewed(given.shape):
        return written, own, own
    return Spec.dense(seen.shape, seen.dtype), (own := Spec.dense(given.shape, given.dtype)), own


def _summed(name: str, library: Library, gradient: Native, given: dict[str, Native]) -> Native:
    """Sum a gradient over those of its first two axes along which its operand was broadcast."""
    shape = tuple(given[name].shape)

    def total(xp: ModuleType, gradient: Native) -> Native:
        axes = tuple(axis for axis in (0, 1) if gradient.shape[axis] != shape[axis])
        sums = xp.asarray(gradient, dtype=xp.float64 if gradient.itemsize == 8 else xp.float32).sum(axes)
        return xp.asarray(sums, dtype=gradient.dtype).reshape(shape)

    return library.compute(total, gradient)
