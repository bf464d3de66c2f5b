"""Graphs that are composed by hand: their results, what is fused, and what is refused."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

import numbadcn as nd
from numbadcn import layers
from numbadcn.core.specs import Spec
from numbadcn.cpu.forward import functions
from numbadcn.cpu.runtime import rowwise
from numbadcn.ops.explaining import prepare
from numbadcn.problems.network import Fork, in_order
from tests.cases import TOLERANCE, assert_close, assert_same_wild, batch_norm, channels_last, normalised, random_array
from tests.layers.graphs import CHOOSING, FUNCTIONS, RandomGraph, calls_of, run
from tests.runners import H100, RUNNERS, Emulated, OnGpu


def check_random_graph(runner, seed, **sizes):
    graph = RandomGraph(seed, dtype := ("float32", "float16")[seed % 2], **sizes)
    results = run(runner, graph.model, channels_last(graph.image) if seed % 4 > 1 else graph.image)
    for result, expected in zip(results, graph.expected, strict=True):
        assert result.dtype == dtype
        assert_close(result, expected, 3 * TOLERANCE[dtype])  # up to a dozen roundings add up


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_random_graphs(backend, seeds):
    for seed in seeds:
        check_random_graph(RUNNERS[backend], seed, sides=(4, 6) if seed % 3 else (11, 14))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_random_graphs_emulated(seed):
    check_random_graph(Emulated(None, H100), seed, sides=(2, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_on_a_gpu(seed):
    check_random_graph(OnGpu(None, guard_bytes=256), seed, sides=(19, 22), widths=(8, 64))


def test_runs_on_the_cpu_leave_nothing_for_one_another():
    """They share an arena and repeat their jobs, also from several threads, and once caches have let go of code."""
    graphs = [RandomGraph(seed, "float32", steps=14, sides=(11, 14)) for seed in range(12)]

    def check(graph):
        graph.model(np.full_like(graph.image, np.nan), backend="cpu")
        for result, expected in zip(graph.model(graph.image.copy(), backend="cpu"), graph.expected, strict=True):
            assert_close(result, expected)

    list(map(check, graphs))
    for cache in (functions.function_code, rowwise.compile_rowwise):
        cache.cache_clear()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, graphs * 3))


WEIGHT, NORM, RELU = random_array(8, 8, 3, 3) / 8, batch_norm(8), layers.Activation("relu")


def residual_block(image):
    hidden = RELU(layers.Affine(*NORM.folded())(layers.Conv2d(WEIGHT, padding=1)(image)))
    return RELU(layers.Affine(*NORM.folded())(layers.Conv2d(WEIGHT[::-1], padding=1)(hidden)) + image)


def residual_block_by_operations(image):
    hidden = np.maximum(normalised(nd.conv2d(image, WEIGHT, padding=1, backend="reference"), NORM), 0)
    return np.maximum(normalised(nd.conv2d(hidden, WEIGHT[::-1], padding=1, backend="reference"), NORM) + image, 0)


@pytest.mark.parametrize(("dtype", "last"), [("float32", False), ("float16", True)])
def test_a_residual_is_added_in_the_store_on_every_path(plain_runner, dtype, last):
    image, start = (channels_last if last else np.asarray)(random_array(2, 8, 2, 3).astype(dtype)), layers.Input()
    model = layers.Model(start, residual_block(start))
    assert_close(run(plain_runner, model, image), residual_block_by_operations(image.astype("f8")))
    assert len(calls_of(model, image.shape)) == 2


@pytest.mark.parametrize("path", ["explicit", "staged", "fused"])
@pytest.mark.parametrize("kind", [Emulated, pytest.param(OnGpu, marks=pytest.mark.gpu)], ids=["emulated", "gpu"])
def test_a_shortcut_is_written_where_its_sum_will_be(kind, path):
    image, start = channels_last(random_array(1, 128, 1, 3).astype("f2")), layers.Input()
    weights = random_array(2, 8, 128, 1, 1).astype("f2")
    model = layers.Model(start, layers.Conv2d(weights[0])(start) + layers.Conv2d(weights[1])(start))
    first, second = calls_of(model, image.shape)
    assert first.output == second.operands.residual == second.output
    assert_close(
        run(kind(path), model, image), nd.conv2d(image.astype("f8"), weights.sum(0, "f8"), backend="reference")
    )


@pytest.mark.parametrize("runner", CHOOSING)
@pytest.mark.parametrize(("channels", "filters", "side"), [(16, 72, 3), (256, 8, 1), (3, 9, 2)])  # whole, parts, narrow
def test_a_residual_beside_a_deformable_layer(monkeypatch, runner, channels, filters, side):
    monkeypatch.setattr("numbadcn.cuda.plans.paths.narrow._LEAST_THREADS", 0)
    image, residual = (random_array(1, count, side, side).astype("f2") for count in (channels, filters))
    weights = (
        random_array(filters, channels, 3, 3).astype("f2") / 16,
        random_array(27, channels, 3, 3).astype("f2") / 64,
    )
    starts, dcn = (layers.Input(), layers.Input()), layers.DCN(weights[0], None, weights[1], padding=1)
    model = layers.Model(starts, layers.Activation("silu")(dcn(starts[0]) + starts[1]))
    expected = FUNCTIONS["silu"](dcn(image.astype("f8"), backend="reference") + residual)
    assert_close(run(runner, model, channels_last(image), channels_last(residual)), expected)


@pytest.mark.parametrize("runner", CHOOSING)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("channels", "groups", "kernel", "stride", "padding"),
    [(8, 8, 4, 2, 1), (16, 16, 8, 4, 2), (5, 5, 3, 2, 1), (6, 3, (2, 4), (2, 3), 0), (8, 1, 4, 2, 1), (8, 8, 1, 2, 0)],
)
def test_a_transposed_layer_with_a_residual(runner, dtype, channels, groups, kernel, stride, padding, torch):
    image = channels_last(random_array(2, channels, 2, 3).astype(dtype))
    weight = random_array(channels, channels // groups, *np.broadcast_to(kernel, 2).tolist()).astype(dtype)
    given = weight, random_array(channels), stride, padding, 0, groups
    tensors = (torch.tensor(each).double() for each in (image, *given[:2]))
    expected = torch.conv_transpose2d(*tensors, *given[2:]).numpy()
    residual, starts = channels_last(random_array(*expected.shape).astype(dtype)), (layers.Input(), layers.Input())
    model = layers.Model(starts, layers.ConvTranspose2d(*given)(starts[0]) + starts[1])
    assert_close(run(runner, model, image, residual), expected + residual)


def test_a_predictor_with_its_split_and_sigmoid_is_a_dcn():
    start, predictor = layers.Input(), random_array(27, 8, 3, 3) / 8
    first, second, logits = layers.Split([9, 9, 9])(layers.Conv2d(predictor, padding=1)(start))
    moves = layers.concatenate([first, second]), 2 * layers.Activation("sigmoid")(logits)
    deformed = layers.DeformConv2d(WEIGHT, np.ones(8), padding=1)(start, *moves)
    model = layers.Model(start, RELU(layers.Affine(*NORM.folded())(deformed)))
    dcn = layers.DCN(WEIGHT, np.ones(8), predictor, padding=1, mask_scale=2, batch_norm=NORM, activation="relu")
    ours, theirs = ([call.problem for call in calls_of(each, (2, 8, 5, 6))] for each in (model, dcn))
    assert ours == theirs and ours[0].output.dtype == "float32"
    assert_close(model(image := random_array(2, 8, 5, 6)), dcn(image.astype("f8"), backend="reference"))


def test_a_concatenation_copies_nothing_and_heads_run_side_by_side():
    start = layers.Input()
    first = layers.Conv2d(WEIGHT)(start)
    root = layers.Conv2d(random_array(8, 16, 1, 1))(layers.concatenate([residual_block(first), first]))
    model = layers.Model(start, [layers.Activation("sigmoid")(layers.Conv2d(WEIGHT)(root)) for _ in range(3)])
    assert [call.problem.family for call in calls_of(model, (2, 8, 9, 9))] == ["grid"] * 7
    heads = prepare(model, Spec.dense((2, 8, 9, 9), "float16", True)).tasks[0].problem.steps[-1]
    assert isinstance(heads, Fork) and len(heads.branches) == 3


@pytest.mark.parametrize("runner", CHOOSING)
def test_a_growing_list_of_features_is_joined_once(runner):
    """DenseNet joins all that came before at each layer. Copies of those would grow with the square of the depth."""
    start, image = layers.Input(), random_array(2, 8, 3, 4).astype("f4")
    nodes, arrays = [start], [image]
    for weight in (random_array(8, 8 * count, 1, 1) / 4 for count in (1, 2, 3, 4)):
        nodes.append(layers.Conv2d(weight)(layers.concatenate(nodes) if nodes[1:] else start))
        arrays.append(nd.conv2d(np.concatenate(arrays, 1), weight, backend="reference"))
    middle = layers.Activation("relu")(layers.concatenate(nodes[2:4]))
    model = layers.Model(start, (layers.concatenate(nodes), middle))
    whole, part = run(runner, model, image)
    assert_close(whole, np.concatenate(arrays, 1))
    assert_close(part, np.maximum(np.concatenate(arrays[2:4], 1), 0))
    assert [call.problem.family for call in calls_of(model, image.shape)].count("elementwise") <= 5


@pytest.mark.parametrize("seed", range(40))
def test_branches_may_run_in_either_order(monkeypatch, seed):
    """A CUDA graph runs them side by side, so none may use room that another still needs."""
    graph = RandomGraph(seed, "float64", steps=16)
    monkeypatch.setattr("numbadcn.problems.network.in_order", lambda steps, direction=-1: in_order(steps, direction))
    for result, expected in zip(graph.model(graph.image, backend="reference"), graph.expected, strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize("runner", CHOOSING)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_are_accurate_far_out(runner, dtype):
    sizes, start = np.geomspace(1e-6, 8, 15), layers.Input()
    values = np.array([[*sizes, 0, 60, 1e30, *-sizes, np.nan]], dtype)
    results = run(runner, layers.Model(start, [layers.Activation(name)(start) for name in FUNCTIONS]), values)
    for result, (name, function) in zip(results, FUNCTIONS.items(), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(result, function(values.astype("f8")), TOLERANCE[dtype], err_msg=name)


@pytest.mark.parametrize("runner", CHOOSING)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_wild_value_reaches_only_what_depends_on_it(runner, value):
    image, start = channels_last(random_array(2, 8, 2, 7)), layers.Input()
    image[0, 1, 0, 0] = value
    enlarge = layers.ConvTranspose2d(random_array(8, 1, 4, 4), None, 2, 1, groups=8)
    model = layers.Model(start, (layers.Conv2d(WEIGHT, padding=1)(start) + start, enlarge(start)))
    resize = layers.Resize(scale_factor=2)
    with np.errstate(invalid="ignore"):
        expected = nd.conv2d(image.astype("f8"), WEIGHT, padding=1, backend="reference") + image
        expected = expected, enlarge(image.astype("f8"), backend="reference"), image.repeat(2, 2).repeat(2, 3)
        results = *run(runner, model, image), run(runner, resize, image)
    for pair in zip(results, expected, strict=True):
        assert_same_wild(*pair)


@pytest.mark.parametrize("runner", CHOOSING)
def test_a_grid_that_layers_work_out_stays_in_float32(runner):
    """In float16 a point would be a tenth of a pixel off, in an image this wide."""
    image, shifts = random_array(1, 2, 1, 400).astype("f2"), random_array(1, 1, 3, 2).astype("f2")
    starts, grid = (layers.Input(), layers.Input()), np.array([0.77, 0.0])
    model = layers.Model(starts, layers.GridSample(align_corners=True)(starts[0], starts[1] / 50 + grid))
    places = (shifts[0, 0, :, 0].astype("f8") / 50 + 1.77) / 2 * 399
    expected = np.array([np.interp(places, range(400), row) for row in image[0, :, 0]])
    assert_close(run(runner, model, image, shifts), expected[None, :, None])


@pytest.mark.parametrize("runner", CHOOSING)
@pytest.mark.parametrize("batch", [0, 3])
def test_several_results_in_slices_of_the_batch(monkeypatch, runner, batch):
    monkeypatch.setattr("numbadcn.layers._base._ARENA_BYTES", 300)
    image, start = random_array(batch, 8, 2, 3), layers.Input()
    model = layers.Model(start, (block := residual_block(start), layers.GlobalMaxPool2d()(block), start, block))
    expected = residual_block_by_operations(image.astype("f8"))
    for pair in zip(run(runner, model, image), (expected, expected.max((2, 3)), image, expected), strict=True):
        assert_close(*pair)
    assert model.output_shape(image.shape) == (image.shape, (batch, 8), image.shape, image.shape)


def test_a_model_is_a_layer_like_any_other(torch):
    graph, start = RandomGraph(0, "float32"), layers.Input()
    outer = layers.Model(start, graph.model(start)[0] * np.float32(2))
    for model in (outer, copy.deepcopy(outer), pickle.loads(pickle.dumps(outer)), layers.Sequential(outer)):
        assert_close(model(graph.image), 2 * graph.expected[0])
    tensors = graph.model(torch.tensor(graph.image).contiguous(memory_format=torch.channels_last))
    for tensor, expected in zip(tensors, graph.expected, strict=True):
        assert tensor.is_contiguous(memory_format=torch.channels_last)
        assert_close(tensor.numpy(), expected)
    assert nd.explain(outer, graph.image).backend == "cpu"


def test_a_function_of_the_users_own():
    gate = layers.Elementwise(lambda value, logit: value / (1 + np.exp(-logit)))
    value, logit = random_array(2, 3, 4, 5), random_array(2, 1, 1, 5)
    assert_close(gate(value, logit), value * special.expit(logit.astype("f8")))


X, Y, IMAGE = layers.Input(), layers.Input(), np.ones((1, 8, 4, 4), np.float32)
REFUSED = [
    (lambda: layers.Model(X, X + Y), ValueError, "an Input that is not among inputs"),
    (lambda: layers.Model((X, X), X), ValueError, "one node twice"),
    (lambda: layers.Model(X, IMAGE), TypeError, "expected a numbadcn.layers.Node"),
    (lambda: layers.Model((X, Y), X + Y)(IMAGE), TypeError, "there are 1 inputs"),
    (lambda: layers.Model((X, Y), X + Y)(IMAGE, IMAGE[:, :3]), ValueError, "sides that are equal or 1"),
    (lambda: layers.Model((X, Y), X + Y)(IMAGE, IMAGE.repeat(2, 0)), ValueError, "expected one batch"),
    (lambda: layers.Model(X, layers.Conv2d(WEIGHT)(X[:, :3]))(IMAGE), ValueError, r"Model\[1\] \(Conv2d\): input has"),
    (lambda: layers.GridSample()(X, IMAGE), TypeError, "expected only nodes"),
    (lambda: layers.GridSample()(IMAGE, IMAGE), ValueError, "grid has shape"),
    (lambda: layers.Sequential(layers.Split([4, 4])), TypeError, "expected a numbadcn layer of one array"),
    (lambda: layers.Split([4, 3])(IMAGE), ValueError, "expected 7 along axis 1"),
    (lambda: layers.concatenate([X, Y], 0), ValueError, "no layer mixes the items"),
    (lambda: X[0], TypeError, "slices that keep the whole batch"),
    (lambda: layers.Permute(1, 0), ValueError, "the batch's first"),
    (lambda: layers.Reshape(7, -1)(IMAGE), ValueError, r"fit the shape \(7, -1\)"),
    (lambda: layers.Activation("swish"), ValueError, "name is 'swish'"),
    (lambda: layers.Activation("relu", alpha=1), TypeError, "relu has no option 'alpha'"),
    (lambda: layers.Elementwise(lambda x: x if x > 0 else 0), TypeError, "np.where"),
    (lambda: layers.Affine(np.ones(3), np.ones(3))(IMAGE), ValueError, r"expected \(N, 3, ...\)"),
    (lambda: layers.Constant(np.ones((2, 8, 4, 4)))(IMAGE), ValueError, "expected a batch of 1"),
    (lambda: layers.Resize(), ValueError, "expected one of them"),
    (lambda: layers.Resize(scale_factor="2"), ValueError, "expected positive numbers"),
    (lambda: layers.Resize(3, align_corners=True), ValueError, "a mode that interpolates"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cupy", "torch", "numba"])
def test_a_cuda_graph_of_several_inputs_and_results(kind):
    library = pytest.importorskip("numba.cuda" if kind == "numba" else kind)
    upload = {"numba": "to_device", "cupy": "asarray"}.get(kind)
    upload = getattr(library, upload) if upload else lambda array: library.tensor(array, device="cuda")
    model = layers.Model((X, Y), (residual_block(X) * Y, layers.GlobalAvgPool2d()(residual_block(Y))))
    pairs = [(random_array(3, 8, 9, 9) + shift, random_array(3, 8, 9, 9)[::-1] - shift) for shift in range(2)]
    graph = model.capture(*map(upload, pairs[0]))
    for (x, y), results in zip(pairs, [graph(*map(upload, pair)) for pair in pairs], strict=True):
        expected = residual_block_by_operations(x.astype("f8")) * y, residual_block_by_operations(y.astype("f8"))
        assert_close(nd.core.arrays.to_host("result", results[0]), expected[0])
        assert_close(nd.core.arrays.to_host("result", results[1]), expected[1].mean((2, 3)))
