"""A repeated call is found by everything about its tensors that its launches depend on."""

import pytest

torch = pytest.importorskip("torch")


def test_tensors_that_differ_in_any_way_are_not_taken_for_one_another():
    from numbadcn.torch.binding import replay

    flat = torch.zeros(64)
    usual = flat[:24].view(1, 2, 3, 4)
    others = [
        usual.contiguous(memory_format=torch.channels_last),
        flat[1:25].view(1, 2, 3, 4),
        usual.double(),
        usual[:, :1],
    ]
    assert len({replay._signature(each) for each in (usual, *others)}) == 5
