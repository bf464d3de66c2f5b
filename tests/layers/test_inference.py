"""`numbadcn.layers`, other than the deformable ones: each against the operations that it stands for."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import layers
from numbadcn.core.specs import Spec
from numbadcn.cpu.forward import product
from numbadcn.problems import Operands
from numbadcn.problems.network import in_order
from tests.cases import assert_close, batch_norm, channels_last, normalised, random_array
from tests.runners import H100, Emulated, runner_params

EXACT = {"backend": "reference"}


@pytest.mark.parametrize(
    ("kind", "operation", "weight", "options"),
    [
        (layers.Conv2d, nd.conv2d, (10, 2, 2, 3), {"groups": 2, "stride": (2, 1), "padding": 1}),
        (layers.Conv3d, nd.conv3d, (10, 4, 1, 2, 2), {"dilation": (1, 1, 2)}),
        (
            layers.ConvTranspose3d,
            nd.conv_transpose3d,
            (4, 10, 1, 1, 3),
            {"stride": (1, 2, 2), "output_padding": (0, 1, 0)},
        ),
    ],
)
def test_convolution_with_batch_norm(plain_runner, kind, operation, weight, options):
    image, norm = random_array(1, 4, *(1, 2, 4)[-len(weight) + 2 :]), batch_norm(10)
    arguments = {"weight": random_array(*weight), "bias": random_array(10)} | options
    result = plain_runner(kind(**arguments, batch_norm=norm, activation="relu"), input=image)
    assert_close(result, np.maximum(normalised(operation(image.astype("f8"), **arguments, **EXACT), norm), 0))


def test_the_ragged_layer(plain_runner):
    weight, norm = random_array(3, 4 * 6), batch_norm(3)
    layer = layers.VarConv2d(weight, None, 2, kernel_size=(2, 3), batch_norm=norm)
    for sizes in ([(3, 4), (0, 1), (1, 2)], [(4, 3), (1, 0), (2, 1)]):  # the same totals, and so the same plan
        batch = nd.Ragged.from_list(random_array(4, *size) for size in sizes)
        plain = nd.var_conv2d(batch, weight, None, 2, kernel_size=(2, 3), **EXACT)
        expected = nd.Ragged.from_list(normalised(item[None], norm)[0] for item in plain)
        assert_close(plain_runner(layer, input=batch).data, expected.data)


WEIGHTS = random_array(8, 8, 1, 1), random_array(3, 8, 2, 2) / 2, random_array(5, 8, 1, 3) / 2, random_array(6, 32) / 4


def block():
    """The last branches start at channels 11 and 16, so one is misaligned."""
    inner = layers.Concat(layers.Conv2d(WEIGHTS[1], padding="same"), layers.Conv2d(WEIGHTS[2], padding="same"))
    chain = layers.Sequential(layers.AvgPool2d(3, 1, 1), layers.Conv2d(WEIGHTS[0], activation="relu"), inner)
    return layers.Concat(layers.Conv2d(WEIGHTS[0]), chain, layers.MaxPool2d(3, 1, 1), layers.Conv2d(WEIGHTS[0]))


def block_by_operations(image):
    with nd.use_backend("reference"):
        image = image.astype("f8")
        hidden = nd.conv2d(nd.avg_pool2d(image, 3, 1, 1), WEIGHTS[0], activation="relu")
        inner, plain = (
            [nd.conv2d(hidden, weight, padding="same") for weight in WEIGHTS[1:3]],
            nd.conv2d(image, WEIGHTS[0]),
        )
        return np.concatenate([plain, *inner, nd.max_pool2d(image, 3, 1, 1), plain], axis=1)


@pytest.mark.parametrize("runner", runner_params("reference", "cpu", "emulated-wgmma", "gpu-explicit", "gpu-wgmma"))
@pytest.mark.parametrize(("dtype", "last"), [("float32", False), ("float16", True)])
def test_branches_write_into_their_slices(runner, dtype, last):
    image = (channels_last if last else np.asarray)(random_array(2, 8, 2, 3).astype(dtype))
    result = runner(block(), input=image)
    assert (np.moveaxis(result, 1, -1) if last else result).flags.c_contiguous
    assert result.dtype == dtype
    assert_close(result, block_by_operations(image))


def network():
    return layers.Sequential(block(), layers.GlobalAvgPool2d(), layers.Linear(WEIGHTS[3], np.arange(6)))


@pytest.mark.parametrize("runner", runner_params("reference", "cpu", "emulated-explicit", "gpu-wgmma"))
@pytest.mark.parametrize("batch", [0, 2])
def test_the_head(runner, batch):
    image = random_array(batch, 8, 2, 3)
    assert_close(runner(network(), input=image), block_by_operations(image).mean(axis=(2, 3)) @ WEIGHTS[3].T + range(6))
    np.testing.assert_array_equal(layers.GlobalMaxPool2d()(image), image.max(axis=(2, 3)))
    assert network().output_shape(image.shape) == (batch, 6)


@pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-wgmma"))
def test_a_large_batch_goes_in_slices(monkeypatch, runner):
    monkeypatch.setattr("numbadcn.layers._base._ARENA_BYTES", 1000)
    image, model = random_array(3, 8, 1, 3)[::-1], network()
    assert_close(runner(model, input=image), block_by_operations(image).mean(axis=(2, 3)) @ WEIGHTS[3].T + range(6))
    assert model._network(Operands(Spec.dense((90, 8, 1, 3), "float32")), None).arena_bytes < 2000


def test_weights_are_copied_and_packed_once():
    weight = random_array(4, 4, 3, 3)
    layer, expected = layers.Conv2d(weight), nd.conv2d(random_array(1, 4, 5, 5), weight)
    weight[...] = np.nan
    with mock.patch.object(product, "_pack", wraps=product._pack) as pack:
        results = [layer(random_array(1, 4, side, side)) for side in (5, 6, 5)]
    assert pack.call_count == 1
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        np.testing.assert_array_equal(twin(random_array(1, 4, 5, 5)), results[0])
    assert_close(results[2], expected.astype("f8"))


def test_on_a_gpu_a_call_packs_nothing():
    runner = Emulated(None, H100)
    runner(layers.Conv2d(WEIGHTS[0], batch_norm=batch_norm(8), activation="relu"), input=random_array(1, 8, 2, 2))
    assert [step.kernel.name for step in in_order(runner.program.steps)] == ["fused.convolve"]


def test_reprs():
    conv = layers.Conv2d(WEIGHTS[2], np.ones(5), 2, "same", batch_norm=batch_norm(5), activation="relu")
    assert repr(layers.Sequential(conv, layers.Concat(layers.AvgPool2d(3, 1, 1)), layers.Linear(WEIGHTS[3]))) == (
        "Sequential(\n"
        "    Conv2d(8, 5, kernel_size=(1, 3), stride=2, padding='same', bias=True, batch_norm=True, "
        "activation='relu'),\n"
        "    Concat(\n        AvgPool2d(kernel_size=3, stride=1, padding=1, count_include_pad=True),\n    ),\n"
        "    Linear(32, 6),\n)"
    )


REFUSED = [
    (lambda: layers.Conv2d(WEIGHTS[3]), ValueError, r"weight has shape \(6, 32\)"),
    (lambda: layers.Conv2d(WEIGHTS[0], np.ones(3)), ValueError, r"bias has shape \(3,\); expected \(8,\)"),
    (lambda: layers.Conv2d(WEIGHTS[0], stride=0), ValueError, "stride has 0"),
    (lambda: layers.Conv2d(WEIGHTS[0], activation="gelu"), ValueError, "activation is 'gelu'"),
    (lambda: layers.Conv2d(WEIGHTS[0], batch_norm=batch_norm(3)), ValueError, "batch_norm has 3 channels; expected 8"),
    (lambda: layers.Conv2d(WEIGHTS[0], batch_norm=True), TypeError, "batch_norm is a bool"),
    (lambda: layers.ConvTranspose3d(np.ones((1,) * 5), output_padding=1), ValueError, "output_padding is"),
    (lambda: layers.BatchNorm(*np.float32([[1], [0], [0], [-1]])), ValueError, "running_var has -1.0 at 0"),
    (lambda: layers.MaxPool2d(2, padding=2), ValueError, "padding has 2"),
    (lambda: layers.Sequential(), ValueError, "no layers"),
    (lambda: layers.Sequential(block(), abs), TypeError, "layer 1 is a builtin"),
    (lambda: block()(np.ones((1, 7, 3, 3))), ValueError, r"input has shape \(1, 7, 3, 3\); expected \(N, 8, H, W\)"),
    (lambda: layers.Concat(block(), layers.MaxPool2d(2)).output_shape((1, 8, 4, 4)), ValueError, "expected one size"),
    (lambda: layers.Linear(WEIGHTS[3])(np.ones(32)), ValueError, r"expected \(N, 32\)"),
    (lambda: layers.GlobalAvgPool2d()(np.ones((1, 1, 0, 2))), ValueError, "at least one pixel"),
    (lambda: layers.VarConv2d(WEIGHTS[0])(nd.Ragged.from_list([], 3)), ValueError, "batch has 3 channels; expected 8"),
    (lambda: block().capture(np.ones((1, 8, 3, 3))), ValueError, "input is on the host"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cupy", "torch", "numba"])
def test_a_graph_replays_on_new_images(kind):
    library = pytest.importorskip("numba.cuda" if kind == "numba" else kind)
    upload = {"numba": "to_device", "cupy": "asarray"}.get(kind)
    upload = getattr(library, upload) if upload else lambda array: library.tensor(array, device="cuda")
    model, images = network(), [random_array(3, 8, 9, 9) + shift for shift in range(3)]
    graph = model.capture(upload(images[0]))
    for image, result in zip(images, [graph(upload(image)) for image in images], strict=True):
        assert_close(nd.core.arrays.to_host("result", result), model(image.astype("f8"), **EXACT))
    with pytest.raises(ValueError, match=r"input is a float32 .* \(1, 8, 9, 9\); expected .* \(3, 8, 9, 9\)"):
        graph(upload(images[0][:1]))


@pytest.mark.gpu
def test_a_capture_traces_once_and_a_replay_takes_integers_in_any_layout(torch):
    layer, image = layers.MaxPool2d(2), torch.arange(96, device="cuda").view(2, 3, 4, 4)
    with mock.patch.object(layer, "_trace", wraps=layer._trace) as trace:
        graph = layer.capture(image)
        for each in (image, image.float().mT):
            assert torch.equal(graph(each), torch.max_pool2d(each.float(), 2))
    assert trace.call_count == 1


@pytest.mark.gpu
def test_a_layer_in_pytorchs_graph_and_on_a_side_stream(torch):
    model, image = network(), torch.randn(3, 8, 9, 9, device="cuda")
    ours = model.capture(image)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(image)
    image.normal_()
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        others = model(image), ours(image)
    torch.cuda.synchronize()
    assert all(torch.equal(result, other) for other in others)
    assert nd.explain(model, image).backend == "cuda"
