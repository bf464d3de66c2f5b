"""numbadcn.torch's modules: drop-ins, checkpoints, changing a model, ONNX and several processes."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import layers, viz
from numbadcn.viz import _photographs

torch = pytest.importorskip("torch")
ours = pytest.importorskip("numbadcn.torch")
vision = pytest.importorskip("torchvision.ops")
nn = torch.nn


def seeded(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs)


def stirred(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 8
    return model


@pytest.mark.parametrize("arguments", [(4, 6, 3), (4, 6, (1, 3), 2, (0, 1), (1, 2), 2, False)], ids=str)
def test_deform_conv2d_is_torchvisions(arguments):
    mine, theirs = (seeded(kind, *arguments) for kind in (ours.DeformConv2d, vision.DeformConv2d))
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(mine) == repr(theirs)
    assert all(getattr(mine, name) == value for name, value in vars(theirs).items() if not name.startswith("_"))
    image, (_, _, *size) = torch.randn(2, 4, 7, 9), nn.Conv2d(*arguments)(torch.zeros(2, 4, 7, 9)).shape
    offset, mask = torch.randn(2, 3 * mine.weight[0, 0].numel(), *size).tensor_split([2 * mine.weight[0, 0].numel()], 1)
    torch.testing.assert_close(mine(image, offset, mask), theirs(image, offset, mask))


def test_3d_modules_are_pytorchs():
    volume = torch.randn(2, 4, 3, 4, 5)
    for name, options, call in (
        ("Conv3d", {"padding": "same"}, {}),
        ("ConvTranspose3d", {"stride": 2}, {"output_size": (8, 9, 12)}),
    ):
        mine, theirs = (
            seeded(getattr(ours, name), 4, 6, 3, groups=2, activation="relu", **options),
            seeded(getattr(nn, name), 4, 6, 3, groups=2, **options),
        )
        torch.testing.assert_close(mine(volume, **call), theirs(volume, **call).relu())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ours.DeformConv2d(3, 4, 3, groups=2), "in_channels must be divisible by groups"),
        (lambda: ours.ConvTranspose3d(3, 4, 3, padding="same"), "padding is 'same'; expected numbers"),
        (lambda: ours.DeformConv2d(2, 4, 3, padding="full"), "padding has 'full'"),
        (lambda: ours.DCN(4, 4, 3, deformable_groups=3), "deformable_groups is 3"),
        (lambda: ours.DCN(4, 4, 3, 2, "same"), "padding is 'same'"),
        (lambda: ours.VarConv2d(4, 4, 0), "kernel_size has 0"),
        (lambda: ours.Conv3d(4, 4, 3, padding_mode="reflect"), "padding_mode is 'reflect'"),
    ],
)
def test_bad_modules_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_dcn_starts_as_half_a_plain_convolution_and_its_offsets_learn():
    dcn, image = ours.DCN(4, 6, (3, 3), 1, 1, 1, 2), torch.randn(2, 4, 6, 7)
    assert list(dcn.state_dict()) == ["weight", "bias", "conv_offset_mask.weight", "conv_offset_mask.bias"]
    torch.testing.assert_close(dcn(image), torch.conv2d(image, dcn.weight, padding=1) / 2)
    dcn(image).square().sum().backward()
    assert dcn.conv_offset_mask.weight.grad.flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("predictor", "each", "biased"),
    [
        ("conv.conv_offset_mask", 3, True),
        ("conv.conv_offset", 3, False),
        ("conv.conv_offset", 2, False),
        ("conv_offset", 3, True),
        ("conv_offset", 2, False),
    ],
)
def test_checkpoints_of_centernet_and_mmcv_load(predictor, each, biased):
    shapes = {
        "conv.weight": (6, 4, 3, 3),
        f"{predictor}.weight": (each * 18, 4, 3, 3),
        f"{predictor}.bias": (each * 18,),
    }
    state = {
        f"0.{key}": torch.randn(shape) / 4 for key, shape in (shapes | ({"conv.bias": (6,)} if biased else {})).items()
    }
    model = nn.Sequential(nn.ModuleDict({"conv": ours.DCN(4, 6, 3, 1, 1, deformable_groups=2, modulated=each == 3)}))
    model, keys = pickle.loads(pickle.dumps(model)), list(state)
    model.load_state_dict(state)
    assert list(state) == keys

    image = torch.randn(2, 4, 6, 7)
    moves = torch.conv2d(image, state[f"0.{predictor}.weight"], state[f"0.{predictor}.bias"], padding=1)
    mask = moves[:, 36:].sigmoid() if each == 3 else None
    expected = vision.deform_conv2d(
        image, moves[:, :36], state["0.conv.weight"], state.get("0.conv.bias"), padding=1, mask=mask
    )
    torch.testing.assert_close(model[0]["conv"](image), expected)
    torch.testing.assert_close(
        layers.DCN.from_state_dict(model.state_dict(), "0.conv", offset_groups=2)(image), expected
    )


def test_a_checkpoint_of_another_kind_says_how_to_load_it():
    with pytest.raises(RuntimeError, match="expected the DCN to be made with modulated=False, deformable_groups=1"):
        ours.DCN(4, 6, 3).load_state_dict(ours.DCN(4, 6, 3, modulated=False).state_dict())


def test_copies_and_pickles_are_whole_and_name_no_private_module():
    model = stirred(nn.Sequential(ours.DCN(4, 6, 3, padding=1, activation="relu"), ours.DCN(6, 2, 1, modulated=False)))
    image, stored = torch.randn(1, 4, 5, 5), pickle.dumps([model, ours.VarConv2d(1, 1, 1), ours.Conv3d(1, 1, 1)])
    assert b"numbadcn.torch._" not in stored
    for other in (copy.deepcopy(model), pickle.loads(stored)[0]):
        assert torch.equal(other(image), model(image))
        assert other[0].weight is not model[0].weight


def test_convert_keeps_parameters_hooks_and_sharing():
    class Special(vision.DeformConv2d):
        pass

    shared, seen = vision.DeformConv2d(4, 4, 3, padding=1), []
    model, given = (
        nn.ModuleList([shared, nn.ModuleList([shared]), Special(1, 1, 1)]),
        (torch.randn(1, 4, 5, 5), torch.randn(1, 18, 5, 5)),
    )
    parameters, expected = list(model.parameters()), shared(*given)
    shared.register_forward_hook(lambda *call: seen.append(call[2]))
    assert ours.convert(model) is model
    assert [type(each) for each in (model[0], model[1][0])] == [ours.DeformConv2d, ours.DeformConv2d]
    assert isinstance(model[2], Special)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(model[0](*given), expected)
    assert len(seen) == 1
    assert type(ours.convert(vision.DeformConv2d(1, 1, 1))) is ours.DeformConv2d


def plain_model():
    return nn.Sequential(
        nn.Conv2d(2, 4, (2, 3), padding="same"),
        nn.Conv2d(4, 4, 1),
        nn.Sequential(nn.Conv2d(4, 6, 3, 2, 2, 2, 2, False)),
    ).double()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize(
    ("chosen", "names"),
    [(None, ["0", "2.0"]), ("2.*", ["2.0"]), (["1", "0"], ["0", "1"]), (lambda name, layer: layer.groups > 1, ["2.0"])],
)
def test_making_layers_deformable_keeps_the_output(chosen, names, modulated):
    model, image = plain_model(), torch.randn(2, 2, 7, 8).double()
    expected, weight = model(image), model[2][0].weight
    for _ in range(1 + (chosen is None)):
        ours.make_deformable(model, chosen, deformable_groups=2, modulated=modulated)
    torch.testing.assert_close(model(image), expected)
    assert [each.name for each in viz.record(model, image)] == names
    assert model[2][0].weight is weight


@pytest.mark.parametrize(
    ("options", "message"), [({"layers": ["0", "3"]}, "layers has '3'"), ({"deformable_groups": 4}, "for layer '0'")]
)
def test_a_refused_change_leaves_the_model_alone(options, message):
    model = plain_model()
    with pytest.raises(ValueError, match=message):
        ours.make_deformable(model, **options)
    assert repr(model) == repr(plain_model())


def test_a_pretrained_resnet_sees_the_same_photograph_when_deformable():
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    picture = torch.from_numpy(_photographs.read(None)[0]).permute(2, 0, 1)[None]
    mean, sigma = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    image = (nn.functional.interpolate(picture, (262, 224), mode="bilinear", antialias=True) - mean) / sigma
    expected = model(image)
    assert expected.argmax() == 652  # a military uniform
    ours.make_deformable(model, modulated=True)
    assert sum(isinstance(module, ours.DCN) for module in model.modules()) == 17
    torch.testing.assert_close(model(image), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": (1, 2), "dilation": (1, 2), "groups": 2, "bias": False, "activation": "relu6"},
        {"modulated": False},
        {"modulated": False, "bias": False},
        {"mask_scale": 2, "bias": False},
    ],
    ids=["v2", "v1", "v1 with no bias", "a scaled mask"],
)
def test_export_to_onnx_at_one_batch_runs_at_another(dynamo, options):
    onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
    model, file = stirred(ours.DCN(4, 6, 3, deformable_groups=2, **options)).eval(), io.BytesIO()
    example, images = (torch.randn(1, 4, 8, 9),), torch.randn(3, 4, 8, 9)
    if dynamo:
        exported = torch.onnx.export(model, example, dynamic_shapes=[{0: "batch"}], verbose=False).model_proto
    else:
        torch.onnx.export(
            model, example, file, dynamo=False, opset_version=19, input_names=["input"], dynamic_axes={"input": [0]}
        )
        exported = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(exported, full_check=True)
    assert [node.op_type for node in exported.graph.node].count("DeformConv") == 1
    assert all(all(node.input) for node in exported.graph.node)  # TensorRT rejects an empty name
    (found,) = runtime.InferenceSession(exported.SerializeToString()).run(None, {"input": images.numpy()})
    np.testing.assert_allclose(found, model(images).detach(), atol=1e-5)


class Moved(nn.Module):
    """A deformable layer, with offsets from a plain one of the same geometry."""

    def __init__(self, layer, offsets):
        super().__init__()
        self.layer, self.predictor = layer, nn.Parameter(torch.empty(offsets, *layer.weight.shape[1:]))

    def forward(self, input):
        plain = ours.conv2d if input.dim() == 4 else ours.conv3d
        return self.layer(input, plain(input, self.predictor, None, self.layer.stride, self.layer.padding))


class Doubled(nn.ConvTranspose3d):
    def forward(self, input):
        return ours.conv_transpose3d(input, self.weight, self.bias, 2, "same")


EXPORTED = {
    "plain volumes": lambda: (
        nn.Sequential(
            ours.Conv3d(2, 4, 3, 1, 1, activation="relu"),
            ours.ConvTranspose3d(4, 2, 3, 2, 1, 1),
            Doubled(2, 2, (3, 1, 2)),
        ),
        (2, 3, 4, 5),
    ),
    "same at a stride": lambda: (Moved(ours.DeformConv2d(2, 3, (3, 2), (2, 3), "same"), 12), (2, 6, 7)),
    "deformed volumes": lambda: (Moved(ours.DeformConv3d(2, 3, (2, 1, 2), axes="x"), 4), (2, 3, 4, 5)),
    "dcnv4": lambda: (ours.DCNv4(4, groups=2), (5, 6, 4)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_to_onnx_runs_at_other_sizes(name, dynamo):
    runtime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    (model, shape), file = EXPORTED[name](), io.BytesIO()
    for parameter in model.eval().parameters():
        nn.init.normal_(parameter, std=0.3, generator=torch.Generator().manual_seed(0))
    example, axes = torch.randn(2, *shape), (0, 1, 2) if name == "dcnv4" else (0, 2, 3)
    if dynamo:
        dynamic = [{axis: f"axis{axis}" for axis in axes}]
        options = {"input_names": ["input"], "dynamic_shapes": dynamic, "verbose": False}
        torch.onnx.export(model, (example,), **options).save(file)
    else:
        options = {"opset_version": 19, "input_names": ["input"], "dynamic_axes": {"input": list(axes)}}
        torch.onnx.export(model, (example,), file, dynamo=False, **options)
    session = runtime.InferenceSession(file.getvalue())
    for more in (0, 1, 2):
        input = torch.randn([side + more * (axis in axes) for axis, side in enumerate(example.shape)])
        np.testing.assert_allclose(session.run(None, {"input": input.numpy()})[0], model(input).detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("padding", [0, 1])
def test_an_export_of_a_transposed_layer_to_onnx_puts_no_bound_on_a_side(padding):
    runtime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    model, free = ours.ConvTranspose3d(2, 3, 3, 2, padding).eval(), {3: torch.export.Dim("height")}
    exported = torch.onnx.export(model, (torch.randn(2, 2, 3, 4, 5),), dynamic_shapes=[free], verbose=False)
    session, volume = runtime.InferenceSession(exported.model_proto.SerializeToString()), torch.randn(2, 2, 3, 7, 5)
    np.testing.assert_allclose(session.run(None, {"input": volume.numpy()})[0], model(volume).detach(), atol=1e-5)


def test_an_exported_program_is_saved_loaded_and_trained():
    model, image, file = stirred(ours.DCN(4, 6, 3, padding=1)), torch.randn(2, 4, 5, 5), io.BytesIO()
    torch.export.save(torch.export.export(model, (image,)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for each in (loaded, model):
        each(image).sum().backward()
    torch.testing.assert_close(loaded.weight.grad, model.weight.grad)


class Attending(ours.MSDeformAttn):
    def forward(self, images):
        tokens = images.flatten(2).transpose(1, 2)
        return super().forward(tokens, tokens.sigmoid()[:, :, None], tokens, [images.shape[2:]])


def train(device, rank=0, ranks=1):
    """Three steps on this rank's share of four images."""
    torch.manual_seed(0)
    second = ours.DCN(8, 2, 3, 2, interpolation=nd.interpolation(lambda t: 1 - t * t), border="reflect")
    model = stirred(nn.Sequential(ours.DCN(4, 8, 3, padding=1, activation="relu"), second, Attending(2, 1, 2, 2))).to(
        device
    )
    images, optimiser = torch.randn(4, 4, 9, 9).to(device)[rank::ranks], torch.optim.SGD(model.parameters(), 0.1)
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    for _ in range(3):
        optimiser.zero_grad()
        wrapped(images).square().mean().backward()
        optimiser.step()
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_processes_on_a_cold_cache_train_as_one(tmp_path, device):
    script = """
import sys, torch
from tests.torch import test_modules
device, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
torch.save(test_modules.train(device, rank, 2), f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""
    cache, root = tmp_path / "cache", Path(__file__).parents[2]
    settings = {"NUMBA_CACHE_DIR": str(cache), "NUMBADCN_CACHE_DIR": str(cache), "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}
    ranks = [subprocess.Popen([sys.executable, "-c", script, device, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [process.wait(600) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    assert any(cache.iterdir())
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), train(device))
