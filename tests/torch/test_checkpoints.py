"""A stored model computes the same when it is loaded, or the load is refused with the cause and the remedy."""

import collections
import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import layers
from tests.sampling.examples import lanczos

torch = pytest.importorskip("torch")
ours, compat = pytest.importorskip("numbadcn.torch"), pytest.importorskip("numbadcn.compat")
nn, assert_close = torch.nn, torch.testing.assert_close

import safetensors.torch  # noqa: E402

IMAGE = torch.randn(2, 6, 7, 8, generator=torch.Generator().manual_seed(0))
CENTERNETS_KEYS = ["weight", "bias", "conv_offset_mask.weight", "conv_offset_mask.bias"]
RELEASES = Path(__file__).parents[1] / "releases"


def trained(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.1, generator=generator)
    return module


def dcn(**options):
    return ours.DCN(6, 4, 3, **{"padding": 1} | options)


def made(padding_mode="zeros", **options):
    return ours.make_deformable(nn.Conv2d(6, 4, 3, padding=1, padding_mode=padding_mode), **options)


# An unusual layer, one whose weights have the same shapes, and the argument that tells them apart.
DCNS = {
    "mask scale": (lambda: made(modulated=True), dcn, "mask_scale"),
    "padding mode": (lambda: made("reflect"), made, "border"),
    "cubic": (lambda: dcn(interpolation="cubic"), dcn, "interpolation"),
    "one axis": (lambda: dcn(border=("zeros", "circular")), dcn, "border"),
    "a user's rule": (lambda: dcn(interpolation=lanczos), lambda: dcn(interpolation="cubic"), "interpolation"),
    "DCNv1": (lambda: dcn(modulated=False, deformable_groups=3), lambda: dcn(deformable_groups=2), "modulated"),
    "dilation": (lambda: dcn(dilation=2, padding=2), dcn, "dilation"),
    "strided": (lambda: dcn(stride=2, padding=0, mask_scale=0.7), dcn, "mask_scale"),
    "activation": (lambda: dcn(activation="relu"), lambda: dcn(activation="relu6"), "activation"),
    "mmcv's class": (lambda: compat.ModulatedDeformConv2dPack(6, 4, 3, 1, 1, mask_scale=2), dcn, "mask_scale"),
}
WITH_RULES = {
    "DeformConv1d": (2, 2, 3),
    "DeformConv2d": (2, 2, 3),
    "DeformConv3d": (2, 2, 3),
    "DCN1d": (2, 2, 3),
    "DCN3d": (2, 2, 3),
    "VarConv2d": (2, 2, 3),
    "DeformConvTranspose1d": (2, 2, 3),
    "DeformConvTranspose2d": (2, 2, 3),
    "DeformConvTranspose3d": (2, 2, 3),
    "DCNv3": (4,),
    "DCNv4": (4,),
    "MSDeformAttn": (4, 1, 2, 1),
}


def averaged(state):
    """A moving average in bfloat16, in place, and then the mean of three."""
    mean = {key: each.bfloat16() for key, each in state.items()}
    for _ in range(50):
        for key, each in mean.items():
            each.mul_(0.9).add_(state[key].bfloat16(), alpha=0.1)
    return {key: sum([each.float() / 3] * 3) for key, each in mean.items()}


def pickled(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


CONTAINERS = {
    "pickle": pickled,
    "dict": dict,
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    "half": lambda state: {key: each.half().float() for key, each in state.items()},
    "average": averaged,
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", DCNS)
def test_a_dcns_settings_survive(name, container):
    make, make_other, argument = DCNS[name]
    layer, fresh = trained(make()), make()
    state = CONTAINERS[container](nn.ModuleDict({"module": layer}).state_dict())
    with torch.no_grad():
        for key, parameter in layer.named_parameters():  # as the container has rounded them
            parameter.copy_(state[f"module.{key}"])
    assert_close(layers.DCN.from_state_dict(state, "module")(IMAGE), layer(IMAGE))
    state = {key.removeprefix("module."): each for key, each in state.items()}
    fresh.load_state_dict(state)
    assert_close(fresh(IMAGE), layer(IMAGE))
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=f"to be made with .*{argument}=.*with_settings_of"):
            make_other().load_state_dict(state, strict=strict)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".wts"])
def test_settings_survive_our_weight_files(suffix, tmp_path):
    layer, path = trained(dcn(interpolation=lanczos, mask_scale=2, dilation=2)), tmp_path / f"weights{suffix}"
    state = layer.state_dict()
    writers = {
        ".safetensors": lambda: safetensors.torch.save_file(state, path),
        ".npz": lambda: np.savez(path, **{key: each.numpy() for key, each in state.items()}),
        ".wts": lambda: nd.formats.write_wts(path, state),
    }
    writers[suffix]()
    weights = {key: each.reshape(state[key].shape) for key, each in nd.formats.read_weights(path).items()}
    assert_close(layers.DCN.from_state_dict(weights)(IMAGE), layer(IMAGE))


def test_a_scaled_mask_is_torchvisions_and_goes_into_tkdnns_files(tmp_path):
    vision = pytest.importorskip("torchvision.ops")
    layer, norm = trained(made(modulated=True)), trained(nn.BatchNorm2d(4)).eval()
    offset, logits = layer.predictor(IMAGE).split([18, 9], 1)
    mask = 2 * logits.sigmoid()
    expected = norm(vision.deform_conv2d(IMAGE, offset, layer.weight, layer.bias, padding=1, mask=mask))
    loaded = layers.DCN.from_state_dict(dict(nn.Sequential(layer, norm).state_dict()), "0", batch_norm="1")
    assert_close([loaded(IMAGE), loaded.offsets(IMAGE)], [expected, (offset, mask)])
    loaded.to_tkdnn(*(paths := (tmp_path / "a", tmp_path / "b")))
    assert_close(layers.DCN.from_tkdnn(*paths, in_channels=6, out_channels=4, batch_norm=True)(IMAGE), expected)


@pytest.mark.parametrize("kind", WITH_RULES)
def test_every_module_with_a_rule_stores_it(kind):
    def make(**rule):
        return getattr(ours, kind)(*WITH_RULES[kind], **rule)

    usual, unusual = make(), make(border="reflect")
    assert list(usual.state_dict()) == list(dict(usual.named_parameters()))
    make(border="reflect").load_state_dict(dict(unusual.state_dict()))
    make(interpolation="bilinear", border=nd.border("zeros")).load_state_dict(dict(usual.state_dict()))
    for source, target in ((usual, unusual), (unusual, usual)):
        for state in (source.state_dict(), dict(source.state_dict())):
            with pytest.raises(RuntimeError, match=r"border='reflect'.*with_settings_of"):
                target.load_state_dict(state, strict=False)
            trained(target).load_state_dict(ours.with_settings_of(target, state))
            assert_close(list(target.parameters()), list(source.parameters()))
    assert (usual.border, unusual.border) == ("zeros", "reflect")


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [
        (lambda **options: ours.DCNv4(4, **options), "offset_scale", (2.0, 1.0)),
        (lambda **options: ours.DCNv3(4, **options), "act_layer", ("ReLU", "GELU")),
        (lambda **options: ours.DeformConv3d(2, 2, 1, **options), "axes", ("zy", "yx")),
    ],
)
def test_other_settings_are_stored_too(make, name, values):
    first, second = (make(**{name: value}) for value in values)
    with pytest.raises(RuntimeError, match=f"to be made with {name}="):
        second.load_state_dict(dict(first.state_dict()))


def test_usual_layers_and_the_originals_classes_have_the_originals_keys():
    assert list(dcn(stride=2, deformable_groups=2).state_dict()) == CENTERNETS_KEYS
    dilated = compat.ModulatedDeformConv2dPack(6, 4, 3, dilation=2), ours.DeformConv2d(6, 4, 3, dilation=2)
    for layer in (made(), compat.DCNv3(8, offset_scale=2), *dilated):
        assert list(layer.state_dict()) == list(dict(layer.named_parameters()))


@pytest.mark.parametrize("name", ["mask scale", "cubic", "DCNv1", "dilation"])
def test_centernets_keys_are_refused_by_a_layer_that_would_compute_something_else(name):
    make, make_other, argument = DCNS[name]
    layer, state = make(), dict(trained(make_other()).state_dict())
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=f"no stored settings.*{argument}=.*with_settings_of"):
        layer.load_state_dict(state)
    assert_close(layer.state_dict(), before)


def test_a_plain_convolutions_weights_start_any_layer():
    plain, layer = nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect"), made("reflect", modulated=True)
    layer.load_state_dict(dict(plain.state_dict()), strict=False)
    assert_close(layer(IMAGE), plain(IMAGE))


def as_released(layer, **metadata):
    """The state dict that an older release wrote."""
    state = collections.OrderedDict((key, each.detach()) for key, each in layer.named_parameters())
    state._metadata = {"": {"version": 1, **metadata}}
    return state


@pytest.mark.parametrize("name", DCNS)
def test_an_older_releases_state_loads_as_built_or_through_the_helper(name):
    make = DCNS[name][0]
    layer = trained(make())
    second = as_released(layer, **{"mask_scale": layer.mask_scale} if layer.modulated else {})
    states = [second, ours.with_settings_of(make(), dict(second))]
    for state in states + [as_released(layer)] * (name != "mmcv's class"):  # which 0.1.0 did not have
        (fresh := make()).load_state_dict(state)
        assert_close(fresh(IMAGE), layer(IMAGE))


def test_an_inference_layer_from_an_older_releases_state():
    layer = trained(dcn(mask_scale=2, dilation=2, padding=2))
    state = as_released(layer, mask_scale=2.0)
    assert_close(layers.DCN.from_state_dict(state, dilation=2)(IMAGE), layer(IMAGE))
    with pytest.raises(ValueError, match="ignore_settings=True"):
        layers.DCN.from_state_dict(dict(state), dilation=2)
    loaded = layers.DCN.from_state_dict(dict(state), dilation=2, mask_scale=2, ignore_settings=True)
    assert_close(loaded(IMAGE), layer(IMAGE))

    layer = trained(dcn(modulated=False, deformable_groups=3))
    with pytest.raises(ValueError, match="offset_groups too: 2 if the layer has a mask, or 3 if not"):
        layers.DCN.from_state_dict(dict(as_released(layer)))
    assert_close(layers.DCN.from_state_dict(dict(as_released(layer)), offset_groups=3)(IMAGE), layer(IMAGE))


def test_an_older_releases_pickle_stores_its_settings_from_then_on():
    layer = torch.load(RELEASES / "0.2.0/family.pt", weights_only=False)["modules"]["rule"]
    assert_close(layers.DCN.from_state_dict(dict(layer.state_dict()))(IMAGE[:, :4]), layer(IMAGE[:, :4]))


@pytest.mark.parametrize(
    "arguments", [{"border": "circular"}, {"dilation": 3}, {"mask_scale": 1}, {"padding": 0}, {"offset_groups": 2}]
)
def test_an_argument_that_contradicts_the_stored_settings_is_refused(arguments):
    state = dict(dcn(border="reflect", mask_scale=2).state_dict())
    layers.DCN.from_state_dict(state, border="reflect", mask_scale=2, padding="same", offset_groups=1)
    with pytest.raises(ValueError, match=f"stored with {next(iter(arguments))}=.*ignore_settings=True"):
        layers.DCN.from_state_dict(state, **arguments)


def test_settings_that_are_changed_later_are_stored():
    layer = trained(dcn())
    layer.border = "circular"
    assert_close(layers.DCN.from_state_dict(dict(layer.state_dict()))(IMAGE), layer(IMAGE))
    layer.predictor.dilation = layer.predictor.padding = (2, 2)
    layer.load_state_dict(state := dict(layer.state_dict()))
    with pytest.raises(ValueError, match=r"offset convolution was stored with .*dilation"):
        layers.DCN.from_state_dict(state)
    with pytest.raises(RuntimeError, match="predictor="):
        dcn(border="circular").load_state_dict(state)


def test_an_average_of_different_settings_is_refused():
    first, second = (dcn(mask_scale=scale).state_dict() for scale in (2, 3))
    mean = {key: (first[key] + second[key]) / 2 for key in first}
    with pytest.raises(RuntimeError, match="average of different"):
        dcn(mask_scale=2).load_state_dict(mean)
    with pytest.raises(ValueError, match="average of different"):
        layers.DCN.from_state_dict(mean)


def test_settings_outlast_whatever_happens_to_a_models_tensors():
    layer = trained(dcn(mask_scale=2))
    with torch.device("meta"):
        emptied, assigned = dcn(mask_scale=2), dcn(mask_scale=2)
    assigned.load_state_dict(dict(layer.state_dict()), assign=True)
    assert not any(each.is_meta for each in assigned.buffers())
    for each in trained(emptied.to_empty(device="cpu")).buffers():
        each.fill_(torch.nan)
    average = torch.optim.swa_utils.AveragedModel(layer, use_buffers=True)
    for _ in range(2):
        average.update_parameters(layer)
    for other in (emptied, assigned, average.module, pickle.loads(pickle.dumps(layer)).double().float()):
        assert_close(layers.DCN.from_state_dict(dict(other.state_dict()))(IMAGE), layer(IMAGE))


def test_accelerate_loads_a_checkpoint_that_has_settings(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, fresh = trained(nn.Sequential(dcn(mask_scale=2))), nn.Sequential(dcn(mask_scale=2))
    safetensors.torch.save_file(model.state_dict(), path := str(tmp_path / "model.safetensors"), {"format": "pt"})
    accelerate.load_checkpoint_in_model(fresh, path, device_map={"": "cpu"})
    assert_close(fresh(IMAGE), model(IMAGE))


@pytest.mark.gpu
def test_settings_survive_a_gpu():
    layer = trained(dcn(mask_scale=2, border="reflect")).cuda()
    state = {key: each.half().float() for key, each in layer.state_dict().items()}
    assert all(each.is_cuda for each in state.values())
    layer.load_state_dict(state)
    assert_close(layers.DCN.from_state_dict(state)(IMAGE.cuda()), layer.cpu()(IMAGE).cuda())
