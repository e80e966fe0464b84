"""Vectorised text formatting, which prints a line per sample without a Python loop over samples.

A line is a sequence of *parts*. Each part is a matrix of bytes with one row per sample, padded with
NULs. The parts are copied side by side into one buffer, and then all the NULs are deleted. Text
that would make a matrix very wide leaves a placeholder instead, and is spliced in at the end.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memtrace.model.samples import NA, Column, Mask, Samples, distinct_values

Matrix = NDArray[np.uint8]

_CHUNK_ROWS = 8192  # rows per chunk, so that the matrices stay in the CPU's cache
_MAX_MATRIX_WIDTH = 128  # Longer texts are spliced in instead.
_MAX_CACHED = 1 << 16
_PLACEHOLDER = b"\xff"  # This byte never occurs in UTF-8.
# The ASCII digits of 0000 to 9999, so that decimal conversion takes four digits per step.
_FOUR_DIGITS = np.frombuffer("".join(f"{n:04}" for n in range(10_000)).encode(), np.uint32)
_POWERS = {
    base: np.array([base**n for n in range(1, max_digits)], np.uint64)
    for base, max_digits in ((10, 20), (16, 16))
}


@dataclass
class LongTexts:
    """A part that is too wide for a matrix, held as one bytes object per row."""

    texts: NDArray[np.object_]


Part = bytes | Matrix | LongTexts  # Plain bytes are the same in every row.


def known(column: Column, otherwise: int = 0) -> Column:
    """Replace NA with a number, since perf prints one even for unknown values."""
    return np.where(column == NA, np.uint64(otherwise), column)


def number(column: Column, width: int = 0, base: int = 10, fill: bytes = b" ") -> Matrix:
    """Format a column as printf's %*d or %*x does."""
    max_digits = int(_POWERS[base].searchsorted(column.max(), "right")) + 1
    size = max(max_digits, width)
    if base == 16:
        text = column.astype(">u8").tobytes().hex().encode()
        digits = np.frombuffer(text, np.uint8).reshape(-1, 16)
    else:
        quads = np.empty((len(column), -(-size // 4)), np.uint32)
        rest = column
        for at in reversed(range(quads.shape[1])):
            higher = rest // np.uint64(10_000)
            quads[:, at] = _FOUR_DIGITS.take((rest - higher * np.uint64(10_000)).view(np.int64))
            rest = higher
        digits = quads.view(np.uint8)
    # XOR turns the leading zeros into the fill or into NUL, with one mask for each length.
    whole = digits.shape[1]
    pads = [
        (fill * (width - n)).rjust(whole - n, b"\0") + b"0" * n for n in range(1, max_digits + 1)
    ]
    masks = np.frombuffer(b"".join(pads), np.uint8).reshape(max_digits, whole) ^ np.uint8(ord("0"))
    lengths = _POWERS[base][: max_digits - 1].searchsorted(column, "right")
    changed: Matrix = digits ^ masks.take(lengths, axis=0)
    return changed[:, whole - size :]


def spaces(counts: NDArray[np.integer[Any]]) -> Matrix:
    """A part with the given number of spaces in each row."""
    return np.where(np.arange(counts.max()) < counts[:, None], np.uint8(ord(" ")), np.uint8(0))


def lookup(texts: Sequence[bytes], indices: NDArray[np.intp]) -> Part:
    """A part that has `texts[index]` in each row."""
    if len(texts) == 1 and len(texts[0]) <= _MAX_MATRIX_WIDTH:
        return texts[0]
    if max(map(len, texts)) > _MAX_MATRIX_WIDTH:
        return LongTexts(np.array(texts, object)[indices])
    return np.array(texts, "S").take(indices).view(np.uint8).reshape(len(indices), -1)


class ValueFormatter:
    """Formats a column with one cached call per distinct value. The text must be printable."""

    def __init__(self, format_value: Callable[[int], str]) -> None:
        self._format_value = format_value
        self._texts: dict[int, bytes] = {}

    def distinct(self, column: Column) -> tuple[list[bytes], NDArray[np.intp]]:
        """Return the distinct texts, and the index of each row's text among them."""
        if (column == column[0]).all():
            values, indices = column[:1], np.zeros(len(column), np.intp)
        else:
            values = distinct_values(column)
            indices = values.searchsorted(column)
        if len(self._texts) > _MAX_CACHED:
            self._texts.clear()
        for value in set(values.tolist()).difference(self._texts):
            self._texts[value] = self._format_value(value).encode()
        return [self._texts[value] for value in values.tolist()], indices

    def __call__(self, column: Column) -> Part:
        return lookup(*self.distinct(column))


def only(rows: Mask, *parts: Part) -> Iterator[Part]:
    """Make `parts` appear in these rows and be empty in the others."""
    if rows.all():
        yield from parts
    elif rows.any():
        for part in parts:
            if isinstance(part, LongTexts):
                yield LongTexts(np.where(rows, part.texts, b""))
            else:
                yield np.where(rows[:, None], _matrix(part), np.uint8(0))


def _matrix(part: Part) -> Matrix:
    if isinstance(part, np.ndarray):
        return part
    return np.frombuffer(_PLACEHOLDER if isinstance(part, LongTexts) else part, np.uint8)[None]


def _join(parts: list[Part], rows: int) -> bytes:
    matrices = [_matrix(part) for part in parts]
    template = b"".join(m.tobytes() if len(m) == 1 else bytes(m.shape[1]) for m in matrices)
    buffer = bytearray(template) * rows
    at = 0
    for matrix in matrices:
        if len(matrix) > 1 and (width := matrix.shape[1]):
            target = np.ndarray(rows, f"V{width}", buffer, at, len(template))
            target[:] = matrix.view(f"V{width}")[:, 0]
        at += matrix.shape[1]
    text = bytes(buffer.translate(None, b"\0"))
    if longs := [part.texts for part in parts if isinstance(part, LongTexts)]:
        pieces = [b""] * (2 * rows * len(longs) + 1)
        pieces[::2], pieces[1::2] = (
            text.split(_PLACEHOLDER),
            np.stack(longs, axis=1).ravel().tolist(),
        )
        return b"".join(pieces)
    return text


def render(samples: Samples, parts_of: Callable[[Samples], Iterator[Part]]) -> Iterator[bytes]:
    """Yield the text of all the rows in chunks. `parts_of` gives the parts for one chunk."""
    for at in range(0, len(samples), _CHUNK_ROWS):
        piece = samples.take(slice(at, at + _CHUNK_ROWS))
        yield _join(list(parts_of(piece)), len(piece))
