"""Reads `.safetensors` and `.npz` files."""

import lzma
import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from numbadcn.core.specs import numpy_dtype

_MOST_INFLATION, _FREE_BYTES = 100, 2**29  # an archive's contents may be so many times its size, or else so large
_END_BYTES = 22 + 2**16  # hold a zip file's end record, and any comment after it
_UNCOUNTED = 0xFFFF  # an end record's count of entries, where there are too many for its two bytes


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


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects, and pickles are never read")
        claimed, held = math.prod(shape) * dtype.itemsize, member.file_size - file.tell()
        if claimed != held:
            raise ValueError(f"its shape {shape} takes {claimed} bytes, and it holds {held}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _check_directory(archive: zipfile.ZipFile, file: BinaryIO, file_bytes: int) -> None:
    """Refuse an archive that has lost entries, or that would inflate out of all proportion.

    `zipfile` does not count the entries, and a damaged length in one swallows the next.
    """
    file.seek(max(file_bytes - _END_BYTES, 0))
    members, end_record = archive.infolist(), file.read().rpartition(b"PK\5\6")[2]
    stated = int.from_bytes(end_record[6:8], "little")
    if stated not in (len(members), _UNCOUNTED):
        raise ValueError(f"its directory should have {stated} entries, and has {len(members)}")
    if (claimed := sum(member.file_size for member in members)) > max(_MOST_INFLATION * file_bytes, _FREE_BYTES):
        raise ValueError(f"it claims {claimed} bytes in {file_bytes}; expected at most {_MOST_INFLATION} times as many")


def read_npz(path: Path) -> dict[str, np.ndarray]:
    place, arrays = "the archive", {}
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_directory(archive, file, path.stat().st_size)
                for member in archive.infolist():
                    place = f"entry {(name := member.filename.removesuffix('.npy'))!r:.200}"
                    arrays[name] = _read_member(archive, member)
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            SyntaxError,
            TypeError,
            tokenize.TokenError,
            EOFError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            raise ValueError(f"{path}: {place} cannot be read: {str(error) or 'it is cut short':.200}") from None
    return arrays
