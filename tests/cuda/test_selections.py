"""A new size of input binds the kernels that its layer has selected before, and gets exactly what planning gives."""

import functools
import gc
import types
from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.formulas import Size
from numbadcn.core.specs import Spec
from numbadcn.cuda import plans
from numbadcn.cuda.runtime.parameters import packed_program
from numbadcn.ops.calls import Wanted, new_cache
from numbadcn.ops.declaration import DECLARED
from numbadcn.ops.predicted import predicted_conv
from tests.cuda.test_plans import A100, H100, T4


def convolution(array, n, h, w, channels=64, groups=1, stride=1, **options):
    image, weight = array(n, channels, h * stride, w * stride), array(channels, channels, 3, 3)
    given = {"input": image, "offset": array(n, 18 * groups, h, w), "mask": array(n, 9 * groups, h, w)}
    return nd.deform_conv2d, given | {
        "weight": weight,
        "bias": array(channels),
        "stride": stride,
        "padding": 1,
    } | options


def depthwise(array, n, h, w):
    function, given = convolution(array, n, h, w)
    return function, given | {"weight": array(64, 1, 3, 3)}


def learning(array, n, h, w, each="sample"):
    parameter = array(n, 1, 9, h, w, 1) if each == "sample" else array(9, 1, 1, 1)
    return convolution(array, n, h, w, interpolation="gaussian", parameter=parameter)


def predicted(array, n, h, w, channels=128, stride=1):
    given = {"predictor_weight": array(27, channels, 3, 3), "predictor_bias": array(27), "bias": None}
    given |= {"input": array(n, channels, h, w), "weight": array(channels, channels, 3, 3)}
    return predicted_conv, given | {"stride": stride, "padding": 1}


def volume(array, n, h, w):
    given = {"input": array(n, 16, 4, h, w), "offset": array(n, 81, 4, h, w), "weight": array(16, 16, 3, 3, 3)}
    return nd.deform_conv3d, given | {"padding": 1}


def plain(array, n, h, w, name="conv3d"):
    return getattr(nd, name), {
        "input": array(n, 32, 4, h, w),
        "weight": array(32, 32, 3, 3, 3),
        "stride": 2,
        "padding": "same",
    }


def transposed(array, n, h, w):
    given = {"input": array(n, 32, h, w), "offset": array(n, 18, h, w), "weight": array(32, 32, 3, 3)}
    return nd.deform_conv_transpose2d, given | {"stride": 2, "padding": 1}


def dcnv4(array, n, h, w):
    return nd.dcnv4, {
        "input": array(n, h, w, 64),
        "offset_mask": array(n, h, w, 112),
        "kernel_size": 3,
        "groups": 4,
        "padding": 1,
    }


def sample(array, n, h, w):
    return nd.sample, {"input": array(n, 8, h, w), "points": array(1, 1, 4, w, h, 2)}


def grid_sample(array, n, h, w):
    return nd.grid_sample, {"input": array(n, 6, h, w), "grid": array(n, w, h, 2)}


def splat(array, n, h, w):
    return nd.splat, {"input": array(n, 3, 4 * h, 4 * w), "points": array(n, 1, 1, 4 * h, 4 * w, 2), "size": (200, 200)}


def any_channels(array, n, h, w, name="sample", taps=1):
    """An operation with no weights may meet other numbers of channels too."""
    given = {"input": array(n, w // 4 + 1, h, w), "points": array(n, 1, taps, h, w, 2)}
    return getattr(nd, name), given | ({"size": (50, 50)} if name == "splat" else {})


def correlate(array, n, h, w):
    operands = {"query": array(n, 32, h, w), "input": array(n, 32, w, h), "points": array(1, 1, 1, h, w, 2)}
    return nd.correlate, operands | {"radius": 2}


def attention(array, n, h, w):
    sizes = Spec.dense((4, 2), "int64")._replace(device=0, dtype="integer")
    given = {"value": array(n, h * w, 8, 32), "locations": array(n, 3 * w, 8, 4, 4, 2)}
    return nd.deform_attention, given | {"sizes": sizes, "weights": array(n, 3 * w, 8, 4, 4)}


def boxes(array, n, h, w):
    return nd.deform_roi_pool, {"input": array(n, 64, h, w), "rois": array(h + w, 5), "offset": None, "output_size": 7}


def layer(make, card=H100, dtype="float16", last=False, **options):
    name = "-".join(map(str, (make.__name__, card.architecture, dtype, last, *options.values())))
    return pytest.param(functools.partial(make, **options), card, dtype, last, id=name)


def call_of(make, dtype, last, sizes):
    def array(*shape):
        return Spec.dense(shape, dtype, last and len(shape) > 2)._replace(device=0)

    function, arguments = make(array, *sizes)
    return DECLARED[function].call(DECLARED[function].bind(**arguments, backend="cuda"))


def both_passes(call, card):
    variables = tuple(name for name in call.given if call.declaration.names[name] in call.declaration.variables)
    for prepared in (passes := call.with_backward(Wanted(variables, False))):
        prepared.scratch_bytes(card)
    return passes


def what_runs(programs):
    return [(packed_program(each).steps, each.scratch_bytes, each.kept_bytes) for each in programs if each.steps]


def reachable(root):
    found, queue = {}, [root]
    for each in queue:
        if id(each) not in found and not isinstance(each, type | types.ModuleType | types.FunctionType):
            found[id(each)] = each
            queue += gc.get_referents(each)
    return found.values()


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    cache = new_cache(1000)
    for declaration in DECLARED.values():
        monkeypatch.setattr(declaration, "cache", cache)


@pytest.mark.parametrize(
    ("make", "card", "dtype", "last"),
    [
        layer(convolution, last=True),
        layer(convolution, dtype="float32", channels=256, stride=2),
        layer(convolution, groups=8, interpolation="cubic", activation="relu"),
        layer(convolution, T4),
        layer(depthwise, last=True),
        layer(learning),
        layer(learning, dtype="float32"),
        layer(learning, dtype="float32", each="tap"),
        layer(predicted, last=True),
        layer(predicted, A100, "float32", channels=512, stride=2),
        layer(volume),
        layer(plain, last=True),
        layer(plain, name="conv_transpose3d"),
        layer(transposed),
        layer(dcnv4),
        layer(sample, dtype="float32"),
        layer(grid_sample, dtype="float32"),
        layer(splat, dtype="float32"),
        layer(any_channels),
        layer(any_channels, dtype="float32", name="splat", taps=2),
        layer(correlate),
        layer(attention),
        layer(boxes, dtype="float32"),
    ],
)
def test_a_bound_pass_is_the_one_that_planning_gives(make, card, dtype, last):
    rng, bound = np.random.default_rng(0), 0
    usual, extreme = rng.integers([2, 40, 40], [4, 64, 64], (16, 3)), np.exp(rng.uniform(0, [4, 6, 6], (12, 3)))
    for sizes in [*usual.tolist(), *extreme.astype(int).tolist()]:
        for prepared in both_passes(call := call_of(make, dtype, last, sizes), card):
            bound += not prepared._programs
            assert what_runs(dict(prepared._planned[card].programs)) == what_runs(prepared.programs(card)), sizes
            assert not any(isinstance(each, Size) for each in reachable(prepared))
        with mock.patch.object(call.declaration, "cache", new_cache(10)):
            checked = both_passes(call, card)
        for prepared, fresh in zip(both_passes(call, card), checked, strict=True):
            assert (prepared.tasks, prepared.seen) == (fresh.tasks, fresh.seen)
            assert (prepared.outputs, prepared.results) == (fresh.outputs, fresh.results)
            assert prepared.spread == fresh.spread
    assert bound


@pytest.mark.parametrize(("channels", "stride", "scale"), [(128, 2, 4), (256, 1, 16), (512, 1, 32)])
def test_most_sizes_of_a_detector_are_not_planned(channels, stride, scale):
    make, planned = functools.partial(predicted, channels=channels, stride=stride), []
    for height, width in np.random.default_rng(0).integers([20, 28], [26, 43], (40, 2)).tolist():
        with mock.patch.object(plans, "plan", wraps=plans.plan) as plan:
            both_passes(call_of(make, "float16", True, (2, 32 * height // scale, 32 * width // scale)), H100)
        planned.append(plan.called)
    assert sum(planned) <= 10


def test_a_bad_call_of_a_bound_layer_is_still_refused():
    for side in (20, 24, 28):
        both_passes(call := call_of(convolution, "float16", True, (2, side, side)), H100)
    offset = Spec.dense((2, 18, 28, 27), "float16", True)._replace(device=0)
    with pytest.raises(ValueError, match="offset has shape"):
        call._replace(given=call.given | {"offset": offset}).prepared()
