"""Reads hex words, of which a `.wts` file has tens of millions."""

import numpy as np
from numba import types, uint64

from numbadcn._jit import compiled

_SPACE, _OTHER = 16, 17
_MEANING = np.full(256, _OTHER, np.uint8)
_MEANING[list(b" \t\r\n\v\f")] = _SPACE
_MEANING[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def _read_words(text: np.ndarray, at: int, words: np.ndarray) -> tuple[int, int, int, int]:
    """Fill `words` from `text[at:]`, and stop early at what is not a word of 1 to 8 digits, after any 0x.

    Returns how many were read, where they end, how many had under 8 digits, and the last one's digits.
    """
    short = digits = 0
    for index in range(len(words)):
        if at + 9 < len(text):  # nearly every word is a space and eight digits: take those without a branch
            word, seen = 0, _MEANING[text[uint64(at)]] ^ _SPACE | _MEANING[text[uint64(at + 9)]] ^ _SPACE
            for place in range(1, 9):
                meaning = _MEANING[text[uint64(at + place)]]
                word, seen = word << 4 | meaning, seen | meaning & _SPACE
            if not seen:
                words[index], at, digits = word, at + 9, 8
                continue
        start = at
        while at < len(text) and _MEANING[text[uint64(at)]] == _SPACE:
            at += 1
        if at + 1 < len(text) and text[uint64(at)] == 48 and text[uint64(at + 1)] | 32 == 120:
            at += 2
        first, word, meaning = at, 0, _SPACE
        while at < len(text):
            meaning = _MEANING[text[uint64(at)]]
            if meaning >= _SPACE:
                break
            word, at = word << 4 | meaning, at + 1
        digits = at - first
        if meaning == _OTHER or not 1 <= digits <= 8:
            return index, start, short, digits
        words[index], short = word, short + (digits < 8)
    return len(words), at, short, digits


_TEXT, _WORDS = types.Array(types.uint8, 1, "C", readonly=True), types.uint32[::1]
read_words = compiled(_read_words, (_TEXT, types.int64, _WORDS)).entry_point
