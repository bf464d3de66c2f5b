"""The views' points are where the operation reads."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn import viz
from numbadcn.viz import fields
from tests.cases import layer


def read_points(offset, size, kernel, *geometry):
    """Where the operation reads, (taps, Ho, Wo, 2), from sampling an image of coordinates; and where that is exact."""
    image = np.concatenate([np.indices(size), np.ones((1, *size))])[None]
    y, x, inside = nd.deform_im2col(image, offset, kernel, *geometry).reshape(3, -1, *offset.shape[2:])
    return np.stack([y, x], axis=-1), inside > 1 - 1e-12


def zero_layer(size, stride=1, dilation=1, groups=1, **options):
    return viz.Layer(np.zeros((1, 18 * groups, size, size)), 3, stride, dilation, dilation, **options)


@pytest.mark.parametrize(
    "geometry",
    [(1, 1, 1), ((2, 3), (0, 2), (2, 1)), (2, ((0, 3), (2, 1)), 1), (2, "same", 2), (1, "same", 1), (3, "valid", 1)],
    ids=str,
)
def test_sampling_points_are_where_the_operation_reads(geometry):
    options = dict(zip(("stride", "padding", "dilation"), geometry, strict=True))
    offset = layer("float64", batch=2, size=(14, 17), kernel=(2, 3), offset_groups=2, **options)["offset"]
    size = {"input_size": (14, 17)} if geometry[:2] == (2, "same") else {}
    points = viz.sampling_points(offset, (2, 3), *geometry, **size)
    assert points.shape == (2, 2, 6, *offset.shape[2:], 2)
    for item, group in np.ndindex(2, 2):
        read, exact = read_points(offset[item, None, 12 * group :][:, :12], (14, 17), (2, 3), *geometry)
        assert exact.mean() > 0.3
        np.testing.assert_allclose(points[item, group][exact], read[exact], atol=1e-11)


def test_three_plain_layers_give_729_points_on_a_7x7_lattice():
    points, weights = viz.trace([zero_layer(15)] * 3, (7, 6))
    assert points.shape == (729, 2)
    assert (weights == 1).all()
    assert set(map(tuple, points)) == {(y, x) for y in range(4, 11) for x in range(3, 10)}


def random_stack(sigma):
    """Three layers with stride, dilation and groups, as arguments and as `Layer`s."""
    shapes = [((33, 30), 1, 1, 2), ((33, 30), 2, 1, 1), ((17, 15), 1, 2, 2)]
    stack = [
        layer(
            "float64",
            size=size,
            stride=stride,
            padding=gap,
            dilation=gap,
            offset_groups=groups,
            sigma=sigma,
            seed=gap,
        )
        for size, stride, gap, groups in shapes
    ]
    keys = "stride", "padding", "dilation", "mask"
    return stack, [
        viz.Layer(each["offset"], 3, *map(each.get, keys), input_size=each["input"].shape[2:]) for each in stack
    ]


def gradient(stack, pixel):
    """Of one output, with respect to the input, through torchvision with weights of one."""
    torch, operations = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    value = image = torch.zeros(1, 1, 33, 30, dtype=torch.float64, requires_grad=True)
    for each in stack:
        offset, mask = torch.from_numpy(each["offset"]), torch.from_numpy(each["mask"])
        groups, geometry = mask.shape[1] // 9, (each[key] for key in ("stride", "padding", "dilation"))
        weight = torch.ones(1, groups, 3, 3, dtype=torch.float64)
        value = operations.deform_conv2d(value.expand(1, groups, -1, -1), offset, weight, None, *geometry, mask)
    value[(0, 0, *pixel)].backward()
    return image.grad[0, 0].numpy()


def splat(points, weights, size):
    rows, columns = (np.maximum(1 - np.abs(points[:, [axis]] - np.arange(size[axis])), 0) for axis in (0, 1))
    return (weights[:, None] * rows).T @ columns


@pytest.mark.parametrize("sigma", [0, 1.5])
@pytest.mark.parametrize("pixel", [(8, 7), (0, 14)])
def test_a_trace_is_the_input_gradient(sigma, pixel):
    stack, layers = random_stack(sigma)
    expected = gradient(stack, pixel)
    np.testing.assert_allclose(splat(*viz.trace(layers, pixel, exact=True), (33, 30)), expected, atol=1e-10)
    for group in (None, 1, [0, 0, 1]):
        touched = splat(*viz.trace(layers, pixel, group=group), (33, 30)) > 0
        assert touched.any()
        assert (expected[touched] > 0).all()


def test_readers_are_the_reverse_of_a_trace():
    _, layers = random_stack(1.5)
    for group in (None, 1):
        found = viz.readers(layers, (16, 13), group=group)
        assert 0 < np.count_nonzero(found) < found.size
        for unit in [(8, 7), (5, 9), (0, 0)]:
            traced = splat(*viz.trace(layers, unit, group=group, exact=True), (33, 30))
            assert found[unit] == pytest.approx(traced[16, 13])


def test_a_trace_is_weighted_by_the_weights():
    weight = np.zeros((2, 4, 3, 3))
    weight[:, 2:, 0, 1] = -5
    points, weights = viz.trace(zero_layer(5, groups=2, weight=weight), (2, 2))
    assert np.flatnonzero(weights).tolist() == [9 + 1]
    assert points[10].tolist() == [1, 2]


def test_a_trace_steps_across_pooling():
    one_tap = viz.Layer(np.zeros((1, 2, 4, 4)), 1)
    assert viz.trace([zero_layer(12), one_tap], (1, 3)).points.mean(axis=0).tolist() == [4, 10]


def test_a_strided_layer_takes_its_size_from_the_one_before():
    assert viz.trace([zero_layer(9), zero_layer(5, stride=2)], (4, 4)).points.shape == (4 * 9, 2)


def test_a_trace_that_would_explode_is_refused():
    with pytest.raises(ValueError, match="give fewer layers, or one group"):
        viz.trace([zero_layer(30, groups=8)] * 4, (15, 15))


def test_maps():
    offset = fields.rotate_and_scale(9, 3, 1, 2, 2, angle=30, scale=1.5)
    offset[:, 0::2] += 3
    shown = viz.Layer(offset, 3, 1, 2, 2, mask=np.arange(9.0).reshape(1, 9, 1, 1) * np.ones((9, 9)))
    np.testing.assert_allclose(shown.dilation_map(), 3, rtol=1e-6)
    np.testing.assert_allclose(shown.direction_map(), np.broadcast_to([3, 0], (9, 9, 2)), atol=1e-6)
    np.testing.assert_allclose(shown.size_map(tap=4), 3)
    assert (shown.mask_map() == 4).all()
    assert (shown.mask_map(tap=7) == 7).all()


def test_a_quarter_turn_is_a_turned_kernel():
    arguments = layer("float64", size=(7, 8), sigma=0, masked=False)
    turned = nd.deform_conv2d(**arguments | {"offset": fields.rotate_and_scale((7, 8), 3, padding=1, angle=90)})
    clockwise = np.rot90(arguments["weight"], -1, axes=(2, 3))
    np.testing.assert_allclose(turned, nd.deform_conv2d(**arguments | {"weight": clockwise}), atol=1e-6)


def test_scale_may_be_a_map():
    scale = np.linspace(1, 3, 20).reshape(4, 5)
    offset = fields.rotate_and_scale((8, 10), 3, 2, 1, scale=scale)
    np.testing.assert_allclose(viz.Layer(offset, 3, 2, 1).dilation_map(), scale, rtol=1e-6)


def test_a_swirl_turns_about_the_centre():
    points = viz.sampling_points(fields.swirl((21, 31), 3, 1, 1, angle=90, radius=1000), 3, 1, 1)[0, 0]
    np.testing.assert_allclose(points[4, 10, 20], (15, 15), atol=1e-3)
    np.testing.assert_allclose(points[5, 10, 20], (16, 15), atol=1e-3)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_flow_has_x_first(axes):
    flow = np.random.default_rng(0).normal(size=(2, 8, 10))
    points = viz.sampling_points(fields.from_flow(flow.transpose(axes), 3, 2, 1), 3, 2, 1)[0, 0]
    np.testing.assert_allclose(points[0, 2, 3], (3 + flow[1, 4, 6], 5 + flow[0, 4, 6]), atol=1e-6)


def test_equirectangular_taps_are_evenly_spaced_on_the_sphere():
    points = viz.sampling_points(fields.equirectangular((90, 180), 3, padding=1), 3, padding=1)[0, 0]
    polar, longitude = np.radians(2 * (np.moveaxis(points, -1, 0) + 0.5))
    unit = np.stack([np.cos(polar), np.sin(polar) * np.cos(longitude), np.sin(polar) * np.sin(longitude)])
    apart = np.degrees(np.arccos((unit[:, [1, 3, 5, 7]] * unit[:, [4]]).sum(axis=0)))
    np.testing.assert_allclose(apart[:, 1:-1, 40:140], 2, rtol=1e-3)
    np.testing.assert_allclose(points[3, 45, 0], (45, 179), atol=0.01)  # around the side
    np.testing.assert_allclose(points[1, 0, 10], (0, 100), atol=0.01)  # over the pole


ZEROS = np.zeros((2, 18, 5, 6))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: viz.sampling_points(ZEROS, 2), ValueError, r"offset has shape \(2, 18, 5, 6\); expected \(2, 8 \*"),
        (lambda: viz.sampling_points(ZEROS[0], 3), ValueError, r"offset has shape \(18, 5, 6\)"),
        (lambda: viz.sampling_points(ZEROS.tolist(), 3), TypeError, "offset is a list"),
        (lambda: viz.sampling_points(ZEROS + 0j, 3), TypeError, "offset has type complex128"),
        (lambda: viz.sampling_points(ZEROS, 3, 0), ValueError, "stride has 0"),
        (lambda: viz.sampling_points(ZEROS, 3, 2, "same"), ValueError, "expected input_size"),
        (lambda: viz.Layer(ZEROS, 3, 2, 1, input_size=(5, 6)), ValueError, r"offset .* expected .* 3, 3\)"),
        (lambda: viz.Layer(ZEROS, 3, mask=ZEROS), ValueError, r"mask has shape .* expected \(2, 9, 5, 6\)"),
        (lambda: viz.Layer(ZEROS, 3, weight=ZEROS), ValueError, "weight has shape"),
        (lambda: viz.trace(ZEROS, (0, 0)), TypeError, "expected viz.Layer"),
        (lambda: viz.trace([], (0, 0)), ValueError, "layers is empty"),
        (lambda: viz.trace(viz.Layer(ZEROS, 3), (5, 0)), ValueError, r"pixel is \(5, 0\); expected .* 5x6"),
        (lambda: viz.trace(viz.Layer(ZEROS, 3), (0.5, 0)), TypeError, "pixel has 0.5"),
        (lambda: viz.trace(viz.Layer(ZEROS, 3), (0, 0), item=2), ValueError, "item is 2; expected .* less than 2"),
        (lambda: viz.trace(viz.Layer(ZEROS, 3), (0, 0), group=1), ValueError, "group is 1"),
        (lambda: viz.readers(viz.Layer(ZEROS, 3), (0, -1)), ValueError, r"pixel is \(0, -1\); .* input .* 7x8"),
        (lambda: fields.from_flow(ZEROS, 3), ValueError, "flow has shape"),
        (lambda: fields.rotate_and_scale(5, 3, angle=ZEROS), ValueError, "angle has shape"),
        (lambda: fields.swirl(5, 3, radius=0), ValueError, "radius is 0"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
