"""Reads hex words, of which a `.wts` file has tens of millions, a block at a time."""

import binascii
import re

import numpy as np

_READ_TOGETHER = 2**13  # words, whose scratch stays in cache
_SPACES = re.compile(rb"\s*")
_IS_SPACE = bytes(bytes([byte]).isspace() for byte in range(256))  # these two are tables for `bytes.translate`
_IS_DIGIT = bytes(byte in b"0123456789abcdefABCDEF" for byte in range(256))
_PADDING = np.array([2 ** (64 - 8 * digits) - 1 for digits in range(9)], np.uint64)  # of eight bytes that end in a word
_ZEROS = np.frombuffer(b"0" * 8, "<u8")[0]

Block = tuple[bytes, int, int]  # some words as big-endian bytes, where they end in the text, and the last one's digits


def _plain_words(text: bytes, start: int, count: int) -> Block | None:
    """Read `count` words if each has eight digits and one space after it, as in most files."""
    stop = start + 9 * count
    if stop > len(text) or not text[start + 8 : stop : 9].isspace():
        return None
    try:
        return binascii.unhexlify(np.ndarray(count, "<u8", text, start, (9,)).tobytes()), stop - 1, 8
    except binascii.Error:
        return None


def _any_words(text: bytes, start: int, most: int) -> Block | None:
    """Read up to `most` words of any spelling, and stop before a bad one. There is no block if the first is bad."""
    stop = start + 12 * most
    # A word that `stop` may have cut has no space after it, and so is left for the next block.
    window = b" " * 8 + text[start:stop] + b" " * (stop >= len(text))
    is_space, codes = np.frombuffer(window.translate(_IS_SPACE), bool), np.frombuffer(window, np.uint8)
    edges = np.flatnonzero(is_space[1:] != is_space[:-1])[: 2 * most] + 1
    starts, ends = edges[:-1:2], edges[1::2]
    digits = ends - starts - 2 * ((codes[starts] == ord("0")) & (codes[starts + 1] | 32 == ord("x")))
    padding, eights = _PADDING[digits.clip(0, 8)], np.ndarray(len(window) - 7, "<u8", window, 0, (1,))[ends - 8]
    padded = (eights & ~padding | _ZEROS & padding).astype("<u8", copy=False).tobytes()
    is_good = (np.frombuffer(padded.translate(_IS_DIGIT), "u8") == 0x0101010101010101) & (digits >= 1) & (digits <= 8)
    if not (count := int(np.append(is_good, False).argmin())):
        return None
    return binascii.unhexlify(padded[: 8 * count]), start + int(ends[count - 1]) - 8, int(digits[count - 1])


def read_words(text: bytes, at: int, words: np.ndarray) -> tuple[int, int, int]:
    """Fill uint32 `words` from `text[at:]`, and stop early at what is not 1 to 8 hex digits, after any 0x.

    Return how many words were read, where they end, and how many digits the last one has.
    """
    count = digits = 0
    while most := min(len(words) - count, _READ_TOGETHER):
        spaces = _SPACES.match(text, at)
        assert spaces
        if not (block := _plain_words(text, spaces.end(), most) or _any_words(text, spaces.end(), most)):
            break
        values, at, digits = np.frombuffer(block[0], ">u4"), block[1], block[2]
        words[count : count + len(values)] = values
        count += len(values)
    return count, at, digits
