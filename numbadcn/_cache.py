"""Keeps compiled kernels on disk, under a hash of all that they were built from."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from numbadcn._files import replacing

_unwritten: dict[Path, bytes] = {}


def cache_directory(backend: str) -> Path:
    if backend == "cpu" and (numbas := os.environ.get("NUMBA_CACHE_DIR")):
        return Path(os.path.expanduser(numbas), "numbadcn")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "numbadcn")
    return Path(os.path.expanduser(os.environ.get("NUMBADCN_CACHE_DIR") or default))


def check_writable(backend: str) -> None:
    (folder := cache_directory(backend)).mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} cannot be written")


class Entry:
    """One kernel's file, for the `repr` of a `key`. It starts with a checksum, as damaged code would crash."""

    def __init__(self, backend: str, name: str, key: Any) -> None:
        self._backend, self._name, digest = backend, name, hashlib.sha256(repr(key).encode()).hexdigest()
        self.path = cache_directory(backend) / f"{backend}-{name}-{digest[:32]}.bin"

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            stored = self.path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
        return _unwritten.get(self.path)

    def write(self, content: bytes) -> bytes:
        """If the cache cannot be written, this process keeps the content to itself."""
        try:
            check_writable(self._backend)
            with replacing(self.path) as file:
                file.write(hashlib.sha256(content).digest() + content)
        except OSError:
            _unwritten[self.path] = content
        return content

    def announcement(self) -> str:
        what = f"compiling {'CPU' if self._backend == 'cpu' else 'GPU'} kernels, now {self._name}."
        try:
            check_writable(self._backend)
        except OSError:
            return f"{what} It would happen once, but {self.path.parent} cannot be written: set NUMBADCN_CACHE_DIR."
        return f"{what} This happens once, as they are kept in {self.path.parent}."
