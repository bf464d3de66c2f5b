"""A rule's parameter in PyTorch: autograd, compilers and exporters, modules and their checkpoints."""

import copy
import io

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_close
from tests.sampling.examples import bump, tempered
from tests.sampling.test_parameters import CASES, arguments_of, by_autograd, keyword

torch = pytest.importorskip("torch")
nt, nn = nd.torch, torch.nn

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def split(case, shape=None, rule="TEMPERED", device="cpu", dtype="float64"):
    """Return a case as a function of tensors and those tensors, of which the parameter is the last."""
    name, arguments = arguments_of(case, shape, dtype)
    names = [key for key, each in arguments.items() if isinstance(each, np.ndarray)]
    options = {key: each for key, each in arguments.items() if key not in names} | keyword(name, rule)
    tensors = [torch.tensor(arguments[key], device=device, requires_grad=True) for key in names]
    twin = getattr(nt, name)
    return lambda *given: twin(**dict(zip(names, given, strict=True)), **options), tensors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_autograd_and_the_composite(case, device):
    expected, grad, gradients = by_autograd(*arguments_of(case, dtype="float64"), "TEMPERED")
    (function, tensors), grad = split(case, device=device), torch.tensor(grad, device=device)
    for found, right in zip(torch.autograd.grad(function(*tensors), tensors, grad), gradients.values(), strict=True):
        assert_close(found.cpu().numpy(), right, 4e-12)
    change = torch.randn_like(parameter := tensors[-1].detach())
    fixed = [each.detach() for each in tensors[:-1]]
    result, tangent = torch.func.jvp(lambda own: function(*fixed, own), (parameter,), (change,))
    assert_close(result.cpu().numpy(), expected)
    assert (tangent * grad).sum().item() == pytest.approx((gradients["parameter"] * change.cpu().numpy()).sum())


@pytest.mark.slow
@pytest.mark.parametrize(("case", "rule"), [("deform_conv1d", "GAUSSIAN"), ("grid_sample", ("BUMP", "LINEAR"))])
def test_second_derivatives(case, rule):
    assert torch.autograd.gradgradcheck(
        *split(case, CASES[case][3][-1:], rule), fast_mode=True, check_fwd_over_rev=True
    )


@pytest.mark.parametrize("shape", [(), (2, 1, 1), None], ids=str)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled(backend, shape):
    function, tensors = split("deform_attention", shape, dtype="float32")
    torch.compiler.reset()
    found, expected = (each(*tensors) for each in (torch.compile(function, fullgraph=True, backend=backend), function))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), tensors) for each in (found, expected)))


def test_a_number_that_is_annealed_does_not_compile_again():
    def function(image, grid, sigma):
        return nt.grid_sample(image, grid, "gaussian", parameter=sigma)

    torch.compiler.reset()
    compiled, given = torch.compile(function, fullgraph=True, backend="aot_eager"), split("grid_sample")[1][:2]
    for step, sigma in enumerate((1.3, 1.1, 0.9, 0.7)):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            torch.testing.assert_close(compiled(*given, sigma), function(*given, sigma))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_over_parameters():
    function, (*fixed, _) = split("sample")
    sigmas = torch.tensor([0.5, 0.9], dtype=torch.float64)
    slope = torch.func.grad(lambda sigma: function(*fixed, sigma).square().sum())
    torch.testing.assert_close(torch.vmap(slope)(sigmas), torch.stack([slope(each) for each in sigmas]))


def test_a_ragged_batch_and_its_composite():
    batch, offset = (nd.Ragged.from_list([torch.randn(count, 3, 4), torch.randn(count, 2, 3)]) for count in (2, 18))
    layer = nt.VarConv2d(2, 3, 3, interpolation=tempered, parameter=nn.Parameter(torch.rand(9, 1, 18, 2) + 0.5))
    (found,) = torch.autograd.grad(layer(batch, offset).data.sum(), layer.parameter)
    change = torch.randn_like(found)
    _, tangent = torch.func.jvp(lambda own: layer(batch, offset, None, own).data.sum(), (layer.parameter,), (change,))
    torch.testing.assert_close(tangent, (found * change).sum(), rtol=1e-4, atol=1e-4)


def moved(make, *shapes):
    return lambda **rule: (make(**rule), tuple(torch.randn(shape) for shape in shapes))


def attention(**rule):
    given = torch.randn(1, 3, 8), torch.rand(1, 3, 1, 2), torch.randn(1, 12, 8), torch.tensor([[3, 4]])
    return nt.MSDeformAttn(8, 1, 2, 2, **rule), given


MODULES = {
    "DeformConv2d": moved(lambda **rule: nt.DeformConv2d(2, 3, 2, **rule), (2, 2, 4, 5), (2, 8, 3, 4)),
    "DeformConv3d": moved(lambda **rule: nt.DeformConv3d(2, 3, 1, axes="y", **rule), (1, 2, 2, 3, 4), (1, 1, 2, 3, 4)),
    "DCN": moved(lambda **rule: nt.DCN(2, 3, 3, padding=1, **rule), (2, 2, 4, 5)),
    "DeformConvTranspose1d": moved(lambda **rule: nt.DeformConvTranspose1d(2, 3, 2, **rule), (2, 2, 5), (2, 2, 5)),
    "DCNv3": moved(lambda **rule: nt.DCNv3(8, groups=2, **rule), (1, 3, 4, 8)),
    "DCNv4": moved(lambda **rule: nt.DCNv4(8, groups=2, **rule), (1, 3, 4, 8)),
    "MSDeformAttn": attention,
}


def made(name, parameter, interpolation=bump):
    torch.manual_seed(0)
    module, given = MODULES[name](interpolation=interpolation, parameter=parameter)
    for key, each in module.named_parameters():
        if key != "parameter":
            nn.init.normal_(each, std=0.3)
    return module, given


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_learns_holds_or_is_given_its_parameter(name, device):
    (learned, given), (held, _), (bare, _) = (made(name, each) for each in (nn.Parameter(torch.tensor(0.7)), 0.7, None))
    learned, held, bare = (each.to(device) for each in (learned, held, bare))
    given = [each.to(device) for each in given]
    (result := learned(*given)).square().sum().backward()
    assert learned.parameter.grad.item()
    assert "parameter" in dict(held.named_buffers())
    torch.testing.assert_close(held(*given), result)
    torch.testing.assert_close(bare(*given, parameter=0.7), result)
    held.parameter = 1.2
    torch.testing.assert_close(held(*given), learned(*given, parameter=torch.tensor(1.2, device=device)))
    with pytest.raises(ValueError, match="parameter is None"):
        bare(*given)


def test_a_layer_with_its_predictor_under_the_emulator():
    layer, given = made("DCN", 0.7, tempered)
    with nd.use_backend("emulator"):
        found = layer(*given)
    torch.testing.assert_close(found, layer(*given))


def test_a_predictor_is_not_joined_to_a_layer_that_has_a_parameter():
    layer = pytest.importorskip("tests.torch.test_joining").Usual()
    layer.deform = nt.DeformConv2d(4, 4, 3, padding=1, interpolation=tempered, parameter=0.7)
    expected = layer(image := torch.randn(1, 4, 3, 3))
    with nd.use_backend("emulator"):
        torch.testing.assert_close(nt.convert(layer)(image), expected)


def test_a_module_refuses_what_its_rule_cannot_take():
    with pytest.raises(ValueError, match="parameter is given"):
        nt.DCN(2, 3, 3, parameter=0.5)
    with pytest.raises(TypeError, match="parameter is 'wide'"):
        nt.DCN(2, 3, 3, interpolation="gaussian", parameter="wide")


def test_each_layer_that_is_made_deformable_learns_its_own():
    model, sigma = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 3)), nn.Parameter(torch.tensor(0.7))
    with pytest.raises(ValueError, match="parameter is None"):
        nt.make_deformable(model, interpolation="gaussian")
    assert type(model[0]) is nn.Conv2d
    nt.make_deformable(model, interpolation="gaussian", parameter=sigma)
    model(torch.randn(1, 2, 9, 9)).square().sum().backward()
    assert [each.item() for name, each in model.named_parameters() if "parameter" in name] == [sigma.item()] * 2
    assert model[0].parameter.grad != model[1].parameter.grad and sigma.grad is None


def test_starting_again_leaves_the_parameter():
    layer, _ = made("MSDeformAttn", nn.Parameter(torch.tensor(0.5)))
    layer.reset_parameters()
    assert layer.parameter.item() == 0.5


@pytest.mark.parametrize("name", MODULES)
def test_a_checkpoint_computes_the_same_or_is_refused(name):
    (stored, given), (other, _) = made(name, nn.Parameter(torch.tensor(0.7))), made(name, 1.5)
    torch.save(stored, file := io.BytesIO())
    other.load_state_dict(state := dict(stored.state_dict()))
    for each in (other, copy.deepcopy(stored), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(each(*given), stored(*given))
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"parameter"'):
        made(name, None)[0].load_state_dict(state)
    with pytest.raises(RuntimeError, match="was stored with interpolation"):
        made(name, 0.7, "gaussian")[0].load_state_dict(state)


def test_a_layer_for_inference_reads_the_parameter():
    stored, (image,) = made("DCN", nn.Parameter(torch.tensor(0.7)), "gaussian")
    layer = nd.layers.DCN.from_state_dict(stored.state_dict())
    assert_close(layer(image.numpy()), stored(image).detach().numpy())
    with pytest.raises(ValueError, match="expected one number"):
        nd.layers.DCN.from_state_dict(made("DCN", torch.ones(2))[0].state_dict())


@pytest.mark.parametrize(
    "name", ["DCN", *(pytest.param(each, marks=pytest.mark.slow) for each in ("DCNv4", "DeformConv3d"))]
)
def test_an_exported_program_keeps_the_parameter_free(name):
    module, given = made(name, nn.Parameter(torch.tensor(0.7)))
    batch = torch.export.Dim.AUTO
    program = torch.export.export(module, given, dynamic_shapes=[{0: batch} for _ in given])
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    given = [torch.cat([each] * (1 if len(each) == 1 else 2)) for each in given]
    for each in (module, loaded):
        nn.init.constant_(each.parameter, 1.1)
        each(*given).square().sum().backward()
    torch.testing.assert_close(loaded.parameter.grad, module.parameter.grad)


@pytest.mark.torchscript
@pytest.mark.parametrize("name", MODULES)
def test_torchscript_and_fx(name):
    module, given = made(name, nn.Parameter(torch.tensor(0.7)))
    for each in (torch.jit.script(module), torch.fx.symbolic_trace(module)):
        torch.testing.assert_close(each(*given), module(*given))
        torch.testing.assert_close(each(*given, parameter=torch.tensor(1.2)), module(*given, parameter=1.2))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, tmp_path):
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    module, (image,) = made("DCN", nn.Parameter(torch.rand(9, 1, 1, 2) + 0.5), tempered)
    torch.onnx.export(module.eval(), (image,), path := tmp_path / "model.onnx", dynamo=dynamo, opset_version=19)
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
    assert_close(found, module(image).detach().numpy())
