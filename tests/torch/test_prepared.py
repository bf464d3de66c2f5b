"""A repeated call is found by everything about its tensors that its launches depend on."""

import pytest

import numbadcn as nd
from numbadcn.ops.explaining import prepare

torch = pytest.importorskip("torch")


def test_tensors_that_differ_in_any_way_are_not_taken_for_one_another():
    flat = torch.zeros(64)
    usual = flat[:24].view(1, 2, 3, 4)
    others = [
        usual.contiguous(memory_format=torch.channels_last),
        flat[1:25].view(1, 2, 3, 4),
        usual.double(),
        usual[:, :1],
    ]
    assert len({prepare(nd.max_pool2d, each, 1) for each in (usual, usual.clone(), *others)}) == 5


@pytest.mark.parametrize(("good", "bad"), [(1, 1.0), ((1, 1), (1, 1.0))])
def test_an_option_that_equals_a_known_one_is_still_checked(good, bad):
    prepare(nd.max_pool2d, image := torch.zeros(1, 1, 2, 2), good)
    with pytest.raises(TypeError, match="whole numbers"):
        prepare(nd.max_pool2d, image, bad)
