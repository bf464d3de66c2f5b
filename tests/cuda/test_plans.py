"""The GPU's plans, which need no GPU: the choice of path, scratch, and problems cut into pieces."""

import math

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cli.compile import CARDS
from numbadcn.core.specs import Spec
from numbadcn.cuda import emulator, plans
from numbadcn.cuda.kernels.deform_im2col import deform_im2col
from numbadcn.cuda.plans import bfloat16
from numbadcn.cuda.plans.paths import explicit, fused, tiling
from numbadcn.cuda.records.forward import Tile
from numbadcn.cuda.records.indexing import Divisor
from numbadcn.cuda.runtime.program import Launch, Matmul
from numbadcn.ops.calls import Wanted
from numbadcn.ops.declaration import DECLARED
from numbadcn.ops.deform import check_convolution
from numbadcn.ops.ragged import Counts
from numbadcn.ops.ragged import check_convolution as check_ragged
from numbadcn.problems import Backward, Operands
from numbadcn.problems.parts import chunks_of
from tests.cases import check, check_gradients, layer
from tests.runners import H100, TINY, Emulated, runner_params

T4, A100, RTX = (CARDS[f"sm_{capability}"] for capability in (75, 80, 120))


def program_of(operation, *specs, card=H100, backward=None, **options):
    """Plan a call on specs. `backward` is whether its gradients are deterministic, or `None` for the forward pass."""
    declaration = DECLARED[operation]
    call = declaration.call(declaration.unwrapped(declaration.bind(*specs, **{"backend": "emulator"} | options)))
    variables = tuple(place for name in declaration.variables if (place := declaration.operands[name]) in call.given)
    prepared = call.prepared()[0] if backward is None else call.with_backward(Wanted(variables, backward))[1]
    (program,) = prepared.programs(card)
    return program


def plan(shape, filters, dtype="float16", card=H100, path=None, kernel=3, groups=1, offset_groups=1, last=True):
    """Return the program for a layer, and the bytes of its image and weights."""
    (batch, channels, *size), samples = shape, offset_groups * kernel**2
    image, weight = (Spec.dense(each, dtype, last) for each in (shape, (filters, channels // groups, kernel, kernel)))
    offset, mask = (Spec.dense((batch, count, *size), dtype) for count in (2 * samples, samples))
    specs = image, offset, weight, Spec.dense((filters,), dtype)
    program = program_of(nd.deform_conv2d, *specs, padding="same", mask=mask, card=card, path=path)
    return program, image.nbytes + weight.nbytes


def plan_volume(shape, filters, dtype="float16", card=H100, path=None, groups=1, last=True, transposed=False, kernel=4):
    ends = (shape[1], filters // groups) if transposed else (filters, shape[1] // groups)
    specs = *(Spec.dense(each, dtype, last) for each in (shape, (*ends, *[kernel] * 3))), Spec.dense((filters,), dtype)
    operation, steps = (nd.conv_transpose3d, (2, 1)) if transposed else (nd.conv3d, (1, "same"))
    return program_of(operation, *specs, *steps, groups=groups, card=card, path=path)


def plan_ragged(items, channels, dtype="float16", card=H100, groups=1, precision=None, pixels=10**5):
    weight = Spec.dense((channels, channels // groups, 3, 3), dtype)
    specs, counts = Operands(Spec.dense((channels * pixels,), dtype), weight=weight), (items, channels, pixels, pixels)
    problem = check_ragged(specs, Counts(*counts), precision=precision, stride=1, dilation=1)[0]
    return plans.plan(problem, specs, card)


def plan_family(
    name, dtype="float16", card=H100, backward=None, shape=(8, 64, 96, 96), last=True, rule=None, **options
):
    """Return the program and the operands. `rule` has any interpolation and border, and `backward` is as above."""
    (batch, channels, *size), rule = shape, rule or {}
    if name == "dcnv4":
        specs = Operands(Spec.dense((batch, *size, channels), dtype), Spec.dense((batch, *size, 56), dtype))
        steps = 3, 1, 1, 1, 2
        return program_of(nd.dcnv4, *specs[:2], *steps, softmax=True, card=card, backward=backward, **rule), specs
    if name == "ragged":
        pixels, weight = batch * math.prod(size), Spec.dense((channels, channels, 3, 3), dtype)
        specs = Operands(*(Spec.dense((pixels * each,), dtype) for each in (channels, 18, 9)), weight)
        counts = Counts(batch, channels, pixels, pixels)
        problem = check_ragged(specs, counts, offset_groups=1, stride=1, dilation=1, **rule)[0]
    else:
        axes, filters = len(size), options.get("filters", channels)
        moved, samples = options.get("moved", (0, 1, 2)[-axes:]), options.get("offset_groups", 1) * 3**axes
        moves = (Spec.dense((batch, each * samples, *size), dtype) for each in (len(moved), 1))
        weight = Spec.dense((filters, channels, *[3] * axes), dtype, last)
        specs = Operands(Spec.dense(shape, dtype, last), *moves, weight, Spec.dense((filters,), dtype))
        problem = check_convolution(specs, 1, 1, axes="".join("zyx"[axis] for axis in moved), sides=axes, **rule)
    given = specs if backward is None else specs._replace(grad=problem.output)
    problem = problem if backward is None else Backward(problem.operation, specs, backward)
    return plans.plan(problem, given, card, options.get("path")), specs


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shape", [(400, 64, 128, 128), (64, 1024, 25, 38), (64, 32, 32, 32, 32)], ids=str)
def test_the_scratch_of_gradients_is_bounded(dtype, deterministic, shape):
    program, specs = plan_family("deform", dtype, backward=deterministic, shape=shape, last=False)
    assert program.scratch_bytes < 256e6 + 2 * specs[3].nbytes


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("deform", (1, 128, 2000, 2000)), ("ragged", (500, 128, 90, 90)), ("dcnv4", (1, 256, 2000, 900))],
)
def test_the_sums_of_a_huge_item_take_no_more_than_the_operands(name, shape, deterministic):
    program, specs = plan_family(name, backward=deterministic, shape=shape, last=False)
    assert program.scratch_bytes < 256e6 + specs[0].nbytes + sum(spec.nbytes for spec in specs if spec)


def test_the_scratch_of_gradients_counts_the_padding_of_few_channels():
    assert plan_family("dcnv4", backward=False, shape=(4000, 2, 256, 256))[0].scratch_bytes < 256e6


@pytest.mark.parametrize("path", [None, "explicit"])
def test_a_deformed_volume_needs_no_column_matrix(path):
    assert plan_family("deform", "float32", shape=(1, 32, 128, 128, 128), path=path)[0].scratch_bytes < 256e6


def kernels(program):
    return [step.kernel for step in program.steps if isinstance(step, Launch)]


@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ({}, "wgmma"),
        ({"dtype": "float32", "offset_groups": 8}, "wgmma"),
        ({"path": "mma"}, "mma"),
        ({"card": A100}, "mma"),
        ({"card": RTX, "dtype": "bfloat16", "path": "fused"}, "mma"),
        ({"card": T4}, "mma"),
        ({"card": T4, "dtype": "float32"}, None),
        ({"card": T4, "dtype": "bfloat16"}, None),
        ({"dtype": "float64"}, None),
        ({"groups": 32}, None),
        ({"groups": 64, "path": "fused"}, "wgmma"),
        ({"path": "explicit"}, None),
    ],
    ids=str,
)
def test_the_path(options, instruction):
    program, _ = plan((2, 64, 32, 32), 64, **options)
    assert (program.path, program.instruction) == ("fused" if instruction else "explicit", instruction)


@pytest.mark.parametrize(("card", "dtype"), [(H100, "float16"), (T4, "float32"), (A100, "float64")])
@pytest.mark.parametrize(("name", "path"), [("deform", "explicit"), ("ragged", "explicit"), ("dcnv4", "direct")])
def test_a_backward_pass_names_the_path_that_it_runs(card, dtype, name, path):
    program = plan_family(name, dtype, card, backward=False)[0]
    path = "fused" if card == H100 and path == "explicit" else path
    assert program.path == path
    assert any(isinstance(step, Matmul) for step in program.steps) == (path == "explicit")


@pytest.mark.parametrize("most_elements", [2**20, 100])
@pytest.mark.parametrize(
    "options", [{"groups": 2, "filters": 4}, {"channels": 32, "last": True, "biased": False, "size": (2, 3)}], ids=str
)
def test_old_cards_get_no_bfloat16_product(monkeypatch, options, most_elements):
    monkeypatch.setattr(bfloat16, "_MOST_ELEMENTS", most_elements)
    runner, arguments = (
        Emulated("explicit", T4._replace(multiprocessors=1)),
        layer("bfloat16", kernel=(1, 2), **options),
    )
    for run in (lambda: check(runner, arguments), lambda: check_gradients(runner, nd.deform_conv2d, arguments)):
        run()
        assert {step.left.dtype for step in runner.program.steps if isinstance(step, Matmul)} == {"float32"}


@pytest.mark.parametrize("channels", [5, 7, 67])
def test_odd_channel_counts_are_fused(channels):
    assert plan((2, channels, 32, 32), 10)[0].path == "fused"


@pytest.mark.parametrize(
    "options",
    [
        {"card": T4, "dtype": "float32", "path": "fused"},
        {"card": A100, "path": "wgmma"},
        {"dtype": "float64", "path": "mma"},
    ],
    ids=str,
)
def test_an_impossible_path_is_refused(options):
    with pytest.raises(ValueError, match=f"path is '{options['path']}', which cannot run"):
        plan((2, 64, 32, 32), 64, **options)


def test_few_pixels_and_many_filters_are_staged():
    assert plan((1, 512, 20, 20), 512)[0].path == "staged"
    with pytest.raises(ValueError, match="path is 'staged', which needs half precision"):
        plan((1, 512, 20, 20), 512, "float32", path="staged")


@pytest.mark.parametrize(("dtype", "last"), [("float16", False), ("float32", False), ("float32", True)])
def test_large_weights_are_not_packed_for_few_pixels(dtype, last):
    few, many = (plan((1, 1024, side, side), 1024, dtype, last=last)[0] for side in (7, 70))
    assert [kernel.name for kernel in kernels(few)] == [
        "backward.resample" if last else "forward.planar_im2col",
        "forward.finish_sums",
    ]
    assert many.path == "fused"


@pytest.mark.parametrize("channels", [8, 16, 24, 32, 40, 48, 56, 64, 96])
def test_channels_last_is_read_in_place_and_in_slots_as_wide_as_a_copy_gets(channels):
    (packing, in_place), (*_, copied) = (kernels(plan((16, channels, 128, 128), 64, last=each)[0]) for each in (1, 0))
    assert (packing.name, in_place.name) == ("fused.pack_weights", "fused.convolve")
    assert in_place.config[1].slot_bytes == copied.config[1].slot_bytes


@pytest.mark.parametrize("path", [None, "explicit"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((160, 64, 128, 128), 64, {"last": False}),
        ((11, 64, 256, 256), 256, {"kernel": 7}),
        ((1000, 3, 512, 512), 8, {}),
        ((1, 1, 20000, 20000), 1, {}),
        ((1, 4096, 4, 4), 4096, {"kernel": 5}),
        ((1, 8, 1, 2**28), 8, {}),
        ((4, 2048, 64, 64), 2048, {"groups": 512, "last": False}),
    ],
    ids=str,
)
def test_scratch_is_bounded(shape, filters, options, dtype, path):
    program, operand_bytes = plan(shape, filters, dtype, path=path, **options)
    assert program.scratch_bytes < 256e6 + (operand_bytes if program.path == "fused" else 0) + filters * shape[1] * 100


@pytest.mark.parametrize("path", [None, "explicit"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1, 32, 256, 256, 256), (1, 3, 4, 5000, 5000), (3000, 3, 16, 32, 32)], ids=str)
def test_a_volume_is_never_copied_whole(shape, transposed, path):
    program = plan_volume(shape, 8, "float16", path=path, last=False, transposed=transposed, kernel=2)
    assert (program.path, program.scratch_bytes < 256e6) == (path or "fused", True)


@pytest.mark.parametrize(("channels", "pixels"), [(8, 10**6), (3, 10**8), (2, 3 * 10**9)])
def test_ragged_launches_and_scratch_do_not_depend_on_the_items(channels, pixels):
    few, many = (plan_ragged(items, channels, pixels=pixels) for items in (3, 100_000))
    assert [getattr(step, "grid", None) for step in few.steps] == [getattr(step, "grid", None) for step in many.steps]
    assert few.scratch_bytes == many.scratch_bytes < 256e6 + 2 * channels * pixels


@pytest.mark.parametrize("options", [{}, {"card": T4}, {"dtype": "float64"}], ids=str)
def test_depthwise_layers_are_direct(options):
    assert plan_volume((2, 64, 8, 8, 8), 64, groups=64, **options).path == "direct"
    with pytest.raises(ValueError, match="path is 'direct', which needs a filter for each channel"):
        plan((2, 64, 8, 8), 64, path="direct", **options)


@pytest.mark.parametrize(("kernel", "products"), [(2, 1), (4, 1), (3, 8)])
def test_phases_with_equal_taps_share_a_launch_and_all_share_the_copy(kernel, products):
    names = [
        each.name for each in kernels(plan_volume((4, 64, 16, 16, 16), 8, last=False, transposed=True, kernel=kernel))
    ]
    assert (names.count("fused.convolve"), names.count("fused.pack_image")) == (products, 1)


@pytest.mark.parametrize("card", [H100, A100, RTX, T4], ids=str)
def test_a_layer_needs_few_kernels_however_its_input_changes(card):
    sizes = np.random.default_rng(0).integers(1, (20, 200, 200), (200, 3)).tolist()
    used = {kernel for n, h, w in sizes for kernel in kernels(plan((n, 256, h, w), 256, card=card, path="fused")[0])}
    assert sum(kernel.name == "fused.convolve" for kernel in used) <= 4
    assert all(kernel.bounds[1] * (kernel.shared_bytes + 1024) <= card.shared_bytes for kernel in used)


def training_kernels(shape, last):
    programs = (plan_family("deform", backward=each, shape=shape, last=last)[0] for each in (None, False))
    return {kernel for program in programs for kernel in kernels(program)}


@pytest.mark.parametrize("last", [False, True])
def test_new_sizes_stop_adding_kernels(last):
    """A result of one pixel is channels-last whatever its input, so it has kernels of its own."""
    sizes = [(8, 1, 1), *np.random.default_rng(0).integers(1, (9, 81, 81), (300, 3)).tolist(), (3, 1, 1), (1, 1, 2)]
    used = [training_kernels((batch, 64, *size), last) for batch, *size in sizes]
    assert set().union(*used[:150]) == set().union(*used)
    assert len(set().union(*used)) <= 21


@pytest.mark.parametrize("value", [1, 2, 3, 7, 9, 49, 641, 2**16, 2**16 + 1, 2**31 - 1])
def test_divisors(value):
    _, multiplier, shift = Divisor.of(value)
    last = (2**31 - 1) // value * value
    for number in (0, value - 1, value, last - 1, last, 2**31 - 1):
        assert 2 * number * (multiplier % 2**32) >> 32 + shift == number // value


@pytest.mark.parametrize("most", [0, 1, 4, 7, 20, 35, 1000])
def test_chunks_cover_every_element_once(most):
    covered = np.zeros((3, 5, 7), int)
    for chunk in chunks_of(covered.shape, most):
        assert math.prod(map(len, chunk)) <= max(most, 1)
        covered[np.ix_(*chunk)] += 1
    assert (covered == 1).all()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("pixels", [8, 24, 80])
def test_the_explicit_path_in_chunks(monkeypatch, last, pixels):
    monkeypatch.setattr(explicit, "SCRATCH_LIMIT", 2**20 + pixels * (4 * 9 + 3) * 4)
    runner = Emulated("explicit")
    check(runner, layer(batch=3, size=(6, 21), stride=2, last=last))
    assert len(runner.program.steps) > 3


@pytest.mark.parametrize("runner", runner_params("emulated-explicit", "gpu-explicit"))
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("dtype", "channels", "parts"), [("float16", 256, 2), ("float32", 1024, 8)])
def test_the_explicit_path_shares_a_deep_sum(runner, last, dtype, channels, parts):
    program, _ = plan((1, channels, 3, 3), 3, dtype, TINY, "explicit", kernel=1, last=last)
    assert program.steps[-2].sums.shape[0] == parts
    check(runner, layer(dtype, channels=channels, size=(3, 3), kernel=(1, 1), padding=0, last=last))


def test_the_fused_path_in_slices_of_the_batch(monkeypatch):
    monkeypatch.setattr(fused, "SCRATCH_LIMIT", 2 * 8192 + 600)
    runner = Emulated("wgmma")
    check(runner, layer(batch=3))
    assert [kernel.name for kernel in kernels(runner.program)].count("fused.pack_image") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile", "parts", "options"),
    [
        (("wgmma", "float16", False, 8, 256, 2, 1, False), 1, {"channels": 32, "filters": 250}),
        (("wgmma", "bfloat16", False, 8, 128, 3, 1, True), 2, {"channels": 64, "filters": 8, "last": True}),
        (("wgmma", "float32", True, 4, 32, 3, 3, False), 3, {"channels": 16, "filters": 70, "groups": 2}),
        (("mma", "float16", False, 8, 96, 2, 1, False), 1, {"channels": 32, "filters": 96, "last": True}),
        (("mma", "bfloat16", False, 4, 128, 2, 2, True), 2, {"channels": 64, "filters": 120, "last": True}),
        (("mma", "float32", True, 4, 32, 3, 3, False), 2, {"channels": 16, "filters": 8, "last": True}),
    ],
    ids=str,
)
def test_tiles_that_small_layers_would_not_get(monkeypatch, tile, parts, options):
    monkeypatch.setattr(tiling, "choose", lambda *_: (Tile(*tile), parts))
    check(Emulated(tile[0]), layer(tile[1], size=(3, 4), activation="relu", **options))


@pytest.mark.parametrize(("grid", "block"), [(1, 1), (3, 32), ((2, 2), (2, 5))])
def test_the_im2col_kernel_takes_any_launch(grid, block):
    image, offset = np.arange(36.0).reshape(1, 3, 3, 4), np.zeros((1, 2, 3, 4))
    columns = np.full((1, 3, 1, 1, 3, 4), np.nan)
    emulator.launch(deform_im2col, grid, block, image, offset, np.empty((0,) * 4), columns, (1, 1), (0, 0), (1, 1))
    np.testing.assert_array_equal(columns.reshape(image.shape), image)
