"""The ragged batch, and its convolution on every backend and path."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbadcn as nd
from numbadcn import Ragged
from numbadcn.cpu.forward import tiles
from numbadcn.cuda.plans.paths import explicit
from tests.cases import assert_close
from tests.runners import Emulated, OnGpu, runner_params

SIZES = [(5, 7), (9, 3), (1, 1), (0, 6)]


def items(channels=4, sizes=SIZES, dtype="float32"):
    random = np.random.default_rng(0)
    return [random.normal(size=(channels, *size)).astype(dtype) for size in sizes]


def layer(dtype="float32", channels=4, filters=3, sizes=SIZES, kernel=(3, 3), groups=1, **options):
    random = np.random.default_rng(1)
    weight = random.normal(0, (channels // groups * np.prod(kernel)) ** -0.5, (filters, channels // groups, *kernel))
    arrays = {"weight": weight.astype(dtype), "bias": random.normal(0, 0.2, filters).astype(dtype)}
    return {"batch": Ragged.from_list(items(channels, sizes, dtype), channels)} | arrays | options


def check(runner, arguments, operation=nd.var_conv2d):
    batch = arguments["batch"]
    result = runner(operation, **arguments)
    exact = operation(**arguments | {"batch": batch.with_data(batch.data.astype("f8"))}, backend="reference")
    assert (result.lod, result.data.dtype) == (exact.lod, batch.data.dtype)
    assert_close(result.data, exact.data)
    return result


CASES = {
    "four items": {},
    "float64, every option": {
        "dtype": "float64", "channels": 6, "filters": 4, "groups": 2, "kernel": (2, 4), "stride": (2, 3),
        "dilation": (2, 1), "activation": "relu",
    },
    "128-byte slots": {"dtype": "float16", "channels": 64, "filters": 16, "kernel": (1, 2), "stride": 2},
    "32-byte slots": {"channels": 8, "filters": 40, "kernel": (2, 2), "activation": "relu6"},
    "depthwise": {"dtype": "bfloat16", "channels": 3, "filters": 3, "groups": 3, "stride": (1, 2)},
    "one channel, empty ends": {"channels": 1, "sizes": [(0, 0), (3, 0), (2, 9), (0, 1), (0, 0)]},
    "tiny items past an index mark": {"dtype": "float16", "sizes": [(1, 1), (0, 2), (1, 2)] * 45, "kernel": (1, 3)},
    "an item past two index marks": {"channels": 2, "sizes": [(1, 2), (1, 270), (2, 1)], "kernel": (1, 2)},
    "only empty items": {"sizes": [(0, 3), (2, 0)]},
    "no items": {"sizes": []},
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_convolution(plain_runner, case):
    check(plain_runner, layer(**CASES[case]))


@pytest.mark.parametrize("case", CASES)
def test_columns(mover, case):
    arguments = layer(**CASES[case])
    kept = {name: arguments[name] for name in arguments.keys() & {"batch", "stride", "dilation"}}
    check(mover, kept | {"kernel_size": arguments["weight"].shape[2:]}, nd.var_im2col)


def test_strided_data_and_a_flat_weight(plain_runner):
    arguments = layer(kernel=(2, 3))
    batch, flat = arguments["batch"], np.asfortranarray(arguments["weight"].reshape(3, 24))
    spaced = batch.with_data(np.repeat(batch.data[::-1], 2)[::-2])
    result = check(plain_runner, arguments | {"batch": spaced, "weight": flat, "kernel_size": (2, 3)})
    assert_close(result.data, nd.var_conv2d(**arguments, backend="reference").data)


def test_paddle_lites_own_test_exactly(plain_runner):
    """Its values are whole numbers whose sums float32 holds."""
    data = (np.arange(1000, dtype=np.float32) % 20).reshape(-1, 1)
    weight = np.arange(-1, 624, dtype=np.float32).reshape(5, 125)
    batch = Ragged.from_lod(data, [[0, 500, 1000], [0, 10, 20], [0, 10, 20]], 5)
    padded = np.pad(data.reshape(2, 5, 10, 10), [(0, 0), (0, 0), (2, 2), (2, 2)])
    col = np.lib.stride_tricks.sliding_window_view(padded, (10, 10), (2, 3)).reshape(2, 125, 100)

    out = plain_runner(nd.var_conv2d, batch=batch, weight=weight, kernel_size=5)
    assert out.lod[0] == [0, 500, 1000]
    np.testing.assert_array_equal(out.data, (weight.astype(int) @ col.astype(int)).ravel())
    if plain_runner.path in (None, "explicit"):
        columns = plain_runner(nd.var_im2col, batch=batch, kernel_size=5)
        assert columns.lod[0] == [0, 12500, 25000]
        np.testing.assert_array_equal(columns.data, col.ravel())


def test_two_layers_equal_a_loop_and_nothing_leaks(plain_runner):
    first, second = layer(activation="relu"), layer(channels=3, filters=2, stride=2)
    first["batch"][2][...] = np.nan
    result = plain_runner(nd.var_conv2d, **second | {"batch": plain_runner(nd.var_conv2d, **first)})
    assert result.sizes == [(3, 4), (5, 2), (1, 1), (0, 3)]
    assert np.isnan(result[2]).all()
    for number in (0, 1):
        image = first["batch"][number][None].astype("f8")
        hidden = nd.conv2d(image, first["weight"], first["bias"], padding=1, activation="relu", backend="reference")
        assert_close(result[number], nd.conv2d(hidden, second["weight"], second["bias"], 2, 1, backend="reference")[0])


@st.composite
def layers(draw):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    groups, counts = draw(st.integers(1, 3)), st.sampled_from([1, 3, 8, 16, 23, 72])
    return layer(
        dtype=draw(st.sampled_from(["float64", "float32", "float16", "bfloat16"])),
        channels=groups * draw(counts), filters=groups * draw(counts), groups=groups, kernel=pair(1, 5),
        sizes=[(11, 13), *(pair(0, 30) for _ in range(draw(st.integers(0, 9))))],
        stride=pair(1, 3), dilation=pair(1, 2),
    )  # fmt: skip


@pytest.mark.parametrize(
    "runner", [*runner_params("reference", "cpu"), pytest.param(OnGpu(None), marks=pytest.mark.gpu)]
)
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(arguments=layers())
def test_random_geometries_against_pytorch(runner, arguments):
    torch = pytest.importorskip("torch")
    batch, stride, dilation = arguments["batch"], arguments["stride"], arguments["dilation"]
    weight, bias = (torch.from_numpy(arguments[name].astype("f8")) for name in ("weight", "bias"))
    pads = [
        side * dilation[axis]
        for axis in (1, 0)
        for side in (weight.shape[2 + axis] // 2, (weight.shape[2 + axis] - 1) // 2)
    ]
    images = [torch.nn.functional.pad(torch.from_numpy(item.astype("f8")), pads) for item in batch if item.size]
    expected = [
        torch.conv2d(image, weight, bias, stride, 0, dilation, batch.channels // weight.shape[1]) for image in images
    ]
    result = runner(nd.var_conv2d, **arguments)
    assert [item.shape for item in result if item.size] == [item.shape for item in expected]
    assert_close(result.data, Ragged.from_list(expected).data.numpy())


@pytest.mark.parametrize("runner", [*runner_params("cpu"), pytest.param(OnGpu(None), marks=pytest.mark.gpu)])
def test_many_tiny_items_around_a_large_one(runner):
    arguments = layer(channels=8, filters=8, sizes=[(1, 2), (0, 1), (300, 200)])
    tiny, empty, large = arguments["batch"]
    result = runner(nd.var_conv2d, **arguments | {"batch": Ragged.from_list([tiny, empty] * 50_000 + [large, tiny])})
    tiny, empty, large = nd.var_conv2d(**arguments, backend="reference")
    assert_close(result.data, np.concatenate([np.tile(tiny.ravel(), 50_000), large.ravel(), tiny.ravel()]))


def test_a_batch_in_pieces(monkeypatch):
    monkeypatch.setattr(tiles, "COPY_BYTES", 16 * 10)
    monkeypatch.setattr(explicit, "SCRATCH_LIMIT", 2**20 + 8 * (4 * 9 + 3) * 4)
    arguments, emulated = layer(sizes=[(0, 1), *SIZES, *SIZES], stride=(1, 2)), Emulated("explicit")
    check(lambda operation, **given: operation(**given), arguments)
    check(emulated, arguments)
    assert len(emulated.program.steps) > 12


def test_from_a_list_and_back():
    batch = Ragged.from_list(iter(items()))
    assert (len(batch), batch.channels, batch.sizes) == (4, 4, SIZES)
    assert batch.lod == [[0, 140, 248, 252, 252], [0, 5, 14, 15, 15], [0, 7, 10, 11, 17]]
    assert repr(batch) == "Ragged(items=4, channels=4, sizes=[5x7, 9x3, 1x1, 0x6], float32 on the host)"
    assert "1x1, 0x6, 5x7, 9x3, ...]" in repr(Ragged.from_list(items() * 100))
    copies = [Ragged.from_lod(batch.data, lod, 4) for lod in (batch.lod, np.array(batch.lod[1:], np.uint64))]
    for copy in [batch, *copies, pickle.loads(pickle.dumps(batch)), Ragged.from_padded(batch.to_padded(), SIZES)]:
        np.testing.assert_equal(copy.to_list(), items())
        assert copy.sizes == SIZES


@pytest.mark.parametrize("index", [0, -1, np.int64(1), slice(1, 3), slice(None, None, -2), slice(3, 1)], ids=str)
def test_indexing_is_a_lists(index):
    chosen = Ragged.from_list(items())[index]
    np.testing.assert_equal(chosen.to_list() if isinstance(index, slice) else chosen, items()[index])


def test_padding():
    batch = Ragged.from_list([np.full((1, 1, 2), 3), np.full((1, 2, 1), 4)])
    assert batch.to_padded(-1).tolist() == [[[[3, 3], [-1, -1]]], [[[4, -1], [4, -1]]]]
    assert Ragged.from_padded(batch[:0].to_padded(), []).lod == [[0], [0], [0]]


def test_tensors_stay_tensors(torch):
    batch = Ragged.from_list([torch.from_numpy(item) for item in items()])
    result = nd.var_conv2d(batch, torch.ones(2, 4, 1, 1))
    torch.testing.assert_close(
        Ragged.from_padded(result.to_padded(), torch.tensor(SIZES)).to_host()[1][0], batch[1].sum(0)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cupy", "torch", "numba"])
def test_to_the_gpu_and_back(kind):
    arguments, library = layer(), pytest.importorskip("numba.cuda" if kind == "numba" else kind)
    upload = (
        library.to_device
        if kind == "numba"
        else library.asarray
        if kind == "cupy"
        else lambda a: library.tensor(a).cuda()
    )
    batch = Ragged.from_list(map(upload, items()))
    assert "GPU 0" in repr(batch)
    assert "GPU 0" in repr(batch.to_host().to_gpu())
    batch = Ragged.from_padded(batch.to_padded(), SIZES)[:4]
    result = nd.var_conv2d(batch, upload(arguments["weight"].reshape(3, -1)), upload(arguments["bias"]), kernel_size=3)
    assert type(result.data) is type(result[3]) is type(batch.data)
    expected = nd.var_conv2d(**arguments, backend="reference").data
    assert_close(np.asarray(result.to_host().data), expected)
    assert_close(nd.var_conv2d(**arguments, backend="cuda").data, expected)


@pytest.mark.gpu
def test_strided_layers_replay_in_a_graph(torch):
    batch, weight = Ragged.from_list(map(torch.from_numpy, items())).to_gpu(), torch.randn(4, 4, 3, 3, device="cuda")

    def network():
        return nd.var_conv2d(nd.var_conv2d(batch, weight, stride=2), weight, stride=2).data

    network()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = network()
    batch.data.normal_()
    graph.replay()
    assert torch.equal(result, network())


ROWS, COLUMNS = [0, 2, 3], [0, 3, 7]  # with 2 channels, items of 12 and 8 elements
BAD_LODS = [
    ([[0, 12, 20], [0, 2, 1], COLUMNS], r"lod level 1 \(rows\) decreases at item 1, from 2 to 1"),
    ([ROWS, [1, 3, 7]], r"lod level 1 \(columns\) starts item 0 at 1; expected 0"),
    ([[0, 11, 20], ROWS, COLUMNS], r"lod level 0 \(elements\) gives item 0 11 elements; expected 12"),
    ([[0, 12, 22], ROWS, [0, 3, 8]], r"lod level 0 \(elements\) ends item 1 at element 22; .* at 20"),
    ([ROWS, [0, 3, 6]], r"lod level 0 \(rows\), with level 1 .* ends item 1 at element 18; .* at 20"),
    ([[0, 2**32, 2**32 + 1], [0, 2**32, 2**32 + 10]], "ends item 0 at element 36893488147419103232"),
    ([[0, 12, 20], ROWS, [0, 3]], r"lod level 2 \(columns\) has 1 items and lod level 0 \(elements\) has 2"),
    ([0, 20], r"lod level 0 \(rows\) has shape \(\)"),
    ([[0, [2], 3], COLUMNS], r"lod level 0 \(rows\) has lists of uneven"),
    ([[0], [0]], "has no items"),
    ([[], []], r"lod level 0 \(rows\) has shape \(0,\)"),
    ([[0, 12, 20]], "lod is not two or three levels"),
]


@pytest.mark.parametrize(("lod", "message"), BAD_LODS, ids=[row[1] for row in BAD_LODS])
def test_a_bad_lod_names_the_level_and_item(lod, message):
    with pytest.raises(ValueError, match=message):
        Ragged.from_lod(np.zeros(20), lod, 2)


REFUSED = [
    (lambda: Ragged.from_lod(np.zeros(20), [[0.0, 2, 3], COLUMNS], 2), TypeError, "level 0 .* expected whole numbers"),
    (lambda: Ragged.from_lod(np.zeros((2, 10)), [ROWS, COLUMNS], 2), ValueError, r"data has shape \(2, 10\)"),
    (lambda: Ragged.from_list([*items(), np.zeros((3, 1, 1))]), ValueError, r"item 4 has shape .* \(4, h, w\)"),
    (lambda: Ragged.from_list([np.zeros((3, 1))]), ValueError, r"item 0 has shape \(3, 1\); expected \(C, h, w\)"),
    (lambda: Ragged.from_list([[[[1]]]]), TypeError, "item 0 is a list"),
    (lambda: Ragged.from_padded(np.zeros((1, 1, 2, 2)), [(2, 3)]), ValueError, r"item 0 the size \(2, 3\)"),
    (lambda: Ragged.from_padded(np.zeros((2, 1, 2, 2)), [(2, 2)]), ValueError, r"sizes has shape \(1, 2\)"),
    (lambda: Ragged(np.zeros(20), [ROWS, COLUMNS], 2), TypeError, "expected Ragged.from_list"),
    (lambda: layer()["batch"][4], IndexError, "index is 4"),
    (lambda: layer()["batch"].with_data(np.zeros(3)), ValueError, r"expected \(252,\)"),
    (lambda: nd.var_conv2d(**layer() | {"batch": items()}), TypeError, "batch is a list; expected a Ragged"),
    (lambda: nd.var_conv2d(**layer() | {"weight": np.zeros((3, 36))}), ValueError, "expected a kernel_size"),
    (lambda: nd.var_conv2d(**layer() | {"weight": np.zeros((3, 35))}, kernel_size=3), ValueError, r"\(O, C \* 9\)"),
    (lambda: nd.var_conv2d(**layer(), kernel_size=2), ValueError, r"kernel_size is \(2, 2\); expected \(3, 3\)"),
    (lambda: nd.var_conv2d(**layer(), groups=2), ValueError, "groups is 2"),
    (lambda: nd.var_conv2d(**layer(), dilation=2**29), ValueError, r"reach less than 2\*\*30"),
    (lambda: nd.var_conv2d(**layer(filters=0)), ValueError, "at least one filter"),
    (lambda: nd.var_im2col(layer()["batch"], 3, 0), ValueError, "stride has 0"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


_ROUND_TRIPS = {
    "to_padded": lambda batch: [batch.to_padded(-1)],
    "to_list": lambda batch: batch.to_list(),
    "iteration": lambda batch: [*batch, *reversed(batch)],
    "slices": lambda batch: [batch[1:].data, batch[::2].data, batch[::-1].data],
    "from_padded": lambda batch: [nd.Ragged.from_padded(batch.to_padded(), batch.sizes).data],
    "from_list": lambda batch: [nd.Ragged.from_list(batch.to_list()).data],
}


@pytest.mark.parametrize("convert", _ROUND_TRIPS.values(), ids=_ROUND_TRIPS)
def test_the_backward_pass_of_a_conversion_is_linear_in_the_items(torch, convert):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        written = 0

        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            result = function(*arguments, **keywords or {})
            self.written += result.numel() if isinstance(result, torch.Tensor) and not function.is_view else 0
            return result

    def elements_written(count):
        draw = np.random.default_rng(0).random
        host = nd.Ragged.from_list([draw((2, number % 3, 4 - number % 2)) for number in range(count)])
        data = torch.tensor(host.data, dtype=torch.float64, requires_grad=True)
        results = convert(host.with_data(data))
        for found, expected in zip(results, convert(host), strict=True):
            np.testing.assert_array_equal(found.detach(), expected)
        loss = sum(each.sum() for each in results)
        with Counting() as counting:
            loss.backward()
        numbers = np.concatenate([each.ravel() for each in convert(host.with_data(np.arange(1.0, len(data) + 1)))])
        np.testing.assert_array_equal(data.grad, np.bincount(numbers.clip(0).astype(int), minlength=len(data) + 1)[1:])
        return counting.written

    assert elements_written(120) < 11 * elements_written(12)
