"""The reference and the CPU backend against programs that we did not write."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.geometry import frozen, make_window
from tests.cases import CASES, assert_close, for_columns, layer

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu"])

EVEN = [name for name, case in CASES.items() if isinstance(case.get("padding", 1), int)]


def torchvision_result(arguments):
    operations, torch = pytest.importorskip("torchvision.ops"), pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(value.copy()) if np.ndim(value) else value for name, value in arguments.items()}
    return operations.deform_conv2d(**tensors).numpy()


def plain_layer(case, dtype):
    return layer(**{**CASES[case], "dtype": dtype, "types": None, "activation": None})


@pytest.mark.parametrize("case", EVEN)
def test_torchvision(backend, case):
    arguments = plain_layer(case, "float64")
    del arguments["activation"]
    assert_close(nd.deform_conv2d(**arguments, backend=backend), torchvision_result(arguments))


def test_torchvision_on_wild_values(backend):
    arguments = layer("float64", batch=4, size=(9, 9), kernel=(1, 2), stride=2, dilation=2)
    arguments["offset"] = np.round(2 * arguments["offset"]) / 2
    arguments["input"][:2, 0, ::4, ::4] = np.inf
    arguments["offset"][2, :, 1::2, 1] = np.reshape([1e30, -np.inf, np.inf, 0], (4, 1))
    arguments["offset"][3, :, 2, 1:3] = np.nan, 0
    result = nd.deform_conv2d(**arguments, backend=backend)
    np.testing.assert_allclose(result, torchvision_result(arguments), rtol=0, atol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime(backend, case):
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    arguments = plain_layer(case, "float32")
    size, kernel = arguments["input"].shape[2:], arguments["weight"].shape[2:]
    window = make_window(
        size, kernel, *(frozen(name, arguments.get(name, 1)) for name in ("stride", "padding", "dilation"))
    )
    reach = (np.subtract(window.out_size, 1) * window.stride) + np.subtract(kernel, 1) * window.dilation + 1
    after = np.maximum(reach - size - window.padding, 0).tolist()
    inputs = [name if name in arguments else "" for name in ("input", "weight", "offset", "bias", "mask")]
    groups = {"group": CASES[case].get("groups", 1), "offset_group": CASES[case].get("offset_groups", 1)}
    geometry = {"strides": window.stride, "dilations": window.dilation, "pads": [*window.padding, *after]}
    node = helper.make_node("DeformConv", inputs, ["output"], **groups, **geometry)
    ends = [[helper.make_tensor_value_info(name, 1, None) for name in names if name] for names in (inputs, ["output"])]
    model = helper.make_model(
        helper.make_graph([node], "layer", *ends), opset_imports=[helper.make_opsetid("", 19)], ir_version=9
    )
    (expected,) = runtime.InferenceSession(model.SerializeToString()).run(
        None, {name: arguments[name] for name in inputs if name}
    )
    assert_close(nd.deform_conv2d(**arguments, backend=backend), expected)


def test_columns_are_in_the_order_of_unfold(backend, torch):
    arguments = for_columns(layer("float64", batch=2, kernel=(2, 3), sigma=0, masked=False, stride=2, dilation=2))
    expected = torch.nn.functional.unfold(torch.from_numpy(arguments["input"]), (2, 3), dilation=2, padding=1, stride=2)
    np.testing.assert_array_equal(nd.deform_im2col(**arguments, backend=backend), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_is_pytorchs(backend, torch):
    arguments = layer("float64", kernel=(2, 4), sigma=0, masked=False, padding="same")
    tensors = (torch.from_numpy(arguments[name]) for name in ("input", "weight", "bias"))
    assert_close(nd.deform_conv2d(**arguments, backend=backend), torch.conv2d(*tensors, padding="same").numpy())
