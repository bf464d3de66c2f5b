"""Kernels compile and link for real cards, with no GPU at hand."""

import functools
import importlib.util
import re
from types import SimpleNamespace

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import layers
from numbadcn.core.specs import Spec, sum_type
from numbadcn.cuda import plans
from numbadcn.cuda.runtime import compiler
from numbadcn.cuda.runtime.parameters import codes, packed
from numbadcn.cuda.runtime.program import Kernel, Launch, Pointer, Program, View, type_tree
from numbadcn.ops.explaining import prepare
from numbadcn.ops.predicted import predicted_conv
from numbadcn.problems import Operands, Raster
from numbadcn.problems.network import in_order
from tests.cases import batch_norm
from tests.cuda.test_plans import A100, RTX, T4, plan, plan_family, plan_ragged, plan_volume, program_of
from tests.runners import H100
from tests.sampling.examples import RULES, tempered

pytestmark = pytest.mark.slow

MANY, FEW = (8, 96, 96), (1, 8, 8)  # batch and size: a full card, and one where blocks share their sums
WIDE = 8, 128, 96, 96

# Between them: each type, slot, instruction, tile shape, layout and finish.
VARIANTS = [
    (T4, "float16", MANY, 64, 64, {}),
    (T4, "float16", MANY, 128, 128, {"last": False}),
    (T4, "float16", FEW, 64, 64, {"offset_groups": 8}),
    (T4, "float16", MANY, 64, 64, {"groups": 64}),
    (T4, "float32", MANY, 64, 64, {"groups": 64}),
    (T4, "float16", FEW, 512, 256, {"path": "staged"}),
    (T4, "bfloat16", FEW, 64, 64, {"last": False, "groups": 2}),
    (T4, "float32", MANY, 64, 64, {"last": False}),
    (A100, "float64", FEW, 64, 64, {}),
    (A100, "float16", MANY, 128, 128, {}),
    (A100, "bfloat16", MANY, 64, 64, {"offset_groups": 8, "last": False}),
    (A100, "float32", FEW, 256, 64, {}),
    (RTX, "float16", FEW, 256, 64, {"offset_groups": 8}),
    (RTX, "bfloat16", MANY, 64, 256, {"offset_groups": 4, "last": False}),
    (RTX, "float16", MANY, 64, 192, {"offset_groups": 2}),
    (RTX, "float32", MANY, 3, 20, {"last": False, "path": "fused"}),
    (H100, "float16", MANY, 64, 64, {}),
    (H100, "float16", MANY, 64, 64, {"offset_groups": 8, "last": False}),
    (H100, "float16", MANY, 64, 256, {"last": False}),
    (H100, "float16", MANY, 48, 48, {"offset_groups": 2}),
    (H100, "float16", MANY, 48, 48, {}),
    (H100, "bfloat16", MANY, 128, 128, {}),
    (H100, "bfloat16", MANY, 96, 192, {"offset_groups": 6}),
    (H100, "float32", MANY, 128, 128, {}),
    (H100, "float32", MANY, 64, 64, {"offset_groups": 8}),
    (H100, "float32", FEW, 256, 64, {"last": False}),
    (H100, "float16", MANY, 64, 64, {"path": "mma"}),
    (H100, "float16", MANY, 64, 64, {"groups": 64}),
    (A100, "float32", MANY, 24, 24, {"groups": 24, "offset_groups": 2, "last": False}),
    (T4, "bfloat16", MANY, 6, 16, {"offset_groups": 3}),
    (H100, "float32", MANY, 1, 48, {"last": False}),
    (T4, "bfloat16", MANY, 4, 8, {"groups": 2}),
    (RTX, "float16", MANY, 3, 16, {}),
    (H100, "float16", FEW, 512, 256, {"path": "staged"}),
    (A100, "bfloat16", FEW, 512, 256, {"path": "staged"}),
]


PLAIN_VARIANTS = [
    (H100, "float16", plan_volume, (2, 32, 40, 40, 40), 32, {}),
    (H100, "bfloat16", plan_volume, (8, 3, 16, 56, 56), 96, {"last": False}),
    (H100, "float16", plan_volume, (2, 128, 16, 16, 16), 64, {"transposed": True}),
    (H100, "float32", plan_volume, (2, 128, 16, 32, 32), 128, {}),
    (H100, "float16", plan_volume, (2, 64, 8, 8, 8), 64, {"groups": 64}),
    (H100, "float32", plan_ragged, 500, 64, {"precision": "tf32"}),
    (H100, "float32", plan_ragged, 500, 64, {}),
    (A100, "float16", plan_volume, (1, 256, 2, 2, 2), 16, {"transposed": True}),
    (RTX, "float16", plan_ragged, 500, 64, {}),
    (RTX, "float32", plan_ragged, 500, 64, {"groups": 64}),
    (T4, "bfloat16", plan_volume, (2, 16, 8, 8, 8), 16, {"groups": 16}),
    (T4, "float16", plan_volume, (2, 16, 8, 8, 8), 16, {}),
    (T4, "float64", plan_ragged, 5, 64, {}),
]
needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs a cuda extra")


@needs_compiler
@pytest.mark.parametrize(("card", "dtype", "sizes", "channels", "filters", "options"), VARIANTS, ids=str)
def test_kernels_link_cleanly(card, dtype, sizes, channels, filters, options):
    check_builds(plan((sizes[0], channels, *sizes[1:]), filters, dtype, card, **options)[0], card, dtype)


@needs_compiler
@pytest.mark.parametrize(("card", "dtype", "planner", "size", "filters", "options"), PLAIN_VARIANTS)
def test_plain_kernels_link_cleanly(card, dtype, planner, size, filters, options):
    check_builds(planner(size, filters, dtype, card, **options), card, dtype)


VOLUME = {"shape": (2, 64, 16, 32, 32)}
FAMILY_VARIANTS = [
    (H100, "float16", "deform", {"backward": False}),
    (H100, "float32", "deform", {"backward": True, "last": False, **VOLUME}),
    (T4, "bfloat16", "ragged", {"backward": False}),
    (RTX, "float64", "dcnv4", {"backward": True}),
    (A100, "float16", "dcnv4", {}),
    (H100, "float16", "deform", VOLUME),
    (H100, "float32", "deform", VOLUME),
    (A100, "bfloat16", "deform", VOLUME),
    (H100, "float16", "ragged", {}),
    (RTX, "float32", "ragged", {}),
    (H100, "bfloat16", "dcnv4", {}),
    (T4, "float16", "dcnv4", {}),
    (T4, "float16", "deform", {"backward": False}),
    (T4, "float16", "ragged", {}),
    (H100, "bfloat16", "deform", {"backward": False, "shape": (8, 96, 96, 96)}),
    (H100, "float16", "deform", {"backward": False, **VOLUME}),
    (H100, "float16", "deform", {"backward": False, "offset_groups": 8}),
    (A100, "bfloat16", "deform", {"backward": False, "offset_groups": 4}),
    (H100, "float16", "deform", {"backward": False, "moved": (1, 2), **VOLUME}),
    (H100, "float32", "deform", {"backward": False, "offset_groups": 4}),
    (H100, "float32", "deform", {"backward": False, "offset_groups": 8}),
    (H100, "float32", "deform", {"backward": False, "offset_groups": 4, "filters": 128}),
    (H100, "float16", "dcnv4", {"backward": False}),
    (RTX, "bfloat16", "dcnv4", {"backward": False, "shape": (8, 32, 96, 96)}),
]


@needs_compiler
@pytest.mark.parametrize(("card", "dtype", "name", "options"), FAMILY_VARIANTS)
def test_gradients_and_the_family_link_cleanly(card, dtype, name, options):
    check_builds(plan_family(name, dtype, card, **options)[0], card, dtype)


@needs_compiler
@pytest.mark.parametrize(("card", "dtype"), [(T4, "bfloat16"), (T4, "float16"), (RTX, "bfloat16")], ids=str)
def test_the_gradients_of_a_layer_with_its_predictor_link_cleanly(card, dtype):
    shapes = (27, 64, 3, 3), (27,), (64, 64, 3, 3), (64,)
    specs = Spec.dense((8, 64, 96, 96), dtype, True), *(Spec.dense(shape, "float32") for shape in shapes)
    check_builds(program_of(predicted_conv, *specs, 2, 1, card=card, backward=False), card, dtype, spare_bytes=16)


@needs_compiler
@pytest.mark.parametrize(
    ("card", "dtype", "channels"), [(H100, "float16", 256), (T4, "float16", 64), (RTX, "float32", 96)], ids=str
)
def test_depthwise_gradients_link_cleanly(card, dtype, channels):
    shapes = (8, channels, 58, 58), (8, 18, 56, 56), (channels, 1, 3, 3)
    program = program_of(
        nd.deform_conv2d, *(Spec.dense(each, dtype, True) for each in shapes), card=card, backward=False
    )
    assert program.path == "direct"
    check_builds(program, card, dtype)


@needs_compiler
def test_a_wide_float32_tile_spills_little():
    """It gathers half as often as a narrow one, and is a quarter faster."""
    check_builds(plan(WIDE, 128, "float32", A100)[0], A100, "float32", spare_bytes=64)


@needs_compiler
@pytest.mark.parametrize(("dtype", "channels"), [("float16", 256), ("float32", 64)])
def test_the_fullest_tiles_of_the_fused_gradients_spill_little(dtype, channels):
    program, _ = plan_family("deform", dtype, backward=False, shape=(2, channels, 48, 48))
    check_builds(program, H100, dtype, spare_bytes=16)


@needs_compiler
def test_a_wide_mma_tile_that_fetches_early_spills_little():
    for program in (plan(WIDE, 128, card=A100, last=False), plan_family("ragged", card=A100, shape=WIDE)):
        check_builds(program[0], A100, "float16", spare_bytes=32)


@needs_compiler
def test_a_shuffle_is_no_call_before_hopper():
    """As relocatable code, `resample` would spill 160 bytes around its shuffles."""
    check_builds(plan_family("deform", card=A100, backward=False)[0], A100, "float16", spare_bytes=16)


@needs_compiler
@pytest.mark.parametrize("options", [{}, {"backward": False}], ids=["forward", "backward"])
@pytest.mark.parametrize("name", ["cosine, circular", "cubic, reflect"])
def test_another_rule_links(options, name):
    """Launch bounds are chosen for four adjacent corners. More, or remapped ones, spill outside the inner loop."""
    program = plan_family("deform", rule=RULES[name], **options)[0]
    check_builds(program, H100, "float16", spare_bytes=128 if "cubic" in name and options else 48)


def parameter_programs(card, dtype, interpolation, name, *shapes, **options):
    """Plan both passes of an operation whose operands have these shapes, with a parameter for each axis."""
    specs = [Spec.dense(shape, dtype, name.startswith("deform_conv")) for shape in shapes]
    rule = {"mode" if name == "grid_sample" else "interpolation": interpolation, "parameter": Spec.dense((2,), dtype)}
    given = specs if name != "deform_attention" else [specs[0], ((9, 8), (4, 4)), *specs[1:]]
    return [
        program_of(getattr(nd, name), *given, **rule, **options, card=card, backward=each) for each in (None, False)
    ]


def convolution(channels, filters, offset_groups=1):
    return "deform_conv2d", (8, channels, 98, 98), (8, 18 * offset_groups, 96, 96), (filters, channels, 3, 3)


# The last number is the stack of the kernel that needs most. A Gaussian's six rows are a loop over local arrays.
PARAMETER_VARIANTS = [
    (H100, "float16", tempered, convolution(64, 64), 0),
    (H100, "float16", tempered, convolution(64, 64, 8), 16),
    (H100, "float16", "gaussian", convolution(64, 64), 224),
    (A100, "float32", tempered, convolution(3, 16), 0),
    (T4, "float64", tempered, convolution(8, 8), 0),
    (H100, "float16", tempered, ("deform_attention", (2, 88, 8, 32), (2, 88, 8, 2, 4, 2), (2, 88, 8, 2, 4)), 48),
    (RTX, "float32", "gaussian", ("sample", (2, 32, 64, 64), (2, 1, 4, 64, 64, 2)), 352),
    (H100, "float32", "gaussian", ("grid_sample", (6, 3, 448, 832), (6, 448, 832, 2)), 0),
    (A100, "float32", tempered, ("grid_sample", (6, 3, 448, 832), (6, 448, 832, 2)), 32),
]


@needs_compiler
@pytest.mark.parametrize(("card", "dtype", "interpolation", "call", "spare_bytes"), PARAMETER_VARIANTS)
def test_a_rule_with_a_parameter_links(card, dtype, interpolation, call, spare_bytes):
    for program in parameter_programs(card, dtype, interpolation, *call):
        check_builds(program, card, dtype, spare_bytes=spare_bytes)


@needs_compiler
def test_a_parameter_links_for_ragged_batches_and_wide_windows():
    rule = {"interpolation": tempered, "parameter": 0.5}
    programs = [plan_family("ragged", rule=rule, **each)[0] for each in ({}, {"backward": False})]
    for program in programs + warp_programs("correlate", H100, "float32", (5, 256, 46, 96), (46, 96), **rule):
        check_builds(program, H100, "float32", spare_bytes=48)


@needs_compiler
def test_a_rule_with_every_series_and_a_planar_sum_link():
    weight = nd.interpolation(lambda t: (2 + np.sin(t)) ** np.cos(t), width=1)
    specs = Spec.dense((2, 12, 8, 8), "float32"), Spec.dense((2, 1, 3, 8, 8, 2), "float32"), None
    check_builds(program_of(nd.sample, *specs, interpolation=weight, card=T4), T4, "float32")


@needs_compiler
@pytest.mark.parametrize("weight", [lambda t: np.exp(-t * t), lambda t: 1 / (1 + t * t)], ids=["exp", "reciprocal"])
def test_a_rule_that_ends_in_the_special_function_unit_links(weight):
    specs = Spec.dense((2, 2, 8, 8), "float32"), Spec.dense((2, 1, 1, 8, 8, 2), "float32"), None
    check_builds(program_of(nd.sample, *specs, interpolation=nd.interpolation(weight), card=T4), T4, "float32")


def every_operation(t):
    smooth = np.exp(-t * t) + np.log(2 + t) * np.tanh(t) + np.sqrt(np.abs(t)) / (3 - t) + np.floor(3 * t)
    return np.where((t != 0) & ~(t <= -0.5) | (t == 0.25), smooth, t > 0)


@needs_compiler
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rule_with_every_operation_links(dtype):
    border = nd.border(lambda index, size: abs(-index * 3_000_000_000) // (size - 1) % size)
    rule = {"interpolation": nd.interpolation(every_operation), "border": border}
    specs = Spec.dense((2, 12, 8, 8), dtype), Spec.dense((2, 1, 3, 8, 8, 2), dtype), None
    check_builds(program_of(nd.sample, *specs, **rule, card=T4), T4, dtype, spare_bytes=48)


@needs_compiler
@pytest.mark.parametrize(("card", "dtype", "sizes"), [(H100, "float16", 2), (T4, "float32", ((9, 8), (4, 4)))])
def test_attention_links_cleanly(card, dtype, sizes):
    taps, table = (2, 88, 8, 2, 4), Spec.dense((2, 2), "integer")._replace(device=0) if sizes == 2 else sizes
    specs = Spec.dense((2, 88, 8, 32), dtype), Spec.dense((*taps, 2), "float32"), Spec.dense(taps, dtype)
    value, *rest = (spec._replace(device=0) for spec in specs)
    for backward in (None, False):
        options = {"softmax": sizes == 2, "card": card, "backward": backward, "backend": "cuda"}
        check_builds(program_of(nd.deform_attention, value, table, *rest, **options), card, dtype)


@needs_compiler
@pytest.mark.parametrize(("card", "dtype", "filters"), [(H100, "float16", None), (T4, "float32", 16)])
def test_roi_pooling_links_cleanly(card, dtype, filters):
    image, rois, offset = (
        Spec.dense((2, 64, 9, 9), dtype),
        Spec.dense((3, 5), "float32"),
        Spec.dense((3, 2, 7, 7), dtype),
    )
    operation, options = (
        (nd.deform_psroi_pool, (1.0, 7, filters, 2, 7, 2, 1.0)) if filters else (nd.deform_roi_pool, (7,))
    )
    specs = [spec._replace(device=0) for spec in (image, rois, offset)]
    for backward in (None, bool(filters)):
        program = program_of(operation, *specs, *options, card=card, backward=backward)
        check_builds(program, card, "float64")  # in which samples are placed


def warp_programs(name, card, dtype, image, out, last=False, radius=4, deterministic=False, **options):
    """Plan both passes of `grid_sample`, `splat` or `correlate`."""
    source, query = (Spec.dense((*image[:2], *sides), dtype, last) for sides in (image[2:], out))
    points = Spec.dense((image[0], *[1, 1] * (name != "grid_sample"), *out, len(image) - 2), sum_type(dtype))
    given = {"grid_sample": (source, points), "splat": (query, points, image[2:])}.get(name)
    given = given or (query, source, points, radius)
    return [
        program_of(getattr(nd, name), *given, card=card, backward=each, **options) for each in (None, deterministic)
    ]


WARP_VARIANTS = [
    ("grid_sample", H100, "float32", (6, 3, 448, 832), (448, 832), {}),
    ("correlate", H100, "float32", (5, 256, 46, 96), (46, 96), {}),
    ("splat", T4, "bfloat16", (2, 8, 64, 64), (64, 64), {"last": True}),
    ("grid_sample", RTX, "float64", (1, 2, 20, 20, 20), (20, 20, 20), {"padding_mode": "reflection"}),
    ("grid_sample", H100, "float32", (6, 32, 64, 64), (1, 30000), {}),
    ("correlate", A100, "float16", (2, 32, 46, 96), (46, 96), {"deterministic": True}),
    ("correlate", T4, "float32", (2, 32, 46, 96), (46, 96), {}),
    ("grid_sample", A100, "float16", (2, 3, 64, 64), (64, 64), {"mode": "bicubic", "deterministic": True}),
]


@needs_compiler
@pytest.mark.parametrize(("name", "card", "dtype", "image", "out", "options"), WARP_VARIANTS)
def test_warps_link_cleanly(name, card, dtype, image, out, options):
    for program in warp_programs(name, card, dtype, image, out, **options):
        check_builds(program, card, dtype)


@needs_compiler
def test_the_readable_kernel_links_cleanly():
    image, columns = (View.of(Pointer(0, 0), Spec.dense((2,) * axes, "float32")) for axes in (4, 6))
    launch = Launch(Kernel("deform_im2col"), (1, 1), (1, 1), (image, image, image, columns, *[(1, 1)] * 3))
    check_builds(Program("explicit", None, [launch], 0), T4, "float32")


@needs_compiler
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_col2im_and_the_raster_link_cleanly(dtype):
    check_builds(program_of(nd.col2im3d, Spec.dense((1, 8, 8), dtype), 3, 2, card=T4), T4, dtype)
    spec = Spec.dense((8,), dtype)
    for accumulate in (False, True):
        sums = "float64" if accumulate else dtype
        check_builds(plans.plan(Raster(1, 8, accumulate, spec), Operands(spec), T4), T4, sums)


@needs_compiler
@pytest.mark.parametrize(("card", "dtype", "batch"), [(H100, "float16", 8), (T4, "float32", 1), (RTX, "float64", 1)])
def test_layers_link_cleanly(card, dtype, batch):
    dcn = layers.DCN(np.ones((128, 64, 3, 3)), None, np.ones((27, 64, 3, 3)), batch_norm=batch_norm(128))
    model = layers.Sequential(dcn, layers.MaxPool2d(2), layers.GlobalAvgPool2d())
    (program,) = prepare(model, Spec.dense((batch, 64, 66, 66), dtype, True), backend="emulator").programs(card)
    check_builds(program, card, dtype)


@needs_compiler
@pytest.mark.parametrize(("card", "dtype"), [(H100, "float16"), (A100, "float32"), (T4, "float16")], ids=str)
def test_graphs_of_layers_link_cleanly(card, dtype):
    image, relu = layers.Input(), layers.Activation("relu")
    fine = layers.Conv2d(np.ones((64, 3, 7, 7)), stride=2, padding=3)(image)
    coarse = relu(layers.Conv2d(np.ones((64, 64, 3, 3)), padding=1)(pooled := layers.MaxPool2d(2)(fine)) + pooled)
    merged = layers.ConvTranspose2d(np.ones((64, 1, 4, 4)), None, 2, 1, groups=64)(coarse) + fine
    moved = layers.DCN(np.ones((64, 64, 3, 3)), None, np.ones((27, 64, 3, 3)), padding=1)(merged) + merged
    model = layers.Model(image, (layers.Activation("gelu")(moved), moved))
    (program,) = prepare(model, Spec.dense((8, 3, 256, 256), dtype, True), backend="emulator").programs(card)
    check_builds(program, card, dtype)


@needs_compiler
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_load_in_a_loop_stays_behind_its_condition(dtype):
    """An absent operand's address is 0, so a load that was hoisted out of the loop would be an illegal access."""
    from numbadcn.cuda.kernels.instructions import elements

    load, store = elements.load(dtype, sum_type(dtype)), elements.store(dtype)

    def fill(source, target, count):
        for index in range(count):
            store(target + 8 * index, index + (load(source) if source else 0))

    kernel = SimpleNamespace(source=lambda: fill, bounds=None)
    ptx = compiler.build(kernel, type_tree((0, 0, 0)), "sm_80", with_ptx=True).ptx
    source = re.search(r"ld\.param\.u64\s+(%rd\d+), \[\w+_param_0]", ptx)[1]
    before = ptx[: ptx.index("ld.global")]
    condition = re.findall(rf"setp\.\w+\.s64\s+(%p\d+), {source}, 0;", before)
    assert any(f"{each} bra" in before for each in condition)


build_once = functools.cache(compiler.build)


def trades_a_spill_for_a_block(kernel):
    """Three `mma.sync` blocks on 16-byte slots spill a few registers, and are still a sixth faster than one."""
    tile, sampler, _ = kernel.config if kernel.name == "fused.convolve" else (None,) * 3
    return tile and (tile.instruction, tile.blocks, sampler.slot_bytes) == ("mma", 3, 16)


def check_builds(program, card, dtype, spare_bytes=0):
    launches = {step.kernel: step for step in in_order(program.steps) if isinstance(step, Launch)}
    assert launches
    for kernel, launch in launches.items():
        built = build_once(kernel, launch.signature, card.architecture, with_ptx=True)
        spilled_bytes = max(map(int, re.findall(r"(\d+) bytes stack frame", built.log)))
        assert spilled_bytes <= (32 if trades_a_spill_for_a_block(kernel) else spare_bytes), kernel
        assert not re.search("serialized|injected", built.log), kernel
        assert dtype == "float64" or ".f64" not in built.ptx, kernel
        declared = re.findall(
            r"\.param \.[a-z](\d+) (?:\.ptr \.align 1 )?\w+_param_\d+", built.ptx.partition(".entry")[2]
        )
        assert declared == ["64" if code == "q" else "32" for code in codes(launch.signature)], kernel
        assert len(declared) == len(packed(launch).values), kernel
