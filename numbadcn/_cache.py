"""Keeps compiled kernels on disk, under a hash of all that they were built from."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def cache_directory(backend: str) -> Path:
    if backend == "cpu" and (numbas := os.environ.get("NUMBA_CACHE_DIR")):
        return Path(os.path.expanduser(numbas), "numbadcn")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "numbadcn")
    return Path(os.path.expanduser(os.environ.get("NUMBADCN_CACHE_DIR") or default))


def cached(backend: str, name: str, key: Any, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, for the `repr` of a key. A damaged file is rebuilt; an unwritable cache is done without."""
    path = cache_directory(backend) / f"{backend}-{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]

    content = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:  # other processes see all or nothing
            draft = Path(private, path.name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
    return content
