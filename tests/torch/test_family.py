"""The modules of attention, RoI pooling and transposed convolution, and all that PyTorch does to a model."""

import copy
import io
import pickle

import numpy as np
import pytest

from tests.ops.test_attention import composed

torch = pytest.importorskip("torch")
ours, nn, assert_close = pytest.importorskip("numbadcn.torch"), torch.nn, torch.testing.assert_close

from numbadcn.torch.binding import composites  # noqa: E402
from tests.torch.test_autograd import check_compiled  # noqa: E402
from tests.torch.test_tensors import everywhere  # noqa: E402

ROIS = torch.tensor([[0, 0.5, 1, 4.2, 3], [1, -1, 0, 3, 6.5]])
IMAGE = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))


def shaken(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


class Detector(nn.Module):
    """Its levels are an image and its first two rows. Their sizes come as a list and as a table."""

    def __init__(self, sampling_ratio=2):
        super().__init__()
        self.encoder, self.decoder = ours.MSDeformAttn(4, 2, 2, 2), ours.MSDeformAttn(4, 2, 1, 3, border="replicate")
        self.pools = nn.ModuleList(
            [
                ours.ModulatedDeformRoIPoolPack(2, 4, 5, sampling_ratio=sampling_ratio),
                ours.DCNPooling(1, 2, 1, False, 2, None, 2, 0.1, 3),
                ours.DCNPooling(1, (3, 2), 2, False, (1, 2), None, 2, 0.1, 3),
            ]
        )
        self.register_buffer("rois", ROIS.clone())
        shaken(self)

    def forward(self, image):
        sizes = [tuple(image.shape[2:]), (2, image.shape[3])]
        table = torch.stack([image.new_ones(side).sum() for size in sizes for side in size]).view(2, 2).long()
        tokens = torch.cat([image.flatten(2), image[:, :, :2].flatten(2)], 2).transpose(1, 2)
        boxes = tokens.sigmoid()[:, :, None].expand(-1, -1, 2, -1)
        tokens = self.encoder(tokens, boxes[..., :2], tokens, sizes)
        tokens = self.decoder(tokens, boxes, tokens, table)
        return torch.cat([tokens.flatten(), *(pool(image, self.rois).flatten() for pool in self.pools)])


@everywhere
@pytest.mark.parametrize("numbers", [2, 4])
def test_the_attention_layer_is_deformable_detrs(device, numbers):
    layer, sizes = shaken(ours.MSDeformAttn(6, 2, 3, 2)).double().to(device), [(3, 4), (2, 2)]
    query, tokens, references = (
        torch.rand(2, *shape).double().to(device) for shape in ((5, 6), (16, 6), (5, 2, numbers))
    )
    table, padding = torch.tensor(sizes, device=device), tokens[..., 0] > 0.8
    offsets, at = layer.sampling_offsets(query).view(2, 5, 3, 2, 2, 2), references[:, :, None, :, None]
    locations = at + offsets / table.flip(1)[:, None] if numbers == 2 else at[..., :2] + offsets / 4 * at[..., 2:]
    weights = layer.attention_weights(query).view(2, 5, 3, 4).softmax(3).view(2, 5, 3, 2, 2)
    value = (layer.value_proj(tokens) * ~padding[..., None]).view(2, 16, 3, 2)
    results = (
        layer(query, references, tokens, table, None, padding),
        layer.output_proj(composed(torch, value, sizes, locations, weights)),
    )
    assert_close(*([each, *torch.autograd.grad(each.square().sum(), list(layer.parameters()))] for each in results))


def test_attention_starts_with_each_head_looking_its_own_way():
    state = ours.MSDeformAttn(8, 3, 4, 2).state_dict()
    assert_close(
        state["sampling_offsets.bias"].view(4, 3, 2, 2)[:, 2, 1], torch.tensor([[2.0, 0], [0, 2], [-2, 0], [0, -2]])
    )
    assert {key for key, each in state.items() if each.any()} == {
        "sampling_offsets.bias",
        "value_proj.weight",
        "output_proj.weight",
    }


@everywhere
def test_autocast_leaves_the_locations_in_float32(device):
    layer, tokens = ours.MSDeformAttn(1, 1, 1, 1, device=device), torch.arange(1024.0, device=device).view(1, -1, 1) % 2
    nn.init.ones_(layer.value_proj.weight), nn.init.ones_(layer.output_proj.weight)
    with torch.autocast(device, torch.bfloat16):
        found = layer(tokens[:, :1], tokens.new_tensor([[[[999.75 / 1024, 0.5]]]]), tokens, [(1, 1024)])
    assert (found.dtype, found.item()) == (torch.bfloat16, 0.25)


@pytest.mark.parametrize(
    ("layer", "plain", "factor", "keys"),
    [
        (ours.DeformRoIPoolPack(2, 4, 3), ours.DeformRoIPool(2), 1, "offset_fc.0 offset_fc.2 offset_fc.4"),
        (
            ours.ModulatedDeformRoIPoolPack(2, 4, 3),
            ours.DeformRoIPool(2),
            0.5,
            "offset_fc.0 offset_fc.2 offset_fc.4 mask_fc.0 mask_fc.2",
        ),
        (
            ours.DCNPooling(1, 2, 4, False, trans_std=0.1),
            ours.DCNv2Pooling(1, 2, 4, True),
            0.5,
            "offset_mask_fc.0 offset_mask_fc.2 offset_mask_fc.4",
        ),
    ],
    ids=range(3),
)
def test_self_predicting_pools_start_as_plain_ones_and_learn(layer, plain, factor, keys):
    assert list(layer.state_dict()) == [f"{key}.{end}" for key in keys.split() for end in ("weight", "bias")]
    assert_close(result := layer(IMAGE, ROIS), factor * plain(IMAGE, ROIS))
    assert torch.autograd.grad(result.square().sum(), list(layer.parameters())[5])[0].any()
    assert layer(IMAGE, ROIS[:0]).shape == (0, 4, 2, 2)


def test_a_sensitive_pool_keeps_ints_as_ints_and_pairs_as_tuples():
    layers = ours.DCNv2Pooling(1, np.int64(2), 1, False, 2), ours.DCNPooling(1, [6, 2], 2, False, [2, 1])
    assert [(each.pooled_size, each.group_size, each.part_size) for each in layers] == [
        (2, 2, 2),
        ((6, 2), (2, 1), (6, 2)),
    ]
    assert [layers[1](IMAGE, rois).shape for rois in (ROIS, ROIS[:0])] == [(2, 2, 6, 2), (0, 2, 6, 2)]
    assert ours.DCNPooling(1, 2, 4, False, part_size=(2, 2))(IMAGE, ROIS).shape == (2, 4, 2, 2)
    with pytest.raises(ValueError, match=r"part_size is \(2, 6\); expected \(6, 2\)"):
        ours.DCNPooling(1, (6, 2), 4, False, part_size=(2, 6))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_transposed_layer_loads_pytorchs_and_starts_as_it(dims):
    plain, layer = (
        getattr(*each)(4, 6, 3, 2, 1, groups=2)
        for each in ((nn, f"ConvTranspose{dims}d"), (ours, f"DeformConvTranspose{dims}d"))
    )
    layer.load_state_dict(plain.state_dict())
    input, offset = torch.randn(2, 4, *[3] * dims), torch.zeros(2, dims * 3**dims, *[3] * dims)
    assert_close(layer(input, offset, output_size=[6] * dims), plain(input, [6] * dims))


@pytest.mark.parametrize("ratio", [0, 2])
def test_the_composite_pools_wild_boxes_as_the_kernels_do(ratio):
    rois = torch.cat([ROIS, torch.tensor([[0, 0, torch.nan, 3, 3], [0, -9, 0, 1e9, 3]])])
    options = {"output_size": (2, 1), "spatial_scale": 1, "sampling_ratio": ratio, "gamma": 0.1, "backend": None}
    found = composites.aligned_pool(IMAGE, rois, None, **options)
    assert_close(found, ours.deform_roi_pool(IMAGE, rois, None, **options), equal_nan=True)


@pytest.mark.parametrize(
    ("device", "backend"),
    [pytest.param("cpu", "aot_eager", marks=pytest.mark.slow), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_a_detector_compiles_once_for_all_sizes(device, backend):
    images = [torch.randn(shape).to(device).double() for shape in ((2, 4, 5, 7), (3, 4, 9, 6))]
    check_compiled(Detector(0).to(device).double(), images, backend)


def exported(model):
    torch.export.save(torch.export.export(model, (IMAGE,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(
    "store", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), exported], ids=range(3)
)
def test_a_stored_detector_runs_and_trains(store):
    models = Detector(), store(Detector())
    results = [each(IMAGE.flip(0)) for each in models]
    assert_close(*results)
    sum(results).square().sum().backward()
    assert_close(*(each.encoder.sampling_offsets.weight.grad for each in models))


def in_onnx(model, dynamo, *inputs):
    runtime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    file = io.BytesIO()
    if dynamo:
        torch.onnx.export(model.eval(), inputs, input_names=["input"], verbose=False).save(file)
    else:
        torch.onnx.export(model.eval(), inputs, file, dynamo=False, opset_version=19, input_names=["input"])
    return runtime.InferenceSession(file.getvalue())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_an_export_to_onnx_runs(dynamo):
    (found,) = in_onnx(model := Detector(), dynamo, IMAGE).run(None, {"input": IMAGE.flip(0).numpy()})
    np.testing.assert_allclose(found, model(IMAGE.flip(0)).detach(), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_what_onnx_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="sampling_ratio is 0"):
        in_onnx(ours.DeformRoIPool(2), False, IMAGE, ROIS)


@pytest.mark.gpu
def test_a_cuda_graph_of_a_training_step_follows_its_boxes():
    model, image, graph = Detector(0).cuda(), IMAGE.cuda(), torch.cuda.CUDAGraph()

    def step():
        return torch.autograd.grad(model(image).square().sum(), list(model.parameters()))

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        found = step()
    image.mul_(0.5), model.rois[:, 3:].mul_(3)
    graph.replay()
    assert_close(found, step(), rtol=1e-4, atol=1e-4)
