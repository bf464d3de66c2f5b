"""numbadcn.jax under each transform, against JAX's own sampling and against the reference."""

import functools

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.ops.declaration import DECLARED
from tests.cases import TOLERANCE, assert_close, random_array
from tests.sampling.test_parameters import arguments_of, by_autograd, keyword

jax = pytest.importorskip("jax")
jnp, ours = jax.numpy, nd.jax

ROIS = np.float32([[1, 0.3, -1.2, 6.6, 3.1], [0, 1.4, 0.9, 2.2, 4.8]])
SIZES = [(3, 2), (1, 2)]

# For each operation, the shapes of the operands that have gradients, and its other arguments.
CALLS = {
    "deform_conv2d": (
        {"input": (2, 4, 5, 6), "offset": (2, 36, 3, 3), "weight": (6, 2, 3, 3), "bias": (6,), "mask": (2, 18, 3, 3)},
        {"stride": 2, "padding": 1, "activation": "relu"},
    ),
    "deform_conv1d": ({"input": (2, 3, 7), "offset": (2, 3, 5), "weight": (2, 3, 3)}, {"interpolation": "cubic"}),
    "deform_conv3d": (
        {"input": (1, 2, 3, 3, 3), "offset": (1, 16, 2, 2, 2), "weight": (3, 2, 2, 2, 2)},
        {"axes": "yx"},
    ),
    "deform_im2col": ({"input": (1, 2, 3, 4), "offset": (1, 8, 2, 3)}, {"kernel_size": 2}),
    "deform_conv_transpose1d": ({"input": (1, 2, 4), "offset": (1, 2, 4), "weight": (2, 3, 2)}, {}),
    "deform_conv_transpose2d": (
        {"input": (1, 2, 3, 3), "offset": (1, 8, 3, 3), "weight": (2, 3, 2, 2), "bias": (3,)},
        {"stride": 2, "activation": "relu6"},
    ),
    "deform_conv_transpose3d": ({"input": (1, 2, 2, 2, 2), "offset": (1, 6, 2, 2, 2), "weight": (2, 1, 1, 1, 2)}, {}),
    "conv2d": ({"input": (1, 2, 4, 4), "weight": (3, 2, 3, 3), "bias": (3,)}, {"padding": "same"}),
    "conv3d": ({"input": (1, 2, 3, 3, 3), "weight": (2, 1, 2, 2, 2)}, {"groups": 2}),
    "conv_transpose3d": ({"input": (1, 2, 2, 2, 2), "weight": (2, 3, 2, 2, 2)}, {"stride": 2}),
    "dcnv3": ({"input": (1, 3, 4, 4), "offset": (1, 2, 3, 16), "mask": (1, 2, 3, 8)}, {"kernel_size": 2, "groups": 2}),
    "dcnv4": ({"input": (1, 3, 4, 4), "offset_mask": (1, 2, 3, 24)}, {"kernel_size": 2, "groups": 2, "softmax": True}),
    "deform_attention": (
        {"value": (2, 8, 2, 3), "locations": (2, 3, 2, 2, 2, 2), "weights": (2, 3, 2, 2, 2)},
        {"sizes": SIZES},
    ),
    "sample": ({"input": (2, 4, 3, 4), "points": (1, 1, 2, 5, 2), "mask": (2, 2, 2, 5)}, {"border": "reflect"}),
    "grid_sample": ({"input": (2, 3, 3, 4), "grid": (2, 2, 3, 2)}, {"padding_mode": "reflection"}),
    "splat": ({"input": (2, 4, 5), "points": (1, 1, 2, 5, 2), "mask": (2, 2, 2, 5)}, {"size": (3, 4)}),
    "correlate": ({"query": (2, 4, 2, 3), "input": (2, 4, 3, 4), "points": (2, 2, 1, 2, 3, 2)}, {"radius": 1}),
    "sample_conv": ({"input": (1, 2, 3, 4), "points": (1, 1, 2, 2, 3, 2), "weight": (3, 2, 2)}, {}),
    "deform_roi_pool": ({"input": (2, 3, 5, 6), "offset": (2, 2, 2, 2)}, {"rois": ROIS, "output_size": 2}),
    "deform_psroi_pool": (
        {"input": (2, 8, 5, 6), "offset": (2, 2, 3, 2)},
        {"rois": ROIS, "spatial_scale": 1.0, "pooled_size": [3, 2], "output_dim": 2, "group_size": 2, "trans_std": 0.1},
    ),
    "deform_col2im": ({"columns": (1, 8, 6), "offset": (1, 8, 2, 3)}, {"output_size": (3, 4), "kernel_size": 2}),
    "im2col3d": ({"input": (1, 2, 2, 3, 3)}, {"kernel_size": 2}),
    "col2im3d": ({"columns": (1, 16, 4)}, {"output_size": (2, 3, 3), "kernel_size": 2}),
    "max_pool2d": ({"input": (1, 2, 4, 5)}, {"kernel_size": 2}),
    "avg_pool2d": ({"input": (1, 2, 4, 5)}, {"kernel_size": 2}),
    "raster": ({"input": (2, 3)}, {"regions": [nd.Region((1, 2, 3), 0, (0, 3, 1), 0, (0, 1, 2))], "shape": (3, 2)}),
}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def device(request):
    if request.param not in ("cpu", jax.default_backend()):
        pytest.skip("JAX has no GPU")
    with jax.default_device(own := jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield own


def arrays_of(name, *more_axes):
    return {each: random_array(*more_axes, *shape) for each, shape in CALLS[name][0].items()}


def on_arrays(name):
    return lambda arrays: getattr(ours, name)(**arrays, **CALLS[name][1])


def test_every_dense_operation_is_there():
    dense = {name for name in nd.__all__ if getattr(nd, name) in DECLARED and not name.startswith("var_")}
    assert dense == set(ours.__all__) == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_jit_and_grad_give_what_the_reference_does(device, name):
    arrays, options = arrays_of(name), CALLS[name][1] | {"backend": "reference"}
    expected, function = getattr(nd, name)(**arrays, **options), jax.jit(on_arrays(name))
    for result in (function(arrays), on_arrays(name)(arrays)):
        assert result.devices() == {device}
        assert_close(np.asarray(result), expected)
    if not hasattr(nd, f"{name}_backward"):
        with pytest.raises(TypeError, match=f"{name} has no gradients"):
            jax.vjp(function, arrays)
        return
    grad = random_array(*expected.shape)
    gradients = getattr(nd, f"{name}_backward")(grad, **arrays, **options, output=expected)
    for each, found in jax.vjp(function, arrays)[1](grad)[0].items():
        assert_close(np.asarray(found), getattr(gradients, each), 4e-5)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_equals_a_loop(name):
    function, (first, *rest) = on_arrays(name), CALLS[name][0]
    mapped, shared = arrays_of(name, 2)[first], {each: arrays_of(name)[each] for each in rest}

    def of_one(item, shared):
        return function({first: item} | shared)

    functions = [of_one]
    if hasattr(nd, f"{name}_backward"):
        functions.append(jax.grad(lambda *given: jnp.sin(of_one(*given)).sum(), (0, 1)))
    for each in functions:
        looped = jax.tree.map(lambda *items: np.stack(items), *(each(item, shared) for item in mapped))
        jax.tree.map(
            lambda found, right: assert_close(np.asarray(found), right),
            jax.vmap(each, (0, None))(mapped, shared),
            looped,
        )


def composed(image, offset, weight, mask):
    """A 3x3 layer on one image, in JAX's own operations."""
    taps, outputs = np.indices((3, 3)).reshape(2, 9, 1, 1), np.indices(image.shape[1:])[:, None]
    points = offset.reshape(9, 2, *image.shape[1:]).swapaxes(0, 1) + taps + outputs - 1
    columns = jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, list(points), order=1))(image)
    return jnp.einsum("oct,cthw->ohw", weight.reshape(*weight.shape[:2], 9), columns * mask)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_layer_and_its_gradients_equal_jaxs_own_sampling(dtype):
    def theirs(*given):
        return jax.vmap(composed, (0, 0, None, 0))(*given)

    def layer(image, offset, weight, mask):
        return ours.deform_conv2d(image, offset, weight, padding=1, mask=mask)

    with jax.enable_x64():
        shapes = (2, 8, 5, 6), (2, 18, 5, 6), (4, 8, 3, 3), (2, 9, 5, 6), (2, 4, 5, 6)
        *given, grad = (jnp.asarray(random_array(*shape), dtype) for shape in shapes)
        result, pull_back = jax.vjp(jax.jit(layer), *given)
        expected, their_pull_back = jax.vjp(theirs, *(each.astype("float64") for each in given))
        for found, right in zip(
            (result, *pull_back(grad)), (expected, *their_pull_back(grad.astype("float64"))), strict=True
        ):
            assert found.dtype == dtype
            assert_close(np.asarray(found), np.asarray(right), 4 * TOLERANCE[dtype])


def test_only_the_gradients_that_are_needed_are_worked_out():
    arrays = arrays_of("deform_conv2d")
    slope = jax.grad(lambda bias: on_arrays("deform_conv2d")(arrays | {"bias": bias}).sum())
    *_, last = (each for each in jax.make_jaxpr(slope)(arrays["bias"]).eqns if each.params.get("name") == "_traced")
    assert [each.aval.shape for each in last.outvars] == [(6,)]


def test_inside_scan_and_checkpoint():
    image, weights, offset = random_array(1, 2, 4, 4), random_array(3, 2, 2, 3, 3) / 4, random_array(1, 18, 4, 4)

    def step(image, weight):
        return ours.deform_conv2d(image, offset, weight, padding=1), None

    scanned = jax.jit(jax.grad(lambda weights: jax.lax.scan(jax.checkpoint(step), image, weights)[0].sum()))
    looped = jax.grad(lambda weights: functools.reduce(lambda *pair: step(*pair)[0], weights, image).sum())
    assert_close(np.asarray(scanned(weights)), np.asarray(looped(jnp.asarray(weights))))


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("name", ["deform_conv2d", "deform_conv1d", "sample", "deform_attention"])
def test_inside_shard_map_a_shared_operands_gradient_is_summed(device, name, checks):
    mesh, arrays, spec = jax.sharding.Mesh(jax.devices(device.platform)[:2], "items"), arrays_of(name), jax.P
    specs = {each: spec() if each in ("weight", "bias", "points") else spec("items") for each in arrays}
    sharded = jax.shard_map(on_arrays(name), mesh=mesh, in_specs=(specs,), out_specs=spec("items"), check_vma=checks)
    found, expected = (
        jax.jit(jax.grad(lambda arrays, each=each: jnp.sin(each(arrays)).sum()))(arrays)
        for each in (sharded, on_arrays(name))
    )
    for each in arrays:
        assert_close(np.asarray(found[each]), np.asarray(expected[each]))


@pytest.mark.parametrize("backend", ["reference", "cpu", "emulator"])
def test_a_named_backend_and_an_empty_batch(backend):
    image, offset, weight = random_array(1, 2, 3, 3), random_array(1, 8, 2, 2), random_array(2, 2, 2, 2)
    layer = jax.jit(functools.partial(ours.deform_conv2d, backend=backend))
    assert_close(np.asarray(layer(image, offset, weight)), nd.deform_conv2d(image, offset, weight))
    assert not jax.grad(lambda weight: layer(image[:0], offset[:0], weight).sum())(weight).any()


def test_bad_calls_fail_while_they_are_traced():
    image, offset, weight = random_array(1, 2, 3, 3), random_array(1, 8, 2, 3), random_array(2, 2, 2, 2)
    with pytest.raises(ValueError, match=r"offset has shape \(1, 8, 2, 3\); expected"):
        jax.eval_shape(ours.deform_conv2d, image, offset, weight)
    with pytest.raises(TypeError, match="sizes is being traced"):
        jax.jit(ours.deform_attention)(sizes=np.array(SIZES), **arrays_of("deform_attention"))
    given = arrays_of("deform_attention")
    assert_close(
        np.asarray(ours.deform_attention(sizes=jnp.array(SIZES), **given)), nd.deform_attention(sizes=SIZES, **given)
    )


def test_a_gpu_call_copies_nothing_to_the_host(device):
    text = jax.jit(on_arrays("deform_conv2d")).lower(arrays_of("deform_conv2d")).as_text()
    assert f"xla_buffer_python_{device.platform}_callback" in text
    assert "xla_ffi_python" not in text


@pytest.mark.parametrize(
    ("case", "shape"),
    [("deform_conv2d", (4, 1, 1, 1)), ("grid_sample", None), ("deform_attention", (2, 1, 1))],
    ids=str,
)
def test_a_rules_parameter_has_a_gradient(case, shape):
    name, arguments = arguments_of(case, shape)
    expected, grad, gradients = by_autograd(name, arguments, "TEMPERED")

    def function(parameter):
        return getattr(nd.jax, name)(**arguments | keyword(name, "TEMPERED") | {"parameter": parameter})

    result, pull_back = jax.vjp(jax.jit(function), arguments["parameter"])
    assert_close(np.asarray(result), expected)
    assert_close(np.asarray(pull_back(grad)[0]), gradients["parameter"], 4e-5)
    slope = jax.grad(lambda number: function(number).sum())
    assert_close(np.asarray(jax.vmap(slope)(np.float32([0.5, 0.9]))), np.array([slope(0.5), slope(0.9)]))
