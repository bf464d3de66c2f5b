"""Models from PyPI take a training step unedited, and agree with torchvision. Each has its own process."""

import copy
import importlib.util
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
vision, compat = pytest.importorskip("torchvision.ops"), pytest.importorskip("numbadcn.compat")

import numbadcn as nd  # noqa: E402
import numbadcn.torch as ours  # noqa: E402
from tests.torch.test_convert import our_calls  # noqa: E402
from tests.torch.test_predicted import is_joined  # noqa: E402


def stirred(model):
    torch.manual_seed(0)
    for name, parameter in model.double().named_parameters():
        if "offset" in name or not parameter.any():
            torch.nn.init.normal_(parameter, std=0.03)
    model.eval()
    return model


def trained(model, input):
    model.zero_grad()
    result = model(input)
    (result := result[-1] if isinstance(result, tuple) else result).square().sum().backward()
    return {"result": result.detach()} | {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }


def by_torchvision(input, offset, mask, weight, bias, stride, padding, dilation, *_):
    return vision.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def check_is_one_call(layer):
    image = torch.randn(1, 2, 3, 3).double()
    with nd.use_backend("emulator"):  # which takes the way that a GPU does
        result = stirred(layer)(image)
    assert is_joined(result)
    torch.testing.assert_close(result, layer(image))


def mmdet():
    compat.install(torchvision=False)
    from mmcv import ops
    from mmcv.utils import collect_env
    from mmdet.models.backbones import ResNet
    from mmengine.registry import MODELS

    assert "numbadcn" in collect_env()["MMCV Compiler"]
    check_is_one_call(ops.ModulatedDeformConv2dPack(2, 2, 3, padding=1))
    check_is_one_call(ops.DeformConv2dPack(2, 2, 3, stride=2, deform_groups=2))

    def resnet(kind):
        model = ResNet(
            50, base_channels=4, dcn={"type": kind, "deform_groups": 2}, stage_with_dcn=(False, True, True, True)
        )
        model.init_weights()
        assert not any(each.any() for name, each in model.named_parameters() if "conv_offset" in name)
        return stirred(model)

    image, model = torch.randn(2, 3, 64, 96).double(), resnet("DCNv2")
    assert our_calls(model, image) == 13
    with mock.patch.object(sys.modules["mmcv.ops.modulated_deform_conv"], "modulated_deform_conv2d", by_torchvision):
        expected = trained(model, image)
    torch.testing.assert_close(trained(model, image), expected)

    MODELS.register_module("plain", module=ours.DCN)
    MODELS.register_module("ours", module=compat.ModulatedDeformConv2dPack)
    resnet("plain")
    (other := resnet("ours")).load_state_dict(model.state_dict())
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(trained(other, image), expected)

    layer, pool = stirred(ops.DeformConv2dPack(3, 2, (3, 2), (2, 1), 1)), stirred(ops.DeformRoIPoolPack(2, 3, 4))
    rois, expected = torch.tensor([[1, 2, 3, 40, 30]]).double(), trained(layer, image)
    pooled = pool(image, rois)
    converted = copy.deepcopy(layer)
    compat.uninstall()  # mmcv's own autograd code now calls the stand-in that it holds
    torch.testing.assert_close([trained(layer, image), pool(image, rois)], [expected, pooled])
    torch.testing.assert_close(trained(ours.convert(converted), image), expected)
    assert type(converted) is not type(layer)


def basicsr():
    compat.install()
    from basicsr.archs.basicvsrpp_arch import BasicVSRPlusPlus
    from basicsr.archs.edvr_arch import EDVR
    from basicsr.ops.dcn import ModulatedDeformConvPack

    assert our_calls(ModulatedDeformConvPack(2, 2, 3), torch.randn(1, 2, 5, 5)) == 1
    check_is_one_call(ModulatedDeformConvPack(2, 2, 3))
    vsr = BasicVSRPlusPlus(mid_channels=16, num_blocks=1)
    assert len(vsr.deform_align) == 4  # which it would leave out without a GPU
    models, video = (
        [stirred(each) for each in (EDVR(num_feat=8, num_frame=3, num_extract_block=1, num_reconstruct_block=1), vsr)],
        torch.rand(1, 3, 3, 64, 64).double(),
    )
    found = [trained(each, video) for each in models]
    assert all(our_calls(each, video) for each in models)
    compat.uninstall()
    assert not any(our_calls(each, video) for each in models)
    torch.testing.assert_close(found, [trained(each, video) for each in models])
    assert all(our_calls(ours.convert(each), video) for each in models)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["mmdet", "basicsr"])
def test_it_trains_unedited(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    command = [sys.executable, "-c", f"from tests.compat.test_codebases import {package}; {package}()"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert not done.returncode, done.stderr[-3000:]
