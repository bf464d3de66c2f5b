"""Training through numbadcn.torch: autograd, the transforms, the compiler and PyTorch's switches."""

import contextlib
import copy

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import TOLERANCE, assert_close, layer

torch = pytest.importorskip("torch")
ours = pytest.importorskip("numbadcn.torch")
vision = pytest.importorskip("torchvision.ops")

from torch.nn import functional  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from tests.torch.test_tensors import everywhere, on_gpu, tensors  # noqa: E402

SIZES = [(3, 4), (2, 1), (0, 2), (1, 1)]
LOD = [np.cumsum([0, *sides]) for sides in zip(*SIZES, strict=True)]


def ragged(data, weight, bias, *moves, **options):
    for name, each, channels in zip(("offset", "mask"), moves, (4, 2), strict=False):
        options[name] = nd.Ragged.from_lod(each, LOD, channels)
    return ours.var_conv2d(nd.Ragged.from_lod(data, LOD, 2), weight, bias, **options).data


def attention(value, locations, weights, table=False, **options):
    sizes = [(3, 2), (1, 2)]
    sizes = torch.tensor(sizes, device=value.device) if table else sizes
    return ours.deform_attention(value, sizes, locations / 3 + 0.5, weights, **options)


def boxes(like):
    return like.new_tensor([[1, 0.3, -1.2, 6.6, 3.1], [0, 1.4, 0.9, 2.2, 4.8], [1, 0, 0, 3, 3]])


# A function of tensors, and their shapes.
CALLS = {
    "deformable": (
        lambda x, offset, weight, bias, mask: ours.deform_conv2d(x, offset, weight, bias, 1, (1, 0), 1, mask),
        [(1, 2, 4, 4), (1, 8, 5, 3), (2, 2, 2, 2), (2,), (1, 4, 5, 3)],
    ),
    "deformable, in groups": (
        lambda *given: ours.deform_conv2d(*given, stride=2, padding="same", activation="relu"),
        [(2, 2, 3, 4), (2, 8, 2, 2), (2, 1, 1, 2)],
    ),
    "2D": (
        lambda *given: ours.conv2d(*given, (2, 1), ((0, 1), 1), activation="relu6"),
        [(2, 2, 4, 3), (3, 2, 2, 2), (3,)],
    ),
    "3D": (lambda *given: ours.conv3d(*given, padding="same", groups=2), [(1, 2, 2, 3, 3), (2, 1, 2, 1, 3)]),
    "transposed": (
        lambda *given: ours.conv_transpose3d(*given, 2, (0, 1, 0), 1),
        [(1, 2, 2, 2, 1), (2, 3, 1, 3, 2), (3,)],
    ),
    "volume": (
        lambda *given: ours.deform_conv3d(*given, padding=(1, 0, 0), axes="zx"),
        [(1, 2, 2, 2, 3), (1, 8, 3, 2, 2), (3, 2, 2, 1, 2)],
    ),
    "DCNv3": (
        lambda *given: ours.dcnv3(*given, 3, 2, 1, 1, 2, 1.5, True, softmax=True),
        [(1, 3, 4, 4), (1, 2, 2, 32), (1, 2, 2, 16)],
    ),
    "DCNv4": (lambda *given: ours.dcnv4(*given, (2, 3), padding="same"), [(2, 2, 3, 3), (2, 2, 3, 24)]),
    "ragged, deformed": (ragged, [(30,), (3, 2, 1, 2), (3,), (60,), (30,)]),
    "ragged": (ragged, [(30,), (3, 2, 3, 2), (3,)]),
    "ragged, strided": (lambda *given: ragged(*given, stride=2, kernel_size=3), [(30,), (2, 9), (2,)]),
    "attention": (attention, [(2, 8, 2, 3), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2)]),
    "attention, by a table": (
        lambda *given: attention(*given, True, points=(2, 1), softmax=True, interpolation="cubic", border="reflect"),
        [(1, 8, 2, 2), (1, 2, 2, 3, 2), (1, 2, 2, 3)],
    ),
    "grid": (
        lambda *given: ours.grid_sample(*given, "bicubic", ("reflection", "circular"), True),
        [(2, 2, 4, 3), (2, 2, 3, 2)],
    ),
    "grid, of a volume": (lambda *given: ours.grid_sample(*given, padding_mode="border"), [(1, 2, 2, 4, 3), (1, 5, 3)]),
    "splat": (
        lambda x, points, mask: ours.splat(x, points + 1, (3, 4), mask),
        [(2, 4, 2, 3), (1, 1, 2, 2, 3, 2), (2, 2, 2, 2, 3)],
    ),
    "correlation": (
        lambda query, x, points: ours.correlate(query, x, points + 1, (1, 2), (2, 1)),
        [(2, 4, 2, 3), (2, 4, 3, 4), (2, 2, 2, 2, 3, 2)],
    ),
    "RoI": (lambda x, offset: ours.deform_roi_pool(x, boxes(x), offset, (2, 3)), [(2, 2, 4, 5), (3, 2, 2, 3)]),
    "RoI, position-sensitive": (
        lambda x, offset: ours.deform_psroi_pool(x, boxes(x), offset, 0.5, 3, 2, 2, 2, 2, 0.2),
        [(2, 8, 4, 5), (3, 4, 2, 2)],
    ),
    "RoI, oblong": (
        lambda x, offset: ours.deform_psroi_pool(x, boxes(x), offset, 0.5, (3, 4), 2, (3, 2), [2, 3], 2, 0.2),
        [(2, 12, 4, 5), (3, 4, 2, 3)],
    ),
    "transposed, deformed": (
        lambda x, offset, weight, bias, mask: ours.deform_conv_transpose2d(
            x, offset, weight, bias, 2, (0, 1), 1, 1, mask, activation="relu6"
        ),
        [(2, 2, 2, 3), (2, 8, 2, 3), (2, 2, 1, 2), (4,), (2, 4, 2, 3)],
    ),
    "transposed signal": (
        lambda *given: ours.deform_conv_transpose1d(*given, None, 1, 0, 1, 2),
        [(1, 2, 4), (1, 3, 4), (2, 3, 3)],
    ),
}
each_call = pytest.mark.parametrize("name", CALLS)


def leaves(name, device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in CALLS[name][1]]


def trained(function, given, loss=lambda result: result.square().sum()):
    """The result and the gradients."""
    given = {name: each.detach().requires_grad_() if torch.is_tensor(each) else each for name, each in given.items()}
    result = function(**given)
    return result, *torch.autograd.grad(loss(result.float()), list(filter(torch.is_tensor, given.values())))


def assert_all_close(found, expected, tolerance):
    for each, other in zip(found, expected, strict=True):
        assert_close(*(tensor.detach().double().cpu().numpy() for tensor in (each, other)), tolerance)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@everywhere
@each_call
def test_first_and_second_derivatives(device, name):
    options = {"nondet_tol": 1e-12, "fast_mode": True}
    assert torch.autograd.gradcheck(CALLS[name][0], leaves(name, device), check_batched_grad=True, **options)
    assert torch.autograd.gradgradcheck(CALLS[name][0], leaves(name, device), **options)


@each_call
def test_transforms(name):
    function, (first, *rest) = CALLS[name][0], leaves(name)

    def loss(first):
        return function(first, *rest).square().sum()

    (slope,) = torch.autograd.grad(loss(first), first, create_graph=True)
    torch.testing.assert_close(torch.func.grad(loss)(first), slope)
    curvature = torch.func.grad(lambda first: torch.func.grad(loss)(first).square().sum())(first)
    torch.testing.assert_close(curvature, torch.autograd.grad(slope.square().sum(), first)[0])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_for_each_item_by_vmap():
    function, (image, offset, weight) = CALLS["deformable, in groups"][0], leaves("deformable, in groups")
    slope = torch.func.grad(lambda weight, image, offset: function(image[None], offset[None], weight).sum())
    each = torch.vmap(slope, (None, 0, 0))(weight, image, offset)
    torch.testing.assert_close(each, torch.stack([slope(weight, *item) for item in zip(image, offset, strict=True)]))


@everywhere
@each_call
def test_the_operators_pass_opcheck(device, name):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "numbadcn":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    given = leaves(name, device)
    if given[0].dim() == 4:
        given[0] = given[0].contiguous(memory_format=torch.channels_last)
    with Recorder():
        CALLS[name][0](*given).square().sum().backward()
    assert len(calls) == 2
    for (operator, args), differentiable in zip(calls, (True, False), strict=True):
        args = [
            each.detach().requires_grad_(differentiable and each.is_floating_point()) if torch.is_tensor(each) else each
            for each in args
        ]
        torch.library.opcheck(operator, args)


@everywhere
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("last", [False, True])
def test_gradients_are_torchvisions_in_any_layout(device, dtype, last):
    """The output is permuted before the loss, so its gradient has neither layout."""
    given = tensors(layer(dtype, batch=2, channels=8, filters=8, offset_groups=2, last=last), device)
    weights = torch.randn(6, 2, 5, 8, device=device).to(given["input"].dtype)

    def loss(result):
        return (result.permute(3, 0, 2, 1) * weights).sum()

    found = trained(ours.deform_conv2d, given, loss)
    wide = {name: each.double().contiguous() if torch.is_tensor(each) else each for name, each in given.items()}
    assert_all_close(found, trained(vision.deform_conv2d, wide, loss), 4 * TOLERANCE[dtype])
    assert found[0].is_contiguous(memory_format=torch.channels_last) == last
    assert found[1].stride() == given["input"].stride()


@everywhere
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_trains_in_half_precision(device, dtype):
    given, saved = tensors(layer(channels=8), device), []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    )
    with torch.autocast(device, getattr(torch, dtype)), hooks:
        found = trained(ours.deform_conv2d, given, torch.sum)
    assert [each.dtype for each in found] == [getattr(torch, dtype)] + [torch.float32] * 5
    assert saved[0].dtype == found[0].dtype
    assert sum(map(torch.numel, saved)) == sum(each.numel() for each in given.values() if torch.is_tensor(each))
    assert_all_close(found, trained(vision.deform_conv2d, given, torch.sum), 4 * TOLERANCE[dtype])


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dcn, self.volume = ours.DeformConv2d(4, 6, 3, 2, 1), ours.Conv3d(3, 2, 3, padding=1, activation="relu")
        self.up = ours.ConvTranspose3d(2, 2, 2, 2)
        self.mover = torch.nn.Parameter(torch.randn(18, 4, 3, 3) / 5)

    def forward(self, images):
        moved = self.dcn(images, ours.conv2d(images, self.mover, None, 2, "same"))
        return self.up(self.volume(moved.unflatten(1, (3, 2))))


def check_compiled(model, inputs, backend, result=lambda output: output):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for number, each in enumerate(inputs):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            outputs = [result(call(each)) for call in (compiled, model)]
        found, expected = (
            (output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))) for output in outputs
        )
        assert_all_close(found, expected, 1e-9)


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", marks=on_gpu),
    ],
)
def test_a_model_compiles_once_for_all_sizes(device, backend):
    shapes = (2, 4, 9, 11), (3, 4, 14, 7)
    check_compiled(Stack().to(device).double(), [torch.randn(shape).to(device).double() for shape in shapes], backend)


def test_a_dcn_compiles_once_for_all_sizes():
    model = ours.DCN(4, 6, 3, padding=1).double().to(memory_format=torch.channels_last)
    torch.nn.init.normal_(model.conv_offset_mask.weight, std=0.2)
    images = [
        torch.randn(shape).double().to(memory_format=torch.channels_last) for shape in [(2, 4, 9, 11), (3, 4, 14, 7)]
    ]
    check_compiled(model, images, "aot_eager")


@pytest.mark.parametrize("stride", [1, 2])
def test_a_ragged_model_compiles_once_for_all_sizes(stride):
    model = torch.nn.Sequential(ours.VarConv2d(2, 3, 3, stride, activation="relu"), ours.VarConv2d(3, 2, 3)).double()
    model[0].register_forward_hook(lambda module, given, batch: batch.with_data(batch.data.tanh()))
    batches = [
        nd.Ragged.from_list(torch.randn(2, *size).double() for size in sizes)
        for sizes in (SIZES, [(5, 7), (2, 3), (4, 4)])
    ]
    check_compiled(model, batches, "aot_eager", lambda output: output.to_padded())


class Family(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mixers = torch.nn.Sequential(
            ours.DCNv3(4, groups=2, remove_center=True), ours.DCNv4(4, stride=2, groups=1)
        )
        self.volume = ours.DeformConv3d(1, 2, (2, 1, 1), axes="yx")
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.4)

    def forward(self, tokens):
        volume = self.mixers(tokens).movedim(3, 1)[:, None]
        return self.volume(volume, volume[:, :, 1:].sin().repeat(1, 4, 1, 1, 1))


def test_the_family_compiles_once_for_all_sizes():
    check_compiled(
        Family().double(), [torch.randn(shape).double() for shape in [(2, 9, 11, 4), (3, 14, 7, 4)]], "aot_eager"
    )


def test_a_deformed_ragged_model_compiles_once_for_all_sizes():
    class Deformed(torch.nn.Sequential):
        def forward(self, batch):
            return self[1](batch, self[0](batch))

    batches = [
        nd.Ragged.from_list(torch.randn(2, *size).double() for size in sizes)
        for sizes in (SIZES, [(5, 7), (2, 3), (4, 4)])
    ]
    model = Deformed(ours.VarConv2d(2, 18, 3, 2), ours.VarConv2d(2, 3, 3, 2)).double()
    check_compiled(model, batches, "aot_eager", lambda output: output.to_padded())


def test_meta_tensors_give_shapes():
    assert Stack().to("meta")(torch.empty(2, 4, 9, 11, device="meta")).shape == (2, 2, 4, 10, 12)


@everywhere
def test_a_ragged_batch_trains_as_a_loop_does(device):
    torch.manual_seed(0)
    items = [torch.randn(4, *size).to(device).double().requires_grad_() for size in [(5, 7), (9, 3), (1, 1), (0, 6)]]
    first, second = (ours.VarConv2d(*each).to(device).double() for each in ((4, 6, 3), (6, 2, 3, 2)))
    found = second(first(nd.Ragged.from_list(items))).data
    hidden = [functional.conv2d(item, first.weight, first.bias, 1, 1) for item in items[:3]]
    expected = torch.cat([functional.conv2d(each, second.weight, second.bias, 2, 1).ravel() for each in hidden])
    sources = [*items[:3], *first.parameters(), *second.parameters()]
    assert_all_close(*([each, *torch.autograd.grad(each.square().sum(), sources)] for each in (found, expected)), 4e-12)


@everywhere
def test_a_network_learns_as_it_does_with_torchvision(device):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.predictors = torch.nn.ModuleList(torch.nn.Conv2d(channels, 27, 3, padding=1) for channels in (2, 8))
            self.layers = torch.nn.ModuleList(vision.DeformConv2d(*each, 3, padding=1) for each in ((2, 8), (8, 2)))
            for parameter in self.predictors.parameters():
                torch.nn.init.zeros_(parameter)

        def forward(self, images):
            for predictor, deformable in zip(self.predictors, self.layers, strict=True):
                moves = predictor(images)
                images = deformable(images, moves[:, :18], moves[:, 18:].sigmoid()).tanh()
            return images

    torch.manual_seed(0)
    images, theirs = (
        functional.avg_pool2d(3 * torch.randn(4, 2, 16, 16), 5, 1).to(device).double(),
        Network().to(device).double(),
    )
    curves = []
    for model in (ours.convert(copy.deepcopy(theirs)), theirs):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), []
        for _ in range(40):
            optimiser.zero_grad()
            (loss := functional.mse_loss(model(images), images.roll(3, 3).tanh())).backward()
            optimiser.step()
            losses.append(loss.item())
        curves.append(losses)
    np.testing.assert_allclose(*curves, rtol=1e-8)
    assert curves[0][-1] < 0.8 * curves[0][0]


@everywhere
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_deterministic_algorithms_give_identical_bits(device, dtype):
    """Every tap is aimed near one pixel, and the channels are many enough to be summed by many blocks."""
    arguments = layer(dtype, batch=4, channels=16, filters=16, size=(32, 32), sigma=0.7)
    aim = 16 - nd.viz.sampling_points(np.zeros((1, 18, 32, 32)), 3, padding=1)[0, 0].transpose(0, 3, 1, 2).reshape(
        18, 32, 32
    )
    given = tensors(
        arguments | {"offset": (arguments["offset"] + aim).astype("f8" if dtype == "float64" else "f4")}, device
    )
    with deterministic():
        first, *again = (trained(ours.deform_conv2d, given, torch.mean) for _ in range(20))
    assert all(all(map(torch.equal, first, each)) for each in again)
    assert_all_close(
        first, trained(ours.deform_conv2d, given | {"backend": "reference"}, torch.mean), 4 * TOLERANCE[dtype]
    )


@everywhere
@each_call
def test_a_repeated_call_follows_its_tensors(device, name):
    """On a GPU it is replayed: with other values, strides and alignment, and for other gradients."""
    function, given = CALLS[name][0], leaves(name, device)
    for turn in range(8):
        given = [torch.randn_like(each) for each in given]
        if turn % 4 == 2:
            given[0] = torch.cat([given[0].new_zeros(1), given[0].ravel()])[1:].view(given[0].shape)
        if turn % 4 == 3:
            given[1] = given[1].transpose(0, -1).contiguous().transpose(0, -1)
        wanted = [each.requires_grad_() for each in given[: 2 if turn % 2 else None]]
        result = function(*given)
        found = result, *torch.autograd.grad(result.square().sum(), wanted)
        with nd.use_backend("reference"), torch.autograd.set_multithreading_enabled(False):
            result = function(*given)
            assert_all_close(found, (result, *torch.autograd.grad(result.square().sum(), wanted)), 4e-12)


@on_gpu
def test_one_tensor_as_two_operands_is_not_replayed_for_two():
    image, other, weight = torch.randn(3, 2, 2, 1, 1, device="cuda")
    ours.deform_conv2d(image, image, weight)
    torch.testing.assert_close(ours.deform_conv2d(image, other, weight), nd.deform_conv2d(image, other, weight))


@on_gpu
def test_a_ragged_graph_lives_as_long_as_its_batch():
    model, batch = ours.VarConv2d(2, 3, 3, 2).cuda(), nd.Ragged.from_lod(torch.randn(30, device="cuda"), LOD, 2)

    def step(batch):
        return torch.autograd.grad(model(batch).data.square().sum(), list(model.parameters()))

    with torch.cuda.stream(torch.cuda.Stream()):
        expected = step(batch)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(batch)
    for width in range(1, 100):
        step(nd.Ragged.from_list([torch.randn(2, 1, width, device="cuda")]))
    graph.replay()
    assert_all_close(found, expected, 1e-6)


@on_gpu
def test_the_switch_for_tf32(monkeypatch):
    given = tensors(layer(channels=64, filters=64, size=(16, 16)), "cuda")
    with deterministic():
        exact, asked = (trained(ours.deform_conv2d, given | {"precision": each}) for each in (None, "tf32"))
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        switched = trained(ours.deform_conv2d, given)
    assert all(map(torch.equal, switched, asked))
    assert torch.equal(ours.deform_conv2d(**given), asked[0])
    assert not any(map(torch.equal, switched, exact))
    assert_all_close(switched, exact, 4e-3)


@on_gpu
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_training_in_a_graph_and_on_a_side_stream(mode):
    given, other = tensors(layer(channels=8), "cuda"), tensors(layer(channels=8, seed=1), "cuda")["input"]
    with mode():
        expected, graph = trained(ours.deform_conv2d, given | {"input": other}), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = trained(ours.deform_conv2d, given)
        given["input"].copy_(other)
        graph.replay()
        graph.replay()
        assert_all_close(found, expected, 1e-6)

        given["input"].zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # on any other stream, the call would run before the copy
            given["input"].copy_(other)
            found = trained(ours.deform_conv2d, given)
        side.synchronize()
    assert_all_close(found, expected, 1e-6)


@on_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
@pytest.mark.parametrize(
    ("shape", "filters", "offset_groups"),
    [((9, 64, 90, 70), 64, 1), ((1, 64, 330, 301), 40, 1), ((1, 1024, 9, 11), 200, 1), ((6, 64, 64, 64), 72, 8)],
    ids=str,
)
def test_gradients_of_layers_that_fill_the_card(dtype, mode, shape, filters, offset_groups):
    """Races show only under load, and long sums of one sign show the tensor cores' truncation."""
    torch.manual_seed(0)
    given = {
        "input": torch.rand(shape).contiguous(memory_format=torch.channels_last),
        "offset": 2 * torch.randn(shape[0], 18 * offset_groups, *shape[2:]),
        "weight": (torch.randn(filters, shape[1], 3, 3) + 0.5) / shape[1],
        "bias": torch.rand(filters),
    }
    given = {name: each.to("cuda", getattr(torch, dtype)) for name, each in given.items()}
    weights = (torch.rand(shape[0], filters, *shape[2:], device="cuda") / 8).to(given["input"].dtype)
    with mode():
        found = trained(ours.deform_conv2d, given | {"padding": 1}, lambda result: (result * weights).sum())
    wide = {name: each.double().contiguous() for name, each in given.items()} | {"padding": 1}
    assert_all_close(
        found, trained(vision.deform_conv2d, wide, lambda result: (result * weights).sum()), 4 * TOLERANCE[dtype]
    )


def test_an_array_beside_tensors_is_a_constant():
    arguments = layer()
    found = trained(ours.deform_conv2d, tensors(arguments, "cpu") | {"offset": arguments["offset"]})
    assert torch.equal(found[1], trained(ours.deform_conv2d, tensors(arguments, "cpu"))[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 0}, "stride has 0"),
        ({"padding": -1}, "padding has -1"),
        ({"activation": 3}, "activation is 3"),
        ({"dilation": 2}, "offset has shape"),
    ],
)
def test_bad_arguments_are_named_in_training_too(change, message):
    with pytest.raises(ValueError, match=message):
        trained(ours.deform_conv2d, tensors(layer(), "cpu") | change)
