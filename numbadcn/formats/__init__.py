"""Reads and writes weight files. Nothing here reads a pickle."""

from pathlib import Path

import numpy as np

from numbadcn.core.files import FilePath
from numbadcn.formats import _archives, _wts
from numbadcn.formats._wts import write_wts

__all__ = ["read_weights", "write_wts"]

_READERS = {".wts": _wts.read, ".safetensors": _archives.read_safetensors, ".npz": _archives.read_npz}


class _Weights(dict[str, np.ndarray]):
    """This dict of arrays knows its file, so that an error about an entry can name the file."""

    path: Path


def read_weights(path: FilePath) -> dict[str, np.ndarray]:
    """Return the arrays of the `.wts`, `.safetensors` or `.npz` file at `path`, by name.

    The suffix chooses the format. A `.wts` file holds no shapes, so its arrays are flat float32. No pickle is read.

    Examples:
        >>> np.savez("weights.npz", bias=np.array([0.5, 2.0]))
        >>> nd.formats.read_weights("weights.npz")
        {'bias': array([0.5, 2. ])}
    """
    path = Path(path)
    if path.suffix.lower() not in _READERS:
        raise ValueError(
            f"{path}: the suffix is {path.suffix!r}; expected one of {', '.join(_READERS)}. "
            "Pickles, such as .pt and .pth files, are never read: save the state dict with safetensors"
        )
    weights = _Weights(_READERS[path.suffix.lower()](path))
    weights.path = path
    return weights
