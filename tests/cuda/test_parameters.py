"""A launch's arguments, packed for the driver, are what a C compiler would lay out."""

import ctypes
import math

import pytest

from numbadcn.core.specs import Spec
from numbadcn.cuda.records.indexing import Divisor, Triple
from numbadcn.cuda.runtime.parameters import packed
from numbadcn.cuda.runtime.program import FIRST_RESIDENT, Kernel, Launch, Pointer, View, members
from tests.cuda.test_plans import plan, plan_family, plan_ragged, plan_volume

ADDRESSES = [(buffer + 1) << 40 for buffer in range(FIRST_RESIDENT)]


def scalars(value, narrow=False):
    if isinstance(value, tuple):
        return [each for member in members(value) for each in scalars(*member)]
    if isinstance(value, View):
        return scalars((0, 0, math.prod(value.shape), value.item_bytes, value.start, value.shape, value.byte_strides))
    if isinstance(value, Pointer):
        return [ctypes.c_int64(ADDRESSES[value.buffer] + value.offset_bytes)]
    return [(ctypes.c_float if isinstance(value, float) else ctypes.c_int32 if narrow else ctypes.c_int64)(value)]


@pytest.mark.parametrize(
    "planner",
    [
        lambda: plan((2, 64, 30, 30), 64, last=False)[0],
        lambda: plan_family("deform", "float32", backward=True)[0],
        lambda: plan_family("dcnv4", backward=False)[0],
        lambda: plan_volume((2, 16, 8, 8, 8), 16, transposed=True),
        lambda: plan_volume((2, 16, 8, 8, 8), 16, path="explicit"),
        lambda: plan_ragged(5, 64),
    ],
    ids=["fused", "gradients", "dcnv4", "transposed", "explicit", "ragged"],
)
def test_packed_words_hold_a_c_structure(planner):
    launches = [step for step in planner().steps if isinstance(step, Launch)]
    assert launches
    for launch in launches:
        values = scalars(launch.arguments)
        fields = [(f"field{index}", type(each)) for index, each in enumerate(values)]
        structure = type("Structure", (ctypes.Structure,), {"_fields_": fields})
        last = getattr(structure, fields[-1][0])

        _, _, packing, numbers = packed(launch)
        words = packing.addressed(packing.pack(numbers), ADDRESSES)
        extra = words.buffer_info()[0]
        assert words[:6].tolist() == [1, extra + 48, 2, extra + 40, 0, last.offset + last.size]
        assert words[6:].tobytes() == bytes(structure(*values))


def test_arguments_have_one_packing_if_they_have_one_type():
    def view(shape, dtype):
        return View.of(Pointer(0), Spec.dense(shape, dtype))

    kinds = [
        [(1, 2, 3), (4, 0, 7)],
        [(Pointer(1), 0, 7), (Pointer(1, 64), 2, 3)],
        [(Pointer(2), 0, 7)],
        [(1, 2.0, 3)],
        [(1.0, 2, 3)],
        [((1, 2), 3)],
        [(1, (2, 3))],
        [((1,), 2, 3)],
        [((1, 2, 3),)],
        [(Triple(1, 2, 3),), (Triple(4, 5, 6),)],
        [(Divisor.of(3),)],
        [(view((2, 3), "float16"),), (view((4, 1), "float16"),)],
        [(view((2, 3), "float32"),)],
        [(view((6,), "float16"),)],
    ]
    packings = [{packed(Launch(Kernel(""), (1, 1), (1, 1), each)).packing for each in kind} for kind in kinds]
    assert [len(each) for each in packings] == [1] * len(kinds)
    assert len(set().union(*packings)) == len(kinds)
