"""What PyTorch does with its own layers, it can do with each of ours."""

import copy
import io
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import numbadcn as nd
from tests.sampling.examples import lanczos

torch = pytest.importorskip("torch")
ours, nn, assert_close = pytest.importorskip("numbadcn.torch"), torch.nn, torch.testing.assert_close

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.torch.test_autograd import CALLS, each_call, leaves  # noqa: E402
from tests.torch.test_family import ROIS, shaken  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
SIZES = torch.tensor([[2, 3], [1, 2]])


def image(channels, *more):
    return lambda grown: (channels, *(side + grown for side in more))


# A module, and its inputs: constants, or the shape of an item for sides that have grown by so much.
MODULES = {
    "DeformConv1d": (lambda: ours.DeformConv1d(2, 3, 3, padding=1), image(2, 5), image(3, 5)),
    "DeformConv2d": (
        lambda: ours.DeformConv2d(2, 3, 2, padding="same"),
        image(2, 4, 5),
        image(8, 4, 5),
        image(4, 4, 5),
    ),
    "DeformConv3d": (lambda: ours.DeformConv3d(2, 3, 1, axes="zx"), image(2, 3, 4, 5), image(2, 3, 4, 5)),
    "DCN": (lambda: ours.DCN(2, 3, 3, 2, 1, activation="relu"), image(2, 6, 5)),
    "DCN, with a rule": (
        lambda: ours.DCN(2, 3, 2, modulated=False, interpolation=lanczos, border=("reflect", "zeros")),
        image(2, 4, 5),
    ),
    "DCN1d": (lambda: ours.DCN1d(2, 3, 3), image(2, 6)),
    "DCN3d": (lambda: ours.DCN3d(2, 3, 2, axes="y"), image(2, 3, 4, 5)),
    "made deformable": (lambda: ours.make_deformable(nn.Conv2d(2, 3, 3), modulated=True), image(2, 4, 5)),
    "Conv3d": (lambda: ours.Conv3d(2, 3, 2, activation="relu6"), image(2, 3, 4, 5)),
    "ConvTranspose3d": (lambda: ours.ConvTranspose3d(2, 3, 2, 2, output_padding=1), image(2, 3, 4, 5)),
    "DeformConvTranspose1d": (lambda: ours.DeformConvTranspose1d(2, 3, 2, 2), image(2, 4), image(2, 4)),
    "DeformConvTranspose1d, activated": (
        lambda: ours.DeformConvTranspose1d(2, 3, 2, 2, border="reflect", activation="relu"),
        image(2, 4),
        image(2, 4),
    ),
    "DeformConvTranspose2d": (lambda: ours.DeformConvTranspose2d(2, 4, 1, groups=2), image(2, 4, 5), image(2, 4, 5)),
    "DCNv3": (lambda: ours.DCNv3(4, groups=2, center_feature_scale=True), lambda grown: (3 + grown, 5 + grown, 4)),
    "DCNv4": (lambda: ours.DCNv4(4, 3, 2, groups=2, output_bias=False), lambda grown: (3 + grown, 5 + grown, 4)),
    "MSDeformAttn": (
        lambda: ours.MSDeformAttn(4, 2, 2, 2),
        lambda grown: (3 + grown, 4),
        lambda grown: (3 + grown, 2, 2),
        lambda _: (8, 4),
        SIZES,
    ),
    "ModulatedDeformRoIPoolPack": (lambda: ours.ModulatedDeformRoIPoolPack(2, 2, 3, 1, 2), image(2, 4, 5), ROIS),
    "DCNPooling": (lambda: ours.DCNPooling(1, 2, 2, False, trans_std=0.1, deform_fc_dim=3), image(2, 4, 5), ROIS),
    "DCNPooling, oblong": (lambda: ours.DCNPooling(1, (3, 2), 1, False, [1, 2], None, 2, 0.1, 3), image(2, 4, 5), ROIS),
}
each_module = pytest.mark.parametrize("name", MODULES)


def inputs(name, grown=0):
    return tuple(
        ROIS.repeat(1 + grown, 1) if each is ROIS else each if each is SIZES else torch.randn(2 + grown, *each(grown))
        for each in MODULES[name][1:]
    )


def module_of(name):
    return shaken(MODULES[name][0]())


def scripted(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@each_module
@pytest.mark.parametrize("transform", [pytest.param(scripted, marks=pytest.mark.torchscript), torch.fx.symbolic_trace])
def test_it_scripts_and_traces_and_then_trains(name, transform):
    modules, given = (module_of(name), transform(module_of(name))), inputs(name, 1)
    results = [each(*given) for each in modules]
    assert_close(*results)
    sum(results).square().sum().backward()
    assert_close(*({key: each.grad for key, each in module.named_parameters()} for module in modules))


@pytest.mark.torchscript
def test_a_scripted_function_takes_numbers_pairs_and_defaults():
    def function(input, offset, weight):
        return ours.deform_conv2d(input, offset, weight, stride=(1, 1), padding=0, border="reflect") + ours.conv2d(
            input, weight
        )

    given = torch.randn(1, 2, 3, 3), torch.randn(1, 2, 3, 3), torch.randn(4, 2, 1, 1)
    assert_close(torch.jit.script(function)(*given), function(*given))
    with pytest.raises(TypeError, match="Ragged"):
        torch.jit.script(ours.VarConv2d(1, 1, 1))


@pytest.mark.parametrize("name", [name for name in MODULES if "Pool" not in name])
def test_input_with_no_batch_is_a_batch_of_one(name):
    module, given = module_of(name), inputs(name)
    assert_close(module(*(each if each is SIZES else each[1] for each in given)), module(*given)[1])


@each_call
def test_forward_mode_derivatives(name):
    options = {"check_forward_ad": True, "check_backward_ad": False, "check_undefined_grad": False, "fast_mode": True}
    assert torch.autograd.gradcheck(CALLS[name][0], leaves(name), **options)


@pytest.mark.parametrize("name", ["Conv3d", "DeformConv2d", "DCN, with a rule", "DCNv4", "DeformConvTranspose2d"])
@pytest.mark.parametrize(
    "how",
    ["eager", pytest.param("traced", marks=pytest.mark.torchscript), pytest.param("compiled", marks=pytest.mark.slow)],
)
def test_a_directional_derivative_is_never_lost(name, how):
    module, given = module_of(name).double(), tuple(each.double() for each in inputs(name))
    tangents, function = (
        tuple(map(torch.randn_like, given)),
        torch.jit.trace(module, given) if how == "traced" else module,
    )

    def slope(given, tangents):
        return torch.func.jvp(function, given, tangents)[1]

    torch.compiler.reset()
    found = (torch.compile(slope, backend="aot_eager") if how == "compiled" else slope)(given, tangents)
    ahead, behind = (
        module(*(each + step * way for each, way in zip(given, tangents, strict=True))) for step in (1e-7, -1e-7)
    )
    assert_close(found, (ahead - behind) / 2e-7, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
def test_the_package_works_without_torchscripts_private_registry():
    program = """
import torch
def register(function, name):  # PyTorch's own operators still use it
    if name.startswith("numbadcn::scripted_"):
        raise AttributeError("_register_builtin")
torch.jit._builtins._register_builtin = register
import numbadcn.torch as nt
assert nt.DCN(1, 1, 1)(torch.ones(1, 1, 2, 2)).shape == (1, 1, 2, 2)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


def test_a_hessian():
    module, (image,) = module_of("DCN1d").double(), inputs("DCN1d")

    def loss(image):
        return module(image).square().sum()

    assert_close(torch.func.hessian(loss)(image.double()), torch.autograd.functional.hessian(loss, image.double()))


def flops(module, *given):
    with FlopCounterMode(display=False) as counter:
        result = module(*(each.requires_grad_(each.is_floating_point()) for each in given))
        forward = counter.get_total_flops()
        result.sum().backward()
    return forward, counter.get_total_flops()


def test_flops_are_counted_as_pytorch_counts_its_own():
    volume = torch.randn(2, 4, 3, 4, 5)
    for kind in ("Conv3d", "ConvTranspose3d"):
        assert flops(getattr(ours, kind)(4, 6, 2, 2), volume) == flops(getattr(nn, kind)(4, 6, 2, 2), volume)
    model = ours.make_deformable(nn.Conv2d(64, 64, 3, padding=1))
    assert flops(model, torch.randn(1, 64, 32, 32))[0] == 2 * 32 * 32 * 64 * 9 * (64 + 18)
    assert (
        flops(lambda *given: ours.dcnv4(*given, 3, padding=1), torch.randn(1, 2, 3, 4), torch.randn(1, 2, 3, 27))[0]
        == 2 * 24 * 9
    )


@each_call
def test_every_operator_has_a_count(name):
    forward, both = flops(CALLS[name][0], *leaves(name))
    assert (forward > 0) == (both > forward) == ("RoI" not in name)


@each_module
def test_an_error_is_caught_as_pytorchs_and_as_ours(name):
    given = list(inputs(name))
    given[0] = given[0][None, None]
    with pytest.raises(RuntimeError):
        module_of(name)(*given)


@pytest.mark.parametrize(
    ("shapes", "words"), [([(2,)], "the shape of the offset"), ([(18,), (2,)], r"mask.shape\[1\] is not valid")]
)
def test_an_error_has_torchvisions_type_and_words(shapes, words):
    with pytest.raises(RuntimeError, match=words) as caught:
        ours.DeformConv2d(1, 1, 3)(torch.ones(1, 1, 3, 3), *(torch.ones(1, *shape, 1, 1) for shape in shapes))
    assert isinstance(caught.value, ValueError)


def test_a_lost_gradient_is_warned_of_with_the_differentiable_twin():
    image, offset = torch.ones(1, 1, 3, 3), torch.zeros(1, 18, 3, 3, requires_grad=True)
    with pytest.warns(UserWarning, match=r"numbadcn\.torch\.deform_im2col") as caught:
        columns = nd.deform_im2col(image, offset, 3, padding=1)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="gets none through this call"):
        nd.max_pool2d(offset, 2)
    with warnings.catch_warnings(action="error"):
        nd.deform_im2col_backward(columns, image, offset, 3, padding=1)
        ours.deform_im2col(image, offset, 3, padding=1).sum().backward()
        with torch.no_grad():
            nd.deform_im2col(image, offset, 3, padding=1)


@pytest.mark.parametrize("name", [name for name in CALLS if "ragged" not in name])
def test_operands_results_and_gradients_can_be_resized_and_changed_in_place(name):
    given = leaves(name)
    result = CALLS[name][0](*given)
    grads = torch.autograd.grad(result.clone().sum(), given)
    CALLS[name][0](*given).mul_(2)
    assert all(each.untyped_storage().resizable() for each in (*given, result, *grads))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_a_large_result_on_the_host_asks_for_huge_pages():
    result = nd.conv2d(torch.ones(1, 1, 1024, 1024), torch.ones(8, 1, 1, 1))
    regions = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    middle = result[0, 4].data_ptr()
    (flags,) = (flags for start, stop, flags in regions if int(start, 16) <= middle < int(stop, 16))
    assert "hg" in flags.split()
    assert result.untyped_storage().resizable()
    assert (result == 1).all()


def test_a_reshaped_result_can_be_changed_in_place():
    signal = torch.ones(1, 1, 4, requires_grad=True)
    ours.sample(signal, torch.ones(1, 1, 1, 2, 1)).mul_(2).sum().backward()
    assert signal.grad.tolist() == [[[0, 4, 0, 0]]]


@pytest.mark.parametrize("name", [name for name in MODULES if name.startswith(("DCN", "made", "MS", "Mod"))])
def test_init_weights_zeroes_the_predictors_again(name):
    fresh, module = MODULES[name][0]().state_dict(), module_of(name)
    module.init_weights()
    predictors = [key for key in fresh if ("offset" in key or "mask" in key) and not fresh[key].any()]
    assert predictors
    assert not any(module.state_dict()[key].any() for key in predictors)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        *((name, False) for name in MODULES),
        *((name, True) for name in ("DCN", "DeformConvTranspose1d", "DCNv4")),
    ],
)
def test_an_export_to_onnx_runs_at_every_size_that_it_declares(name, dynamo):
    runtime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    module, example, other, file = module_of(name).eval(), inputs(name), inputs(name, 2), io.BytesIO()
    axes = {
        f"input{at}": np.flatnonzero(np.subtract(a.shape, b.shape)).tolist()
        for at, (a, b) in enumerate(zip(example, other, strict=True))
    }
    if dynamo:
        dynamic = [{axis: f"axis{axis}" for axis in own} for own in axes.values()]
        torch.onnx.export(
            module, example, input_names=list(axes), dynamic_shapes=dynamic, opset_version=18, verbose=False
        ).save(file)
    else:
        torch.onnx.export(
            copy.deepcopy(module),
            example,
            file,
            dynamo=False,
            opset_version=19,
            input_names=list(axes),
            dynamic_axes=axes,
        )
    session = runtime.InferenceSession(file.getvalue())
    for given in (example, other):
        (found,) = session.run(None, {key: each.numpy() for key, each in zip(axes, given, strict=True)})
        np.testing.assert_allclose(found, module(*given).detach(), atol=1e-4)
