"""A layer's candidates hold the kernels of its plans at every size of input, and few others."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.specs import Spec
from numbadcn.ops.calls import Wanted
from numbadcn.ops.declaration import DECLARED
from numbadcn.ops.predicted import predicted_conv
from tests.cuda.test_plans import A100, H100, RTX, T4


def passes(sizes, dtype="float16", kind=None, channels=128, last=True, stride=1, groups=1, name="deform", **options):
    """Return both passes of a layer whose result has these `sizes`: the batch, and then the sides."""
    (items, *size), kind, deterministic = sizes, kind or dtype, options.pop("deterministic", False)
    kernel, samples = [3] * len(size), groups * 3 ** len(size)
    image = Spec.dense((items, channels, *(side * stride - side % stride for side in size)), dtype, last)
    weight = Spec.dense((channels, channels // options.pop("weight_groups", 1), *kernel), kind, last)
    given = {"input": image, "weight": weight, "stride": stride, "padding": 1, "backend": "emulator"}
    if name == "DCN":
        operation, filters = predicted_conv, Spec.dense((3 * samples, channels, *kernel), kind, last)
        given |= {"predictor_weight": filters, "predictor_bias": Spec.dense((3 * samples,), kind), "bias": None}
    elif name == "plain":
        operation = nd.conv2d
    else:
        operation = nd.deform_conv2d if len(size) == 2 else nd.deform_conv3d
        given["offset"] = Spec.dense((items, len(size) * samples, *size), dtype)
    call = DECLARED[operation].call(DECLARED[operation].bind(**given))
    return call.with_backward(Wanted(tuple(call.given), deterministic))


LAYERS = [
    (H100, {}),
    (H100, {"channels": 512}),
    (H100, {"channels": 64, "groups": 8, "last": False, "dtype": "bfloat16"}),
    (H100, {"channels": 256, "dtype": "float32"}),
    (H100, {"channels": 64, "deterministic": True}),
    (H100, {"channels": 64, "weight_groups": 64}),
    (H100, {"channels": 32, "axes": 3}),
    (H100, {"name": "DCN", "kind": "float32", "stride": 2}),
    (H100, {"name": "DCN", "kind": "float32", "channels": 512}),
    (H100, {"name": "DCN", "channels": 64, "groups": 8}),
    (H100, {"name": "DCN", "dtype": "float32", "last": False, "stride": 2}),
    (H100, {"name": "plain", "channels": 256}),
    (A100, {"name": "DCN", "channels": 256}),
    (RTX, {"channels": 256, "dtype": "float32", "last": False}),
    (T4, {"channels": 256}),
    (T4, {"channels": 64, "dtype": "bfloat16"}),
    (T4, {"name": "DCN", "dtype": "float32"}),
]


@pytest.mark.parametrize(("card", "options"), LAYERS, ids=str)
def test_every_size_takes_its_kernels_from_a_few_candidates(card, options):
    options, rng = dict(options), np.random.default_rng(0)
    axes = options.pop("axes", 2)
    highs = np.log([17, *[260 if axes == 2 else 40] * axes])
    first, *sizes = np.exp(rng.uniform(np.log([1, *[2] * axes]), highs, (80, 1 + axes))).astype(int).tolist()
    listed = {build for each in passes(first, **options) for build in each.candidates(card)}
    programs = (program for size in sizes for each in passes(size, **options) for program in each.programs(card))
    used = {build for program in programs for build in program.builds(card)}
    assert not [build.kernel for build in used - listed]
    assert len(listed) <= 1.5 * len(used)
    assert listed == {build for each in passes(sizes[0], **options) for build in each.candidates(card)}
