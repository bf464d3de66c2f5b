"""The CPU's backward pass gives the same bits however its threads share the batch."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cpu import backward
from numbadcn.cpu.backward import buffers, schedule
from numbadcn.cpu.runtime import threads
from numbadcn.cpu.samplers.batch import PixelRows
from numbadcn.problems import Operands
from tests.cases import check_gradients, flat, layer, with_grad
from tests.ops import test_dcnv3, test_deform3d, test_grid
from tests.runners import RUNNERS

SIZES = [(0, 3), (11, 12), (0, 0), (2, 2), (9, 14), (1, 1), (5, 4), (3, 0)]
PROBLEMS = {
    "deformable": lambda: (nd.deform_conv2d, layer(batch=7, channels=20, filters=14, size=(10, 11), offset_groups=2)),
    "bands": lambda: (nd.deform_conv2d, layer(channels=20, filters=14, size=(45, 20), border=("circular", "zeros"))),
    "bands that reach little": lambda: (nd.deform_conv2d, layer(batch=2, channels=20, size=(30, 20), sigma=300.0)),
    "half, in groups": lambda: (nd.deform_conv2d, layer("float16", 5, 8, filters=4, groups=4, stride=2, last=True)),
    "ragged": lambda: (nd.var_conv2d, test_deform3d.ragged(channels=20, filters=14, sizes=SIZES)),
    "volumes": lambda: (nd.deform_conv3d, test_deform3d.volume(batch=5, size=(5, 6, 7))),
    "transposed": lambda: test_grid.volume(batch=5, transposed=True),
    "dcnv3": lambda: test_dcnv3.operands(3, batch=5, size=(9, 12), channels=20),
}
LIMITS = {
    "one microbatch": [],
    "several microbatches": [(schedule, "MICROBATCH_BYTES", 20_000), (schedule, "_TERMS_BYTES", 50_000)],
    "no terms": [(schedule, "_TERM_BYTES", -1), (schedule, "SLICE_BYTES", 2000)],
    "input_chunks": [(PixelRows, "input_chunks", lambda self, pixels: [pixels[:50], pixels[50:150], pixels[150:]])],
}


@pytest.fixture(autouse=True)
def _every_core_again():
    yield
    nd.set_num_threads(None)


@pytest.fixture
def planned(monkeypatch):
    """The microbatches of every backward pass."""
    found = []

    def plan_microbatches(*arguments):
        found.extend(planned := list(schedule.plan_microbatches(*arguments)))
        return planned

    monkeypatch.setattr(backward, "plan_microbatches", plan_microbatches)
    return found


def bits(gradients):
    found = (getattr(gradients, name, None) for name in Operands._fields)
    return [flat(each).tobytes() for each in found if each is not None]


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        *((name, "one microbatch") for name in PROBLEMS),
        ("bands", "input_chunks"),
        *((name, limits) for name in ("deformable", "ragged") for limits in list(LIMITS)[1:]),
    ],
)
def test_workers_and_working_together_agree(monkeypatch, planned, name, limits):
    for limit in (schedule, "_SLICE_PIXELS", 5), (threads, "_THREAD_COST", 1), *LIMITS[limits]:
        monkeypatch.setattr(*limit)
    operation, arguments = PROBLEMS[name]()
    arguments, call = with_grad(operation, arguments), getattr(nd, f"{operation.__name__}_backward")
    nd.set_num_threads(1)
    expected = bits(check_gradients(RUNNERS["cpu"], operation, arguments))
    for count, power, chunk_bytes in (2, 0, 1), (16, 0, 2**20), (3, 9, 1), (16, 9, 2**20):
        monkeypatch.setattr(schedule, "_TOGETHER_POWER", power)
        monkeypatch.setattr(buffers, "CHUNK_BYTES", chunk_bytes)
        nd.set_num_threads(count)
        planned.clear()
        assert bits(call(**arguments)) == expected
        assert "bands" not in name or all(microbatch.band_inputs for microbatch in planned)
        most = max(microbatch.workers for microbatch in planned)
        assert most == 0 if power else most == 1 if limits == "no terms" else most > 1


@pytest.mark.parametrize(
    ("count", "batch", "channels", "side", "workers"),
    [
        (1, 3, 16, 32, [1]),
        (4, 1, 16, 32, [0]),
        (4, 3, 16, 32, [3]),
        (16, 3, 16, 32, [0]),
        (16, 32, 16, 16, [8]),  # four items make a slice
        (2, 9, 64, 128, [2, 2, 2, 2, 0]),
        (16, 1, 64, 128, [11]),  # in bands
        (16, 1, 64, 64, [0]),
        (2, 2, 512, 32, [0]),
    ],
)
def test_enough_slices_get_workers(planned, count, batch, channels, side, workers):
    nd.set_num_threads(count)
    image, weight = np.ones((batch, channels, side, side), np.float32), np.ones((channels, channels, 3, 3), np.float32)
    found = nd.conv2d_backward(image, image, weight, padding=1, only="weight").weight
    assert (found == batch * np.outer(*[[side - 1, side, side - 1]] * 2)).all()
    assert [microbatch.workers for microbatch in planned] == workers
