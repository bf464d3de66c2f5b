"""Reads hex words, of which a `.wts` file has tens of millions."""

import ctypes
import functools
from typing import Any

import numpy as np
from numba import uint8, uint32

from numbadcn.cpu.runtime.compiler import compiled
from numbadcn.cpu.runtime.vectors import Value, pointer

_SPACE, _OTHER = 16, 17
_MEANING = np.full(256, _OTHER, np.uint8)
_MEANING[list(b" \t\r\n\v\f")] = _SPACE
_MEANING[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def _read_words(text_at: Value, length: Value, at: Value, words_at: Value, count: Value, results_at: Value) -> None:
    text, words, results = pointer(uint8(0), text_at), pointer(uint32(0), words_at), pointer(at, results_at)
    index = digits = 0
    while index < count:
        if at + 9 < length:  # nearly every word is a space and eight digits: take those without a branch
            word, seen = 0, _MEANING[text[at]] ^ _SPACE | _MEANING[text[at + 9]] ^ _SPACE
            for place in range(1, 9):
                meaning = _MEANING[text[at + place]]
                word, seen = word << 4 | meaning, seen | meaning & _SPACE
            if not seen:
                words[index], index, at, digits = word, index + 1, at + 9, 8
                continue
        start = at
        while at < length and _MEANING[text[at]] == _SPACE:
            at += 1
        if at + 1 < length and text[at] == 48 and text[at + 1] | 32 == 120:
            at += 2
        first, word, meaning = at, 0, _SPACE
        while at < length:
            meaning = _MEANING[text[at]]
            if meaning >= _SPACE:
                break
            word, at = word << 4 | meaning, at + 1
        digits = at - first
        if meaning == _OTHER or not 1 <= digits <= 8:
            at = start
            break
        words[index], index = word, index + 1
    results[0], results[1], results[2] = index, at, digits


@functools.cache
def _compiled() -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(compiled(_read_words))


def read_words(text: np.ndarray, at: int, words: np.ndarray) -> list[int]:
    """Fill uint32 `words` from the bytes `text[at:]`, and stop early at what is not 1 to 8 digits, after any 0x.

    Returns how many were read, where they end, and the last one's digits.
    """
    results = np.empty(3, np.int64)
    _compiled()(text.ctypes.data, len(text), at, words.ctypes.data, len(words), results.ctypes.data)
    return results.tolist()
