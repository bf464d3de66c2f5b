"""Arguments, errors, defaults and imports."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import assert_close, exact, layer


def zeros(*shape):
    return np.zeros(shape, np.float32)


# Changes to a layer of (2, 4, 5, 6) -> 3, and what the error must say.
REFUSED = [
    ({"input": zeros(4, 5, 6)}, ValueError, r"input has shape \(4, 5, 6\); expected \(N, C, H, W\)"),
    ({"input": zeros(2, 0, 5, 6)}, ValueError, "input .* at least one channel"),
    ({"input": [[1.0]]}, TypeError, "input is a list; expected a NumPy"),
    ({"input": zeros(2, 4, 5, 6).astype(complex)}, TypeError, "input has type complex128; expected float64"),
    ({"input": np.ma.zeros((2, 4, 5, 6))}, TypeError, "input is a masked array"),
    ({"offset": None}, TypeError, "offset is None"),
    ({"stride": 2}, ValueError, r"offset has shape \(2, 18, 5, 6\); expected \(2, 18 \* offset groups, 3, 3\)"),
    ({"offset": zeros(1, 18, 5, 6)}, ValueError, r"offset has shape \(1, 18, 5, 6\); expected \(2, "),
    ({"offset": zeros(2, 27, 5, 6)}, ValueError, r"offset has shape \(2, 27, 5, 6\)"),
    ({"offset": zeros(2, 54, 5, 6)}, ValueError, "offset .* 3 offset groups; .* divides the input's 4"),
    ({"offset": zeros(18)}, ValueError, r"offset has shape \(18,\)"),
    ({"mask": zeros(2, 18, 5, 6)}, ValueError, r"mask has shape \(2, 18, 5, 6\); expected \(2, 9, 5, 6\)"),
    ({"weight": zeros(3, 3, 3, 3)}, ValueError, "weight .* divide the input's 4 channels"),
    ({"weight": zeros(3, 8, 3, 3)}, ValueError, "weight .* divide the input's 4 channels"),
    ({"weight": zeros(3, 2, 3, 3)}, ValueError, "weight .* multiple of 2 filters"),
    ({"weight": zeros(3, 4, 9)}, ValueError, r"weight has shape \(3, 4, 9\)"),
    ({"bias": zeros(4)}, ValueError, r"bias has shape \(4,\); expected \(3,\)"),
    ({"bias": np.array(["a"] * 3)}, TypeError, "bias has type"),
    ({"stride": 0}, ValueError, "stride has 0; expected at least 1"),
    ({"stride": 1.0}, TypeError, "stride has 1.0; expected whole numbers"),
    ({"stride": "1"}, TypeError, "stride has '1'"),
    ({"stride": (1, 1, 1)}, ValueError, "stride is .* each of 2 axes"),
    ({"dilation": 4}, ValueError, "input of size .* expected at least 9"),
    ({"padding": -1}, ValueError, "padding has -1; expected at least 0"),
    ({"padding": "full"}, ValueError, "padding has 'full'; expected .* 'same' or 'valid'"),
    ({"padding": ((1, 1, 1), 1)}, ValueError, r"padding has \(1, 1, 1\)"),
    ({"padding": 2**29}, ValueError, r"expected less than 2\*\*30"),
    ({"activation": "gelu"}, ValueError, "activation is 'gelu'; expected one of None, 'relu', 'relu6'"),
    ({"precision": "fast"}, ValueError, "precision is 'fast'"),
    ({"backend": "gpu"}, ValueError, "backend is 'gpu'"),
    ({"path": "fused"}, ValueError, "path is 'fused' on backend 'cpu'"),
]


@pytest.mark.parametrize(("change", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_bad_arguments_are_named_and_the_next_call_works(change, error, message):
    arguments = layer(batch=2)
    before = nd.deform_conv2d(**arguments)
    with pytest.raises(error, match=message):
        nd.deform_conv2d(**arguments | change)
    np.testing.assert_array_equal(nd.deform_conv2d(**arguments), before)


@pytest.mark.parametrize("padding", [[1, 1], (1,), np.int64(1), np.array([1, 1]), [(1, 1), 1], "same"], ids=repr)
def test_spellings_of_one_padding(padding):
    np.testing.assert_array_equal(nd.deform_conv2d(**layer() | {"padding": padding}), nd.deform_conv2d(**layer()))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_integers_are_computed_as_float32(backend):
    arguments = layer(sigma=2, types={"offset": "int64", "mask": "bool"})
    arguments["input"] = np.arange(120, dtype=np.uint8).reshape(1, 4, 5, 6)
    result = nd.deform_conv2d(**arguments, backend=backend)
    assert result.dtype == np.float32
    assert_close(result, exact(nd.deform_conv2d, arguments))


def test_arrays_as_files_hold_them():
    arguments = layer()
    packed = np.zeros(arguments["offset"].shape, [("flag", "u1"), ("offset", "f4")])
    packed["offset"] = arguments["offset"]
    result = nd.deform_conv2d(**arguments | {"input": arguments["input"].astype(">f4"), "offset": packed["offset"]})
    np.testing.assert_array_equal(result, nd.deform_conv2d(**arguments))


def backend_of(**options):
    return nd.explain(nd.deform_conv2d, **layer(), **options).backend


def test_a_with_block_sets_the_backend_of_its_own_thread():
    elsewhere = []
    with nd.use_backend("reference"):
        assert (backend_of(), backend_of(backend="cpu")) == ("reference", "cpu")
        thread = threading.Thread(target=lambda: elsewhere.append(backend_of()))
        thread.start()
        thread.join()
    assert elsewhere == ["cpu"]
    assert backend_of() == "cpu"


def test_set_backend_lasts():
    nd.set_backend("reference")
    try:
        assert nd.get_backend() == backend_of() == "reference"
        with nd.use_backend(None):
            assert backend_of() == "cpu"
    finally:
        nd.set_backend(None)


def test_explain_runs_nothing_else():
    with pytest.raises(TypeError, match="operation is"):
        nd.explain(print)


@pytest.mark.skipif(nd.cuda_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_says_what_to_install():
    with pytest.raises(RuntimeError, match=r"NVIDIA GPU.*cuda13"):
        nd.deform_conv2d(**layer(), backend="cuda")


def test_importing_loads_nothing_heavy():
    code = "import sys, numbadcn; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numbadcn" in loaded
    assert not {"torch", "cupy", "matplotlib", "cuda", "numba", "scipy", "ml_dtypes"} & set(loaded)
