"""Frames and messages."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.node.wire import frames

FRAMES = st.lists(st.tuples(st.integers(1, 6), st.integers(-3, 99999), st.binary(max_size=40)), max_size=8)


def drain(decoder):
    return list(iter(decoder.next, None))


@given(FRAMES, st.lists(st.integers(0, 400)))
def test_frames_survive_any_split(frames, cuts):
    data = b"".join(frames.header(kind, rank, len(body)) + body for kind, rank, body in frames)
    decoder, found, edges = frames.Decoder(), [], [0, *sorted(cuts), 999]
    for start, end in pairwise(edges):
        decoder.feed(data[start:end])
        found += drain(decoder)
    assert found == frames


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"type": []}', b'{"type": "spec"}', b'{"type": "signal", "number": "9"}', b"[" * 99999, b"\xff"],
)
def test_a_malformed_message_is_a_protocol_error(body):
    with pytest.raises(frames.ProtocolError):
        frames.decode(body, frames.TO_AGENT)
