"""Reads and writes tkDNN's two `.bin` files of a deformable layer: little-endian float32, with no header."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from numbadcn.core.files import FilePath, replacing, settle

EPS = 1e-5  # of the batch norm


def _read_file(path: FilePath, shapes: dict[str, tuple[int, ...]], hint: str) -> dict[str, np.ndarray]:
    with Path(path).open("rb") as file:
        size, needed = os.fstat(file.fileno()).st_size, 4 * sum(map(math.prod, shapes.values()))
        remark, end = f"The file has {size} bytes; expected {needed}. Check {hint}", 0
        for name, shape in shapes.items():
            if (end := end + 4 * math.prod(shape)) > size:
                raise ValueError(f"{path}: entry {name!r} of shape {shape} is cut short. {remark}")
        if size > needed:
            raise ValueError(f"{path}: {size - needed} surplus bytes follow entry {list(shapes)[-1]!r}. {remark}")
        return {name: np.fromfile(file, "<f4", math.prod(shape)).reshape(shape) for name, shape in shapes.items()}


def read(
    main_path: FilePath, offset_path: FilePath, kernel: tuple[int, ...], batch_norm: bool, *sizes: int
) -> dict[str, np.ndarray]:
    """Return a layer's arrays by name. `b1` is the convolution's bias; `b2` is the batch norm's, or a second one."""
    channels, filters, offset_groups = sizes
    vectors = ("b1", "b2", "gamma", "mean", "var")[: 5 if batch_norm else 2]
    main = {"weight": (filters, channels, *kernel)} | dict.fromkeys(vectors, (filters,))
    moves = 3 * offset_groups * math.prod(kernel)
    offset = {"offset weight": (moves, channels, *kernel), "offset bias": (moves,)}
    found = _read_file(main_path, main, "in_channels, out_channels, kernel_size and batch_norm")
    return found | _read_file(offset_path, offset, "in_channels, kernel_size and offset_groups")


def write(main_path: FilePath, main: Sequence[np.ndarray], offset_path: FilePath, offset: Sequence[np.ndarray]) -> None:
    """Write a layer's two files, both in full before either takes an old one's place."""
    if Path(main_path).resolve() == Path(offset_path).resolve():
        raise ValueError(f"main_path and offset_path are both {main_path}; expected two files")
    with replacing(main_path) as main_file, replacing(offset_path) as offset_file:
        for file, arrays in ((main_file, main), (offset_file, offset)):
            file.writelines(array.astype("<f4").tobytes() for array in arrays)
            settle(file)
