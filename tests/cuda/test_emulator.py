"""The emulator must notice the faults that it is there to find."""

import numpy as np
import pytest

from numbadcn.cuda.emulator.memory import Memory
from numbadcn.cuda.emulator.rebinding import _Cuda
from numbadcn.cuda.kernels.instructions import ptx, tensor_cores
from tests.cases import check, layer
from tests.runners import Emulated


@pytest.mark.parametrize(("address", "fault"), [(48, "bounds"), (96, "bounds"), (68, "misaligned")])
def test_bad_addresses(address, fault):
    with pytest.raises(IndexError, match=fault):
        Memory([(64, np.zeros(40, np.uint8))]).read(address, "4I")


@pytest.mark.parametrize(
    ("path", "owner", "name"),
    [
        ("wgmma", ptx.mbarrier_wait, "twin"),
        ("wgmma", tensor_cores.wgmma_wait(32), "twin"),
        ("mma", ptx.cp_async_wait(1), "twin"),
        ("mma", _Cuda, "syncthreads"),
    ],
    ids=["mbarrier", "wgmma wait", "cp.async wait", "barrier"],
)
def test_a_missing_wait_fails(monkeypatch, path, owner, name):
    arguments = layer("float16", channels=16)
    check(Emulated(path), arguments)
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises((AssertionError, RuntimeError)):
        check(Emulated(path), arguments)
