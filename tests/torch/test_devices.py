"""A device that has no kernels, a thread that flushes subnormal values, and guesses of what a GPU will need."""

import copy
import itertools
import subprocess
import sys
import weakref

import numpy as np
import pytest
from numbadcn.ops.ahead import predicted_builds, training_builds
from numbadcn.ops.joined import keyword_options

import numbadcn as nd
from numbadcn.core.specs import Spec
from numbadcn.ops.deform import check_convolution
from numbadcn.problems import Operands
from tests.cases import assert_close, exact, layer
from tests.cuda.test_plans import A100, H100, T4


@pytest.fixture(scope="module")
def lazy():
    """PyTorch's lazy tensors stand for Apple's `mps`."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


def test_a_converted_model_trains_there_with_one_warning(torch, lazy):
    ops = pytest.importorskip("torchvision.ops")
    original = torch.nn.ModuleList([ops.DeformConv2d(4, 3, 3, padding=1)])
    given = [torch.tensor(layer()[name], requires_grad=True) for name in ("input", "offset", "mask")]
    expected = original[0](*given)
    grads = torch.autograd.grad(expected.square().sum(), given)

    model, there = nd.torch.convert(original).to(lazy), [each.detach().to(lazy).requires_grad_() for each in given]
    with pytest.warns(UserWarning, match="no kernels for lazy") as warnings:
        result, _ = model[0](*there), model[0](*there)
    assert len(warnings) == 1
    assert result.device.type == lazy
    for found, right in zip(
        (result, *torch.autograd.grad(result.square().sum(), there)), (expected, *grads), strict=True
    ):
        assert_close(found.detach().cpu().numpy(), right.detach().numpy())
    with pytest.raises(ValueError, match="offset has shape"):
        model[0](there[0], there[1][:, :4])


def test_torchvision_keeps_a_tensor_that_we_cannot_take_with_one_warning(torch, lazy):
    ops, compat = pytest.importorskip("torchvision.ops"), pytest.importorskip("numbadcn.compat")
    given = [torch.tensor(layer()[name]).to(lazy) for name in ("input", "offset", "weight")]
    expected = ops.deform_conv2d(*given, padding=1).cpu()
    compat.install(quiet=True)
    try:
        with pytest.warns(UserWarning, match="runs as it did before.*no kernels for lazy") as warnings:
            results = [ops.deform_conv2d(*given, padding=1).cpu() for _ in range(2)]
    finally:
        compat.uninstall()
    assert len(warnings) == 1 and all(each.equal(expected) for each in results)


@pytest.mark.filterwarnings("ignore:numbadcn runs PyTorch's own")
def test_a_stand_in_runs_there(torch, lazy):
    from numbadcn.compat._stand_ins import STAND_INS

    def both(*given):
        result = STAND_INS["_ext"]["dcn_v2_forward"](*given, *numbers)
        return [each.cpu() for each in (result, *STAND_INS["_ext"]["dcn_v2_backward"](*given, result, *numbers))]

    torch.manual_seed(0)
    numbers = 1, 1, 1, 1, 0, 0, 1, 1, 1
    given = [torch.randn(shape) for shape in [(1, 2, 3, 4), (3, 2, 1, 1), (3,), (1, 2, 3, 4), (1, 1, 3, 4)]]
    torch.testing.assert_close(both(*(each.to(lazy) for each in given)), both(*given))


UNSERVED = """
import copy, sys, warnings, torch, torchvision
sys.modules["numba_cuda"] = None  # as without the cuda extra
import numbadcn.compat, numbadcn.torch as ours
layer, image = torchvision.ops.DeformConv2d(2, 3, 1).cuda(), torch.randn(1, 2, 5, 6).cuda().requires_grad_()
expected, dcn = layer(image, image), numbadcn.compat.DCN(2, 3, 3).cuda()
numbadcn.compat.install()
with warnings.catch_warnings(record=True, action="always") as told:
    assert all(layer(image, image).equal(expected) for _ in range(2))
assert len(told) == 1 and "numba-cuda" in str(told[0].message), told
torch.testing.assert_close(found := ours.convert(copy.deepcopy(layer))(image, image), expected)
torch.testing.assert_close(*(torch.autograd.grad(each.sum(), image) for each in (found, expected)))
dcn(image).sum().backward()
"""


@pytest.mark.gpu
def test_models_run_on_a_gpu_that_we_cannot_serve():
    pytest.importorskip("torchvision")
    done = subprocess.run([sys.executable, "-c", UNSERVED], capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr[-3000:]


@pytest.fixture
def flushing(torch):
    nd.set_num_threads(4)
    nd.deform_conv2d(**layer(channels=16, filters=16, size=(64, 64)))  # the workers start in the usual mode
    yield lambda: torch.set_flush_denormal(True) or pytest.skip("this processor cannot flush")
    torch.set_flush_denormal(False)
    nd.set_num_threads(None)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 2e-5), ("float32", 1e-38)])
def test_flushing_spares_halves_and_gives_the_same_bits_on_any_threads(flushing, dtype, size):
    arguments = layer(dtype, channels=16, filters=16, size=(64, 64), biased=False)
    arguments["input"], arguments["weight"] = arguments["input"] * size, arguments["weight"] * 100
    expected = exact(nd.deform_conv2d, arguments)
    flushing()
    results = [nd.deform_conv2d(**arguments) for _ in range(5)]
    nd.set_num_threads(1)
    assert {each.tobytes() for each in results} == {nd.deform_conv2d(**arguments).tobytes()}
    if dtype == "float16":
        assert_close(results[0], expected)
        assert np.abs(arguments["input"]).mean() < np.finfo(np.float16).smallest_normal


def test_a_networks_other_layers_are_foreseen(torch, monkeypatch):
    from numbadcn.torch.binding import foresight

    monkeypatch.setattr(foresight, "layers", weakref.WeakSet())
    first, later = nd.torch.DCN(8, 8, 3, padding=1), copy.deepcopy(nd.torch.DCN(16, 4, 5, 2, 2, 1, 2))
    image = torch.zeros(2, 8, 12, 20).contiguous(memory_format=torch.channels_last)
    offset, mask = first.offsets(image)
    keywords = {"input": image, "offset": offset, "mask": mask, "weight": first.weight, "bias": first.bias}
    own, other, *rest = foresight.likely_calls(keywords)
    assert {call.weight for call in rest} == {own.weight, other.weight}
    assert (own.weight.shape, other.weight.shape) == (first.weight.shape, later.weight.shape)
    result = check_convolution(other, 1, 0, 1, None, None).output
    assert (result.shape, result.channels_last) == ((2, 4, 6, 10), True)


@pytest.mark.parametrize("card", [H100, A100, T4], ids=str)
@pytest.mark.parametrize(("dtype", "kind"), [("float16", "float32"), ("float16", "float16"), ("float32", "float32")])
def test_the_first_step_foresees_the_kernels_of_every_size_of_a_detectors_input(torch, monkeypatch, card, dtype, kind):
    from numbadcn.torch.binding import foresight

    def specs(channels, height, width):
        size = -(-16 * height // channels), -(-16 * width // channels)
        arrays = (Spec.dense((2, count, *size), dtype, True) for count in (channels, 18, 9))
        return *arrays, Spec.dense((channels, channels, 3, 3), kind, True), None

    monkeypatch.setattr(foresight, "layers", weakref.WeakSet())
    options = {"bias": False, "dtype": getattr(torch, kind)}
    stages = [nd.torch.DCN(each, each, 3, **options).to(memory_format=torch.channels_last) for each in (128, 256, 512)]
    tensors = (
        each and torch.empty_strided(*each[:2], dtype=getattr(torch, each.dtype)) for each in specs(128, 800, 1344)
    )
    calls = foresight.likely_calls(dict(zip(Operands._fields, tensors, strict=True)))
    foreseen = set(training_builds(calls, (1, 0, 1, None, None), card))

    sizes = itertools.product(stages, range(480, 1025, 32), range(640, 1345, 64))
    later = (specs(stage.in_channels, *size) for stage, *size in sizes)
    assert set(training_builds(later, (1, 1, 1, None, None), card)) <= foreseen
    assert len(foreseen) < 20


def test_the_first_step_foresees_the_kernels_of_strided_layers_and_their_predictors(torch, monkeypatch):
    from numbadcn.torch.binding import foresight

    def call(layer, height, width):
        size = (-(-16 * layer.stride[0] * side // layer.in_channels) for side in (height, width))
        image = torch.empty(2, layer.in_channels, *size, dtype=torch.float16, memory_format=torch.channels_last)
        tensors = [image, layer.predictor.weight, layer.predictor.bias, layer.weight, None]
        return tensors, keyword_options(layer.stride, layer.padding, layer.dilation)

    monkeypatch.setattr(foresight, "layers", weakref.WeakSet())
    kinds = itertools.product((128, 256, 512), (2, 1))
    layers = [nd.torch.DCN(n, n, 3, stride, 1, bias=False).to(memory_format=torch.channels_last) for n, stride in kinds]
    foreseen = set(predicted_builds(foresight.likely_layers(*call(layers[0], 800, 1344)), H100, [True] * 5))

    calls = itertools.starmap(call, itertools.product(layers, range(480, 1025, 96), range(640, 1345, 160)))
    later = ((tuple(map(foresight._spec, tensors)), options) for tensors, options in calls)
    assert set(predicted_builds(later, H100, [True] * 5)) <= foreseen
    assert len(foreseen) < 3 * 14  # waves of builders
