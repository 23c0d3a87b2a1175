"""The decoder, and payloads that are cut into chunks and put together again."""

import random
import tracemalloc
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eigengossip.runtime.network import frames as f
from eigengossip.runtime.network.gauge import Gauge
from eigengossip.runtime.network.payloads import Receiver, Sender
from eigengossip.runtime.protocol import messages as m
from eigengossip.runtime.protocol.events import Receipt, Send, Sent
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.version import ModelVersion

MODEL = ModelVersion(3, 9, 1, frozenset({0, 1}), 2, True, "ab-cd")
RECORD = m.Record(1, 2, 3, 4, "host:1", "lr=1", links={0: 0.1}, relayed={2: 0}, tree=((1, 0),))
ROSTER = Roster(("a:1", ""), ((0, 1),), "digest", "{}", frozenset({"earlier"}))
MESSAGES = [
    *(
        m.RosterUpdate(ROSTER),
        m.StatusRequest(),
        m.StatusReport(0, 1, ROSTER, (RECORD,), "dsgd", True, False),
    ),
    m.DataPositions("text", {3: 843}),
    *(m.Hello(1, 2, "job", "lr=1", MODEL), m.Accept(), m.Refusal("no", {"a": ("b", "c")})),
    *(m.Heartbeat(MODEL, stepping=(1, 2)), m.Records((RECORD,)), m.PairRequest((1, 2), True)),
    *(m.PairReply((1, 2), False), m.StateRequest(), m.Decline((1, 2), (0, 0, 0, 0), 3), m.Data(5)),
    m.StateTransfer((("model", "float32", (1, 2)),), MODEL, 1, frozenset({2}), 0),
    *(m.Offer((1, 2), (0, 0, 0, 0), 3, 0.5, 9, 0.1), m.Leave(), m.Ready(5)),
]
FRAMES = [
    *(f.Open(1, 7, 0, 0.1, True), f.Relay(7, 1), f.Relayed(7, 1, 0.2), f.Ping(7, 1.5), f.End(7)),
    *(f.Head(7, m.Data(5), 0, (3, 0)), f.Chunk(7, 0, 0, 0, 1, memoryview(b"abc"))),
    *(f.Credit(7, {1: 3}, 1), *(f.Plain(7, message) for message in MESSAGES)),
]


def test_every_frame_and_message_comes_back_as_it_was_and_is_in_the_manual():
    assert {type(it) for it in FRAMES} == set(get_args(f.Frame))
    assert {type(it) for it in MESSAGES} == set(get_args(m.Message))
    assert [f.decode(f.encode(it)) for it in FRAMES] == FRAMES
    page = (Path(__file__).parents[2] / "docs/explanation/protocol.md").read_text("utf-8")
    assert [it for it in (*FRAMES, *MESSAGES) if f"`{type(it).__name__}`" not in page] == []


def test_the_first_frame_of_any_version_can_be_read():
    assert f.decode(msgspec.msgpack.encode(["Open", 99, 7, 0, 0.1, False, "more"])).version == 99


@settings(max_examples=1000)
@given(st.sampled_from(FRAMES), st.integers(0, 200), st.integers(0, 9), st.binary(max_size=9))
def test_damaged_bytes_give_a_valid_frame_or_a_value_error(frame, at, removed, added):
    data = f.encode(frame)
    at %= len(data)
    with suppress(ValueError):
        found = f.decode(data[:at] + added + data[at + removed :])
        assert f.encode(f.decode(f.encode(found))) == f.encode(found)
        assert 0 <= found.link < 2**62


@pytest.mark.parametrize(
    "claim", [b"\xdd", b"\xdf", b"\xdb", b"\xc6"], ids=["list", "map", "text", "bytes"]
)
def test_a_length_that_the_bytes_do_not_bear_out_sets_no_memory_aside(claim):
    tracemalloc.start()
    for data in map(f.encode, FRAMES):
        for at in range(len(data)):
            with suppress(ValueError):
                f.decode(data[:at] + claim + b"\x0f\xff\xff\xff" + data[at:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@given(
    st.lists(st.lists(st.integers(0, 300_000), max_size=4), max_size=4),
    st.integers(1, 5),
    st.integers(),
)
def test_payloads_arrive_whole_and_in_order_whatever_order_their_streams_take(sizes, lanes, seed):
    chance = random.Random(seed)
    payloads = [[np.frombuffer(chance.randbytes(size), np.uint8) for size in it] for it in sizes]
    sender, receiver = Sender(7, 0.0), Receiver(7, 2**21)
    sends = (Send(7, m.Data(k), it, Receipt.DELIVERED) for k, it in enumerate(payloads))
    streams, arrived, confirmed = (
        [list(map(sender.add, sends)), *([] for _ in range(lanes))],
        [],
        [],
    )
    for now in range(1000):
        for chunk in sender.chunks(lanes, now / 1000):
            streams[chunk.lane].append(f.decode(f.encode(chunk)))
        if not (busy := [it for it in streams if it]):
            break
        frame = chance.choice(busy).pop(0)
        receiver.head(frame) if isinstance(frame, f.Head) else receiver.chunk(frame)
        whole, credit = receiver.finished()
        arrived += whole
        confirmed += sender.credit(credit, now / 1000)
    confirmed += sender.credit(receiver.finished()[1], 1)
    assert [it.message.tag for it in arrived] == list(range(len(sizes)))
    assert [list(map(bytes, it.payload)) for it in arrived] == [
        list(map(bytes, it)) for it in payloads
    ]
    assert [id(it.payload) for it in confirmed if isinstance(it, Sent)] == list(map(id, payloads))


def test_sizes_are_checked_before_memory_is_set_aside():
    receiver = Receiver(7, 100)
    for size in 51, 2**60:
        with pytest.raises(ValueError, match=f"a payload of {50 + size:,} bytes"):
            receiver.head(f.Head(7, m.Data(0), 0, (50, size)))
    receiver.head(f.Head(7, m.Data(0), 0, (4,)))
    for part, offset in (0, 2), (1, 0), (0, 2**40):
        with pytest.raises(ValueError, match="outside its payload"):
            receiver.chunk(f.Chunk(7, 0, part, offset, 1, memoryview(b"abc")))


@pytest.mark.parametrize(("rate", "streams"), [(125e3, 1), (125e6, 48)], ids=["thin", "wide"])
def test_the_gauge_finds_a_rate_and_gives_a_thin_link_one_stream(rate, streams):
    gauge = Gauge(0.1)
    for start in 0, 10, 20:
        gauge.begin(start)
        for k in range(1, 400):
            gauge.add(int(rate / 100), start + 0.1 + k / 100)
    assert gauge.rate == pytest.approx(rate, rel=0.01)
    assert gauge.pace == pytest.approx(1.05 * rate, rel=0.01)
    assert gauge.streams(48 * 2**20) == streams


def test_a_slow_start_sets_no_pace_and_a_pace_that_is_too_low_soon_rises():
    gauge, now = Gauge(0.3), 0.0

    def burst(size, line):
        nonlocal now
        gauge.begin(now)
        rate, now = min(line, gauge.pace), now + 0.3
        for _ in range(100):
            gauge.add(size // 100, now := now + size / 100 / rate)
        return rate

    burst(2**20, 1e6)
    assert burst(2**26, 1e8) == 1e8
    gauge = Gauge(0.3)
    for _ in range(10):
        burst(2**20, 1e6)
    assert [burst(2**20 * 2**k, 1e8) for k in range(11)][-1] == 1e8
