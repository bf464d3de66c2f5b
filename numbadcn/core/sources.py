"""Fingerprints the source of a compiled kernel: its files, and all of the package that they import."""

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^ *from numbadcn([\w.]*) import (\([^)]*|.*)", re.MULTILINE)  # parsing would slow each start


def _file_of(place: Path) -> Path | None:
    return next(filter(Path.exists, (place.with_suffix(".py"), place / "__init__.py")), None)


@functools.cache
def _read(file: Path) -> tuple[bytes, set[Path]]:
    """Return a file's hash, and the files that it imports."""
    text, imported = file.read_bytes(), set()
    for module, names in _IMPORT.findall(text):
        place = PACKAGE.joinpath(*module.decode().split("."))
        inner = {_file_of(place / name) for name in re.findall(r"\w+", names.decode())} if place.is_dir() else {None}
        imported |= {found for each in inner if (found := each or _file_of(place))}
    return hashlib.sha256(text).digest(), imported


def source_digest(files: Iterable[Path]) -> str:
    reached = list(set(files))
    for file in reached:  # which grows
        reached += _read(file)[1].difference(reached)
    return hashlib.sha256(b"".join(sorted(_read(file)[0] for file in reached))).hexdigest()
