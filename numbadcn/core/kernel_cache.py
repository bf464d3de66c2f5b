"""Keeps compiled kernels on disk, under a hash of all that they were built from."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from platformdirs import user_cache_dir

from numbadcn.core.files import replacing

# Each sampling rule has GPU kernels of its own, so a program that keeps making rules would fill any disk.
_MOST_BYTES, _BLOCK_BYTES = 2**30, 4096
_MOST_UNWRITTEN = 512
_OURS = re.compile(r"(cpu|cuda|foreseen)-.+-[0-9a-f]{32}\.bin")

_unwritten: dict[Path, tuple[bytes, str]] = {}  # the content of each entry that could not be written, and why


def cache_directory(backend: str) -> Path:
    if backend == "cpu" and (numbas := os.environ.get("NUMBA_CACHE_DIR")):
        return Path(os.path.expanduser(numbas), "numbadcn")
    return Path(os.path.expanduser(os.environ.get("NUMBADCN_CACHE_DIR") or user_cache_dir("numbadcn", appauthor=False)))


def check_writable(backend: str) -> None:
    (folder := cache_directory(backend)).mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} cannot be written")


def check_all_written(backend: str) -> None:
    """Raise an error if this process has built a kernel that the cache could not take."""
    for path, (_, reason) in _unwritten.copy().items():
        if path.parent == cache_directory(backend):
            raise OSError(f"cannot write kernels to {path.parent}: {reason}. Make room, or set NUMBADCN_CACHE_DIR")


def _trim(folder: Path) -> None:
    """Delete the entries that have gone unused for longest, until the rest fit in `_MOST_BYTES`."""
    found = {path: path.stat() for path in folder.iterdir() if _OURS.fullmatch(path.name)}
    kept_bytes = 0
    for path in sorted(found, key=lambda path: max(found[path].st_atime, found[path].st_mtime), reverse=True):
        if (kept_bytes := kept_bytes + max(found[path].st_size, _BLOCK_BYTES)) > _MOST_BYTES:
            path.unlink(missing_ok=True)


class Entry:
    """An entry is a kernel's file, named for `repr(key)`. It starts with a checksum, as damaged code would crash."""

    def __init__(self, backend: str, name: str, key: object) -> None:
        self._backend, self._name, digest = backend, name, hashlib.sha256(repr(key).encode()).hexdigest()
        self.path = cache_directory(backend) / f"{backend}-{name}-{digest[:32]}.bin"

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            stored = self.path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
        return _unwritten.get(self.path, (None,))[0]

    def write(self, content: bytes) -> bytes:
        """Store and return the content. If the cache cannot be written, this process keeps the content to itself."""
        try:
            check_writable(self._backend)
            with replacing(self.path) as file:
                file.write(hashlib.sha256(content).digest() + content)
        except OSError as error:
            _unwritten[self.path] = content, error.strerror or str(error)
            for path in list(_unwritten)[:-_MOST_UNWRITTEN]:
                _unwritten.pop(path, None)
        with contextlib.suppress(OSError):  # another process may be trimming it too
            _trim(self.path.parent)
        return content

    def announcement(self) -> str:
        what = f"compiling {'CPU' if self._backend == 'cpu' else 'GPU'} kernels, now {self._name}."
        try:
            check_writable(self._backend)
        except OSError:
            return f"{what} It would happen once, but {self.path.parent} cannot be written: set NUMBADCN_CACHE_DIR."
        return f"{what} This happens once, as they are kept in {self.path.parent}."
