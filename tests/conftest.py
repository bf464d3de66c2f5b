import os

import pytest
from runners import RUNNERS

import numbadcn as nd

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not nd.cuda_available():
        pytest.skip("no GPU")


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("gpu")) for name in RUNNERS])
def runner(request):
    """Every way of running an operation, each taking and giving NumPy arrays."""
    return RUNNERS[request.param]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
