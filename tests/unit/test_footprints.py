"""The word in which a sample carries the bytes that its code uses."""

from hypothesis import given
from hypothesis import strategies as st

from memtrace.model.program.footprint import LINE, REACH, SOME_STRIDE, Footprint


def _runs(lowest, highest):
    starts, lengths = st.integers(lowest, highest), st.integers(1, LINE)
    return st.builds(lambda start, length: range(start, start + length), starts, lengths)


@given(
    st.integers(0, SOME_STRIDE),
    st.booleans(),
    _runs(1 - LINE, 0),
    st.lists(_runs(-REACH, REACH - 1), max_size=2),
)
def test_a_footprint_survives_its_word(stride, is_whole, first, others):
    footprint = Footprint(stride, is_whole, tuple(dict.fromkeys([first, *others])))
    assert footprint.pack() < 1 << 64 and Footprint.unpack(footprint.pack()) == footprint
