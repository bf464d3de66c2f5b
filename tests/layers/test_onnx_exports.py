"""What PyTorch's two exporters write gives, as a layer, what PyTorch gives in float64."""

import copy
import functools
import importlib.util
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image

import numbadcn as nd
from numbadcn import layers
from tests.cases import TOLERANCE, assert_close, channels_last, random_array
from tests.layers.graphs import CHOOSING, calls_of, run

pytest.importorskip("onnx")
torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
nn, F = torch.nn, torch.nn.functional

needs_dynamo = pytest.mark.skipif(not importlib.util.find_spec("onnxscript"), reason="needs onnxscript")
TRACED = pytest.param(False, id="traced", marks=pytest.mark.torchscript)
EXPORTERS = [TRACED, pytest.param(True, id="dynamo", marks=[needs_dynamo, pytest.mark.slow])]


class Lambda(nn.Module):
    """Calls a function on its input and then on its modules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, images):
        return self.function(images, *self.parts)


@torch.no_grad()
def seeded(make):
    torch.manual_seed(0)
    model = make().eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.weight.uniform_(0.5, 1.5), module.running_var.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.2), module.running_mean.normal_(0, 0.2)
    return model


def exported(model, shape, path, dynamo, open_axes=(), **options):
    options |= {"dynamo": dynamo, "verbose": False, "input_names": ["images"]}
    if open_axes and dynamo:
        options["dynamic_shapes"] = (dict.fromkeys(open_axes, torch.export.Dim.DYNAMIC),)
    elif open_axes:
        options["dynamic_axes"] = {"images": list(open_axes)}
    with warnings.catch_warnings(action="ignore"):
        model = nd.torch.convert(copy.deepcopy(model))  # torchvision's layer has no ONNX form
        torch.onnx.export(model, (torch.zeros(shape),), path, **{"opset_version": 20} | options)
    return path


def check(results, model, images, roundings=1):
    expected = copy.deepcopy(model).double()(torch.tensor(images.astype("f8")))
    assert isinstance(results, tuple) == isinstance(expected, tuple)
    for result, right in zip(*((x if isinstance(x, tuple) else (x,)) for x in (results, expected)), strict=True):
        assert result.dtype == images.dtype
        assert_close(result, right.detach().numpy(), roundings * TOLERANCE[images.dtype.name])


def deformed(images, predictor, layer):
    first, second, mask = predictor(images).chunk(3, dim=1)
    return layer(images, torch.cat((first, second), dim=1), mask.sigmoid())


def detect(images, stem, block, predictor, layer, norm, enlarge, root, heatmap, size):
    fine = stem(images)
    coarse = F.max_pool2d(fine, 2)
    coarse = norm(deformed((block(coarse) + coarse).relu(), predictor, layer)).relu()
    features = root(torch.cat((enlarge(coarse) + fine, fine), 1)).relu()
    return heatmap(features).sigmoid(), size(features)


def unit(channels, filters, **options):
    return nn.Sequential(nn.Conv2d(channels, filters, 3, padding=1, bias=False, **options), nn.BatchNorm2d(filters))


def detector():
    """Return a network with one of each of CenterNet's parts."""
    deformable = nn.Conv2d(8, 27, 3, padding=1), torchvision.ops.DeformConv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
    enlarge, heads = nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8, bias=False), (nn.Conv2d(8, n, 1) for n in (3, 2))
    return Lambda(detect, unit(3, 8, stride=2).append(nn.ReLU()), unit(8, 8), *deformable, enlarge, unit(16, 8), *heads)


@pytest.fixture(scope="module", params=[TRACED, pytest.param(True, id="dynamo", marks=needs_dynamo)])
def detector_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "detector.onnx"
    return exported(seeded(detector), (1, 3, 8, 12), path, request.param, output_names=["heatmap", "size"])


@pytest.mark.parametrize("runner", CHOOSING)
@pytest.mark.parametrize(("dtype", "batch", "last"), [("float32", 1, False), ("float16", 3, True)])
def test_a_detector_on_every_backend(detector_file, runner, dtype, batch, last):
    images = (channels_last if last else np.asarray)(random_array(batch, 3, 8, 12).astype(dtype))
    check(run(runner, layers.from_onnx(detector_file), images), seeded(detector), images)


def test_a_detector_agrees_with_onnxruntime(detector_file):
    session, images = pytest.importorskip("onnxruntime").InferenceSession(detector_file), random_array(1, 3, 8, 12)
    for pair in zip(layers.from_onnx(detector_file)(images), session.run(None, {"images": images}), strict=True):
        assert_close(*pair)


def test_a_detector_is_fused_into_its_convolutions_and_pool(detector_file):
    families = [call.problem.family for call in calls_of(layers.from_onnx(detector_file), (4, 3, 8, 12))]
    assert families == ["grid", "pool", "grid", "grid", "deform", "grid", "grid", "grid", "grid"]


def test_a_detector_is_a_layer_like_any_other(detector_file):
    model, images = layers.from_onnx(str(detector_file)), random_array(2, 3, 8, 12)
    assert repr(model) == "OnnxModel(images: (None, 3, 8, 12) -> heatmap, size)"
    assert model.output_shape((5, 3, 8, 12)) == ((5, 3, 4, 6), (5, 2, 4, 6))
    assert [each.shape for each in model(images[:0])] == [(0, 3, 4, 6), (0, 2, 4, 6)]
    outer = layers.Model(start := layers.Input(), model(start))
    for twin in (model, outer, pickle.loads(pickle.dumps(model))):
        check(twin(images), seeded(detector), images)
    with pytest.raises(ValueError, match=r"'images' has shape \(2, 3, 8, 8\); expected \(N, 3, 8, 12\)"):
        model(images[..., :8])


def test_a_detector_looks_where_it_does_in_pytorch(detector_file):
    model, images = layers.from_onnx(detector_file), random_array(2, 3, 8, 12)
    (ours,), (theirs,) = nd.viz.record(model, images), nd.viz.record(seeded(detector), torch.tensor(images))
    assert ours.name == theirs.name and ours.name in nd.viz.explore(model, images)._page
    assert_close(ours.offset, theirs.offset)
    assert_close(ours.mask, theirs.mask)


def test_loading_and_running_import_no_pytorch(detector_file):
    program = f"""
import sys, numpy, numbadcn
heatmap, _ = numbadcn.layers.from_onnx({str(detector_file)!r})(numpy.zeros((2, 3, 8, 12), "f4"))
print(heatmap.shape, {{"torch", "onnxruntime"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(2, 3, 4, 6) set()\n"


@pytest.mark.gpu
def test_a_detector_as_one_cuda_graph(detector_file):
    images = random_array(3, 3, 8, 12).astype("f2")
    graph = layers.from_onnx(detector_file).capture(torch.zeros(images.shape, dtype=torch.half, device="cuda"))
    check(tuple(each.cpu().numpy() for each in graph(torch.tensor(images).cuda())), seeded(detector), images)


def warp(images, flow, **options):
    """Warp as flow networks do, by a grid that is worked out from the image's shape."""
    height, width = images.shape[2:]
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    places = torch.stack((x, y), -1).to(images.dtype) + 4 * flow(images).permute(0, 2, 3, 1)
    grid = torch.stack((2 * places[..., 0] / (width - 1) - 1, 2 * places[..., 1] / (height - 1) - 1), -1)
    return F.grid_sample(images, grid, **options)


def warps(images, flow):
    modes, borders = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return tuple(
        warp(images, flow, mode=mode, padding_mode=border, align_corners=aligns)
        for mode in modes
        for border in borders
        for aligns in (False, True)
    )


def resizes(x):
    amounts = {"scale_factor": 2}, {"size": (7, 5)}, {"scale_factor": (0.5, 1.5)}
    smooth = [{"mode": mode, "align_corners": aligns} for mode in ("bilinear", "bicubic") for aligns in (False, True)]
    return tuple(F.interpolate(x, **amount, **mode) for amount in amounts for mode in ({"mode": "nearest"}, *smooth))


def shuffle(x):
    items, channels, height, width = x.shape
    return x.view(items, 2, channels // 2, height, width).transpose(1, 2).reshape(items, -1, height, width)


def each_of(*parts):
    return Lambda(lambda x, *own: tuple(part(x) for part in own), *parts)


# Each takes images of 8 channels.
NETWORKS = {
    "convolutions": lambda: each_of(
        nn.Conv2d(8, 6, (2, 3), (2, 1), (0, 2), (1, 2), groups=2),
        nn.Conv2d(8, 16, 3, padding="same", groups=8),
        nn.Conv2d(8, 4, 4, padding="same"),
        nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), nn.Conv2d(8, 4, 3, 2)),
        *(nn.Conv2d(8, 4, 3, padding=1, padding_mode=mode) for mode in ("reflect", "replicate", "circular")),
        nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.ReLU(), nn.BatchNorm2d(4)),
    ),
    "transposed": lambda: each_of(
        nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2),
        nn.Sequential(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.BatchNorm2d(4), nn.SiLU()),
        nn.Sequential(nn.ConvTranspose2d(8, 4, 1, 2), nn.BatchNorm2d(4), nn.Tanh()),
        nn.ConvTranspose2d(8, 4, 2, (1, 3), dilation=2),
    ),
    "deformable": lambda: each_of(
        Lambda(deformed, nn.Conv2d(8, 54, 3, 2, 1), torchvision.ops.DeformConv2d(8, 4, 3, 2, 1, groups=2)),
        Lambda(lambda x, a, b: b(x, a(x)), nn.Conv2d(8, 18, 1), torchvision.ops.DeformConv2d(8, 4, 3, 1, 2, 2)),
        nd.torch.DCN(8, 4, 3, padding=1),
    ),
    "activations": lambda: each_of(
        *(nn.ReLU6(), nn.LeakyReLU(0.1), nn.PReLU(8), nn.PReLU(), nn.ELU(0.5), nn.SELU(), nn.CELU(2), nn.GELU()),
        *(nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(), nn.Softplus()),
        *(nn.Softsign(), nn.Tanh(), nn.Sequential(nn.Dropout(), nn.Sigmoid())),
    ),
    "arithmetic": lambda: Lambda(
        lambda x: (
            (x - torch.tensor([0.5, 0.25] * 4).view(1, 8, 1, 1)) / torch.arange(1, 9).view(8, 1, 1),
            2 - x * x[:, :1] / x.shape[1],
            x.sigmoid().clamp(1e-4, 0.75).log() + x.abs().sqrt() - (-x).exp() + x**2,
            torch.maximum(x, x.flip(1)) + x.clamp(min=0.5),
            x * (F.max_pool2d(x, 3, 1, 1) == x).to(x.dtype),  # CenterNet's peaks
            torch.where(x > 0, x, 0.25 * x),
        )
    ),
    "pools": lambda: each_of(
        *(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True), nn.MaxPool2d(2, 1, dilation=2)),
        *(nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
        nn.AdaptiveAvgPool2d(1),
    ),
    "means": lambda: Lambda(
        lambda x: (x.mean((2, 3)), x.mean(1, keepdim=True), x.amax(1), x.sum(-2), x * x.mean((-1, -2), True).sigmoid())
    ),
    "moves": lambda: Lambda(
        lambda x: (
            torch.cat(x.split([3, 5], 1)[::-1], 1),
            torch.cat((x[..., ::2, ::2], x[..., 1::2, 1::2]), 1),  # YOLOv5's stem
            torch.cat((x.flatten(2), x[:, :, 1:].flatten(2)), 2).transpose(1, 2),
            torch.stack(x.chunk(2, 1), 2)[:, 1],
            shuffle(x),
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x, 2),
            F.pad(x, (1, -1, 0, 2), value=0.5),
            x.index_select(1, torch.tensor([2, 0, 5])),
            x[:, :1].expand(-1, 3, -1, -1),
            x.repeat(1, 2, 1, 1),
        )
    ),
    "resizes": lambda: Lambda(lambda x: (*resizes(x), x + F.interpolate(F.max_pool2d(x, 2), size=x.shape[2:]))),
    "warps": lambda: Lambda(warps, nn.Conv2d(8, 2, 3, padding=1)),
    "heads": lambda: each_of(
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.BatchNorm1d(5), nn.ReLU()),
        Lambda(lambda x, head: head(x.mean(3).amax(2).view(x.size(0), -1)), nn.Linear(8, 3, bias=False)),
        Lambda(lambda x, head: head(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x, nn.Linear(8, 8)),
    ),
    "signals and volumes": lambda: each_of(
        nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 4, 3, 2, 1), nn.MaxPool1d(2), nn.ConvTranspose1d(4, 2, 4, 2, 1)),
        nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv3d(2, 4, 3, padding=1), nn.ConvTranspose3d(4, 2, 2, 2)),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_file_of_one_image_takes_any_batch(tmp_path, name, dynamo):
    model = seeded(NETWORKS[name])
    ours = layers.from_onnx(exported(model, (1, 8, 6, 10), tmp_path / "model.onnx", dynamo))
    for images in (random_array(1, 8, 6, 10), channels_last(random_array(3, 8, 6, 10))):
        check(ours(images), model, images)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_file_of_open_sizes_takes_any_size(tmp_path, name, dynamo):
    model = seeded(NETWORKS[name])
    ours = layers.from_onnx(exported(model, (2, 8, 12, 16), tmp_path / "model.onnx", dynamo, (0, 2, 3)))
    for images in (random_array(1, 8, 6, 10), random_array(3, 8, 10, 8)):
        check(ours(images), model, images)


@pytest.mark.slow
@pytest.mark.torchscript
@pytest.mark.parametrize("name", NETWORKS)
def test_each_kind_of_node_emulated(tmp_path, name):
    model, images = seeded(NETWORKS[name]), random_array(2, 8, 4, 4)
    ours = layers.from_onnx(exported(model, (1, 8, 4, 4), tmp_path / "model.onnx", False))
    check(ours(images, backend="emulator"), model, images)


@pytest.mark.torchscript
@pytest.mark.parametrize("opset", [12, 13, 17])
@pytest.mark.parametrize("name", ["convolutions", "activations", "pools", "means", "moves", "resizes", "heads"])
def test_older_opsets(tmp_path, name, opset):
    model, images = seeded(NETWORKS[name]), random_array(3, 8, 6, 10)
    path = exported(model, (1, 8, 6, 10), tmp_path / "model.onnx", False, opset_version=opset)
    check(layers.from_onnx(path)(images), model, images)


@pytest.mark.torchscript
def test_a_file_in_half_precision(tmp_path):
    model, images = seeded(NETWORKS["transposed"]).half(), random_array(2, 8, 6, 10)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.tensor(images).half(),), path := tmp_path / "model.onnx", dynamo=False)
    for each in (images, images.astype("f2")):
        check(layers.from_onnx(path)(each), model, each)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5", "regnet_y_400mf", "squeezenet1_1"])
@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_torchvisions_classifiers(tmp_path, name, dynamo):
    model, images = seeded(functools.partial(torchvision.models.get_model, name)), random_array(2, 3, 64, 64)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 64, 64)], model)  # or the image would fade out on its way
    logits = layers.from_onnx(exported(model, (1, 3, 64, 64), tmp_path / "model.onnx", dynamo))(images)
    check(logits, model, images, roundings=3)  # PyTorch's own float32 is up to 1.1e-5 off
    assert np.linalg.norm(logits[0] - logits[1]) > 0.01 * np.linalg.norm(logits)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", pytest.param("resnet50.a1_in1k", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_trained_resnet_gives_timms_logits_for_a_photograph(tmp_path, name, dynamo):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = prepare(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))[None].numpy()
    ours = layers.from_onnx(exported(model, images.shape, tmp_path / "model.onnx", dynamo))
    check(logits := ours(images), model, images)
    check(ours(halves := images.astype("f2")), model, halves, roundings=2)
    assert logits.argmax() in (457, 652)  # a bow tie, or a military uniform
