"""`deform_attention` on every backend, against the reference; and that against `grid_sample`."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.arrays.base import INTEGER
from numbadcn.core.specs import Spec
from numbadcn.cuda.emulator.backend import spec_of
from numbadcn.cuda.plans import chunks
from numbadcn.ops.explaining import prepare, training_passes
from tests.cases import LAYOUTS, assert_close, check, check_gradients, with_grad
from tests.runners import H100, Emulated, OnGpu, runner_params
from tests.sampling.examples import RULES

pytestmark = pytest.mark.slow_emulation
RUNNERS = pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-explicit"))


def pyramid(
    dtype="float32", batch=2, queries=3, heads=2, channels=4, sizes=((3, 5), (2, 1)), each=2, moves="float32", **options
):
    random, taps = np.random.default_rng(0), [sum(options["points"])] if "points" in options else [len(sizes), each]
    return options | {
        "value": random.normal(size=(batch, np.prod(sizes, 1).sum(), heads, channels)).astype(dtype),
        "sizes": np.array(sizes),
        "locations": random.uniform(-0.3, 1.3, (batch, queries, heads, *taps, 2)).astype(moves),
        "weights": random.normal(size=(batch, queries, heads, *taps)).astype(dtype),
    }


CASES = {
    "two levels": {},
    "an encoder past a strip": {
        "dtype": "float16",
        "batch": 1,
        "channels": 32,
        "sizes": ((2, 19), (3, 1)),
        "queries": 41,
    },
    "counts by level, softmax": {
        "dtype": "bfloat16",
        "sizes": ((4, 3), (1, 1), (2, 2)),
        "points": (5, 0, 2),
        "softmax": True,
    },
    "discrete": {"points": (1, 2), "method": "discrete", "channels": 3, "heads": 3},
    "float64, softmax": {"dtype": "float64", "moves": "float64", "softmax": True},
    "float64 locations": {"dtype": "float16", "moves": "float64", "channels": 8},
    "half locations": {"moves": "float16", "heads": 1, "channels": 1, "each": 1},
    "many levels, one empty": {"sizes": [(1, 2)] * 10 + [(0, 3), (2, 2)], "each": 1, "batch": 1},
    "a wide head": {"channels": 136, "heads": 1, "batch": 1},
    "a long level": {"sizes": ((1, 30000),), "heads": 1, "channels": 1, "batch": 1},
    "circular": RULES["cosine, circular"],
    "cubic": RULES["cubic, reflect"] | {"dtype": "float16", "channels": 8},
}


@RUNNERS
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(runner, name):
    arguments = pyramid(**CASES[name])
    assert check(runner, arguments, nd.deform_attention).flags.c_contiguous
    options = {"only": ("locations", "weights")} if "long" in name else {"deterministic": len(name) % 2}
    check_gradients(runner, nd.deform_attention, arguments, **options)


@pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit"))
@pytest.mark.parametrize(("dtype", "queries"), [("float16", 3150), ("float32", 3150), ("float16", 300)])
def test_a_layer_of_a_real_size(runner, dtype, queries):
    arguments = pyramid(dtype, 2, queries, 8, 32, ((40, 60), (20, 30), (10, 15)), 4)
    arguments["sizes"] = arguments["sizes"].tolist() if queries == 300 else arguments["sizes"].astype("i4")
    check(runner, arguments, nd.deform_attention)
    check_gradients(runner, nd.deform_attention, arguments)
    given = with_grad(nd.deform_attention, arguments) | {"deterministic": True}
    assert len({runner(nd.deform_attention_backward, **given).value.tobytes() for _ in range(3)}) == 1


@RUNNERS
@pytest.mark.parametrize("layout", ["sliced", "flipped", "Fortran", "broadcast and read-only"])
def test_any_strides(runner, layout):
    arguments = with_grad(nd.deform_attention, pyramid())
    arguments |= {name: LAYOUTS[layout](each) for name, each in arguments.items() if name != "sizes"}
    check_gradients(runner, nd.deform_attention, arguments | {"sizes": np.asfortranarray(arguments["sizes"])})
    del arguments["grad_output"]
    check(runner, arguments, nd.deform_attention)


def composed(torch, value, sizes, locations, weights):
    total, grids = 0, 2 * locations.transpose(1, 2).flatten(0, 1) - 1
    for level, (planes, size) in enumerate(zip(value.split(np.prod(sizes, 1).tolist(), 1), sizes, strict=True)):
        image = planes.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, tuple(size))
        samples = torch.nn.functional.grid_sample(image, grids[:, :, level], align_corners=False)
        total = total + (samples * weights.transpose(1, 2).flatten(0, 1)[:, None, :, level]).sum(3)
    return total.reshape(len(value), -1, total.shape[2]).transpose(1, 2)


@pytest.mark.parametrize("backend", ["reference", "cpu", "emulator"])
def test_against_grid_sample_also_on_whole_pixels_and_at_minus_one(torch, backend):
    given = pyramid("float64", sizes=((4, 8), (2, 4)), queries=6, moves="float64")
    given["locations"][:, :4] = np.round(given["locations"][:, :4] * 16) / 16
    given["locations"][:, 0, :, 0, 0, 0] = -1 / 16
    leaves = {name: torch.tensor(each, requires_grad=True) for name, each in given.items() if name != "sizes"}
    expected = composed(torch, sizes=given["sizes"], **leaves)
    expected.backward(grad := torch.randn_like(expected))
    assert_close(nd.deform_attention(**given, backend=backend), expected.detach().numpy())
    found = nd.deform_attention_backward(grad.numpy(), **given, backend=backend)
    for name, leaf in leaves.items():
        assert_close(getattr(found, name), leaf.grad.numpy())


def test_discrete_rounds_as_rt_detr_does_and_stays_in_its_level(mover):
    value, across = np.arange(14.0).reshape(1, 14, 1, 1), np.array([-3, 0.09, 0.1, 0.55, 7])
    locations = np.stack([across, np.full(5, 0.2)], 1).reshape(1, 5, 1, 1, 2)
    given = {"value": value, "sizes": [(2, 2), (2, 5)], "locations": locations, "weights": np.ones((1, 5, 1, 1))}
    given |= {"points": (0, 1), "method": "discrete"}
    assert mover(nd.deform_attention, **given).ravel().tolist() == [4, 4, 5, 7, 8]
    assert not mover(nd.deform_attention_backward, grad_output=np.ones((1, 5, 1)), **given).locations.any()


def test_wild_locations(mover):
    given = pyramid(batch=1, queries=4, heads=1, each=1)
    given["locations"][0, :, 0, 0, 0] = [np.inf, 0.5], [0.5, -3e38], [np.nan, 0.5], [np.nan, 9]
    found = mover(nd.deform_attention, **given)
    assert np.isnan(found[0]).all(1).tolist() == [False, False, True, False]
    given["weights"][0, :, 0, 0], given["locations"][0, :, 0, 0] = 0, 0
    assert_close(found[0, [0, 1, 3]], nd.deform_attention(**given, backend="reference")[0, [0, 1, 3]])


@pytest.mark.parametrize("options", [{"batch": 0}, {"queries": 0}, {"sizes": ((0, 2),)}], ids=str)
def test_empty_arrays(mover, options):
    given = pyramid(**options)
    result = mover(nd.deform_attention, **given)
    assert result.shape == (*given["weights"].shape[:2], 8)
    found = mover(nd.deform_attention_backward, grad_output=result + 1, **given)
    assert not any(each.any() for each in (result, found.value, found.locations, found.weights))


def test_queries_in_several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 12)
    check(
        Emulated(None), given := pyramid(batch=1, sizes=((2, 2), (1, 1)), queries=5, softmax=True), nd.deform_attention
    )
    check_gradients(Emulated(None), nd.deform_attention, given)


def with_a_table(kind, given):
    """The result and the value's gradient, for sizes that the kernels must read for themselves."""
    grad = np.ones((*given["weights"].shape[:2], 8), "f4")
    if kind == "gpu":
        run = OnGpu(None, guard_bytes=256)
        return run(nd.deform_attention, **given), run(nd.deform_attention_backward, grad_output=grad, **given).value
    specs = {name: spec_of(each) if isinstance(each, np.ndarray) else each for name, each in given.items()}
    names = {"input": "value", "offset": "locations", "mask": "weights", "sizes": "sizes"}
    arrays, found, gradient = {place: given[name] for place, name in names.items()}, grad * 0, given["value"] * 0
    specs |= {"sizes": Spec.dense((2, 2), INTEGER), "backend": "emulator"}
    prepare(nd.deform_attention, **specs).run_on_host(arrays, {"result": found})
    backward = prepare(nd.deform_attention_backward, spec_of(grad), **specs, only="value")
    backward.run_on_host(arrays | {"grad": grad}, {"input": gradient})
    return found, gradient


@pytest.mark.parametrize("kind", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("second", [(2, 1), (2, 2), (1, 1), (-2, -1), (2**32, 2**32), (2**62, 4)], ids=str)
def test_levels_on_a_gpu_that_do_not_fit_the_value_give_nan(kind, second):
    given = pyramid(queries=17)
    found, gradient = with_a_table(kind, given | {"sizes": np.array([[3, second[0]], [5, second[1]]]).T})
    if second != (2, 1):
        assert np.isnan(found).all() and np.isnan(gradient).all()
        return
    assert_close(found, nd.deform_attention(**given, backend="reference"))
    assert_close(gradient, nd.deform_attention_backward(np.ones_like(found), **given, backend="reference").value)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_new_size_needs_no_new_kernel(dtype):
    def builds(batch, queries, *sizes):
        pixels = int(np.prod(sizes, 1).sum())
        taps = batch, queries or pixels, 4, 2, 4
        specs = Spec.dense((batch, pixels, 4, 64), dtype), Spec.dense((*taps, 2), "float32"), Spec.dense(taps, dtype)
        passes = training_passes(nd.deform_attention, specs[0], sizes, *specs[1:], softmax=True)
        return {build for each in passes for program in each.programs(H100) for build in program.builds(H100)}

    assert builds(1, 1, (1, 2), (1, 1)) == builds(16, 300, (80, 80), (40, 40)) == builds(2, 0, (100, 167), (50, 84))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"value": np.ones((2, 17, 8))}, ValueError, "value has shape"),
        ({"sizes": [(3, 5), (2, 2)]}, ValueError, "add up to the value's 17"),
        ({"sizes": [3, 5]}, ValueError, r"expected \(H, W\) for each"),
        ({"sizes": [(-3, -5), (2, 1)]}, ValueError, "sizes"),
        ({"sizes": np.ones((2, 2))}, TypeError, "expected integers"),
        ({"sizes": [(17, 1)]}, ValueError, r"expected \(2, Q, 2, 1, 2, 2\)"),
        ({"sizes": [(0, 0)] * 129}, ValueError, "up to 128 levels"),
        ({"points": (2, 2)}, ValueError, r"expected \(2, Q, 2, 4, 2\)"),
        ({"points": (4,)}, ValueError, "a count for each"),
        ({"points": 2}, TypeError, "a count for each"),
        ({"weights": np.ones((2, 3, 2, 4))}, ValueError, "one value for each location"),
        ({"method": "discrete", "border": "reflect"}, ValueError, "its own rule"),
        ({"method": "nearest"}, ValueError, "method"),
    ],
    ids=range(13),
)
def test_bad_arguments(changed, error, message):
    with pytest.raises(error, match=message):
        nd.deform_attention(**pyramid() | changed)
