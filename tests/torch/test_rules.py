"""Users' rules and given points in PyTorch: derivatives, compilers, exports, modules and the builders of points."""

import copy
import io
import math
import pickle

import numpy as np
import pytest

import numbadcn as nd
from tests.sampling.examples import RULES, lanczos, straight_through, wrap_right

torch = pytest.importorskip("torch")
ours, nn, assert_close = pytest.importorskip("numbadcn.torch"), torch.nn, torch.testing.assert_close

RULE = RULES["lanczos"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def ragged_call(data, offset, weight, **rule):
    batch, moves = (nd.Ragged.from_lod(each, [[0, 2, 3], [0, 2, 4]], count) for each, count in ((data, 1), (offset, 2)))
    return ours.var_conv2d(batch, weight, offset=moves, **rule).data


CALLS = {  # the function, and its tensors' shapes
    "1d": (ours.deform_conv1d, (1, 2, 4), (1, 2, 3), (2, 2, 2)),
    "2d": (ours.deform_conv2d, (1, 2, 3, 3), (1, 4, 3, 2), (2, 2, 1, 2)),
    "3d": (
        lambda *given, **rule: ours.deform_conv3d(*given, axes="zx", **rule),
        (1, 1, 2, 2, 2),
        (1, 2, 2, 2, 2),
        (1, 1, 1, 1, 1),
    ),
    "columns": (lambda *given, **rule: ours.deform_im2col(*given, (1, 2), **rule), (1, 2, 2, 3), (1, 4, 2, 2)),
    "dcnv4": (lambda *given, **rule: ours.dcnv4(*given, 1, **rule), (1, 2, 3, 2), (1, 2, 3, 3)),
    "ragged": (ragged_call, (6,), (12,), (2, 1, 1, 1)),
    "sample": (ours.sample, (2, 2, 3, 3), (1, 1, 2, 3, 2), (2, 2, 2, 3)),
    "sample_conv": (ours.sample_conv, (1, 2, 5), (1, 2, 2, 2, 2, 1), (3, 2, 2)),
}


def call_of(name, device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return CALLS[name][0], [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in CALLS[name][1:]]


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    function, tensors = call_of(name)
    assert torch.autograd.gradcheck(lambda *given: function(*given, **RULE), tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *given: function(*given, **RULE), tensors, fast_mode=True)


@pytest.mark.parametrize("rule", [straight_through, lanczos, "cubic"], ids=["given slope", "lanczos", "cubic"])
def test_second_derivatives_start_from_the_kernels_own_slope_on_whole_pixels(rule):
    signal, points = (
        torch.randn(1, 1, 6, dtype=torch.float64, requires_grad=True),
        torch.full((1, 1, 1, 1, 1), 2.0, requires_grad=True),
    )
    (slope,) = torch.autograd.grad(ours.sample(signal, points, interpolation=rule), points, create_graph=True)
    by_signal, by_points = torch.autograd.grad(slope, (signal, points))
    assert_close((by_signal * signal).sum().float(), slope.sum())  # as the slope is linear in the signal
    assert by_points.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["1d", "2d", "columns", "sample", "sample_conv"])
def test_compiling_whole_and_again_after_an_edit(name, device):
    function, tensors = call_of(name, device, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if name == "sample" else "aot_eager")
    for rule in (RULE, {"interpolation": "linear"}, {"interpolation": straight_through}):
        results = [each(*tensors, **rule) for each in (compiled, function)]
        assert_close(*([each, *torch.autograd.grad(each.square().sum(), tensors)] for each in results))


@pytest.mark.parametrize("name", ["sample", "sample_conv"])
def test_the_operators_keep_their_promises(name):
    tensors = call_of(name)[1]
    rest = (None,) if name == "sample" else (None,) * 6
    tests = "test_schema", "test_faketensor", "test_autograd_registration"
    torch.library.opcheck(getattr(torch.ops.numbadcn, name).default, (*tensors, *rest), test_utils=tests)
    grad, wanted = torch.ones_like(CALLS[name][0](*tensors)), [True] * 3 + [False] * (2 * len(rest) // 6)
    arguments = grad, *(each.detach() for each in tensors), *rest, wanted
    torch.library.opcheck(getattr(torch.ops.numbadcn, f"{name}_backward").default, arguments, test_utils=tests)


class Turning(nn.Module):
    """Both kinds of operator, under rules that cannot be imported by name."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rule = nd.interpolation(lambda t: np.exp(-t * t), width=3, normalize=True)
        self.first, self.angle = (
            ours.DCN(4, 4, 3, padding=1, interpolation="cubic", border=wrap_right),
            nn.Conv2d(4, 1, 1),
        )
        self.weight = nn.Parameter(torch.randn(2, 4, 4))
        nn.init.normal_(self.first.predictor.weight, std=0.2)

    def forward(self, input):
        plain = ours.window_points((5, 6), 2, padding="same", device=input.device)
        points = ours.rotate_points(plain, self.angle(input))
        return ours.sample_conv(
            self.first(input), points, self.weight, interpolation=self.rule, border=("reflect", "circular")
        )


IMAGE = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))


def exported(model):
    torch.export.save(torch.export.export(model, (IMAGE,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(
    "store",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        exported,
        pytest.param(
            lambda model: torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["copied", "pickled", "exported", "compiled"],
)
def test_a_stored_model_runs_and_trains(store):
    models = Turning(), store(Turning())
    results = [each(IMAGE) for each in models]
    assert_close(*results)
    sum(results).square().sum().backward()
    assert_close(models[0].angle.weight.grad, models[1].angle.weight.grad)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_an_export_to_onnx_runs(dynamo):
    runtime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    model, file = Turning().eval(), io.BytesIO()
    if dynamo:
        torch.onnx.export(model, (IMAGE,), input_names=["input"], verbose=False).save(file)
    else:
        torch.onnx.export(model, (IMAGE,), file, dynamo=False, opset_version=19, input_names=["input"])
    (found,) = runtime.InferenceSession(file.getvalue()).run(None, {"input": IMAGE.flip(0).numpy()})
    np.testing.assert_allclose(found, model(IMAGE.flip(0)).detach(), atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_leaves_the_points_in_float32(device):
    signal, points = (
        torch.arange(600.0, device=device)[None, None] % 2,
        torch.full((1, 1, 1, 1, 1), 500.25, device=device),
    )
    with torch.autocast(device, torch.bfloat16):
        found = ours.sample(signal, ours.affine_points(points, torch.ones(1, 1, 1, device=device)))
    assert (found.dtype, found.item()) == (torch.bfloat16, 0.25)


@pytest.mark.gpu
def test_a_cuda_graph_of_a_training_step():
    model, image, graph = Turning().cuda(), IMAGE.cuda(), torch.cuda.CUDAGraph()

    def step():
        return torch.autograd.grad(model(image).square().sum(), [model.weight, model.angle.weight])

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        found = step()
    image.mul_(0.5)
    graph.replay()
    assert_close(found, step(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_making_any_convolution_deformable_keeps_its_output(dims, mode):
    plain, input = getattr(nn, f"Conv{dims}d")(2, 3, 3, padding=2, padding_mode=mode), torch.randn(2, 2, *[4] * dims)
    expected, model = plain(input), nn.Sequential(plain)
    if dims != 2:
        with pytest.warns(UserWarning, match=rf"dims=\({dims},\) would take"):
            assert type(ours.make_deformable(copy.deepcopy(model))[0]) is type(plain)
    ours.make_deformable(model, dims=(1, 2, 3), modulated=True, interpolation="cubic")
    assert type(plain).__name__ == ("DCN1d", "DCN", "DCN3d")[dims - 1]
    assert_close(result := model(input), expected)
    result.square().sum().backward()
    assert plain.predictor.weight.grad.abs().min() > 0


@torch.no_grad()
def test_a_self_predicting_video_layer():
    layer, video = ours.DCN3d(2, 3, 3, padding=1, deformable_groups=2, axes="yx", **RULE), torch.randn(1, 2, 3, 4, 4)
    nn.init.normal_(layer.predictor.weight, std=0.1)
    offset, mask = layer.offsets(video)
    assert (offset.shape[1], mask.shape[1]) == (108, 54)
    assert_close(
        layer(video),
        nd.deform_conv3d(
            video, offset, layer.weight, layer.bias, 1, 1, 1, mask, axes="yx", **RULE, backend="reference"
        ),
    )
    assert "lanczos" in repr(layer)


def test_an_inference_layer_takes_a_trained_ones_rule(tmp_path):
    trained = Turning().first
    layer = nd.layers.DCN.from_state_dict(trained.state_dict(), interpolation="cubic", border=wrap_right)
    assert_close(pickle.loads(pickle.dumps(layer))(IMAGE), trained(IMAGE))
    with pytest.raises(ValueError, match=r"'cubic'.*expected linear interpolation"):
        layer.to_tkdnn(tmp_path / "main.bin", tmp_path / "offset.bin")


def test_the_builders_of_points():
    plain, ones = ours.window_points((5, 6), 3, 2, 1), torch.ones(2, 1, 3, 3)
    assert_close(plain.double().numpy(), nd.window_points((5, 6), 3, 2, 1))
    turned = ours.rotate_points(plain, ones * math.pi / 2, 2.0)
    assert_close(turned[1, 0, 5, 1, 1], torch.tensor([4.0, 2.0]))  # the tap to the right of (2, 2) is now below it
    assert_close(turned, ours.affine_points(plain, ones * torch.tensor([0, 2, -2, 0])[:, None, None]))
    assert_close(ours.flow_points(plain, torch.cat([ones, 3 * ones], 1))[0], plain[0] + torch.tensor([1, 3]))
    snake = ours.snake_points(torch.tensor([1.0, 2, 9, 4, 8]).view(1, 5, 1, 1))
    assert snake.view(5, 2).T.tolist() == [[3, 2, 0, 4, 12], [-2, -1, 0, 1, 2]]
    with pytest.raises(ValueError, match=r"flow has shape \(2, 1, 3, 3\)"):
        ours.flow_points(plain, ones)


def test_a_spheres_taps_are_equally_far_from_their_centre_everywhere():
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    y, x = ours.sphere_points((9, 18), 3, scale=scale, dtype=torch.float64)[0, 0].unbind(-1)
    polar, turn = (y + 0.5) * math.pi / 9, x * math.pi / 9
    places = torch.stack([polar.cos(), polar.sin() * turn.cos(), polar.sin() * turn.sin()])
    cosines = (places * places[:, 4:5]).sum(0)[1::2]
    assert_close(cosines, torch.full_like(cosines, math.cos(math.atan(2 * math.tan(math.pi / 9)))))
    assert_close(torch.stack([y[4], x[4]], -1), ours.window_points((9, 18), 1, dtype=torch.float64)[0, 0, 0])
    assert torch.autograd.grad(cosines.sum(), scale)[0] < 0


def test_recorded_layers_have_their_rule():
    (layer,) = nd.viz.record(Turning().first, IMAGE)
    single = IMAGE[:1, :1], torch.tensor(layer.offset[:1]), torch.ones(1, 1, 3, 3)
    expected = ours.deform_conv2d(
        *single, padding=1, mask=torch.tensor(layer.mask[:1]), interpolation="cubic", border=wrap_right
    )
    np.testing.assert_allclose((layer.footprint((1, 5)) * IMAGE[0, 0].numpy()).sum(), expected[0, 0, 1, 5], 1e-5)
