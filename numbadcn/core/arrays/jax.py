"""Adapts JAX's arrays and tracers. A pass becomes a call inside XLA's program, on XLA's buffers and stream."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from numbadcn.core.arrays.base import CallbackLibrary, Library, Native, dtype_name
from numbadcn.core.specs import Spec, numpy_dtype
from numbadcn.core.tables import Table
from numbadcn.core.waiting import imported

if TYPE_CHECKING:
    from numbadcn.ops.prepared import Prepared

Arrays = dict[str, jax.Array]
Buffers = dict[str, Buffer]


@functools.cache
def _device() -> int | None:
    """Return the GPU that calls are planned for, if JAX has one. A tracer does not say where it will be."""
    first = jax.devices()[0]
    return first.local_hardware_id if "cuda" in first.client.platform_version else None


class JaxLibrary(CallbackLibrary):
    def describe(self, name: str, array: Native) -> Spec:
        return Spec.dense(array.shape, dtype_name(array.dtype))._replace(device=_device())

    def cast(self, array: Native, dtype: str) -> Native:
        return array.astype(numpy_dtype(dtype))

    def to_numpy(self, array: Native) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, device: int | None) -> Native:
        return jnp.asarray(array)

    def compute(self, function: Callable[..., Native], *arrays: Native) -> Native:
        return function(jnp, *arrays)

    def full(self, like: Native, shape: tuple[int, ...], value: float) -> Native:
        raise TypeError("the batch's data is a JAX array, which cannot be padded in place; expected batch.to_host()")

    def contiguous(self, array: Native) -> Native:
        return array

    def adopted(self, other: Library, array: Native, like: Native) -> Native:
        return jnp.asarray(array)

    def stored(self, target: Native, values: Native) -> Native:
        return values.astype(target.dtype)

    def has_values(self, array: Native) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def run(self, prepared: "Prepared", given: dict[str, Native], tables: dict[str, Table]) -> dict[str, Native]:
        if prepared.backend == "cuda" and prepared.device is None:
            raise RuntimeError("backend 'cuda' on JAX arrays needs a CUDA build of JAX; this one has no GPU")
        if "jax" not in prepared.derived:
            prepared.derived["jax"] = jax.jit(functools.partial(_traced, prepared))
        # JAX would narrow a table's integers to 32 bits.
        words = {name: table.host.view(np.int32) for name, table in tables.items()}
        return cast(Callable[[Arrays], Arrays], prepared.derived["jax"])(given | words)


def _traced(prepared: "Prepared", given: Arrays) -> Arrays:
    """Trace a pass for each platform. XLA keeps the one for the place where it runs."""
    shapes = {
        name: jax.ShapeDtypeStruct(spec.shape, numpy_dtype(spec.dtype)) for name, spec in prepared.outputs.items()
    }

    def on_host(_: ExecutionContext | None, outputs: Buffers, given: Buffers) -> None:
        arrays = {name: np.asarray(each) for name, each in given.items()}
        arrays |= {name: each.view(np.int64) for name, each in arrays.items() if name.endswith("table")}
        prepared.run_on_host(arrays, {name: np.asarray(each) for name, each in outputs.items()})

    def on_copies(given: Buffers) -> dict[str, np.ndarray]:
        on_host(None, outputs := {name: spec.empty() for name, spec in prepared.outputs.items()}, given)
        return outputs

    def by_way_of_the_host(given: Arrays) -> Arrays:
        return jax.pure_callback(on_copies, shapes, given, vmap_method="sequential")

    branches = {"cpu": buffer_callback(on_host, shapes, vmap_method="sequential")}
    if prepared.backend == "cuda":
        branches["cuda"] = functools.partial(_traced_for_a_gpu, prepared, shapes)
    outputs = jax.lax.platform_dependent(given, **branches, default=by_way_of_the_host) if shapes else {}
    return varying_as(given, outputs)


def varying_as(operands: Arrays, arrays: Arrays) -> Arrays:
    """Inside `shard_map`, mark `arrays` as differing between all the devices between which any operand does.

    JAX does that for its own operations, and it is what sums a shared operand's gradient over those devices.
    """
    every = frozenset[str]().union(*(jax.typeof(each).manual_axis_type.varying for each in operands.values()))
    lacking = {name: tuple(every - jax.typeof(each).manual_axis_type.varying) for name, each in arrays.items()}
    return arrays | {name: jax.lax.pcast(arrays[name], axes, to="varying") for name, axes in lacking.items() if axes}


def _address(buffer: Buffer) -> int:
    return buffer.__cuda_array_interface__["data"][0]


def _traced_for_a_gpu(prepared: "Prepared", shapes: dict[str, jax.ShapeDtypeStruct], given: Arrays) -> Arrays:
    """Trace a call that queues the kernels on XLA's stream. Their scratch is one more result, which nothing reads."""
    gpu = imported("numbadcn.cuda.runtime.driver").gpu
    scratch = jax.ShapeDtypeStruct((max(prepared.scratch_bytes(gpu(prepared.device).card), 1),), np.uint8)

    def queue(context: ExecutionContext, results: tuple[Buffers, Buffer], given: Buffers) -> None:
        outputs, memory = results
        buffers = [*map(given.get, prepared.reads), *map(outputs.get, prepared.outputs)]
        buffers += [given[name] for name in ("table", "output_table") if name in given]
        here = gpu(memory.__dlpack_device__()[1])
        if prepared.scratch_bytes(here.card) > scratch.size:
            raise RuntimeError(f"GPU {here.number} is of another kind than GPU {prepared.device}; expected like cards")
        prepared.run_on_gpu(here, list(map(_address, buffers)), _address(memory), [context.stream])

    return buffer_callback(queue, (shapes, scratch), vmap_method="sequential")(given)[0]
