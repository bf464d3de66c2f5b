"""A layer's weights go to a GPU once, whichever program asks for them."""

from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core.specs import Spec
from numbadcn.ops.explaining import prepare
from tests.cases import random_array
from tests.runners import H100


def test_a_second_program_waits_for_nothing_and_so_can_be_captured():
    pytest.importorskip("cuda.bindings")
    from numbadcn.cuda.runtime import residents

    layer = nd.layers.Conv2d(random_array(16, 8, 3, 3), random_array(16), padding=1)
    image, gpu, library = np.ones((3, 8, 9, 9), "f4"), mock.Mock(), mock.Mock()
    library.describe.return_value = Spec.dense((1,), "float32")
    (first,), (second,) = (prepare(layer, image, backend=name).programs(H100) for name in ("cpu", "emulator"))
    assert first is not second

    residents.addresses(first, gpu, library, None)
    assert gpu.wait.call_count == library.from_numpy.call_count == len(first.residents) > 0
    gpu.reset_mock(), library.from_numpy.reset_mock()
    assert len(residents.addresses(second, gpu, library, None)) == len(first.residents)
    assert not (gpu.wait.called or gpu.run.called or library.from_numpy.called)
