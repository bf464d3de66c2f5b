"""A device that has no kernels, a thread that flushes subnormal values, and the kernels that a first step asks for."""

import copy
import itertools
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.runtime import builders
from numbadcn.ops.calls import Wanted
from numbadcn.ops.declaration import DECLARED
from numbadcn.ops.predicted import predicted_conv
from numbadcn.ops.prepared import Prepared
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


@pytest.fixture
def foresight(torch, monkeypatch):
    from numbadcn.torch.binding import foresight

    for name, empty in (
        ("layers", weakref.WeakSet()),
        ("_foreseen_layers", weakref.WeakSet()),
        ("_foreseen_kinds", set()),
    ):
        monkeypatch.setattr(foresight, name, empty)
    return foresight


def call_of(torch, layer, size, dtype, is_whole, **rule):
    """Return a layer's call on an image of this `size`: with its predictor, or as `deform_conv2d`."""

    image = torch.empty(2, layer.in_channels, *size, dtype=getattr(torch, dtype), memory_format=torch.channels_last)
    if is_whole:
        filters, declaration = (*layer.predictor.parameters(), layer.weight, layer.bias), DECLARED[predicted_conv]
        options = {"modulated": layer.modulated, "backend": "emulator"}
        return declaration.call(declaration.bind(image, *filters, layer.stride, layer.padding, **options))
    offset, mask = (torch.empty(2, count, *size, dtype=image.dtype) for count in (18, 9))
    given, declaration = (image, offset, layer.weight, layer.bias, 1, 1, 1, mask), DECLARED[nd.deform_conv2d]
    return declaration.call(declaration.bind(*given, backend="emulator", **rule))


def test_each_other_kind_of_layer_is_foreseen_once(torch, foresight):
    first, later = nd.torch.DCN(8, 8, 3, padding=1), [copy.deepcopy(nd.torch.DCN(16, 4, 5, 2, 2, 1, 2)) for _ in "ab"]
    unfit = nd.torch.DCN(8, 8, 3), nd.torch.DCN(8, 8, 3, device="meta"), nd.torch.DeformConv3d(8, 8, 3)
    unfit[0].in_channels = 5
    call = call_of(torch, first, (12, 20), "float32", False)
    results = [each.results.get("result") for each in foresight.passes(call, ("weight",))]
    assert sorted(each.shape for each in results if each) == [(2, later[0].out_channels, 12, 20), *[(2, 8, 12, 20)] * 2]
    assert all(each.channels_last for each in results if each)
    assert len(list(foresight.passes(call, ("weight",)))) == 2


@pytest.mark.parametrize(("is_whole", "learns"), [(True, False), (False, False), (False, True)])
def test_layers_with_and_without_a_parameter_are_foreseen_together(torch, foresight, is_whole, learns):
    rule = {"interpolation": "gaussian", "parameter": torch.nn.Parameter(torch.ones(9, 1, 1, 1))}
    layers = [nd.torch.DCN(16, 16, size, padding=1, **own) for size, own in [(3, {}), (3, rule), (5, rule)]]
    call = call_of(torch, layers[learns], (12, 20), "float32", is_whole, **(rule if learns else {}))
    passes = list(foresight.passes(call, tuple(call.given)))
    assert [bool(each.spread) for each in passes] == [learns] * 4
    for each in passes:
        assert set(each.programs(H100)[0].builds(H100)) <= set(each.candidates(H100))


@pytest.mark.parametrize(
    ("card", "dtype", "kind", "is_whole", "most"),
    [
        (H100, "float16", "float32", False, 20),
        (H100, "float16", "float16", False, 24),
        (A100, "float32", "float32", False, 20),
        (T4, "float16", "float32", False, 20),
        (H100, "bfloat16", "float32", True, 36),
    ],
    ids=str,
)
def test_the_first_step_foresees_every_size_of_a_detectors_input(torch, foresight, card, dtype, kind, is_whole, most):
    def call(layer, *size):
        return call_of(
            torch, layer, [-(-16 * layer.stride[0] * side // layer.in_channels) for side in size], dtype, is_whole
        )

    kinds, options = itertools.product((128, 256, 512), (2, 1)[not is_whole :]), {"dtype": getattr(torch, kind)}
    layers = [
        nd.torch.DCN(n, n, 3, s, 1, bias=False, **options).to(memory_format=torch.channels_last) for n, s in kinds
    ]
    wanted = tuple((first := call(layers[0], 800, 1344)).given)
    foreseen = {build for each in foresight.passes(first, wanted) for build in each.candidates(card)}
    for later in itertools.starmap(call, itertools.product(layers, range(480, 1025, 96), range(640, 1345, 160))):
        for each in later.with_backward(Wanted(wanted, False)):
            assert set(each.programs(card)[0].builds(card)) <= foreseen
    assert len(foreseen) <= most


def test_candidates_are_listed_again_only_if_the_cache_lacks_one(torch, foresight, monkeypatch, tmp_path):
    listed, candidates = [], Prepared.candidates
    monkeypatch.setenv("NUMBADCN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builders, "request", lambda builds: {b: builders.entry_of(b).write(b"cubin") for b in builds})
    monkeypatch.setattr(Prepared, "candidates", lambda *given: listed.append(given) or candidates(*given))
    call = call_of(torch, nd.torch.DCN(64, 64, 3, padding=1), (9, 9), "float16", True)
    passes = call.with_backward(Wanted(tuple(call.given), False))
    for _ in range(2):
        foresight.request(passes, H100)
        assert len(listed) == 2
    next(tmp_path.glob("cuda-backward.collect-*")).unlink()
    foresight.request(passes, H100)
    assert len(listed) == 3


@pytest.mark.parametrize(("cores", "requests"), [(3, 0), (4, 1)])
def test_a_kind_of_call_is_foreseen_once_where_there_are_cores_to_spare(torch, foresight, monkeypatch, cores, requests):
    made, layer = [], nd.torch.DCN(8, 8, 3, padding=1)
    monkeypatch.setattr(foresight, "usable_cores", lambda: cores)
    monkeypatch.setattr(foresight, "layers", [])
    monkeypatch.setattr(foresight, "request", lambda *given: made.append(given))
    monkeypatch.setattr(foresight, "imported", lambda _: SimpleNamespace(gpu=lambda _: SimpleNamespace(card=H100)))
    for size in (5, 6), (7, 8):
        call = call_of(torch, layer, size, "float32", True)
        given = {name: foresight._spec(each)._replace(device=0) for name, each in call.given.items()}
        foresight.foresee(call.declaration.call(call._replace(given=given, backend="cuda").arguments()), ("input",))
    assert len(made) == requests
