"""The gradients of deformable convolution, and its col2im, on every backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbadcn as nd
from numbadcn.cpu import backward as cpu_backward
from numbadcn.cpu.backward import buffers, schedule
from numbadcn.cuda.plans import chunks
from numbadcn.cuda.plans.backward import products
from tests.cases import (
    CASES,
    LAYOUTS,
    TOLERANCE,
    assert_close,
    check_gradients,
    for_columns,
    layer,
    random_array,
    with_grad,
)
from tests.cuda.test_plans import T4, kernels
from tests.runners import H100, RUNNERS, Emulated, runner_params

pytestmark = pytest.mark.slow_emulation

backward = nd.deform_conv2d_backward
NAMES = "input", "offset", "mask", "weight", "bias"


@pytest.mark.parametrize("name", CASES)
def test_the_table_of_layers(mover, name):
    arguments = layer(**CASES[name])
    found = check_gradients(mover, nd.deform_conv2d, arguments)
    assert [name for name in NAMES if getattr(found, name) is not None] == [each for each in NAMES if each in arguments]


@pytest.mark.parametrize(("channels", "kernel"), [(1, (2, 2)), (3, (1, 3)), (4, (4, 4))])
def test_narrow_groups_in_rows_wider_than_a_strip(mover, channels, kernel):
    check_gradients(mover, nd.deform_conv2d, layer(channels=channels, size=(3, 21), kernel=kernel))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("channels", [3, 8])
def test_deterministic_gradients_are_as_accurate(mover, dtype, channels):
    check_gradients(mover, nd.deform_conv2d, layer(dtype, 2, channels, size=(4, 3)), deterministic=True)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e-30), ("float32", 1e30), ("float64", 1e-200), ("bfloat16", 1e20)]
)
def test_deterministic_gradients_of_any_size(mover, dtype, scale):
    arguments = with_grad(nd.deform_conv2d, layer(dtype, size=(3, 3)))
    scaled = (arguments["grad_output"].astype("f8") * scale).astype(dtype)
    found = mover(backward, **arguments | {"grad_output": scaled}, only="input", deterministic=True).input
    assert_close(
        found.astype("f8") / scale, backward(**arguments, backend="reference").input.astype("f8"), 4 * TOLERANCE[dtype]
    )


@pytest.mark.parametrize("card", [T4, H100], ids=["scalar atomics", "few samples for the card"])
def test_other_cards(card):
    arguments = layer("float16", channels=32, filters=8, size=(3, 4), kernel=(2, 1), last=True)
    check_gradients(Emulated("explicit", card), nd.deform_conv2d, arguments)


@pytest.mark.parametrize("case", [{"dtype": "float16", "last": True}, {"types": {"weight": "float64"}}], ids=str)
@pytest.mark.parametrize("pixels", [4, 14, 50])
def test_a_problem_in_many_parts(mover, monkeypatch, case, pixels):
    """Parts of a row, of an image and of the batch."""
    arguments = layer(**case, batch=3, channels=8, filters=8, size=(3, 5), kernel=(2, 2), padding=((1, 0), (0, 1)))
    monkeypatch.setattr(chunks, "CHUNK_BYTES", pixels * 40 * arguments["input"].itemsize)
    monkeypatch.setattr(buffers, "CHUNK_BYTES", 1)
    monkeypatch.setattr(schedule, "SLICE_BYTES", pixels * 32)
    check_gradients(mover, nd.deform_conv2d, arguments, deterministic=pixels == 14)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_the_inputs_gradient_in_chunks(mover, monkeypatch, deterministic, ragged):
    """Its sums would take more than the operands do."""
    monkeypatch.setattr(chunks, "_SLICE_BYTES", 300)
    monkeypatch.setattr(cpu_backward, "_SUMS_BYTES", 700)
    arguments = layer("float16", batch=2, channels=16, size=(5, 6), kernel=(1, 1), stride=2, padding=0)
    if ragged:
        batches = {name: nd.Ragged.from_list(list(arguments[name])) for name in ("input", "offset", "mask")}
        arguments = {"batch": batches.pop("input"), "weight": arguments["weight"], "stride": 2} | batches
    check_gradients(mover, nd.var_conv2d if ragged else nd.deform_conv2d, arguments, deterministic=deterministic)
    if isinstance(mover, Emulated):
        assert [kernel.name for kernel in kernels(mover.program)].count("backward.finish_totals") > 2


@pytest.mark.parametrize("runner", runner_params("emulated-explicit", "gpu-explicit"))
@pytest.mark.parametrize("case", [{}, {"groups": 2, "last": True}, {"dtype": "float16"}], ids=str)
def test_the_products_of_large_layers(runner, monkeypatch, case):
    """float32 is split for the tensor cores, and the weight's gradient is summed in parts, with a rest."""
    monkeypatch.setattr(products, "_LEAST_SPLIT", 0)
    monkeypatch.setattr(products, "_LEAST_PART", 4)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)
    check_gradients(runner, nd.deform_conv2d, layer(**case, filters=8, size=(2, 37), kernel=(1, 2), padding="same"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_of_any_strides(mover, layout):
    arguments = with_grad(
        nd.deform_conv2d, layer("float16", batch=2, channels=8, filters=8, size=(3, 4), kernel=(2, 1))
    )
    laid = {
        name: LAYOUTS[layout](value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }
    check_gradients(mover, nd.deform_conv2d, laid, deterministic=layout == "flipped")


@pytest.mark.parametrize("last", [False, True])
def test_each_gradient_has_its_operands_layout(mover, last):
    arguments = layer(last=last)
    found = check_gradients(mover, nd.deform_conv2d, arguments)
    assert [getattr(found, name).strides for name in NAMES] == [arguments[name].strides for name in NAMES]


@pytest.mark.parametrize("only", [*NAMES, ("offset", "weight"), ()], ids=str)
def test_asking_for_some(mover, only):
    found = check_gradients(mover, nd.deform_conv2d, layer(size=(3, 3)), only=only)
    assert {name for name in NAMES if getattr(found, name) is not None} == ({only} if only in NAMES else set(only))


@pytest.mark.parametrize(("move", "slope"), [(-0.5, 1), (-1, 1), (0, -1), (1, 0), (-1.5, 0)])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_slope_at_an_edge_is_torchvisions(mover, axis, move, slope):
    one, offset = np.ones((1, 1, 1, 1), np.float32), np.zeros((1, 2, 1, 1), np.float32)
    offset[0, axis] = move
    assert mover(backward, grad_output=one, input=one, offset=offset, weight=one).offset[0, axis] == slope


@pytest.mark.parametrize("far", [65000, 1e30, np.inf, -np.inf])
@pytest.mark.parametrize("deterministic", [False, True])
def test_far_offsets_have_no_gradient(mover, far, deterministic):
    arguments = with_grad(nd.deform_conv2d, layer(size=(3, 3), biased=False))
    arguments["offset"][:, ::2] = far
    arguments["offset"][0, 1, 1, 1] = np.nan  # beside a coordinate that is outside
    found = mover(backward, **arguments, deterministic=deterministic)
    assert not any(getattr(found, name).any() for name in NAMES[:4])


def test_a_nan_offset_spoils_its_own_sample(mover):
    arguments = with_grad(nd.deform_conv2d, layer(channels=2, size=(7, 7), sigma=0.3))
    arguments["offset"][0, 8, 3, 2] = np.nan
    found = mover(backward, **arguments)
    assert np.argwhere(np.isnan(found.offset)).tolist() == [[0, 8, 3, 2], [0, 9, 3, 2]]
    assert np.argwhere(np.isnan(found.mask)).tolist() == [[0, 4, 3, 2]]
    assert np.isnan(found.weight).sum() == np.isnan(found.weight[:, :, 1, 1]).sum() == 6
    assert np.isfinite(found.input).all()


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_infinite_gradient_reaches_only_its_own_corners(mover, deterministic):
    """Loss scaling depends on seeing it."""
    arguments = with_grad(nd.deform_conv2d, layer("float16", size=(6, 6), sigma=0.3))
    arguments["grad_output"][0, 1, 0, 0] = np.inf
    found, expected = (
        mover(backward, **arguments, deterministic=deterministic),
        backward(**arguments, backend="reference"),
    )
    for name in NAMES:
        finite = np.isfinite(getattr(expected, name))
        np.testing.assert_array_equal(np.isfinite(getattr(found, name)), finite, name)
        assert_close(getattr(found, name)[finite], getattr(expected, name)[finite].astype("f8"), 4e-3)


@pytest.mark.parametrize(
    "case", [{"batch": 0}, {"filters": 0}, {"size": (0, 4), "padding": 2}, {"size": (0, 0)}], ids=str
)
def test_empty_problems(mover, case):
    check_gradients(mover, nd.deform_conv2d, layer(**case))


def test_half_precision_is_summed_in_float32(mover):
    """Past 256, bfloat16 could not add 1."""
    ones, offset = np.ones((1, 1, 20, 30), "bfloat16"), -np.indices((20, 30), np.float32)[None]
    found = mover(
        backward, grad_output=ones, input=ones, offset=offset, weight=ones[..., :1, :1], bias=ones[0, 0, 0, :1]
    )
    assert found.input[0, 0, 0, 0] == found.weight == found.bias == 600


@pytest.mark.parametrize("name", ["float64, every option", "8 channels a group", "depthwise"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_col2im_is_the_adjoint_of_im2col(mover, name, deterministic):
    arguments = for_columns(layer(**CASES[name]))
    image = arguments.pop("input")
    sampled = nd.deform_im2col(image.astype("f8"), **arguments, backend="reference")
    columns = random_array(*sampled.shape).astype(image.dtype)
    arguments["output_size"] = image.shape[2:]
    expected = nd.deform_col2im(columns.astype("f8"), **arguments, backend="reference")
    assert np.vdot(expected, image.astype("f8")) == pytest.approx(np.vdot(sampled, columns.astype("f8")))
    assert_close(mover(nd.deform_col2im, columns=columns, **arguments, deterministic=deterministic), expected)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_layers_against_torchvision(data):
    torch, operations = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    draw, pair = data.draw, lambda low, high: st.tuples(*[st.integers(low, high)] * 2)
    groups, offset_groups = draw(pair(1, 3))
    channels, filters = draw(pair(1, 20))
    arguments = layer(
        "float64", draw(st.integers(1, 3)), groups * offset_groups * channels, groups * filters,
        draw(pair(7, 14)), draw(pair(1, 4)), groups, offset_groups, last=draw(st.booleans()),
        stride=draw(pair(1, 3)), padding=draw(pair(0, 2)), dilation=draw(pair(1, 2)),
    )  # fmt: skip
    if draw(st.booleans()):
        arguments["offset"] = arguments["offset"].round()  # where the slope jumps
    leaves = {name: torch.tensor(arguments[name], requires_grad=True) for name in NAMES}
    result = operations.deform_conv2d(**arguments | leaves)
    grad = random_array(*result.shape).astype("f8")
    result.backward(torch.tensor(grad))
    for backend in ("reference", "cpu"):
        found = backward(grad, **arguments, backend=backend)
        for name, leaf in leaves.items():
            assert_close(getattr(found, name), leaf.grad.numpy())


def test_the_cpus_bits_do_not_depend_on_its_threads():
    arguments = with_grad(nd.deform_conv2d, layer(batch=2, channels=32, filters=40, size=(45, 50), offset_groups=2))
    results = []
    for threads in (1, 2, 5, 5):
        nd.set_num_threads(threads)
        results.append([each.tobytes() for each in vars(backward(**arguments)).values() if each is not None])
    nd.set_num_threads(None)
    assert all(each == results[0] for each in results)
    check_gradients(RUNNERS["cpu"], nd.deform_conv2d, arguments)


def test_kinds_and_types_mix(torch):
    arguments = with_grad(nd.deform_conv2d, layer(activation="relu"))
    expected = backward(**arguments)
    arguments["grad_output"] = torch.from_numpy(arguments["grad_output"]).double()
    np.testing.assert_array_equal(backward(**arguments).input, expected.input, strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"grad_output": np.zeros((1, 3, 5, 5))},
            ValueError,
            r"grad_output has shape \(1, 3, 5, 5\); expected \(1, 3, 5, 6\)",
        ),
        ({"grad_output": None}, TypeError, "grad_output is None"),
        ({"offset": None}, TypeError, "offset is None"),
        ({"activation": "relu"}, ValueError, "output is None; expected the forward result"),
        ({"output": np.zeros(3)}, ValueError, "output has shape"),
        ({"only": ["weights"]}, ValueError, r"only is \['weights'\]; expected some of 'input'"),
        ({"only": True}, ValueError, "only is True"),
        ({"deterministic": "no"}, TypeError, "deterministic is 'no'"),
        ({"path": "fused"}, ValueError, "path is 'fused' on backend 'cpu'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        backward(**with_grad(nd.deform_conv2d, layer()) | change)


def test_an_item_past_the_limit_is_refused():
    one, image = np.ones((1, 1, 1, 1)), np.broadcast_to(1.0, (1, 1, 2**15, 2**15))
    with pytest.raises(ValueError, match="input has 1073741824 pixels in one item"):
        backward(one, image, np.zeros((1, 2, 1, 1)), one, stride=2**15)


@pytest.mark.parametrize("shape", [(1, 35, 30), (1, 36, 29), (1, 36), (2, 36, 30)])
def test_col2im_checks_its_columns(shape):
    with pytest.raises(ValueError, match=r"(columns|offset) has shape"):
        nd.deform_col2im(np.zeros(shape), layer()["offset"], (5, 6), 3, padding=1)
