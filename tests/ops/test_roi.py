"""RoI pooling on every backend, against the reference; and that against torchvision and plain loops."""

import functools

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cpu import roi
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.runtime.program import Clear
from numbadcn.ops.declaration import DECLARED
from tests.cases import LAYOUTS, assert_close, check, check_gradients, with_grad
from tests.runners import Emulated, runner_params

pytestmark = pytest.mark.slow_emulation
RUNNERS = pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit", "gpu-explicit"))
SENSITIVE = {"spatial_scale": 0.5, "pooled_size": 3, "output_dim": 4, "sample_per_part": 2, "trans_std": 0.25}
OBLONG = SENSITIVE | {"pooled_size": (6, 2), "group_size": (3, 2), "part_size": (2, 1), "output_dim": 2}


def boxes(dtype="float32", count=3, channels=4, size=(6, 9), moves=(2, 2, 3), box_type="float32", **options):
    """The operation and its arguments. Boxes pass the image's edges, and a few are inside out."""
    random, operation = (
        np.random.default_rng(0),
        nd.deform_psroi_pool if "output_dim" in options else nd.deform_roi_pool,
    )
    options = options if "output_dim" in options else {"output_size": (2, 3), "spatial_scale": 0.5} | options
    corners = random.uniform(-0.3, 0.8, (count, 2))
    edges = np.hstack([corners, corners + random.uniform(-0.1, 0.9, (count, 2))]) * (size[::-1] * 2) * 2
    return operation, options | {
        "input": random.normal(size=(2, channels, *size)).astype(dtype),
        "rois": np.column_stack([np.arange(count) % 2, edges]).astype(box_type),
        "offset": moves and random.normal(size=(count, *moves)).astype(box_type),
    }


CASES = {
    "adaptive": {},
    "two samples": {"dtype": "float16", "channels": 16, "sampling_ratio": 2},
    "more samples than lanes": {
        "dtype": "float64",
        "box_type": "float64",
        "sampling_ratio": 6,
        "channels": 2,
        "count": 2,
    },
    "no offset": {"dtype": "bfloat16", "moves": None, "channels": 3, "sampling_ratio": -1},
    "many channels": {"channels": 516, "count": 2, "output_size": 1, "moves": (2, 1, 1), "box_type": "float16"},
    "sensitive": SENSITIVE | {"moves": (2, 3, 3)},
    "maps, classes, few parts": SENSITIVE | {"channels": 16, "group_size": 2, "part_size": 2, "moves": (4, 2, 2)},
    "many parts": SENSITIVE | {"dtype": "float16", "part_size": 4, "moves": (4, 4, 4), "count": 2},
    "oblong": OBLONG | {"channels": 12, "moves": (4, 2, 1), "count": 2},
}


@RUNNERS
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(runner, name):
    operation, arguments = boxes(**CASES[name])
    assert check(runner, arguments, operation).any()
    check_gradients(runner, operation, arguments, deterministic=len(name) % 2)


@pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit"))
@pytest.mark.parametrize(("dtype", "ratio"), [("float32", 0), ("float16", 2)])
def test_many_boxes_with_the_same_bits_each_time(runner, dtype, ratio):
    operation, given = boxes(dtype, 40, 72, (50, 70), (2, 7, 7), output_size=7, sampling_ratio=ratio)
    check(runner, given, operation)
    check_gradients(runner, operation, given)
    given = with_grad(operation, given) | {"deterministic": True}
    assert len({runner(nd.deform_roi_pool_backward, **given).input.tobytes() for _ in range(3)}) == 1


@RUNNERS
@pytest.mark.parametrize("layout", ["sliced", "flipped", "Fortran", "broadcast and read-only"])
def test_any_strides(runner, layout):
    operation, arguments = boxes(count=2)
    arguments |= {name: LAYOUTS[layout](each) for name, each in arguments.items() if isinstance(each, np.ndarray)}
    check(runner, arguments, operation)
    check_gradients(runner, operation, arguments, only="input" if layout == "sliced" else "offset")


@pytest.mark.parametrize("ratio", [0, 3])
def test_no_offset_is_torchvisions_roi_align(torch, ratio):
    ops, (_, given) = (
        pytest.importorskip("torchvision.ops"),
        boxes("float64", 30, box_type="float64", sampling_ratio=ratio),
    )
    given["offset"], given["rois"][:10] = np.zeros(0), np.round(given["rois"][:10])
    image = torch.tensor(given["input"], requires_grad=True)
    expected = ops.roi_align(image, torch.tensor(given["rois"]), (2, 3), 0.5, ratio, aligned=True)
    expected.backward(grad := torch.randn_like(expected))
    for backend in ("reference", "cpu"):
        assert_close(nd.deform_roi_pool(**given, backend=backend), expected.detach().numpy())
        assert_close(nd.deform_roi_pool_backward(grad.numpy(), **given, backend=backend).input, image.grad.numpy())


def test_a_sensitive_bin_reads_its_own_map_and_counts_only_the_samples_that_it_keeps(mover):
    ramp = np.arange(4.0) + 10 * np.arange(4.0)[:, None, None] + np.zeros((1, 4, 3, 4))
    given = {"input": ramp, "rois": np.array([[0, 0.5, 0, 5.6, 2]]), "offset": np.zeros((1, 2, 2, 2)), "trans_std": 1}
    given |= {"spatial_scale": 1, "pooled_size": 2, "output_dim": 1, "group_size": 2, "sample_per_part": 2}
    # The box is 1 to 6, so samples lie at x = 0.5 and 2, then at 3.5, which reads 3, and at 5, which is dropped.
    assert mover(nd.deform_psroi_pool, **given).tolist() == [[[[1.25, 13], [21.25, 33]]]]
    slopes = mover(nd.deform_psroi_pool_backward, grad_output=np.ones((1, 1, 2, 2)), **given).offset
    assert slopes[0, 0].tolist() == [[3, 0], [3, 0]]  # the box's width, for the one sample in two that is not whole


def in_loops(torch, input, rois, offset, spatial_scale, pooled_size, output_dim, group_size, part_size, **rest):
    """Pool one sample at a time, as DCNv2 and Paddle define it. Sizes are pairs, and positions are (y, x)."""
    bins, groups, parts, last = map(np.array, (pooled_size, group_size, part_size, np.array(input.shape[2:]) - 1))
    count, result = rest["sample_per_part"], input.new_zeros(len(rois), output_dim, *pooled_size)
    for box, out, *place in np.ndindex(result.shape):
        low, high = np.round(rois[box, [2, 1]]), np.round(rois[box, [4, 3]]) + 1
        side = np.maximum((high - low) * spatial_scale, 0.1)
        (row, column), own = place * groups // bins, out // (output_dim // (offset.shape[1] // 2))
        plane = input[int(rois[box, 0]), (out * groups[0] + row) * groups[1] + column]
        move = rest["trans_std"] * offset[box, [2 * own + 1, 2 * own], *(place * parts // bins)]
        kept = []
        for sample in np.ndindex(count, count):
            point = low * spatial_scale - 0.5 + (place + np.array(sample) / count) * side / bins
            y, x = torch.tensor(point) + move * torch.tensor(side)
            if -0.5 <= y <= last[0] + 0.5 and -0.5 <= x <= last[1] + 0.5:
                down = (1 - (torch.arange(last[0] + 1) - y.clamp(0, last[0])).abs()).relu()
                across = (1 - (torch.arange(last[1] + 1) - x.clamp(0, last[1])).abs()).relu()
                kept.append(down @ plane @ across)
        result[box, out, *place] = sum(kept) / max(len(kept), 1)
    return result


@pytest.mark.parametrize(
    "sizes",
    [((6, 2), (3, 2), (2, 1)), ([2, 5], [2, 3], [3, 4]), ((3, 2), (1, 2), None), (2, (2, 1), (1, 2)), ((1, 3), 2, 2)],
    ids=str,
)
def test_bins_maps_and_parts_may_each_be_oblong(torch, mover, sizes):
    names = "pooled_size", "group_size", "part_size"
    pairs = {name: np.broadcast_to(size or sizes[0], 2).tolist() for name, size in zip(names, sizes, strict=True)}
    shapes = {"channels": 2 * np.prod(pairs["group_size"]), "moves": (4, *pairs["part_size"]), "box_type": "float64"}
    operation, given = boxes("float64", 2, **shapes, **OBLONG | dict(zip(names, sizes, strict=True)))
    given["rois"][:, 1:] = (-2.2, 1.3, 11.1, 9.4), (4.6, 2.8, 19.2, 12.7)
    leaves = {name: torch.tensor(given[name], requires_grad=True) for name in ("input", "offset")}
    expected = in_loops(torch, **given | leaves | pairs)
    expected.backward(grad := torch.randn_like(expected))
    assert_close(mover(operation, **given), expected.detach().numpy())
    found = mover(nd.deform_psroi_pool_backward, grad_output=grad.numpy(), **given)
    for name, leaf in leaves.items():
        assert leaf.grad.any()
        assert_close(getattr(found, name), leaf.grad.numpy())


@pytest.mark.parametrize("options", [{}, {"sampling_ratio": 2}, SENSITIVE | {"pooled_size": 1}], ids=range(3))
def test_wild_boxes(mover, options):
    operation, given = boxes(count=6, moves=(2, 1, 1), **options)
    given |= {} if "output_dim" in options else {"output_size": 1}
    given["rois"][:] = 0, 2, 2, 9, 7
    given["rois"][:2, 3] = given["offset"][2:4, 1, 0, 0] = np.nan, np.inf
    given["rois"][4, 1:], given["rois"][5, 3:], given["offset"][4:] = (-3e38, -1e30, 3e38, 1e30), 1e9, 0
    found = mover(operation, **given)
    assert np.isnan(found).all((1, 2, 3)).tolist() == [True] * 3 + [False] * 3
    assert not found[3].any()
    assert np.isfinite(found[4:]).all()
    grads = mover(getattr(nd, f"{operation.__name__}_backward"), grad_output=np.ones_like(found), **given)
    assert np.isfinite(grads.input).all()
    assert np.isnan(grads.offset[:3]).all()
    assert not grads.offset[3].any()


WRONG_INDICES = pytest.mark.parametrize("index", [-1, 2, np.nan, 3e38])


@WRONG_INDICES
@pytest.mark.parametrize("backend", ["cpu", "reference", "emulator"])
@pytest.mark.parametrize("options", [{}, SENSITIVE], ids=range(2))
def test_a_box_of_no_image_is_refused(backend, index, options):
    operation, given = boxes(count=3, moves=None, **options)
    grad, given["rois"][1, 0] = operation(**given), index
    for call in (operation, functools.partial(getattr(nd, f"{operation.__name__}_backward"), grad)):
        with pytest.raises(ValueError, match=r"rois gives box 1 the image index .*; expected .* 2 images"):
            call(**given, backend=backend)


@WRONG_INDICES
@pytest.mark.parametrize("runner", runner_params("emulated-explicit", "gpu-explicit"))
def test_a_box_of_no_image_is_nan_where_only_the_gpu_knows(runner, index, monkeypatch):
    if isinstance(runner, Emulated):
        for each in (nd.deform_roi_pool, nd.deform_psroi_pool):
            monkeypatch.setattr(DECLARED[each], "intake", None)
    operation, given = boxes(count=2)
    expected, given["rois"][1, 0] = operation(**given), index
    found = runner(operation, **given)
    assert np.isnan(found[1]).all()
    assert_close(found[0], expected[0])
    assert np.isnan(runner(nd.deform_roi_pool_backward, grad_output=expected, **given).offset[1]).all()


@RUNNERS
def test_a_box_far_larger_than_the_image_is_the_images_sum_over_its_area(runner):
    given = {"input": np.ones((1, 1, 3, 4)), "rois": np.array([[0, -1e6, -1e6, 1e6, 1e6]]), "offset": None}
    assert_close(runner(nd.deform_roi_pool, **given, output_size=1), np.full((1, 1, 1, 1), 5 * 6 / 4e12))


@pytest.mark.parametrize("shape", [(0, 4, 6, 9), (2, 4, 0, 9), None])
def test_empty_arrays(mover, shape):
    operation, given = boxes(count=3 if shape and shape[0] else 0)
    given["input"] = np.ones(shape or (2, 4, 6, 9), "f4")
    result = mover(operation, **given)
    found = mover(nd.deform_roi_pool_backward, grad_output=result + 1, **given)
    assert (result.shape, found.offset.shape) == ((len(given["rois"]), 4, 2, 3), given["offset"].shape)
    assert not any(each.any() for each in (result, found.input, found.offset))


@pytest.mark.parametrize("runner", runner_params("cpu", "emulated-explicit"))
def test_work_in_several_parts(runner, monkeypatch):
    for module, name, value in (
        (roi, "_SLICE_BYTES", 1),
        (roi, "_MOST_BINS", 5),
        (roi, "_MOST_SAMPLES", 7),
        (chunks, "_SLICE_BYTES", 4000),
    ):
        monkeypatch.setattr(module, name, value)
    operation, given = boxes("float16", size=(12, 18))
    check(runner, given, operation)
    check_gradients(runner, operation, given)
    assert not isinstance(runner, Emulated) or sum(isinstance(step, Clear) for step in runner.program.steps) > 1


@pytest.mark.parametrize(
    ("options", "changed", "message"),
    [
        ({}, {"rois": np.ones((3, 4))}, r"expected \(R, 5\)"),
        ({}, {"offset": np.ones((3, 2, 3, 2))}, r"expected \(3, 2, 2, 3\)"),
        ({}, {"sampling_ratio": 10**6}, "at most 256"),
        ({}, {"output_size": 2**20, "offset": None}, "bins"),
        ({}, {"gamma": np.nan}, "gamma"),
        (SENSITIVE, {"group_size": 2}, "16 channels"),
        (SENSITIVE, {"offset": np.ones((3, 6, 3, 3))}, "classes that divide output_dim 4"),
        (SENSITIVE, {"sample_per_part": 0}, "sample_per_part"),
        (SENSITIVE, {"group_size": (3, 2)}, r"24 channels, for output_dim 4 and group_size \(3, 2\)"),
        (SENSITIVE, {"part_size": (3, 2)}, r"expected \(3, 2 \* classes, 3, 2\)"),
        (SENSITIVE, {"pooled_size": (2, 3, 1)}, "pooled_size is .* one for each of 2 axes"),
        (SENSITIVE, {"group_size": (1, 0)}, "group_size has 0"),
    ],
    ids=range(12),
)
def test_bad_arguments(options, changed, message):
    operation, given = boxes(**options)
    with pytest.raises(ValueError, match=message):
        operation(**given | changed)
