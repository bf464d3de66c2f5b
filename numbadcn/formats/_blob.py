"""Packs and unpacks the TensorRT plugin's blob.

A blob has eleven int32, then the weight and the bias, each an int32 count and float32 values.
"""

import struct
from typing import NamedTuple

import numpy as np

_HEADER, _COUNT = struct.Struct("<11i"), struct.Struct("<i")


class Header(NamedTuple):
    channels: int
    height: int
    width: int
    out_height: int
    out_width: int
    out_channels: int
    kernel: int
    deformable_group: int
    dilation: int
    padding: int
    stride: int


def pack(header: Header, *arrays: np.ndarray) -> bytes:
    return _HEADER.pack(*header) + b"".join(_COUNT.pack(array.size) + array.astype("<f4").tobytes() for array in arrays)


def unpack(blob: bytes | bytearray | memoryview) -> tuple[Header, np.ndarray, np.ndarray]:
    try:
        data = memoryview(blob).tobytes()
    except TypeError:
        raise TypeError(f"blob is a {type(blob).__name__}; expected bytes") from None

    def need(stop: int, name: str) -> None:
        if len(data) < stop:
            raise ValueError(f"plugin blob: its {name} is cut short, at {len(data)} bytes; expected at least {stop}")

    need(at := _HEADER.size, "header")
    header, arrays = Header._make(_HEADER.unpack_from(data)), []
    counts = {"weight": header.out_channels * header.channels * header.kernel**2, "bias": header.out_channels}
    for name, expected in counts.items():
        need(at + _COUNT.size, f"{name} count")
        (count,), at = _COUNT.unpack_from(data, at), at + _COUNT.size
        if count != expected or count < 1:
            raise ValueError(f"plugin blob: its {name} count is {count}; expected {max(expected, 1)}, from {header}")
        need(at + 4 * count, name)
        arrays.append(np.frombuffer(data, "<f4", count, at))
        at += 4 * count
    if len(data) > at:
        raise ValueError(f"plugin blob: {len(data) - at} surplus bytes follow its bias; expected {at} bytes in all")
    return header, arrays[0], arrays[1]
