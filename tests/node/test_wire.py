"""Frames and messages."""

import json
import typing
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.node.prepare import markers
from launcher.node.wire import frames, from_agent, handshake, messages, records, to_agent
from launcher.node.wire.spec import Spec
from launcher.results import Result, Verdict
from launcher.runtime import to_follower

FRAMES = st.lists(st.tuples(st.integers(1, 6), st.integers(-3, 99999), st.binary(max_size=40)), max_size=8)


def drain(decoder):
    return list(iter(decoder.next, None))


@given(FRAMES, st.lists(st.integers(0, 400)))
def test_frames_survive_any_split(sent, cuts):
    data = b"".join(frames.header(kind, rank, len(body)) + body for kind, rank, body in sent)
    decoder, found, edges = frames.Decoder(), [], [0, *sorted(cuts), 999]
    for start, end in pairwise(edges):
        decoder.feed(data[start:end])
        found += drain(decoder)
    assert found == sent


def sealed(seal, *bodies):
    plain = [frames.header(frames.MESSAGE, 0, len(body)) + body for body in bodies]
    return [frame + seal.next(frame) for frame in plain]


def opened(data):
    decoder, found = frames.Decoder(), []
    decoder.seal = handshake.seals("secret", "a", "b")[0]
    for byte in data:
        decoder.feed(bytes([byte]))
        found += [body for _, _, body in drain(decoder)]
    return found


def test_a_dialled_frame_counts_only_once_in_order_and_on_its_own_connection():
    one, two = sealed(handshake.seals("secret", "a", "b")[0], b"one", b"two")
    assert opened(one + two) == [b"one", b"two"]
    other_keys = [handshake.seals("secret", "a", "b")[1], handshake.seals("secret", "a", "c")[0]]
    foreign = [sealed(seal, b"one")[0] for seal in (*other_keys, handshake.seals("guess", "a", "b")[0])]
    for data in (one + one, two, one.replace(b"one", b"own"), bytes([frames.STDOUT]) + one[1:], *foreign):
        with pytest.raises(frames.ProtocolError, match="forged, replayed or damaged"):
            opened(data)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"type": []}', b'{"type": "spec"}', b'{"type": "signal", "number": "9"}', b"[" * 99999, b"\xff"],
)
def test_a_malformed_message_is_a_protocol_error(body):
    with pytest.raises(frames.ProtocolError):
        to_agent.decode(body)


st.register_type_strategy(records.Word, st.from_regex(r"[a-z0-9:][a-z0-9.:-]{0,9}", fullmatch=True))
st.register_type_strategy(Result, st.builds(Result, verdict=st.none() | st.builds(Verdict)))


VERDICT = {"kind": "x", "summary": "", "ranks": [""]}


def any_record(kind):
    hints = typing.get_type_hints(kind)
    return st.fixed_dictionaries({name: any_value(hint) for name, hint in hints.items()}).map(
        lambda found: kind(**found)
    )


def any_value(hint):
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Union:
        return st.one_of(*map(any_value, parts))
    if typing.get_origin(hint) is dict:  # from_type would put NaN in it, which equals nothing
        return st.dictionaries(st.text(), any_value(parts[1]), max_size=2)
    if len(parts) == 1:
        return st.lists(any_value(parts[0]), max_size=2)
    if isinstance(hint, type) and issubclass(hint, records.Record):
        return any_record(hint)
    return st.floats(allow_nan=False) if hint is float else st.from_type(hint)


@pytest.mark.thorough
@pytest.mark.parametrize("union", [to_agent.Message, from_agent.Message, to_follower.Message, Spec], ids=range(4))
@given(data=st.data())
def test_every_message_arrives_as_it_was_sent(union, data):
    message = data.draw(st.one_of(*map(any_record, typing.get_args(union) or [union])))
    assert messages.decode(messages.encode(message)[9:], union) == message


@pytest.mark.parametrize(
    ("union", "message"),
    [
        (to_agent.Message, {"type": "stop", "grace": 1}),
        (to_agent.Message, {"type": "verify", "token": "../x"}),
        (to_agent.Message, {"type": "listen", "port": 1, "avoid": ["2"]}),
        (to_follower.Message, {"type": "credit", "count": 1}),
        (to_follower.Message, {"type": "restarting", "attempt": 0, "verdict": VERDICT}),
        (from_agent.Message, {"type": "raised", "rank": 0, "evidence": {"shm": {"size": 1, "free": 1, "when": "x"}}}),
    ],
    ids=["missing", "no-word", "in-a-list", "not-its-own", "in-a-dataclass", "no-choice"],
)
def test_what_does_not_fit_its_declaration_is_refused(union, message):
    with pytest.raises(frames.ProtocolError):
        messages.decode(json.dumps(message).encode(), union)


def test_a_released_node_is_understood_well_enough_to_be_refused():
    assert messages.decode(b'{"type":"knock","version":1,"nonce":"n"}', handshake.Knock).version != frames.VERSION
    assert messages.encode(handshake.Refused("why"))[9:] == b'{"type":"refused","reason":"why"}'


class Point(records.Record):
    x: int
    y: int
    label: str = ""


class HeavyPoint(Point):
    weight: float = 1


def test_a_record_takes_its_fields_in_order_or_by_name():
    assert vars(HeavyPoint(1, weight=3, y=2)) == {"x": 1, "y": 2, "label": "", "weight": 3}


@pytest.mark.parametrize(
    ("in_order", "by_name", "complaint"),
    [
        ((1, 2), {"lable": "a", "self": 0}, "Point has unknown arguments: lable, self"),
        ((1, 2, "a", "secret"), {}, "Point takes only (x, y, label), and got 1 more: str"),
        ((1, 2), {"x": 3}, "Point has arguments given twice: x"),
        ((), {"label": "a"}, "Point has missing arguments: x, y"),
        ((1,), {"why": 2}, "Point has unknown arguments: why; missing arguments: y"),
    ],
    ids=["unknown", "too-many", "twice", "missing", "misspelt"],
)
def test_a_record_refuses_arguments_that_do_not_fit(in_order, by_name, complaint):
    with pytest.raises(TypeError) as caught:
        Point(*in_order, **by_name)
    assert str(caught.value) == complaint


def test_stored_data_may_have_fields_of_a_later_release(tmp_path):
    class Shape(records.Record):
        corners: list[Point]

    stored = '{"corners": [{"x": 1, "y": 2, "z": 3}], "colour": "red"}'
    assert records.loads(Shape, stored) == Shape([Point(1, 2)])
    (tmp_path / "done.json").write_text('{"version": 1, "token": "t", "added_later": [1]}')
    assert markers.read(markers.Marker, str(tmp_path / "done.json")) == markers.Marker(1, "t")
