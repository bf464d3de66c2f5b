"""Inception-v4 against timm, and the command that runs it."""

import functools

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image

import numbadcn as nd
from numbadcn import cli, models
from numbadcn.cli import classify
from numbadcn.viz import _photographs
from tests.cases import assert_close, random_array

PHOTO = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


@functools.cache
def timm_model():
    """With random weights and batch-norm statistics, and seven classes."""
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model("inception_v4", num_classes=7).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_normal_(tensor)
        elif tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(*(0.75, 1.25) if name.endswith(("weight", "var")) else (-0.1, 0.1))
    return model


def flat_weights():
    return {name: tensor.numpy().ravel() for name, tensor in timm_model().state_dict().items()}


def test_against_timm_from_shapeless_weights(torch):
    images, model = torch.randn(2, 3, 75, 111), models.InceptionV4(flat_weights())
    assert repr(model) == "InceptionV4(classes=7, count_include_pad=False, imagenet_input=False)"
    assert_close(model(images).numpy(), timm_model()(images).double().numpy())
    for ours, theirs in zip(model.features, timm_model().features, strict=True):
        result, images = ours(images), theirs(images)
        assert_close(result.numpy(), images.double().numpy())


def test_random_weights_are_a_state_dict_for_timm():
    shapes = {name: tuple(tensor.shape) for name, tensor in timm_model().state_dict().items() if tensor.ndim}
    weights = models.inception_v4_random_weights(classes=7)
    assert {name: array.shape for name, array in weights.items()} == shapes
    with pytest.raises(ValueError, match="expected at least 75 pixels a side"):
        models.InceptionV4(weights)(np.ones((1, 3, 299, 74)))


def test_as_tensorrtx_runs_it(torch, monkeypatch):
    for module in timm_model().modules():
        if isinstance(module, torch.nn.AvgPool2d):
            monkeypatch.setattr(module, "count_include_pad", True)
    images, mean, std = (
        torch.randn(1, 3, 80, 80),
        *torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None],
    )
    result = models.InceptionV4(timm_model().state_dict(), True, imagenet_input=True)(images)
    assert_close(result.numpy(), timm_model()((images * std + mean - 0.5) / 0.5).double().numpy())


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
def test_on_a_gpu_and_as_a_graph(torch, dtype, tolerance):
    """In float16, each of 149 layers rounds."""
    model, images = models.InceptionV4(flat_weights()), torch.randn(3, 3, 139, 107).to(getattr(torch, dtype))
    result = model(images.cuda())
    assert_close(result.cpu().numpy(), timm_model()(images.float()).double().numpy(), tolerance)
    assert torch.equal(model.capture(torch.zeros_like(images, device="cuda"))(images.cuda()), result)


def test_a_block_alone_and_its_wrong_weights(tmp_path):
    norm = {f"conv.bn.{name}": np.ones(96) for name in ("weight", "bias", "running_mean", "running_var")}
    weights, image = norm | {"conv.conv.weight": np.zeros((96, 64, 3, 3))}, random_array(1, 64, 3, 3)
    result = models.mixed_3a(weights)(image).ravel()
    assert_close(result, np.concatenate([image.max(axis=(0, 2, 3)), np.full(96, 1 - 1.001**-0.5)]))

    def load(change):
        nd.formats.write_wts(tmp_path / "net.wts", change)
        return models.mixed_3a(nd.formats.read_weights(tmp_path / "net.wts"))

    with pytest.raises(ValueError, match=r"net\.wts: entry 'conv\.conv\.weight' is missing"):
        load(norm)
    with pytest.raises(ValueError, match=r"net\.wts: entry 'conv\.bn\.bias' has shape \(95,\); expected \(96,\)"):
        load(weights | {"conv.bn.bias": np.ones(95)})
    with pytest.raises(ValueError, match=r"has shape \(64, 96, 3, 3\); expected \(96, 64, 3, 3\)"):
        models.mixed_3a(weights | {"conv.conv.weight": np.zeros((64, 96, 3, 3))})


def timms_input():
    data = pytest.importorskip("timm.data")
    transform = data.create_transform(**data.resolve_model_data_config(timm_model()))
    return transform(Image.open(PHOTO))[None]


@pytest.mark.large
def test_the_trained_network_sees_what_timm_sees():
    peer = pytest.importorskip("timm").create_model("inception_v4.tf_in1k", pretrained=True)
    image = timms_input()
    logits = models.InceptionV4(peer.state_dict())(image).numpy()
    assert logits.argmax() == 652  # a military uniform
    assert_close(logits, peer.eval().double()(image.double()).detach().numpy())


def test_a_photograph_is_prepared_as_timm_does():
    ours = classify.prepare(_photographs.read(None)[0])
    np.testing.assert_allclose(ours, timms_input(), atol=2.01 / 255)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2048, 3), (300, 7, 1)])
def test_any_picture_is_prepared(shape):
    np.testing.assert_array_equal(classify.prepare(np.ones(shape, "f4")), np.ones((1, 3, 299, 299), "f4"), strict=True)


def test_classify(tmp_path, capsys):
    np.savez(weights := tmp_path / "net.npz", **flat_weights())
    names = ["zéro", "one, the first", *"23456"]
    (labels := tmp_path / "labels.txt").write_text("\r\n".join(names) + "\r\n\r\n", "utf-8-sig")
    command = ["classify", PHOTO, "--weights", str(weights), "--backend", "cpu", "--labels", str(labels), "--top", "9"]
    assert cli.main(command) == 0
    order = timm_model()(timms_input())[0].argsort(descending=True).tolist()
    assert [line.split(maxsplit=3)[2:] for line in capsys.readouterr().out.splitlines()] == [
        [str(i), names[i]] for i in order
    ]

    labels.write_text("one\ntwo\n")
    assert cli.main(command) == 1
    assert "labels.txt has 2 labels; expected 7" in capsys.readouterr().err


def test_classify_names_a_wrong_file(tmp_path, capsys):
    (weights := tmp_path / "net.wts").write_text("0\n")
    assert cli.main(["classify", PHOTO, "--weights", str(weights)]) == 1
    assert capsys.readouterr().err == f"numbadcn: {weights}: entry 'features.0.conv.weight' is missing\n"
