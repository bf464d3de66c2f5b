"""Writes files so that a failure leaves the old ones whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` when the block ends without an error."""
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        target.open("rb")  # the system's own error, with the caller's name in it
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".numbadcn-") as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
