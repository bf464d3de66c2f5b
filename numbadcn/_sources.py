"""Fingerprints the source of compiled kernels. Numba's own cache misses edits to a function's callees."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest(backend: str) -> str:
    """A hash of one backend's modules and of the modules that all backends share."""
    package = Path(__file__).parent
    files = [package / "_geometry.py", package / "_problem.py", *sorted((package / backend).rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
