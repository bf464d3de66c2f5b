"""`convert` and `make_deformable` keep a layer's output or leave the layer alone, and say truly which they did."""

import copy
import functools
import pickle
import random
import sys
import types
import warnings
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
vision, ours, nn = pytest.importorskip("torchvision.ops"), pytest.importorskip("numbadcn.torch"), torch.nn

from numbadcn import viz  # noqa: E402
from tests.torch.test_convert import GIVEN, MODULATED, Subclass, our_calls  # noqa: E402

assert_close = torch.testing.assert_close
ATTENTION = """
import random, torch

def ms_deform_attn_core_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights):
    sizes, places, weights, corners = value_spatial_shapes, sampling_locations, attention_weights, False
    {change}
    (items, _, heads, width), total = value.shape, 0
    for level, pixels in enumerate(value.split([int(h * w) for h, w in sizes], 1)):
        image = pixels.permute(0, 2, 3, 1).reshape(items * heads, width, *map(int, sizes[level]))
        grid = 2 * places[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = torch.nn.functional.grid_sample(image, grid, align_corners=corners).unflatten(0, (items, heads))
        total = total + torch.einsum("nmdqp,nqmp->nqmd", samples, weights[:, :, :, level])
    return total.flatten(2)

class MSDeformAttn(torch.nn.Module):
    def forward(self, value, places, weights):
        return ms_deform_attn_core_pytorch({value}, [(2, 3), (1, 2)], {rest})
"""
FORKS = {
    "pixels between heads and channels": {"change": "value = value.transpose(1, 2)", "value": "value.transpose(1, 2)"},
    "either order": {
        "change": "value = value if value.shape[1] == sum(h * w for h, w in sizes) else value.permute(0, 3, 1, 2)",
        "value": "value.permute(0, 2, 3, 1)",
    },
    "aligned corners": {"change": "corners = True"},
    "y before x": {"change": "places = places.flip(-1)"},
    "a softmax": {"change": "weights = weights.softmax(-1)"},
    "clamped": {"change": "places = places.clamp(0, 1)"},
    "no gradient": {"change": "places = places.detach()"},
}
MERGED = {
    "change": "places, weights = (each.unflatten(3, (len(sizes), -1)) for each in (places, weights))",
    "rest": "places.flatten(3, 4), weights.flatten(3)",
}
PLANES = {"change": "value = value.permute(0, 3, 1, 2)", "value": "value.permute(0, 2, 3, 1)"}
LEVELS = {
    "change": "value = torch.cat(list(value), 3).permute(0, 3, 1, 2)",
    "value": "value.permute(0, 2, 3, 1).split([6, 2], 3)",
}
COPIES = {"the original": {}, "one axis of points": MERGED, "channels before pixels": PLANES, "a tuple": LEVELS}


def attention(**parts):
    exec(
        ATTENTION.format(**{"change": "", "value": "value", "rest": "places, weights"} | parts),
        scope := {"__name__": "fork"},
    )
    torch.manual_seed(0)
    return scope["MSDeformAttn"](), [torch.rand(shape) for shape in [(2, 8, 2, 3), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)]]


@pytest.fixture(autouse=True)
def _announced(monkeypatch):
    monkeypatch.delenv("NUMBADCN_QUIET", raising=False)


@pytest.mark.parametrize("fork", FORKS)
def test_a_fork_that_computes_something_else_is_left_whole(fork, capsys):
    layer, given = attention(**FORKS[fork])
    kind, expected = type(layer), layer(*given)
    with pytest.warns(UserWarning, match=r"left 1 MSDeformAttn \(0\) unchanged: its ms_deform_attn_core_pytorch is"):
        ours.convert(nn.Sequential(layer))
    assert type(layer) is kind and "converted" not in capsys.readouterr().err
    with pytest.warns(UserWarning, match="changed nothing"), viz.intervene(layer, lambda _, *moves: moves):
        assert layer(*given).equal(expected)
    assert type(ours._new_converted(kind)) is kind  # as an older pickle of it opens


@pytest.mark.parametrize("parts", COPIES.values(), ids=COPIES)
def test_a_copy_that_computes_the_same_is_converted(parts):
    layer, given = attention(**parts)
    expected = layer(*given)
    with warnings.catch_warnings(action="error"):
        assert our_calls(ours.convert(layer), *given) == 1
    assert_close(layer(*given), expected)


DETECTORS = """
import functools, torch
from torch.nn.functional import grid_sample

def bilinear(image, grid):
    return grid_sample(image, grid, align_corners=False)

def nearest(image, grid):
    return grid_sample(image, grid, "nearest", align_corners=False)

def summed(planes, sizes, places, weights, counts, sample):
    total, levels = 0, planes.split([int(h * w) for h, w in sizes], 3)
    for size, pixels, at, by in zip(sizes, levels, places.split(counts, 3), weights.split(counts, 3)):
        image = pixels.flatten(0, 1).unflatten(2, [int(side) for side in size])
        samples = sample(image, 2 * at.transpose(1, 2).flatten(0, 1) - 1).unflatten(0, planes.shape[:2])
        total = total + torch.einsum("nmdqp,nqmp->nqmd", samples, by)
    return total.flatten(2)

def discrete(image, grid):
    height, width = image.shape[2:]
    x, y = ((grid + 1) / 2 * torch.tensor([width, height]) + 0.5).floor().long().unbind(-1)
    return image[torch.arange(len(image))[:, None, None], :, {pixel}].permute(0, 3, 1, 2)

def deformable_attention_core_func(value, value_spatial_shapes, sampling_locations, attention_weights):
    (*_, levels, points), planes = attention_weights.shape, value.permute(0, 2, 3, 1)
    places, weights = sampling_locations.flatten(3, 4), attention_weights.flatten(3)
    return summed(planes, value_spatial_shapes, places, weights, [points] * levels, bilinear)

def deformable_attention_core_func_v2(
    value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list, method="default", scale=1
):
    planes, sample = {planes}, bilinear if method == "default" else discrete
    return scale * summed(planes, value_spatial_shapes, sampling_locations, attention_weights, num_points_list, sample)

def ms_deform_attn_core_pytorch(
    value, value_spatial_shapes, sampling_locations, attention_weights, value_spatial_shapes_hw=None,
    grid_sample=bilinear,
):
    sizes, (*_, levels, points, _) = {sizes}, sampling_locations.shape
    return summed(value, sizes, sampling_locations.flatten(3, 4), attention_weights, [points] * levels, grid_sample)

class MSDeformableAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core = {core}

    def forward(self, value, places, weights, **options):
        sizes, planes = [(2, 3), (1, 2)], value.permute(0, 2, 3, 1)
        merged = places.flatten(3, 4), weights.flatten(3)
        return {call}
"""
BY_THE_HEIGHT = "y.clamp(0, height - 1), x.clamp(0, height - 1)"
SECOND = {
    "core": "functools.partial(deformable_attention_core_func_v2, method='default')",
    "call": "self.core(value, sizes, *merged, [4, 2], **options)",
    "planes": "value.permute(0, 2, 3, 1)",
    "pixel": BY_THE_HEIGHT,
    "sizes": "value_spatial_shapes_hw or value_spatial_shapes",
}
DISCRETE = {"core": "functools.partial(deformable_attention_core_func_v2, method='discrete')"}
TUPLE = {"planes": "torch.cat(list(value), 3)", "call": "self.core(planes.split([6, 2], 3), sizes, *merged, [4, 2])"}
SAMPLER = {
    "core": "None",
    "call": "ms_deform_attn_core_pytorch(planes, torch.tensor(sizes), places, merged[1], sizes, **options)",
}
SAME = {
    "a function": {"core": "deformable_attention_core_func", "call": "self.core(value, sizes, places, weights)"},
    "a partial": {},
    "a partial with the points": {
        "core": "functools.partial(deformable_attention_core_func_v2, num_points_list=[4, 2])",
        "call": "self.core(value, sizes, *merged)",
    },
    "a tuple of levels": TUPLE,
    "a right discrete method": DISCRETE | {"pixel": "y.clamp(0, height - 1), x.clamp(0, width - 1)"},
    "a sampler left out": SAMPLER,
    "the default sampler": SAMPLER | {"call": SAMPLER["call"].replace("**options", "grid_sample=bilinear")},
}
OTHER = {
    "x kept within the height": DISCRETE,
    "the same, of a tuple": DISCRETE | TUPLE,
    "y kept within the width": DISCRETE | {"pixel": BY_THE_HEIGHT.replace("height", "width")},
    "an option that matters": {"core": "functools.partial(deformable_attention_core_func_v2, scale=2)"},
    "an option that learns": {"core": "functools.partial(deformable_attention_core_func_v2, scale=torch.ones(()))"},
    "a list of (W, H)": SAMPLER
    | {"sizes": "[size[::-1] for size in value_spatial_shapes_hw or ()] or value_spatial_shapes"},
}


@pytest.fixture
def detector(monkeypatch):
    """Return a maker of a layer and its inputs, whose module can be imported as a pickle needs."""

    def make(parts):
        monkeypatch.setitem(sys.modules, "detectors", module := types.ModuleType("detectors"))
        exec(DETECTORS.format(**SECOND | parts), vars(module))
        return module.MSDeformableAttention(), attention()[1]

    return make


def with_gradients(layer, given):
    leaves = [each.clone().requires_grad_() for each in given]
    result = layer(*leaves)
    return result, torch.autograd.grad(result.sin().sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("parts", SAME.values(), ids=SAME)
def test_a_detectors_attention_is_seen_and_converted_and_can_be_copied(detector, parts):
    layer, given = detector(parts)
    expected = with_gradients(layer, given)
    with warnings.catch_warnings(action="error"):
        assert len(viz.record(layer, *given)) == 1 and not our_calls(layer, *given)
        ours.convert(layer)
        for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert our_calls(ours.convert(each), *given) == len(viz.record(each, *given)) == 1
            assert_close(with_gradients(each, given), expected)


@pytest.mark.parametrize("parts", OTHER.values(), ids=OTHER)
def test_a_detectors_attention_that_computes_something_else_is_left_whole(detector, parts):
    layer, _ = detector(parts)
    kind, core = type(layer), layer.core
    with pytest.warns(UserWarning, match="left 1 MSDeformableAttention .* is not the known operation"):
        ours.convert(layer)
    assert type(layer) is kind and layer.core is core


@pytest.mark.parametrize("option", ["method", "scale", "grid_sample"])
def test_a_call_with_an_option_that_was_not_tried_runs_the_forks_own_code(detector, option):
    layer, given = detector(SAMPLER if option == "grid_sample" else {})
    options = {option: {"method": "discrete", "scale": 2, "grid_sample": sys.modules["detectors"].nearest}[option]}
    expected = layer(*given, **options)
    ours.convert(layer)
    with pytest.warns(UserWarning, match=f"runs its own code: .* this {option}"):
        assert layer(*given, **options).equal(expected)
    assert our_calls(layer, *given) == 1


@pytest.mark.parametrize("name", ["a tuple of levels", "the default sampler"])
def test_a_detectors_attention_compiles_to_our_operator(detector, name):
    (layer, given), graphs = detector(SAME[name]), []
    expected = layer(*given)
    torch.compiler.reset()
    ours.convert(layer).compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(layer(*given), expected)
    assert "numbadcn.deform_attention" in graphs[0].code


def test_a_partial_of_torchvisions_function_is_converted():
    layer = type("DCN", (nn.Module,), {"forward": lambda self, *given: self.function(*given)})()
    layer.function = functools.partial(vision.deform_conv2d, mask=GIVEN[3])
    expected = layer(*GIVEN[:3])
    with warnings.catch_warnings(action="error"):
        assert our_calls(ours.convert(layer), *GIVEN[:3]) == 1
    assert_close(layer(*GIVEN[:3]), expected)


def test_the_trial_neither_moves_the_random_numbers_nor_feels_the_callers_modes():
    layer, given = attention(change="torch.rand(1), random.random()")
    before = torch.get_rng_state(), random.getstate()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        ours.convert(layer)
    assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]
    assert our_calls(layer, *given) == 1


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("", "", "cannot run here"),
        ("raise NotImplementedError", "return _ext.forward(input)", "cannot run here"),
        ("raise NotImplementedError", "return convolve(input, offset, weight, bias, *STEPS, mask)", "(0). NUMBA"),
        ("raise NotImplementedError", "return convolve(input, offset, weight, bias, *STEPS, mask.sigmoid())", None),
        ("raise NotImplementedError", "assert input.dim() == 5", None),
        ("padding=0", "padding=1", None),
    ],
)
def test_an_extensions_function_is_compared_where_it_can_run(old, new, said, capsys):
    source = MODULATED.replace(old, new.replace("*STEPS", "stride, padding, dilation"))
    exec(source, scope := {"convolve": vision.deform_conv2d})
    layer = type("DCN", (nn.Module,), {"forward": lambda self, *given: self.function(*given)})()
    layer.function = original = scope["modulated_deform_conv"]
    with warnings.catch_warnings(action="error") if said else pytest.warns(UserWarning, match="left 1 DCN"):
        ours.convert(nn.Sequential(layer))
    assert (said in capsys.readouterr().err) if said else layer.function is original


def test_a_subclass_that_never_calls_its_bases_operation_is_said_to_be_left():
    class OtherDeformConv(vision.DeformConv2d):
        def forward(self, input):
            return input

    with pytest.warns(UserWarning, match="left 1 OtherDeformConv"):
        assert type(ours.convert(OtherDeformConv(1, 1, 1))) is OtherDeformConv


def test_what_was_added_to_torchvisions_layer_or_patched_in_it_is_kept():
    layer = vision.DeformConv2d(2, 3, 1)
    layer.activation, expected = "relu", layer(*GIVEN[:2])
    assert_close(ours.convert(layer)(*GIVEN[:2]), expected)
    usual, layer = vision.DeformConv2d.forward, vision.DeformConv2d(2, 3, 1)
    with mock.patch.object(vision.DeformConv2d, "forward", lambda *given: 2 * usual(*given)):
        expected = layer(*GIVEN[:2])
        with pytest.warns(UserWarning, match="left 1"):
            assert_close(ours.convert(layer)(*GIVEN[:2]), expected)


@pytest.mark.parametrize(
    "name",
    [
        "_deform_conv",
        "_modulated_deform_conv",
        "_psroi_pool",
        "_dcnv3",
        "_dcnv4",
        "_attend_from_starts",
        "_attend_packed",
        "_attend",
        "_attend_to_planes",
        "_attend_to_levels",
        "_AttentionCore",
    ],
)
def test_what_the_pickles_of_converted_models_name_is_still_there(name):
    assert callable(pickle.loads(f"cnumbadcn.torch._originals\n{name}\n.".encode()))


def doubled(function, *given):
    return 2 * function(*given)


def by_accelerate(layer):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(layer, hook := hooks.ModelHook())
    hook.post_forward = lambda _, output: 2 * output


def by_closure(layer):
    usual = layer.forward
    layer.forward = functools.wraps(usual)(lambda *given: 2 * usual(*given))


def by_method(layer):
    layer.usual = layer.forward
    layer.forward = types.MethodType(lambda self, *given: 2 * self.usual(*given), layer)


HOOKS = {
    "accelerate": by_accelerate,
    "partial": lambda layer: setattr(layer, "forward", functools.partial(doubled, layer.forward)),
    "unbound": lambda layer: setattr(layer, "forward", functools.partial(doubled, type(layer).forward, layer)),
    "restored": lambda layer: setattr(layer, "forward", layer.forward),
    "default": lambda layer: setattr(layer, "forward", lambda *given, usual=layer.forward: 2 * usual(*given)),
    "closure": by_closure,
    "method": by_method,
}
LAYERS = {
    "torchvision's": (lambda: vision.DeformConv2d(2, 3, 1), ours.convert, GIVEN[:2]),
    "a subclass": (Subclass, ours.convert, GIVEN[:1]),
    "plain": (lambda: nn.Conv2d(2, 3, 3, padding=1), ours.make_deformable, GIVEN[:1]),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_hooked_layer_runs_our_kernel_and_the_hook(kind, hook):
    make, change, given = LAYERS[kind]
    HOOKS[hook](layer := make())
    expected = layer(*given)
    with warnings.catch_warnings(action="error"):
        layers = [change(layer)]
    layers.append(copy.deepcopy(layer))
    if hook in ("partial", "unbound", "restored"):
        layers.append(pickle.loads(pickle.dumps(layer)))
    for each in layers:
        assert our_calls(each, *given) == 1
        assert_close(each(*given), expected)


@pytest.mark.parametrize("wrap", [mock.Mock, lambda wraps: torch.compile(wraps, backend="eager")], ids=["mock", "jit"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_wrapper_that_keeps_the_old_code_is_told_of(kind, wrap, capsys):
    make, change, _ = LAYERS[kind]
    layer = make()
    layer.forward, before = wrap(wraps=layer.forward), type(layer)
    told = functools.partial(*(pytest.warns, UserWarning) if change is ours.convert else (pytest.raises, ValueError))
    with told(match="forward has been replaced"):
        change(layer)
    assert type(layer) is before and "converted" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [("activation", "relu"), ("_conv_forward", lambda input, *_: input), ("padding", (2, 2)), ("offsets", 0)],
)
def test_make_deformable_refuses_a_layer_whose_output_would_change(name, value):
    model = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular") for _ in range(2)))
    setattr(model[1], name, value)
    with pytest.raises(ValueError, match="layer '1' cannot keep its output"):
        ours.make_deformable(model)
    assert type(model[0]) is nn.Conv2d


def test_offloaded_layers_are_converted_but_not_made_deformable():
    offloaded = pytest.importorskip("accelerate").cpu_offload
    expected = (layer := vision.DeformConv2d(2, 3, 1))(*GIVEN[:2])
    assert our_calls(ours.convert(offloaded(layer, "cpu")), *GIVEN[:2]) == 1
    assert_close(layer(*GIVEN[:2]), expected)
    with pytest.raises(ValueError, match="offloaded"):
        ours.make_deformable(offloaded(nn.Conv2d(2, 3, 3), "cpu"))
