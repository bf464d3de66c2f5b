"""Reads `.safetensors` and `.npz` files."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from numbadcn._problem import numpy_dtype

_MOST_INFLATION = 1032  # deflate cannot do better


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    import safetensors

    path.open("rb").close()  # the library's errors for a missing file or a folder do not name it
    place = "the header"
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            arrays = {}
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                place = f"entry {name!r}"
                if file.get_slice(name).get_dtype() == "BF16":
                    numpy_dtype("bfloat16")
                arrays[name] = file.get_tensor(name)
            return arrays
    except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {place} cannot be read: {error!s:.400}") from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file_bytes: int) -> np.ndarray:
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects, and pickles are never read")
        most = min(member.compress_size, file_bytes) * (_MOST_INFLATION if member.compress_type else 1)
        claimed, held = math.prod(shape) * dtype.itemsize, min(member.file_size, most) - file.tell()
        if claimed != held:
            raise ValueError(f"its shape {shape} takes {claimed} bytes, and it holds {held}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    place, arrays = "the archive", {}
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    place = f"entry {(name := member.filename.removesuffix('.npy'))!r:.200}"
                    arrays[name] = _read_member(archive, member, path.stat().st_size)
        except (
            zipfile.BadZipFile,
            zlib.error,
            tokenize.TokenError,
            EOFError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            raise ValueError(f"{path}: {place} cannot be read: {str(error) or 'it is cut short':.200}") from None
    return arrays
