"""Reads and writes tensorrtx's `.wts` files.

A file has a count of entries, then a line for each entry: its name, its count, and float32 bits in hex.
"""

import binascii
import codecs
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from numbadcn.core.arrays import Array, library_of
from numbadcn.core.arrays.base import check_real
from numbadcn.core.files import FilePath, replacing

_TOKEN, _REST_OF_LINE = re.compile(rb"\s*(\S*)"), re.compile(rb"[ \t]*(\S*)")
_SPACES, _WORD = re.compile(rb"(\s*)"), rb"\s*(?:0[xX])?[0-9a-fA-F]{1,8}(?!\S)"
_READ_TOGETHER, _WRITTEN_TOGETHER = 2**13, 2**20  # values


class _Text:
    def __init__(self, path: Path) -> None:
        self.data = path.read_bytes()
        self.at = len(codecs.BOM_UTF8) * self.data.startswith(codecs.BOM_UTF8)

    def token(self, pattern: re.Pattern[bytes] = _TOKEN) -> bytes:
        """Return the next token, which is empty at the end of the file."""
        match = pattern.match(self.data, self.at)
        assert match
        self.at = match.end()
        return match[1]

    def count(self, what: str, least_bytes: int) -> int:
        """Read a count of things, and refuse it if the rest of the file has not `least_bytes` for each."""
        token, left = self.token(), len(self.data) - self.at
        if not token.isdigit() or len(token) > 30:
            raise ValueError(f"its count of {what} is {_shown(token)}; expected a decimal number")
        if int(token) * least_bytes > left:
            raise ValueError(f"it claims {int(token)} {what}, and only {left} bytes follow")
        return int(token)

    def words(self, most: int) -> np.ndarray:
        """Read up to `most` hex words, and stop before a bad one. Words of eight digits are read as one array."""
        self.token(_SPACES)
        start, stop = self.at, self.at + 9 * most
        if stop <= len(self.data) and self.data[start + 8 : stop : 9].isspace():
            with contextlib.suppress(binascii.Error):
                digits = np.ndarray(most, "<u8", self.data, start, (9,))
                bits, self.at = binascii.unhexlify(digits.tobytes()), stop - 1
                return np.frombuffer(bits, ">u4")
        run = self.token(re.compile(b"((?:%s){0,%d})" % (_WORD, most)))
        return np.array([int(word, 16) for word in run.split()], np.uint32)

    def values(self) -> np.ndarray:
        words, count = np.empty(self.count("values", 2), np.uint32), 0
        while count < len(words):
            if not len(block := self.words(min(len(words) - count, _READ_TOGETHER))):
                found = _shown(self.token())
                raise ValueError(f"after {count} of its {len(words)} values comes {found}; expected a hex word")
            words[count : count + len(block)] = block
            count += len(block)
        # Words may be short, and a file may end without a newline. Both at once is what a cut inside a word leaves.
        if self.at == len(self.data) and count and (digits := _count_last_digits(self.data)) < 8:
            raise ValueError(
                f"its last value is cut short: the file ends after {digits} of 8 hex digits. "
                "Copy or write the file again; or if that word is whole, add a newline after it"
            )
        if surplus := self.token(_REST_OF_LINE):
            raise ValueError(f"after its {count} values comes {_shown(surplus)}; expected the end of the line")
        return words.view(np.float32)


def _count_last_digits(text: bytes) -> int:
    return len(text[-10:].split()[-1].lower().removeprefix(b"0x"))


def _shown(token: bytes) -> str:
    return repr(token[:40].decode(errors="replace")) if token else "the end of the file"


def read(path: Path) -> dict[str, np.ndarray]:
    text, arrays, place = _Text(path), {}, "the first line"
    try:
        entries = text.count("entries", 4)
        for number in range(entries):
            if not (token := text.token()):
                raise ValueError(f"the file ends here, with {number} of the {entries} entries that it claims")
            place = f"entry {token[:200].decode(errors='replace')!r}"
            arrays[token.decode()] = text.values()
        if surplus := text.token():
            raise ValueError(f"{_shown(surplus)} follows; expected the file to end, as it claims {entries} entries")
    except ValueError as error:
        raise ValueError(f"{path}: {place}: {error}") from None
    return arrays


def write_wts(path: FilePath, weights: Mapping[str, Array]) -> None:
    """Write `weights`, a dict of arrays of any kind by name, to the `.wts` file at `path`.

    Each array is written flat and as float32, and `read_weights` gives the same bits back. A name may have no spaces.

    Examples:
        >>> nd.formats.write_wts("weights.wts", {"bias": np.array([[0.5, 2.0]])})
        >>> nd.formats.read_weights("weights.wts")
        {'bias': array([0.5, 2. ], dtype=float32)}
    """
    with replacing(path) as file:
        file.write(b"%d\n" % len(weights))
        for name, array in weights.items():
            if not isinstance(name, str) or name.split() != [name]:
                raise ValueError(f"weights has the name {name!r}; expected text with no spaces")
            array = np.asarray(array) if isinstance(array, np.generic) else array
            library = library_of(f"entry {name!r}", array)
            check_real(f"entry {name!r}", library.describe(name, array).dtype)
            values = library.to_numpy(array).astype(np.float32, copy=False).ravel()
            file.write(f"{name} {values.size}".encode())
            for start in range(0, values.size, _WRITTEN_TOGETHER):
                file.write(b" " + values[start : start + _WRITTEN_TOGETHER].astype(">f4").data.hex(" ", 4).encode())
            file.write(b"\n")
