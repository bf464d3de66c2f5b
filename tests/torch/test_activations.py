"""A layer with an activation is not linear in its weight, so no tool may take it for one of PyTorch's convolutions."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
ours, nn, assert_close = pytest.importorskip("numbadcn.torch"), torch.nn, torch.testing.assert_close

VOLUME = torch.randn(2, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
KINDS = "Conv3d", "ConvTranspose3d", "DeformConvTranspose1d", "DeformConvTranspose2d", "DeformConvTranspose3d"


class Subclass(ours.Conv3d):
    pass


@pytest.mark.parametrize("name", KINDS)
def test_only_a_layer_with_no_activation_is_pytorchs(name):
    kind, theirs = getattr(ours, name), getattr(nn, name.removeprefix("Deform"))
    assert isinstance(kind(2, 2, 1), theirs)
    layer, old = kind(2, 2, 1, activation="relu"), kind(2, 2, 1)
    old.activation = "relu"  # what an older release pickled
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), type(layer)(2, 2, 1, activation="relu")
    for each in (layer, *copies, pickle.loads(pickle.dumps(old))):
        assert isinstance(each, kind)
        assert not isinstance(each, nn.modules.conv._ConvNd)
        assert repr(each) == repr(old)
        each.load_state_dict(theirs(2, 2, 1).state_dict())
        each.reset_parameters()


def adapted(layer):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(nn.Sequential(layer), peft.LoraConfig(target_modules=["0"], init_lora_weights=False))


def test_a_merged_adapter_changes_nothing():
    model = adapted(ours.Conv3d(2, 3, 3, padding=1))
    assert_close(model(VOLUME), model.merge_and_unload()(VOLUME))


@pytest.mark.parametrize(("kind", "message"), [(ours.Conv3d, "is not supported"), (Subclass, "activation='relu'")])
def test_an_adapter_is_refused_after_an_activation(kind, message):
    with pytest.raises(ValueError, match=message):
        adapted(kind(2, 3, 3, padding=1, activation="relu"))


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_folding_and_quantising_leave_the_result_alone():
    from torch.fx.experimental.optimization import fuse

    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(ours.Conv3d(2, 3, 2, activation="relu"), nn.BatchNorm3d(3)).eval()
    model[1].running_mean += 1
    assert_close(fuse(model)(VOLUME), model(VOLUME))
    assert_close(quantization.quantize_dynamic(model, {nn.Conv3d})(VOLUME), model(VOLUME))
    with pytest.raises((AssertionError, NotImplementedError), match="fuser method"):
        quantization.fuse_modules(model, ["0", "1"])
