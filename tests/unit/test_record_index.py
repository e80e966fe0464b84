"""The records of a ring are found, whatever their contents look like."""

import random
import struct

from memtrace.kernel.perf.record_index import RecordIndex


def header(kind, words):
    return struct.pack("=IHH", kind, 2, 8 * (words + 1))


def test_words_that_look_like_headers_are_not_taken_for_them():
    dice = random.Random(1)
    for _ in range(200):
        wanted, data = [], b""
        for _ in range(dice.randint(1, 20)):
            kind, words = dice.randint(1, 19), dice.randint(2, 9)
            choices = (header(10, dice.randint(0, 30)), dice.randbytes(8), bytes(8))
            body = b"".join(dice.choices(choices, k=words))
            wanted.append((kind, 2, body, struct.unpack("=Q", body[-8:])[0]))
            data += header(kind, words) + body
        index = RecordIndex(data)
        assert list(index.take(index.kinds > 0)) == wanted
