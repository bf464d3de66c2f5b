"""On a GPU, `DCN` and its predictor are one call. The emulator takes the same route."""

import copy

import pytest

import numbadcn as nd
from numbadcn.core.specs import Spec
from numbadcn.ops.explaining import training_passes
from numbadcn.ops.predicted import predicted_conv
from tests.cases import TOLERANCE, assert_close
from tests.runners import H100, TINY

torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
ours = nd.torch


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with nd.use_backend("emulator" if request.param == "emulated" else None):
        yield "cpu" if request.param == "emulated" else "cuda"


def shaken(layer):
    """Its offsets and logits are exact in any type, so that all types sample at the same places."""
    with torch.no_grad():
        layer.predictor.weight.random_(-1, 2).div_(16)
        layer.predictor.bias.random_(-8, 9).div_(4).add_(1 / 64)
    return layer


def coarse(*shape):
    return torch.randint(-2, 3, shape) / 2


def is_joined(result):
    return result.grad_fn.name() == "predicted_convBackward"


def with_gradients(run, layer, image):
    """The result, then the gradients of the image and of each trained parameter."""
    result = run(image := image.detach().requires_grad_())
    grad = torch.arange(result.numel(), device=image.device).remainder(7).sub(3).view(result.shape).to(result.dtype)
    trained = [each for each in layer.parameters() if each.requires_grad]
    return result, *torch.autograd.grad(result, [image, *trained], grad)


def assert_all_close(found, expected, dtype):
    for index, (each, right) in enumerate(zip(found, expected, strict=True)):
        pair = (tensor.detach().cpu().double().numpy() for tensor in (each, right))
        assert_close(*pair, TOLERANCE[dtype] * (4 if index else 1))


@pytest.mark.parametrize(
    ("dtype", "last", "options"),
    [
        ("float32", False, {"padding": 1, "deformable_groups": 2, "activation": "relu"}),
        ("float16", True, {"stride": 2, "padding": 1, "bias": False}),
        ("float64", True, {"dilation": (1, 2), "padding": (0, 2), "groups": 2}),
    ],
    ids=str,
)
def test_it_equals_torchvisions_layer(device, dtype, last, options):
    layer, image = shaken(ours.DCN(8, 4, (2, 3), **options)).to(getattr(torch, dtype)), coarse(2, 8, 3, 4)
    wide = copy.deepcopy(layer).double()

    def theirs(image):
        offset, logits = wide.predictor(image).split(12 * wide.deformable_groups, dim=1)
        steps = wide.stride, wide.padding, wide.dilation
        sums = ops.deform_conv2d(image, offset, wide.weight, wide.bias, *steps, logits.sigmoid())
        return sums.relu() if wide.activation else sums

    layout = torch.channels_last if last else torch.contiguous_format
    layer.to(device, memory_format=layout)
    found = with_gradients(layer, layer, image.to(device, layer.weight.dtype, memory_format=layout))
    assert is_joined(found[0])
    assert found[0].is_contiguous(memory_format=layout)
    assert_all_close(found, with_gradients(theirs, wide, image.double()), dtype)


def in_parts(layer):
    return lambda image: layer._convolve(image, *layer.offsets(image))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: ours.DCN3d(2, 3, 2, axes="zx", deformable_groups=2), (1, 2, 2, 3, 3)),
        (lambda: ours.DCN(4, 3, 2, interpolation="cubic", border="reflect"), (1, 4, 3, 3)),
        (lambda: ours.DCN(2, 3, 2).requires_grad_(False), (1, 2, 3, 3)),
        (lambda: ours.DCN(2, 3, 2), (0, 2, 3, 3)),
        (lambda: ours.DCN(3, 3, 2, modulated=False), (2, 3, 3, 3)),
        (lambda: ours.DCN(4, 2, 2, modulated=False, deformable_groups=2, stride=2), (1, 4, 4, 3)),
        (lambda: ours.DCN(2, 3, 2, mask_scale=1.5, activation="relu6"), (1, 2, 3, 3)),
    ],
    ids=["volume", "rule", "frozen", "empty", "no mask", "no mask, in groups", "scaled mask"],
)
def test_it_equals_the_layer_in_parts(device, make, shape):
    layer, image = shaken(make()).to(device), coarse(*shape).to(device)
    found = with_gradients(layer, layer, image)
    assert is_joined(found[0])
    assert_all_close(found, with_gradients(in_parts(layer), layer, image), "float32")


def test_a_repeated_call_takes_new_values(device):
    layer = shaken(ours.DCN(2, 3, 2)).to(device)
    for _ in range(2):
        image = coarse(1, 2, 3, 3).to(device)
        assert_all_close(*(with_gradients(run, layer, image) for run in (layer, in_parts(layer))), "float32")


def test_second_derivatives(device):
    layer, image = shaken(ours.DCN(2, 2, 2)).to(device, torch.float64), coarse(1, 2, 3, 3).to(device, torch.float64)

    def slopes_of(run):
        return lambda image: torch.autograd.grad(run(image).square().sum(), image, create_graph=True)[0]

    found, expected = (with_gradients(slopes_of(run), layer, image) for run in (layer, in_parts(layer)))
    assert_all_close(found, expected, "float64")


def test_autocast_and_a_hook_on_the_predictor(device):
    layer, seen = shaken(ours.DCN(2, 3, 2)).to(device), []
    layer.predictor.register_forward_hook(lambda module, given, result: seen.append(result.dtype) or 0 * result)
    image = coarse(1, 2, 3, 3).to(device)
    with torch.autocast(device, torch.bfloat16):
        result = layer(image)
    assert (is_joined(result), result.dtype, seen) == (False, torch.bfloat16, [torch.bfloat16])
    assert_all_close([result], [torch.conv2d(image, layer.weight / 2, layer.bias)], "bfloat16")


def test_whatever_would_see_the_parts_gets_them(device):
    layer, image = ours.DCN(2, 3, 2).to(device), coarse(1, 2, 3, 3).to(device)
    assert len(nd.viz.record(layer, image)) == 1
    assert not is_joined(layer(image[0]))
    layer.offsets = lambda image: (image.new_zeros(1, 8, 2, 2), None)
    assert_all_close([layer(image)], [torch.conv2d(image, layer.weight, layer.bias)], "float32")


@pytest.mark.parametrize(
    ("make", "shape", "frozen"),
    [
        (lambda: ours.DCN(8, 4, 3, stride=2, padding=1, activation="relu"), (2, 8, 4, 5), []),
        (lambda: ours.DCN(8, 3, 2, dilation=(1, 2), deformable_groups=2), (1, 8, 3, 4), ["weight", "bias"]),
        (lambda: ours.DCN(8, 3, 2), (1, 8, 3, 3), ["conv_offset_mask.weight"]),
        (lambda: ours.DCN(8, 3, 2, bias=False), (1, 8, 3, 3), ["conv_offset_mask.bias"]),
        (lambda: ours.DCN(8, 3, (3, 1), stride=(2, 3), dilation=(2, 1), padding=(3, 0)), (1, 8, 4, 5), []),
        (lambda: ours.DCN3d(8, 3, 2, axes="zx"), (1, 8, 2, 3, 3), []),
        (lambda: ours.DCN(40, 8, (2, 3), padding=(2, 0), dilation=(1, 2)), (2, 40, 2, 6), []),
        (lambda: ours.DCN(64, 8, (1, 3), deformable_groups=2), (1, 64, 2, 4), []),
        (lambda: ours.DCN(8, 8, (1, 3), padding="same").to(memory_format=torch.channels_last), (1, 8, 2, 3), []),
    ],
    ids=[
        "strided",
        "frozen layer",
        "frozen filters",
        "frozen shifts",
        "gaps",
        "volume",
        "more channels than offsets",
        "wide groups",
        "same",
    ],
)
def test_under_autocast_the_predictor_is_part_of_the_node(device, make, shape, frozen):
    layer, image = shaken(make()).to(device), coarse(*shape).to(device)
    for name in frozen:
        layer.get_parameter(name).requires_grad_(False)
    found = with_gradients(torch.autocast(device, torch.float16)(layer), layer, image)
    assert is_joined(found[0])
    assert [each.dtype for each in found] == [torch.float16] + [torch.float32] * (len(found) - 1)
    assert_all_close(found, with_gradients(in_parts(layer), layer, image), "float16")
    with torch.no_grad(), torch.autocast(device, torch.float16):
        assert torch.equal(layer(image), found[0])


def test_a_channels_last_image_in_bfloat16(device):
    layer = shaken(ours.DCN(40, 8, 3, padding=1)).to(device, memory_format=torch.channels_last)
    image = coarse(1, 40, 2, 3).to(device, memory_format=torch.channels_last)
    layer.predictor.weight.data[:, 4:] = 0  # so that bfloat16 holds the offsets
    layer.predictor.bias.data.mul_(4).round_().div_(8).add_(1 / 64)
    found = with_gradients(torch.autocast(device, torch.bfloat16)(layer), layer, image)
    assert is_joined(found[0])
    assert found[1].is_contiguous(memory_format=torch.channels_last)
    assert_all_close(found, with_gradients(in_parts(layer), layer, image), "bfloat16")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("channels", "kernel", "groups"), [(8, 1, 1), (8, 3, 1), (64, 3, 1), (64, 3, 8), (128, 1, 2)])
@pytest.mark.parametrize("items", [8, 128])
def test_a_large_batch_keeps_to_the_limit_on_scratch(channels, kernel, groups, last, items):
    image, moves = Spec.dense((items, channels, 256, 256), "float16", last), 3 * groups * kernel**2
    shapes = [shape for count in (moves, channels) for shape in ((count, channels, kernel, kernel), (count,))]
    passes = training_passes(
        predicted_conv, image, *(Spec.dense(each, "float32") for each in shapes), padding=kernel // 2
    )
    arrays = image.nbytes + sum(spec.nbytes for spec in passes[0].results.values())
    assert passes[1].scratch_bytes(H100) < 256e6 + arrays


def test_a_card_that_cannot_pack_bfloat16(monkeypatch):
    monkeypatch.setattr("numbadcn.cuda.emulator.backend.CARD", TINY._replace(capability=75))
    with nd.use_backend("emulator"):
        test_a_channels_last_image_in_bfloat16("cpu")


def test_second_derivatives_reach_the_predictor_inside_the_node(device):
    wide, image = shaken(ours.DCN(8, 2, 2)).to(device), coarse(1, 8, 3, 3).to(device)
    layer = copy.deepcopy(wide).half()

    def slopes_of(run):
        return lambda image: torch.autograd.grad(run(image).square().sum(), image, create_graph=True)[0]

    found = with_gradients(slopes_of(layer), layer, image.half())
    assert_all_close(found, with_gradients(slopes_of(in_parts(wide)), wide, image), "bfloat16")  # rounded many times


@pytest.mark.parametrize(
    "change",
    [
        lambda predictor: predictor.register_forward_pre_hook(lambda *_: None),
        lambda predictor: predictor.register_full_backward_hook(lambda *_: None),
        lambda predictor: torch.nn.utils.parametrizations.weight_norm(predictor),
        lambda predictor: setattr(predictor, "padding_mode", "reflect"),
        lambda predictor: setattr(predictor, "forward", predictor.forward),
    ],
    ids=["hook", "backward hook", "parametrized", "reflecting", "replaced"],
)
def test_a_predictor_that_does_more_is_called(device, change):
    layer = shaken(ours.DCN(8, 2, 2)).to(device, torch.float16)
    assert is_joined(layer(image := coarse(1, 8, 2, 2).to(device, torch.float16).requires_grad_()))
    change(layer.predictor)
    assert not is_joined(layer(image))


@pytest.mark.gpu
def test_a_loop_of_steps_stays_right_once_it_runs_as_graphs():
    layer = shaken(ours.DCN(16, 8, 3, padding=1)).cuda()
    for step in range(16):
        if step % 6 == 5:  # the same addresses may come back as other allocations
            torch.cuda.empty_cache()
        image = coarse(2, 16, 5, 6).cuda()
        found = [each.cpu() for each in with_gradients(torch.autocast("cuda", torch.float16)(layer), layer, image)]
        with torch.backends.cudnn.flags(allow_tf32=False), nd.use_backend("cpu"):
            assert_all_close(found, with_gradients(in_parts(layer), layer, image), "float16")
    recent = nd.core.waiting.imported("numbadcn.cuda.runtime.driver").gpu(0)._recent
    assert any(not isinstance(each, int) for each in recent.values())
