"""Rules with a parameter, on every operation and backend, against autograd on a composed version."""

import json
import pickle

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import chunks
from numbadcn.ops.explaining import prepare
from numbadcn.sampling import rules
from tests.cases import TOLERANCE, assert_close, channels_last, layer, random_array, sliced
from tests.runners import H100, RUNNERS, Emulated, runner_params
from tests.sampling.examples import bump, tempered

RULES = {"GAUSSIAN": "gaussian", "TEMPERED": tempered, "BUMP": bump, "LINEAR": "linear"}

MOVED = {"input": (2, 4, 3, 4), "offset": (2, 16, 4, 5), "mask": (2, 8, 4, 5)}
POINTS = {"input": (2, 8, 4, 5), "points": (1, 2, 3, 2, 3, 2), "mask": (2, 2, 3, 2, 3)}
MIXING = {"kernel_size": 3, "padding": 1, "groups": 2, "offset_scale": 1.5}
VOLUME = {"input": (1, 2, 3, 3, 4), "weight": (2, 2, 1, 2, 2)}

# For each case: the operation, its operands' shapes, its options, and the shape of its points.
CASES = {
    "deform_conv2d": ("deform_conv2d", MOVED | {"weight": (3, 4, 2, 2)}, {"padding": 1}, (2, 2, 4, 4, 5, 2)),
    "deform_conv1d": (
        "deform_conv1d", {"input": (2, 2, 7), "offset": (2, 3, 5), "weight": (2, 2, 3)}, {}, (2, 1, 3, 5, 1),
    ),
    "deform_conv3d": ("deform_conv3d", VOLUME | {"offset": (1, 12, 3, 2, 3)}, {}, (1, 1, 4, 3, 2, 3, 3)),
    "two axes of a volume": (
        "deform_conv3d", VOLUME | {"offset": (1, 8, 3, 2, 3)}, {"axes": "zx"}, (1, 1, 4, 3, 2, 3, 2),
    ),
    "deform_im2col": ("deform_im2col", MOVED, {"kernel_size": (2, 2), "padding": 1}, (2, 2, 4, 4, 5, 2)),
    "deform_conv_transpose2d": (
        "deform_conv_transpose2d", MOVED | {"input": (2, 3, 4, 5), "weight": (3, 4, 2, 2)}, {}, (2, 2, 4, 4, 5, 2),
    ),
    "sample": ("sample", POINTS, {}, (2, 2, 3, 2, 3, 2)),
    "sample of few channels": ("sample", POINTS | {"input": (2, 2, 4, 5)}, {}, (2, 2, 3, 2, 3, 2)),
    "sample into a volume": (
        "sample", {"input": (1, 4, 4, 5), "points": (1, 1, 2, 2, 3, 2, 2)}, {}, (1, 1, 2, 2, 3, 2, 2),
    ),
    "sample_conv": ("sample_conv", POINTS | {"weight": (3, 8, 3)}, {}, (2, 2, 3, 2, 3, 2)),
    "grid_sample": ("grid_sample", {"input": (2, 3, 4, 5), "grid": (2, 3, 4, 2)}, {}, (2, 3, 4, 2)),
    "grid_sample of a volume": ("grid_sample", {"input": (1, 2, 3, 4, 5), "grid": (1, 5, 3)}, {}, (1, 5, 3)),
    "splat": ("splat", POINTS | {"input": (2, 4, 2, 3)}, {"size": (4, 5)}, (2, 2, 3, 2, 3, 2)),
    "correlate": (
        "correlate", {"query": (1, 16, 2, 3), "input": (1, 16, 4, 5), "points": (1, 1, 1, 2, 3, 2)}, {"radius": 1},
        (1, 1, 1, 2, 3, 2),
    ),
    "dcnv3": (
        "dcnv3", {"input": (1, 3, 4, 8), "offset": (1, 3, 4, 32), "mask": (1, 3, 4, 16)},
        MIXING | {"remove_center": True}, (1, 2, 8, 3, 4, 2),
    ),
    "dcnv4": (
        "dcnv4", {"input": (2, 2, 3, 8), "offset_mask": (2, 2, 3, 54)},
        MIXING | {"remove_center": False, "softmax": True}, (2, 2, 9, 2, 3, 2),
    ),
    "deform_attention": (
        "deform_attention", {"value": (2, 16, 2, 4), "locations": (2, 3, 2, 2, 3, 2), "weights": (2, 3, 2, 2, 3)},
        {"sizes": [(3, 4), (2, 2)]}, (2, 3, 2, 2, 3, 2),
    ),
}  # fmt: skip
_PLACES = {"points": (1.5, 1.5), "grid": (0.7, 0), "locations": (0.3, 0.5)}  # each one's spread and mean


def positive(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape).astype("f4")


def arguments_of(case, shape=None, dtype="float32", **shapes):
    """Return a case's operation and its arguments but for the rule. By default, each sample has its own parameter."""
    name, own, options, points = CASES[case]
    arrays = {key: random_array(*each) for key, each in (own | shapes).items()}
    arrays |= {key: arrays[key] * spread + mean for key, (spread, mean) in _PLACES.items() if key in arrays}
    arrays["parameter"] = positive(*(points if shape is None else shape))
    return name, {key: each.astype(dtype) for key, each in arrays.items()} | options


def keyword(name, rule):
    """Return the rule as an operation takes it. It is the name of one in `composed`, or has one for each axis."""
    found = RULES[rule] if isinstance(rule, str) else tuple(map(RULES.get, rule))
    return {"mode" if name == "grid_sample" else "interpolation": found}


def composition(name, rule, axes):
    pytest.importorskip("torch")
    from tests.sampling import composed

    own = [getattr(composed, each) for each in ([rule] * axes if isinstance(rule, str) else rule)]
    function = getattr(composed, name[:-2] if name.startswith("deform_conv") else name)
    return lambda **arguments: function(own, **arguments)


def by_autograd(name, arguments, rule):
    """Return the result, a gradient for that, and each operand's gradient."""
    torch = pytest.importorskip("torch")
    arrays = {key: each for key, each in arguments.items() if isinstance(each, np.ndarray)}
    leaves = {key: torch.tensor(each.astype("f8"), requires_grad=True) for key, each in arrays.items()}
    axes = 2 if name in ("dcnv3", "dcnv4", "deform_attention") else arrays["input"].ndim - 2
    result = composition(name, rule, axes)(**arguments | leaves)
    grad = random_array(*result.shape).astype(next(iter(arrays.values())).dtype)
    found = torch.autograd.grad(result, [*leaves.values()], torch.tensor(grad.astype("f8")))
    return result.detach().numpy(), grad, {key: each.numpy() for key, each in zip(leaves, found, strict=True)}


def check(runner, name, arguments, rule, **only):
    expected, grad, gradients = by_autograd(name, arguments, rule)
    arguments, tolerance = arguments | keyword(name, rule), TOLERANCE[grad.dtype.name]
    if not only:
        assert_close(runner(getattr(nd, name), **arguments), expected)
    found = runner(getattr(nd, f"{name}_backward"), grad_output=grad, **arguments, **only)
    for key in [only["only"]] if only else gradients:
        assert getattr(found, key).dtype == arguments[key].dtype, key
        assert_close(getattr(found, key), gradients[key], 4 * max(tolerance, TOLERANCE[arguments[key].dtype.name]))


@pytest.mark.slow_emulation
@pytest.mark.parametrize("rule", ["GAUSSIAN", "TEMPERED"])
@pytest.mark.parametrize("case", CASES)
def test_every_operation_with_a_value_for_each_sample(mover, case, rule):
    rule = "BUMP" if rule == "GAUSSIAN" and CASES[case][3][-1] == 3 else rule  # which has fewer corners
    check(mover, *arguments_of(case), rule)


@pytest.mark.slow_emulation
@pytest.mark.parametrize("case", CASES)
def test_the_parameters_gradient_alone(mover, case):
    check(mover, *arguments_of(case, CASES[case][3][-1:]), "TEMPERED", only="parameter")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deform_conv2d", "grid_sample", "dcnv3", "deform_attention", "two axes of a volume"])
def test_float64_and_a_rule_for_each_axis(mover, case):
    rule = ("LINEAR", "TEMPERED", "BUMP") if "volume" in case else ("BUMP", "LINEAR")
    check(mover, *arguments_of(case, dtype="float64"), rule)


@pytest.mark.slow_emulation
@pytest.mark.parametrize(
    ("case", "shape"),
    [
        *(("deform_conv2d", each) for each in [(), (4, 1, 1, 1), (2, 1, 1, 4, 5, 1), (2, 1, 1, 1, 2)]),
        ("deform_conv1d", (3, 1, 1)),
        ("deform_attention", (2, 1, 1)),  # one for each level, which the kernels read from a copy
        ("deform_attention", (3, 2)),
        ("sample into a volume", (3, 1, 1)),
        ("grid_sample", (3, 4, 1)),
    ],
    ids=str,
)
def test_shapes_that_broadcast(mover, case, shape):
    check(mover, *arguments_of(case, shape), "TEMPERED")


@pytest.mark.slow_emulation
@pytest.mark.parametrize("case", ["deform_conv2d", "grid_sample", "deform_attention"])
@pytest.mark.parametrize(
    "change",
    [sliced, np.asfortranarray, np.flip, lambda each: each.astype("f2"), lambda each: each.astype("f8")],
    ids=["sliced", "Fortran", "flipped", "float16", "float64"],
)
def test_any_strides_and_type(mover, case, change):
    name, arguments = arguments_of(case)
    check(mover, name, arguments | {"parameter": change(arguments["parameter"])}, "TEMPERED")


@pytest.mark.slow_emulation
def test_float64_points_beside_a_narrower_image(mover):
    for case, points in (("grid_sample", "grid"), ("sample of few channels", "points"), ("sample_conv", "points")):
        name, arguments = arguments_of(case)
        check(mover, name, arguments | {points: arguments[points].astype("f8")}, "BUMP")


def convolution(shape, **options):
    arguments = layer(biased=False, kernel=(2, 2), size=(3, 4), **options)
    return arguments | {"parameter": positive(*(shape or (1, options.get("offset_groups", 1), 4, 4, 5, 2)))}


@pytest.mark.slow_emulation
@pytest.mark.parametrize("rule", ["GAUSSIAN", "TEMPERED"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16", "channels": 64, "filters": 8, "last": True},
        {"dtype": "bfloat16", "channels": 16, "filters": 8, "offset_groups": 2},
        {"channels": 32, "filters": 8, "last": True},
    ],
    ids=["float16", "narrow groups", "float32"],
)
def test_every_path(runner, options, rule):
    check(runner, "deform_conv2d", convolution(None, **options), rule)


@pytest.mark.slow
@pytest.mark.parametrize("runner", runner_params("emulated-direct", "gpu-direct"))
@pytest.mark.parametrize("options", [{"channels": 2}, {"channels": 8, "filters": 8, "groups": 8}], ids=str)
def test_the_direct_path(runner, options):
    check(runner, "deform_conv2d", convolution(None, **options), "BUMP")


@pytest.mark.slow
@pytest.mark.parametrize("runner", runner_params("emulated-wgmma", "gpu-wgmma"))
@pytest.mark.parametrize("case", ["deform_conv3d", "two axes of a volume", "sample_conv"])
def test_the_fused_path_on_volumes_and_points(runner, case):
    check(runner, *arguments_of(case), "TEMPERED")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "rule", "channels"),
    [("resample_fused", "TEMPERED", 32), ("collect", "BUMP", 32), ("resample_window", "TEMPERED", 8)],
)
def test_the_special_kernels_of_half_precision(monkeypatch, kernel, rule, channels):
    monkeypatch.setattr(type(H100), "select", lambda _, name, best, *rest: name in ("patches", "window") or best)
    runner, options = Emulated(None, H100), {"dtype": "float16", "channels": channels, "filters": 8, "last": True}
    check(runner, "deform_conv2d", convolution(None, **options), rule)
    assert f"backward.{kernel}" in {step.kernel.name for step in runner.program.steps if hasattr(step, "kernel")}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deform_conv2d", "dcnv4", "deform_attention"])
def test_an_output_in_several_chunks(monkeypatch, case):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 400)
    check(RUNNERS["emulated-explicit"], *arguments_of(case), "TEMPERED")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deform_conv2d", "grid_sample"])
def test_many_tiles_on_the_cpu(case):
    shapes = {"input": (3, 4, 20, 21), "offset": (3, 16, 21, 22), "mask": (3, 8, 21, 22)}
    shapes, points = (
        (shapes, (3, 2, 4, 21, 22, 2)) if case != "grid_sample" else ({"grid": (2, 9, 130, 2)}, (9, 130, 2))
    )
    check(RUNNERS["cpu"], *arguments_of(case, points, **shapes), "GAUSSIAN")


@pytest.mark.slow_emulation
@pytest.mark.parametrize("shape", [(4, 1, 1, 2), (1, 1, 4, 1, 18, 2)], ids=["each tap", "each sample"])
def test_a_ragged_batch_is_its_items_end_to_end(runner, shape):
    sizes, weight, parameter = [(3, 4), (2, 3)], random_array(3, 8, 2, 2), positive(*shape)
    images, offsets, grads = ([random_array(channels, *size) for size in sizes] for channels in (8, 8, 3))
    ragged = {"batch": nd.Ragged.from_list(images), "offset": nd.Ragged.from_list(offsets), "weight": weight}
    ragged |= {"interpolation": tempered, "parameter": parameter}
    result = runner(nd.var_conv2d, **ragged)
    found = runner(nd.var_conv2d_backward, grad_output=nd.Ragged.from_list(grads), **ragged).parameter
    expected, whole = [], np.split(np.broadcast_to(parameter, (1, 1, 4, 1, 18, 2)), [12], 4)
    for item, size in enumerate(sizes):
        own = {"input": images[item][None].astype("f8"), "offset": offsets[item][None], "weight": weight}
        own |= {"padding": ((1, 0), (1, 0)), "interpolation": tempered, "backend": "reference"}
        own["parameter"] = whole[item].reshape(4, *size, 2).astype("f8")
        assert_close(result[item], nd.deform_conv2d(**own)[0])
        expected.append(nd.deform_conv2d_backward(grads[item][None], **own).parameter.reshape(4, 1, -1, 2))
    expected = np.concatenate(expected, 2)
    assert_close(found, expected[None, None] if len(shape) == 6 else expected.sum(2, keepdims=True), 4e-5)


def test_columns_are_folded_by_the_adjoint(mover):
    name, arguments = arguments_of("deform_im2col")
    _, grad, gradients = by_autograd(name, arguments, "TEMPERED")
    del arguments["input"]
    folded = nd.deform_col2im(grad, output_size=(3, 4), **arguments, interpolation=tempered)
    assert_close(folded, gradients["input"])


def test_finite_differences_under_a_border_that_remaps():
    arguments = layer("float64", border=("reflect", "circular"), interpolation="gaussian", backend="reference")
    found = nd.deform_conv2d_backward(np.ones((1, 3, 5, 6)), **arguments | {"backend": "cpu"}, parameter=0.8).parameter
    low, high = (nd.deform_conv2d(**arguments, parameter=0.8 + step).sum() for step in (-1e-6, 1e-6))
    assert found.shape == ()
    assert found == pytest.approx((high - low) / 2e-6, rel=1e-7)


def test_a_narrow_gaussian_is_the_nearest_pixel(mover):
    _, arguments = arguments_of("sample")
    del arguments["parameter"]
    narrow = {"interpolation": "gaussian", "parameter": 1e-3}
    assert_close(mover(nd.sample, **arguments, **narrow), nd.sample(**arguments, interpolation="nearest"))
    found = mover(nd.sample_backward, grad_output=random_array(2, 8, 2, 3), **arguments, **narrow)
    assert not found.parameter.any()
    assert not found.points.any()


@pytest.mark.slow_emulation
@pytest.mark.parametrize("case", ["sample", "sample of few channels"])
def test_wild_values_reach_only_their_own_samples(mover, case):
    _, arguments = arguments_of(case)
    arguments["points"][0, 0, :, 0, 0], arguments["points"][0, 0, 0, 1, 1] = np.inf, 1.5
    arguments["parameter"][0, 0, 0, 1, 1] = np.nan
    result = mover(nd.sample, **arguments, interpolation="gaussian")
    found = mover(nd.sample_backward, grad_output=np.ones_like(result), **arguments, interpolation="gaussian")
    assert {(item, y, x) for item, _, y, x in np.argwhere(np.isnan(result))} == {(0, 1, 1)}
    assert {tuple(each[:5]) for each in np.argwhere(np.isnan(found.parameter))} == {(0, 0, 0, 1, 1)}
    assert not found.parameter[:, 0, :, 0, 0].any()


@pytest.mark.parametrize("empty", [{"batch": 0}, {"filters": 0}], ids=str)
def test_empty_problems(mover, empty):
    arguments = layer(**empty, interpolation="gaussian", parameter=positive(2))
    found = mover(nd.deform_conv2d_backward, grad_output=mover(nd.deform_conv2d, **arguments), **arguments)
    assert found.parameter.tolist() == [0, 0]


def test_a_long_sum_keeps_its_accuracy():
    image, grid = random_array(1, 1, 4, 4), np.broadcast_to(np.float32([0.1, 0.3]), (1, 1500, 1500, 2))
    found, one = (
        nd.grid_sample_backward(np.ones((1, 1, *own.shape[1:3]), "f4"), image, own, tempered, parameter=positive(2))
        for own in (grid, grid[:, :1, :1])
    )
    assert_close(found.parameter, one.parameter.astype("f8") * 1500**2)


def test_no_value_shape_or_type_needs_another_kernel():
    specs = [Spec.dense(shape, "float16") for shape in ((8, 64, 32, 32), (8, 18, 32, 32), (64, 64, 3, 3))]
    found = set()
    for parameter in (0.5, 2, Spec.dense((9, 1, 1, 1), "float16"), Spec.dense((8, 1, 9, 32, 32, 2), "float32")):
        options = {"padding": 1, "interpolation": "gaussian", "parameter": parameter, "backend": "emulator"}
        (program,) = prepare(nd.deform_conv2d, *specs, **options).programs(H100)
        found.add((program.path, *program.builds(H100)))
    assert [each[0] for each in found] == ["fused"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"interpolation": "gaussian"}, ValueError, "parameter is None; expected a number .* 'gaussian'"),
        ({"parameter": 0.5}, ValueError, "parameter is given, but interpolation 'linear' has none"),
        ({"parameter": np.ones(9)}, ValueError, r"shape \(9,\); .* \(1, 1, 9, 5, 6, 2\), .* \(9, 1, 1, 1\) is one for"),
        ({"parameter": np.ones((1,) * 7)}, ValueError, "parameter has shape"),
        ({"parameter": np.ones(2, complex)}, TypeError, "parameter has type complex"),
        ({"parameter": "wide"}, TypeError, "parameter is a str"),
    ],
    ids=range(6),
)
def test_a_bad_parameter(options, error, message):
    rule = {"interpolation": "linear" if "is given" in message else "gaussian"}
    with pytest.raises(error, match=message):
        nd.deform_conv2d(**layer(), **rule | options)


def test_only_a_second_argument_with_no_default_is_a_parameter():
    weights = lambda t, s: t * s, lambda t, *, s: t * s, tempered, lambda t, s=2: t * s, lambda t, *more: t, np.sinc
    assert [nd.interpolation(each).has_parameter for each in weights] == [True] * 3 + [False] * 3
    with pytest.raises(TypeError, match="slope has a parameter"):
        nd.interpolation(np.sinc, slope=lambda t, s: s)
    with pytest.raises(TypeError, match="parameter is None"):
        tempered(0.5)
    with pytest.warns(RuntimeWarning, match="not finite at t = 0"):
        nd.interpolation(lambda t, s: np.sin(s * t) / t)


@pytest.mark.parametrize("slope", [lambda t: 0 * t + 6, lambda t, s: 3 * s], ids=["of t", "of both"])
def test_a_given_slope_replaces_only_that_by_the_point(mover, slope):
    rule = nd.interpolation(lambda t, s: s * s, width=1, slope=slope)
    given = {"input": np.ones((1, 1, 3), "f4"), "points": np.ones((1, 1, 1, 1, 1), "f4"), "parameter": 2}
    found = mover(nd.sample_backward, grad_output=np.ones((1, 1, 1), "f4"), **given, interpolation=rule)
    assert (found.points.item(), found.parameter.item(), rule.at(2).slope(0.3)) == (6, 4, 6)


def test_a_rule_is_stored_with_its_parameter():
    assert pickle.loads(pickle.dumps(bump)) == bump
    (stored,) = rules.from_text(text := rules.as_text(bump, "zeros", 1))["interpolation"]
    assert stored(0.5, 2.0) == bump(0.5, 2.0) == 2 * np.cos(0.5) / 1.5
    assert json.loads(text)["interpolation"][0]["weight"][0][0] == "argument"


def test_a_layer_for_inference_takes_a_number():
    arguments = layer(interpolation="gaussian", parameter=0.7)
    inputs = [channels_last(arguments.pop(name)) for name in ("input", "offset", "mask")]
    expected = nd.deform_conv2d(inputs[0].astype("f8"), inputs[1], mask=inputs[2], **arguments, backend="reference")
    assert_close(pickle.loads(pickle.dumps(nd.layers.DeformConv2d(**arguments)))(*inputs), expected)
    for parameter, error in ((None, ValueError), (np.ones(2), TypeError)):
        with pytest.raises(error, match="parameter is"):
            nd.layers.DeformConv2d(**arguments | {"parameter": parameter})
