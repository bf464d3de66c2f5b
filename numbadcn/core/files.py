"""Writes files so that a failure leaves the old ones whole."""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]


def settle(file: BinaryIO) -> None:
    """Send what has been written to the disk, so that any error is raised now."""
    file.flush()
    if not isinstance(file, io.BytesIO):
        os.fsync(file.fileno())


@contextlib.contextmanager
def _overwriting(path: FilePath) -> Iterator[BinaryIO]:
    """Write over a file once its content is whole. The file first grows, as that is what fails on a full disk."""
    yield (held := io.BytesIO())
    if not Path(path).is_file():
        Path(path).write_bytes(held.getbuffer())
        return
    old_bytes = Path(path).stat().st_size
    try:
        with Path(path).open("ab") as file:
            file.write(held.getbuffer()[old_bytes:])
            settle(file)
    except BaseException:
        os.truncate(path, old_bytes)
        raise
    with Path(path).open("r+b") as file:
        file.write(held.getbuffer())
        file.truncate()


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` when the block ends without an error.

    A pipe, a device or a file in a read-only folder cannot be replaced, and is written then instead.
    """
    given, target = Path(path), Path(path).resolve()
    if given.is_file() or given.is_dir() or not target.parent.is_dir():
        given.open("ab").close()  # the system's own error, with the caller's name in it
    if (given.exists() and not given.is_file()) or not os.access(target.parent, os.W_OK):
        with _overwriting(path) as file:
            yield file
        return
    draft = target.with_name(f".numbadcn-{uuid.uuid4().hex}")  # on Windows, `tempfile` retries a refusal 2**31 times
    try:
        with draft.open("xb") as file:
            yield file
            settle(file)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
