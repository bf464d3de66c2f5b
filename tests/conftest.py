import collections
import os
from pathlib import Path

import pytest

import numbadcn as nd
from numbadcn.cuda.runtime import builders
from numbadcn.ops.declaration import DECLARED
from tests.runners import RUNNERS, runner_params

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores already
    builders._MOST_BUILDERS = 2
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--leave-out", type=Path, help="a file with the whole name of a test on each line")
    parser.addoption("--thin", type=int, default=1, help="of each slow test's cases, run only every n-th")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if file := config.getoption("--leave-out"):
        names = set(file.read_text("utf-8").splitlines())
        items[:] = [item for item in items if item.nodeid not in names]
    for item in items:
        if item.get_closest_marker("slow_emulation") and "emulated" in item.name:
            item.add_marker(pytest.mark.slow)
    seen, kept = collections.Counter(), []
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_thinned = item.get_closest_marker("slow") and not item.get_closest_marker("gpu")
        kept += [item] * (not is_thinned or seen[test] % config.getoption("--thin") == 0)
        seen[test] += bool(is_thinned)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not nd.cuda_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("torchscript") and not hasattr(pytest.importorskip("torch").jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")


@pytest.fixture
def monkeypatch(monkeypatch):
    """Forget the prepared calls, which keep their plans, before and after a test that may patch a planner."""
    (cache := DECLARED[nd.deform_conv2d].cache).cache_clear()
    yield monkeypatch
    cache.cache_clear()


@pytest.fixture(params=runner_params(*(name for name in RUNNERS if "direct" not in name)))
def runner(request):
    """Every way of running a deformable operation, each taking and giving NumPy arrays."""
    return request.param


@pytest.fixture(params=runner_params(*(name for name in RUNNERS if name != "emulated-mma")))
def plain_runner(request):
    """Every way of running a convolution without offsets. The emulator has one product, as both take any sampler."""
    return request.param


@pytest.fixture(params=runner_params("reference", "cpu", "emulated-explicit", "gpu-explicit"))
def mover(request):
    """Every way of running an operation that multiplies nothing."""
    return request.param


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
