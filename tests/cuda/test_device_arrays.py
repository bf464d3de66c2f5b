"""CuPy and Numba device arrays, and host arrays sent to a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

import numbadcn as nd
from numbadcn.cuda.kernels.deform_im2col import deform_im2col
from tests.cases import assert_close, check_gradients, exact, for_columns, layer

pytestmark = pytest.mark.gpu

ARGUMENTS = layer(channels=8)


def moved(move, arguments=ARGUMENTS):
    return {name: move(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def assert_right(result, arguments=ARGUMENTS):
    assert_close(result, exact(nd.deform_conv2d, arguments))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_numpy_arrays_go_there_and_back(cupy, dtype):
    arguments = layer(dtype, channels=24, filters=8, last=True)  # whose backward pass no card fuses
    result = nd.deform_conv2d(**arguments, backend="cuda")
    assert result.transpose(0, 2, 3, 1).flags.c_contiguous
    assert_right(result, arguments)
    assert nd.explain(nd.deform_conv2d, **arguments, backend="cuda", path="explicit").path == "explicit"
    grad = nd.deform_conv2d(**arguments, backend="reference")
    assert nd.explain(nd.deform_conv2d_backward, grad, **arguments, backend="cuda").path == "explicit"


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_cupy(cupy, backend):
    result = nd.deform_conv2d(**moved(cupy.asarray), backend=backend)
    assert isinstance(result, cupy.ndarray)
    assert_right(result.get())


@pytest.mark.parametrize("backend", [None, "cpu"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_numba(cupy, backend, own_stream):
    stream = cuda.stream() if own_stream else 0
    arguments = ARGUMENTS | {"input": np.arange(240, dtype=np.uint8).reshape(1, 8, 5, 6)}
    result = nd.deform_conv2d(**moved(lambda array: cuda.to_device(array, stream), arguments), backend=backend)
    assert isinstance(result, cuda.devicearray.DeviceNDArray)
    cuda.synchronize()
    assert_right(result.copy_to_host(), arguments)


def test_an_operand_from_another_librarys_stream_is_waited_for(cupy, torch):
    given, weight = moved(cupy.asarray), torch.from_numpy(ARGUMENTS["weight"]).cuda()
    late = torch.zeros_like(weight)
    nd.deform_conv2d(**given)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(10**8)
        late.copy_(weight)
        assert_right(nd.deform_conv2d(**given | {"weight": late}).get())


@pytest.mark.parametrize("path", [None, "explicit"])
def test_a_cupy_graph_keeps_its_own_scratch(cupy, path):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        given = moved(cupy.asarray)
        scratch_bytes = nd.explain(nd.deform_conv2d, **given, path=path).scratch_bytes
        nd.deform_conv2d(**given, path=path)
        stream.begin_capture()
        result = nd.deform_conv2d(**given, path=path)
        graph = stream.end_capture()
        neighbour = cupy.zeros(scratch_bytes, np.uint8)
        given["input"] *= 2
        graph.launch(stream)
        assert_right(result.get(), ARGUMENTS | {"input": 2 * ARGUMENTS["input"]})
        assert not neighbour.any()


@pytest.mark.parametrize("path", [None, "explicit"])
def test_several_threads_on_their_own_streams(cupy, path):
    def work(seed):
        arguments = layer(channels=8, seed=seed)
        with cupy.cuda.Stream(non_blocking=True):
            given = moved(cupy.asarray, arguments)
            for result in [nd.deform_conv2d(**given, path=path) for _ in range(50)]:
                assert_right(result.get(), arguments)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.filterwarnings("ignore:Grid size")
def test_the_im2col_kernel_launches_as_any_numba_kernel(cupy):
    arguments = for_columns(ARGUMENTS)
    image, offset, mask = (cuda.to_device(arguments[name]) for name in ("input", "offset", "mask"))
    columns = cuda.device_array((1, 8, 3, 3, 5, 6), np.float32)
    deform_im2col[16, (1, 64)](image, offset, mask, columns, (1, 1), (1, 1), (1, 1))
    assert_close(columns.copy_to_host().reshape(1, 72, 30), exact(nd.deform_im2col, arguments))


@pytest.mark.parametrize("kind", ["numpy", "cupy", "numba"])
@pytest.mark.parametrize("operation", [nd.deform_conv2d, nd.conv2d])
def test_gradients_have_the_inputs_kind(cupy, kind, operation):
    arguments = layer("float16", channels=8, activation="relu6", types={"weight": "float32"})
    names = arguments.keys() - ({"offset", "mask"} if operation is nd.conv2d else set())
    move = {"numpy": np.asarray, "cupy": cupy.asarray, "numba": cuda.to_device}[kind]

    def run(backward, **given):
        found = vars(backward(**moved(move, given), backend="cuda"))
        assert {type(each) for each in found.values()} == {type(move(np.zeros(1))), type(None)}
        cuda.synchronize()
        return nd.Gradients(**{name: cupy.asarray(each).get() for name, each in found.items() if each is not None})

    check_gradients(run, operation, {name: arguments[name] for name in names})
