"""`convert` and `make_deformable` keep a layer's output or leave the layer alone, and say truly which they did."""

import copy
import functools
import pickle
import random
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
    "channels before pixels": {"change": "value = value.permute(0, 3, 1, 2)", "value": "value.permute(0, 2, 3, 1)"},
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


@pytest.mark.parametrize("parts", [{}, MERGED], ids=["the original", "one axis of points"])
def test_a_copy_that_computes_the_same_is_converted(parts):
    layer, given = attention(**parts)
    expected = layer(*given)
    with warnings.catch_warnings(action="error"):
        assert our_calls(ours.convert(layer), *given) == 1
    assert_close(layer(*given), expected)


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
