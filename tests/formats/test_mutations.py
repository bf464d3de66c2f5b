"""Seeded damage to every kind of file gives a clear error or a valid result, and never asks for much memory."""

import random
import struct
import tracemalloc

import pytest

import numbadcn as nd
from numbadcn.layers import DCN, DCNv2Plugin
from tests.cases import batch_norm, random_array
from tests.formats.test_formats import WRITERS

MOST_BYTES = 4 * 2**20  # the files have under 3 kB
_NUMBERS = 0, 1, -1, 2, 255, 2**16, 2**30, 2**31 - 1, -(2**31)
_WORDS = b" ", b"\n", b"\r\n", b"-1", b"0", b"0x", b"9" * 12, b"9" * 5000, b"\0", b"\xff\xfe", b"nan", b"\xc3"


def mutated(data, pick):
    for _ in range(pick.choice([1, 1, 1, 2, 5])):
        at = pick.randint(0, min(len(data), pick.choice([60, len(data)])))  # headers get more than their share
        length = pick.choice([1, 1, 4, 30])
        data = pick.choice(
            [
                data[:at] + pick.randbytes(length) + data[at + length :],
                data[: at & -4] + struct.pack("<i", pick.choice(_NUMBERS)) + data[(at & -4) + 4 :],
                data[:at] + pick.choice(_WORDS) + data[at + pick.randint(0, 1) :],
                data[:at] + data[at + length :],
                data[: at + length] + data[at:],
                data[:at],
            ]
        )
    return data


def survive(whole, load, named, count=1000):
    """`load(data)` checks what it reads. An error must have the `named` source in it."""
    load(whole)
    pick, refused = random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(count):
            try:
                load(mutated(whole, pick))
            except ValueError as error:
                assert named in str(error)
                assert len(str(error)) < 1000
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    assert count / 2 < refused < count


@pytest.mark.parametrize("name", WRITERS)
def test_weight_files(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, {"a.weight": random_array(2, 3), "b": random_array(5), "empty": random_array(0)})

    def load(data):
        path.write_bytes(data)
        arrays = nd.formats.read_weights(path)
        assert sum(array.nbytes for array in arrays.values()) <= 2 * len(data)

    survive(path.read_bytes(), load, name)


@pytest.mark.parametrize("damaged", ["main.bin", "offset.bin"])
@pytest.mark.filterwarnings("error")
def test_tkdnn_files(tmp_path, damaged):
    paths, image = (tmp_path / "main.bin", tmp_path / "offset.bin"), random_array(1, 2, 3, 3)
    DCN(random_array(3, 2, 1, 1), None, random_array(3, 2, 1, 1), random_array(3), batch_norm=batch_norm(3)).to_tkdnn(
        *paths
    )

    def load(data):
        (tmp_path / damaged).write_bytes(data)
        layer = DCN.from_tkdnn(
            *paths, in_channels=2, out_channels=3, kernel_size=1, stride=1, padding=0, offset_groups=1, batch_norm=True
        )
        assert layer(image).shape == (1, 3, 3, 3)

    survive((tmp_path / damaged).read_bytes(), load, damaged, count=300)


def test_plugin_blobs():
    plugin = DCNv2Plugin(out_channels=2, kernel=2, deformable_group=2, padding=1, weight=random_array(2, 4, 2, 2))

    def load(data):
        assert DCNv2Plugin.deserialize(data).serialize() == data

    survive(plugin.serialize((4, 5, 6)), load, "plugin blob", count=3000)
