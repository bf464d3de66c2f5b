"""Tensors, on the host and on a GPU."""

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import TOLERANCE, assert_close, exact, layer

torch = pytest.importorskip("torch")
deform_conv2d = pytest.importorskip("numbadcn.torch").deform_conv2d

on_gpu = pytest.mark.gpu
everywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])


def tensors(arguments, device):
    def tensor(array):
        return torch.from_numpy(array.astype(np.float64)).to(device, getattr(torch, array.dtype.name))

    return {name: tensor(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def assert_right(result, arguments, tolerance=None):
    tolerance = tolerance or TOLERANCE[str(result.dtype).removeprefix("torch.")]
    assert_close(result.detach().double().cpu().numpy(), exact(nd.deform_conv2d, arguments), tolerance)


@everywhere
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("last", [False, True])
def test_a_tensor_comes_back_with_the_same_type_place_and_layout(device, dtype, last):
    arguments = layer(dtype, batch=2, channels=8, filters=8, last=last)
    result = deform_conv2d(**tensors(arguments, device))
    assert (result.dtype, result.device.type) == (getattr(torch, dtype), device)
    assert result.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    assert_right(result, arguments)


@everywhere
def test_positional_arguments_are_torchvisions(device):
    operations = pytest.importorskip("torchvision.ops")
    given = tensors(layer(size=(9, 9), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), device)
    ordered = [given[name] for name in ("input", "offset", "weight", "bias", "stride", "padding", "dilation", "mask")]
    torch.testing.assert_close(deform_conv2d(*ordered), operations.deform_conv2d(*ordered))


@everywhere
def test_autocast_gives_its_type_and_leaves_offsets_alone(device):
    arguments = layer(size=(3, 90), sigma=0.3)
    arguments["offset"][:, 1::2] += 40
    with torch.autocast(device, torch.bfloat16):
        result = deform_conv2d(**tensors(arguments, device))
    assert result.dtype == torch.bfloat16
    assert_right(result, arguments)


def test_it_runs_inside_a_compiled_model():
    compiled = torch.compile(lambda given: deform_conv2d(**given).neg(), backend="eager")
    assert_right(-compiled(tensors(layer(), "cpu")), layer())


def test_kinds_mix_on_the_host():
    arguments = layer()
    with torch.no_grad():
        result = nd.deform_conv2d(**arguments | {"weight": torch.nn.Parameter(torch.from_numpy(arguments["weight"]))})
    np.testing.assert_array_equal(result, nd.deform_conv2d(**arguments), strict=True)


@pytest.mark.parametrize("spoil", [lambda tensor: tensor.to("meta"), torch.Tensor.to_sparse])
def test_tensors_without_dense_data_are_refused(spoil):
    given = tensors(layer(), "cpu")
    with pytest.raises(TypeError, match=r"mask is a .* expected a dense one"):
        deform_conv2d(**given | {"mask": spoil(given["mask"])})


@on_gpu
def test_an_operand_left_on_the_host_is_named():
    given = tensors(layer(), "cuda")
    with pytest.raises(ValueError, match="offset is on the host; expected it on GPU 0"):
        deform_conv2d(**given | {"offset": given["offset"].cpu()})
    assert_right(deform_conv2d(**given), layer())


@on_gpu
@pytest.mark.parametrize(("device", "backend"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "reference")])
def test_a_named_backend_copies_there_and_back(device, backend):
    arguments = layer("bfloat16", channels=8, filters=8, last=True)
    result = deform_conv2d(**tensors(arguments, device), backend=backend)
    assert result.device.type == device
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_right(result, arguments)


@on_gpu
@pytest.mark.parametrize("path", [None, "explicit"])
def test_graph_replay_and_side_streams(path):
    given, other = tensors(layer(channels=8), "cuda"), tensors(layer(channels=8, seed=1), "cuda")["input"]
    expected = deform_conv2d(**given | {"input": other}, path=path)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = deform_conv2d(**given, path=path)
    given["input"].copy_(other)
    graph.replay()
    assert torch.equal(result, expected)

    given["input"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # on any other stream, the call would run before the copy
        given["input"].copy_(other)
        result = deform_conv2d(**given, path=path)
    side.synchronize()
    assert torch.equal(result, expected)


@on_gpu
def test_pytorchs_switches_do_not_reach_numbadcns_own_functions(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    arguments = layer(channels=64, filters=64, size=(16, 16))
    assert_right(nd.deform_conv2d(**tensors(arguments, "cuda"), path="explicit"), arguments)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("path", [None, "fused", "mma", "explicit"])
@pytest.mark.parametrize(
    ("shape", "filters", "offset_groups"),
    [
        ((9, 64, 90, 70), 64, 1),
        ((4, 128, 61, 67), 128, 1),
        ((5, 64, 70, 99), 256, 1),
        ((1, 1024, 9, 11), 200, 1),
        ((2, 256, 30, 41), 512, 2),
        ((6, 64, 64, 64), 72, 8),
    ],
    ids=str,
)
def test_layers_that_fill_the_card(dtype, path, shape, filters, offset_groups):
    """Races show only under load, and a long sum shows the tensor cores' truncation."""
    operations = pytest.importorskip("torchvision.ops")
    if path in ("fused", "mma") and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no fused path on this card")
    torch.manual_seed(0)
    image = torch.rand(shape).to("cuda", dtype, memory_format=torch.channels_last)
    offset = 2 * torch.randn(shape[0], 18 * offset_groups, *shape[2:]).to("cuda", dtype)
    weight = (torch.randn(filters, shape[1], 3, 3) + 0.5).to("cuda", dtype) / shape[1]
    expected = operations.deform_conv2d(image.double(), offset.double(), weight.double(), padding=1)
    first, *again = (deform_conv2d(image, offset, weight, padding=1, path=path) for _ in range(10))
    assert_close(first.double().cpu().numpy(), expected.cpu().numpy(), TOLERANCE[str(dtype).removeprefix("torch.")])
    assert all(torch.equal(first, result) for result in again)
