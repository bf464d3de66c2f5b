"""`convert` on RAFT and on layers that call `grid_sample`; and the export of warps to ONNX."""

import copy
import io
import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")
ours, nn, functional = pytest.importorskip("numbadcn.torch"), torch.nn, torch.nn.functional
raft = pytest.importorskip("torchvision.models.optical_flow.raft")

from torchvision.models.optical_flow._utils import grid_sample as in_pixels  # noqa: E402

from tests.torch.test_autograd import CALLS, assert_all_close, deterministic, leaves  # noqa: E402
from tests.torch.test_convert import our_calls  # noqa: E402
from tests.torch.test_tensors import everywhere, on_gpu  # noqa: E402


class SpatialTransformer(nn.Module):
    def __init__(self, padding_mode="border", align_corners=False):
        super().__init__()
        self.theta, self.options = (
            nn.Parameter(torch.tensor([[0.9, 0.3, 0.1], [-0.2, 1.1, 0]])),
            (padding_mode, align_corners),
        )

    def forward(self, image):
        grid = functional.affine_grid(self.theta.expand(len(image), 2, 3), image.shape, self.options[1])
        return functional.grid_sample(image, grid, "bilinear", self.options[0], self.options[1])


class ThroughAHelper(nn.Module):
    def forward(self, image):
        return in_pixels(image, image[:, :2].movedim(1, 3) + 2, align_corners=True)


def trained(model, *given):
    given = [each.detach().requires_grad_() for each in given]
    result = model(*given)
    return result, *torch.autograd.grad(result.square().sum(), [*given, *model.parameters()])


@everywhere
def test_convert_replaces_grid_sample_only_when_asked(device):
    torch.manual_seed(0)
    model, image = nn.Sequential(SpatialTransformer(), ThroughAHelper()).to(device), torch.randn(2, 3, 5, 6).to(device)
    other, expected = copy.deepcopy(model), trained(model, image)
    with pytest.warns(UserWarning, match="changed nothing"):
        assert not our_calls(ours.convert(model), image)
    for each in (ours.convert(model, grid_sample=True), pickle.loads(pickle.dumps(model)), ours.convert(model)):
        assert our_calls(each, image) == 2
        assert_all_close(trained(each, image), expected, 1e-5)
    assert not our_calls(other, image)


@everywhere
def test_under_autocast_it_keeps_pytorchs_type(device):
    model, image = ThroughAHelper(), torch.ones(1, 2, 3, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        expected = model(image)
        torch.testing.assert_close(ours.convert(model, grid_sample=True)(image), expected)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
def test_a_converted_grid_sample_can_be_deterministic(device):
    torch.manual_seed(0)
    model, image = ours.convert(ThroughAHelper(), grid_sample=True), torch.randn(2, 3, 90, 90).to(device)
    with deterministic():
        assert torch.equal(*(trained(model, image)[1] for _ in range(2)))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = raft.CorrBlock(num_levels=3, radius=2)

    def forward(self, first, second, coords):
        self.block.build_pyramid(first, second)
        return self.block.index_pyramid(coords)


@everywhere
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("how", ["eager", pytest.param("scripted", marks=pytest.mark.torchscript)])
def test_rafts_lookup_and_its_gradients_are_torchvisions(device, how):
    torch.manual_seed(0)
    given = [each.to(device) for each in (*torch.randn(2, 2, 20, 9, 11), 12 * torch.rand(2, 2, 9, 11) - 1)]
    model = ours.convert(Lookup())
    found = trained(torch.jit.script(model) if how == "scripted" else model, *given)
    assert_all_close(found, trained(Lookup(), *(each.double() for each in given)), 1e-5)
    assert found[0].is_contiguous()


def test_a_converted_raft_holds_no_volume():
    torch.manual_seed(0)
    model, images = raft.raft_small().eval(), torch.rand(2, 1, 3, 128, 136)
    with torch.no_grad():
        expected, keys = model(*images, 2), list(model.state_dict())
        assert_all_close(ours.convert(model)(*images, 2), expected, 1e-5)
    assert max(each.numel() for each in model.corr_block.corr_pyramid) == 128 * 16 * 17
    assert list(pickle.loads(pickle.dumps(model)).state_dict()) == keys


def test_a_patched_block_is_left_alone(monkeypatch):
    monkeypatch.setattr(raft.CorrBlock, "_compute_corr_volume", lambda *_: None)
    with pytest.warns(UserWarning, match="changed nothing"):
        assert type(ours.convert(Lookup()).block) is raft.CorrBlock


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["named", "grid", "grid, of a volume", "splat", "correlation"])
def test_an_export_to_onnx(name, dynamo):
    runtime, onnx, _ = map(pytest.importorskip, ("onnxruntime", "onnx", "onnxscript"))
    named = Calling(lambda *given: ours.grid_sample(*given, "nearest", "border", True))
    model, file = named if name == "named" else Calling(CALLS[name][0]), io.BytesIO()
    given = tuple(each.detach().float() for each in leaves(name.replace("named", "grid")))
    if dynamo:
        torch.onnx.export(model.eval(), given, opset_version=20, verbose=False).save(file)
    else:
        torch.onnx.export(model.eval(), given, file, dynamo=False, opset_version=19)
    nodes = [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]
    assert nodes.count("GridSample") == (name == "named")
    session, given = runtime.InferenceSession(file.getvalue()), [0.7 * each for each in given]
    (found,) = session.run(
        None, {key.name: each.numpy() for key, each in zip(session.get_inputs(), given, strict=True)}
    )
    np.testing.assert_allclose(found, model(*given), atol=1e-5)
