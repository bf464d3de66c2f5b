"""`convert` on layers that are not torchvision's own, and checkpoints that come from elsewhere."""

import copy
import functools
import io
import pickle
import warnings

import pytest

torch = pytest.importorskip("torch")
torchvision, ours, nn = pytest.importorskip("torchvision"), pytest.importorskip("numbadcn.torch"), torch.nn

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torchvision.ops import deform_conv2d  # noqa: E402

from numbadcn import compat  # noqa: E402
from tests.torch.test_family import shaken  # noqa: E402

assert_close = torch.testing.assert_close
GIVEN = [
    torch.randn(shape, generator=torch.Generator().manual_seed(at))
    for at, shape in enumerate([(1, 2, 3, 4), (1, 2, 3, 4), (3, 2, 1, 1), (1, 1, 3, 4)])
]
MODULATED = """
import torch

class ModulatedDeformConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, offset, mask, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        raise NotImplementedError

modulated_deform_conv = ModulatedDeformConvFunction.apply
"""
SCALE = 2


def our_calls(function, *given):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append(operator.namespace == "numbadcn")
            return operator(*args, **kwargs or {})

    with Recorder():
        function(*given)
    return sum(calls)


def helper(*given):
    return [SCALE * deform_conv2d(*given) for _ in range(1)].pop()


def decorated(method):
    return functools.wraps(method)(lambda *given: method(*given))


class Subclass(torchvision.ops.DeformConv2d):
    def __init__(self):
        super().__init__(2, 3, 1)

    def forward(self, input):
        return SCALE * super().forward(input, input.sin())


class ByAttribute(Subclass):
    def forward(self, input):
        return SCALE * torchvision.ops.deform_conv2d(input, input, self.weight) + super().forward(input)


class ByHelper(Subclass):
    @decorated
    def forward(self, input):
        return helper(input, input, self.weight)


class Stored(Subclass):
    def __init__(self):
        super().__init__()
        self.function = deform_conv2d

    def forward(self, input):
        return SCALE * self.function(input, input, self.weight)


@pytest.mark.parametrize(("kind", "calls"), [(Subclass, 1), (ByAttribute, 2), (ByHelper, 1), (Stored, 1)])
def test_any_way_to_call_torchvision_is_converted_in_that_model_alone(kind, calls, monkeypatch, capsys):
    monkeypatch.delenv("NUMBADCN_QUIET", raising=False)
    theirs = nn.Sequential(kind())
    with warnings.catch_warnings(action="error"):
        model = pickle.loads(pickle.dumps(ours.convert(ours.convert(copy.deepcopy(theirs)))))
    assert capsys.readouterr().err.count(f"converted 1 {kind.__name__} (0)") == 1
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert (our_calls(model, GIVEN[0]), our_calls(theirs, GIVEN[0])) == (calls, 0)
    assert_close([model(GIVEN[0]), model.state_dict()], [theirs(GIVEN[0]), theirs.state_dict()])
    assert isinstance(model[0], kind)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_converted_layer_of_torchvisions_scripts():
    torch.jit.save(torch.jit.script(layer := ours.convert(torchvision.ops.DeformConv2d(2, 3, 1))), file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*GIVEN[:2]), layer(*GIVEN[:2]))


@pytest.mark.parametrize("fork", [False, True])
def test_an_extensions_function_is_replaced_unless_its_arguments_differ(fork):
    exec(MODULATED.replace("mask, weight", "weight, mask") if fork else MODULATED, scope := {})
    function = scope["modulated_deform_conv"]

    class ModulatedDeformConv(nn.Module):
        def forward(self, input, offset, weight, mask):
            return function(input, offset, mask, weight)

    if fork:
        with pytest.warns(UserWarning, match=r"left 1 ModulatedDeformConv \(0\) unchanged"):
            ours.convert(nn.Sequential(ModulatedDeformConv(), ours.DCN(1, 1, 1)))
    else:
        assert_close(ours.convert(ModulatedDeformConv())(*GIVEN), deform_conv2d(*GIVEN[:3], mask=GIVEN[3]))


def test_changing_nothing_is_warned_of():
    with pytest.warns(UserWarning, match=r"changed nothing.*compat\.install"):
        ours.convert(nn.Linear(1, 1))
    with pytest.warns(UserWarning, match=r"dims=\(3,\) would take"):
        ours.make_deformable(nn.Conv3d(1, 1, 3))


def made(**options):
    return ours.make_deformable(nn.ModuleDict({"conv": nn.Conv2d(2, 3, 3, padding=1)}), modulated=True, **options)


@pytest.mark.parametrize("predictor", ["conv.conv_offset", "conv_offset", "conv.conv_offset_mask"])
def test_a_made_layer_loads_every_form_that_a_built_one_does(predictor):
    built = shaken(nn.ModuleDict({"conv": ours.DCN(2, 3, 3, padding=1)}))
    state = {key.replace("conv.conv_offset_mask", predictor): each for key, each in built.state_dict().items()}
    for model in (made(mask_scale=1), copy.deepcopy(made(mask_scale=1))):
        model.load_state_dict(state)
        assert_close(model["conv"](GIVEN[0]), built["conv"](GIVEN[0]))
    with pytest.raises(RuntimeError, match="mask_scale=1"):
        made().load_state_dict(built.state_dict() if "mask" in predictor else state)
    with pytest.raises(RuntimeError, match="mask_scale=2"):
        built.load_state_dict(made().state_dict())


def test_dcnv4_takes_tokens_and_a_checkpoint_with_no_last_bias():
    theirs, layer, tokens = (
        shaken(compat.DCNv4(32, group=2, output_bias=False)),
        shaken(ours.DCNv4(32, groups=2)),
        torch.randn(1, 16, 32),
    )
    layer.load_state_dict(theirs.state_dict())
    assert_close(layer(tokens[:, :12], (3, 4)), theirs(tokens[:, :12], (3, 4)))
    assert_close(layer(tokens.view(1, 4, 4, 32)).view(1, 16, 32), theirs(tokens))
    assert list(compat.DCNv4(without_pointwise=True).state_dict()) == ["offset_mask.weight", "offset_mask.bias"]


@pytest.mark.parametrize(("norm", "key"), [("LN", "dw_conv.1.1.weight"), ("BN", "dw_conv.1.0.running_mean")])
def test_dcnv3_with_internimages_signature_and_a_share_of_the_centre(norm, key):
    layer, image = (
        shaken(compat.DCNv3(8, 3, 5, group=2, norm_layer=norm, center_feature_scale=True)),
        torch.randn(2, 4, 5, 8),
    )
    assert {key, "center_feature_scale_proj_weight"} < layer.state_dict().keys()
    assert layer.dw_conv[0].kernel_size == (5, 5)
    nn.init.constant_(layer.center_feature_scale_proj_bias, 50)
    assert_close(layer(image), layer.output_proj(layer.input_proj(image)))
