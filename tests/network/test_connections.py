"""Real connections on loopback, with no PyTorch: who gets in, and what the others are told."""

import ctypes
import logging
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
import zmq
from jobs import free_port, results
from sweeps import wait_until

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.network import frames, sockets
from eigengossip.runtime.network.addresses import Address, listening_at
from eigengossip.runtime.network.key import Key
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.protocol import messages
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.protocol.version import ModelVersion

KEY = Key.fresh()


def started(site, addresses, key=KEY, timeout=30, listen=None, pairs=((0, 1),)):
    job = Job(site, Roster(tuple(addresses), tuple(pairs)), Facts(), timeout)
    listener = (
        listening_at(Address.parse(own, listening=True))
        if (own := listen or addresses[site])
        else None
    )
    version = ModelVersion(0, 0, site, frozenset())
    return NetworkThread(job, version, key, listener, 2**26)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*arguments, **options):
            stack.callback((network := started(*arguments, **options)).leave, 0)
            return network

        yield start


def local(host="127.0.0.1"):
    return f"{host}:{free_port()}"


def connect(*networks, limit=60):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda it: it.run(it.protocol.connect(limit)), networks))


def post(network, site, data):
    with network.using() as protocol:
        protocol.collectives.post(1, {site: [np.frombuffer(data, np.uint8)]})


def fetched(network, site, limit=60):
    return bytes(
        network.run(network.protocol.collectives.fetch(1, {}, [site], "a test", limit))[site][0]
    )


class Tap:
    """Forwards a port, at some bytes a second, and keeps all that passes."""

    def __init__(self, target, rate=1e12, dropped=()):
        self.address, self.seen, self.silent = local(), bytearray(), set()
        self._dropped = dropped  # the numbers of the callers on which it hangs up
        self._target, self._rate, self.count = Address.parse(target), rate, 0
        self._listener = listening_at(Address.parse(self.address))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            with suppress(OSError):
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self.count += 1
                if self.count in self._dropped:
                    ends[0].close(), ends[1].close()
                    continue
                for way in ends, ends[::-1]:
                    threading.Thread(
                        target=self._copy, args=(*way, self.count), daemon=True
                    ).start()

    def _copy(self, source, sink, number):
        with suppress(OSError):
            while data := source.recv(2**14):
                if number not in self.silent:
                    self.seen += data
                    time.sleep(len(data) / self._rate)
                    sink.sendall(data)
            if number not in self.silent:
                sink.shutdown(socket.SHUT_RDWR)


def tapped(start, rate=1e12, dropped=(), **options):
    tap = Tap(inner := local(), rate, dropped)
    sites = (
        start(0, [tap.address, ""], listen=inner, **options),
        start(1, [tap.address, ""], **options),
    )
    connect(*sites)
    return tap, *sites


def test_neither_a_payload_nor_the_key_can_be_read_on_the_wire(start):
    tap, a, b = tapped(start)
    post(b, 0, secret := b"the weights of the model" * 10_000)
    assert fetched(a, 1) == secret
    assert len(tap.seen) > len(secret)
    for words in secret[:16], b"Hello", KEY.text.encode(), bytes.fromhex(KEY.text):
        assert words not in tap.seen


def test_a_transfer_that_flows_outlasts_the_timeout(start):
    _, a, b = tapped(start, rate=1e6, timeout=2)
    post(b, 0, data := os.urandom(5_000_000))
    assert fetched(a, 1, limit=2) == data


def test_a_parcel_that_is_held_leaves_when_its_receiver_is_ready(start):
    _, a, b = tapped(start)
    with b.using() as protocol:
        protocol.collectives.post(1, {0: [np.frombuffer(b"held", np.uint8)]}, held=True)
    post(b, 0, b"sent later")
    assert fetched(a, 1) == b"sent later"
    with a.using() as protocol:
        protocol.collectives.expect(1, [1])
    assert fetched(a, 1) == b"held"


def test_silent_streams_for_payloads_end_their_link_though_heartbeats_pass(start):
    tap, a, b = tapped(start, timeout=1)
    post(b, 0, bytes(10**5)), fetched(a, 1)
    tap.silent.update(range(3, tap.count + 1))  # After find_site and the stream for messages
    post(b, 0, bytes(10**5))
    with pytest.raises(PeerError, match="lost its connection to site 1"):
        fetched(a, 1)


def test_a_site_says_what_it_has_seen_of_each_that_it_waits_for(start, caplog):
    def greet():
        with suppress(OSError):
            while True:
                other.accept()[0].send(b"HTTP")

    with socket.create_server(("127.0.0.1", 0)) as other:
        threading.Thread(target=greet, daemon=True).start()
        addresses = ["", local(), local(), f"127.0.0.1:{other.getsockname()[1]}", ""]
        pairs = [(0, site) for site in range(1, 5)]
        own = start(0, addresses, pairs=pairs)
        start(2, [*addresses[:1], "", addresses[2], "", ""], Key.fresh(), pairs=pairs)
        wait_until(lambda: len(own.protocol.state.call_outcomes) == 3)
        wait_until(lambda: "another key" in own.protocol.state.call_outcomes[2])
        with pytest.raises(PeerError) as caught:
            connect(own, limit=1.5)
    for words in (
        f"site 1 at {addresses[1]}, which refuses the connection",
        f"site 2 at {addresses[2]}, which has another key",
        f"site 3 at {addresses[3]}, which is some other program",
        "site 4, which only dials out, and has not called",
    ):
        assert words in str(caught.value)
        assert words in caplog.text
    assert "Site 2 has refused a call with a wrong key." in caplog.messages
    assert {(it.name, it.levelno) for it in caplog.records} == {("eigengossip", logging.WARNING)}
    assert KEY.text not in caplog.text


def test_another_version_of_the_protocol_is_named_at_both_ends():
    addresses = [local(), ""]

    def work(site):
        messages.VERSION = 1 + site
        network = started(site, addresses)
        with pytest.raises(ValueError, match=f"speaks version {2 - site} of the protocol"):
            connect(network)
        network.leave(0)

    results(work, 2)


@pytest.mark.parametrize("knows", ["nothing", "the public key"])
def test_a_zeromq_client_without_the_key_gets_no_answer(knows, start):
    addresses = [local(), ""]
    site = start(0, addresses)
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, client.reconnect_ivl = 0, -1
        if knows != "nothing":
            client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
            client.curve_serverkey = site._connections.sockets.keys[1]
        with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            client.connect(f"tcp://{addresses[0]}")
            with suppress(zmq.Again):
                client.send(frames.encode(frames.Open(1, 7, 0, 0.0, False)), zmq.NOBLOCK)
            assert monitor.poll(30_000)
            client.disable_monitor()
        assert not client.poll(0)
    assert not site.protocol.state.links


def test_idle_callers_are_few_and_soon_dropped_and_the_job_goes_on(start, monkeypatch):
    monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 3)
    addresses = [local(), ""]
    connect(a := start(0, addresses), b := start(1, addresses))
    place = Address.parse(addresses[0])

    def accepted():
        found = psutil.Process().net_connections("tcp")
        return sum(it.laddr.port == place.port and bool(it.raddr) for it in found)

    with ExitStack() as stack:
        for _ in range(300):
            socket.create_connection(place).close()  # as a health check does
            stack.enter_context(socket.create_connection(place)).send(b"\xff")
        wait_until(lambda: accepted() <= sockets.MOST_UNVERIFIED + 2)
        assert accepted() > 2
        wait_until(lambda: accepted() == 2)
    post(b, 0, b"still here")
    assert fetched(a, 1) == b"still here"


@pytest.mark.skipif(sys.platform != "linux", reason="loopback has one address")
def test_a_flood_from_one_host_displaces_no_caller_of_another(start, monkeypatch):
    monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 600)
    start(0, [address := local(), ""])
    place, flood = Address.parse(address), []
    with ExitStack() as stack:
        slow = stack.enter_context(socket.create_connection(place))
        for _ in range(2 * sockets.MOST_UNVERIFIED):
            flood.append(stack.enter_context(socket.create_connection(place, 60, ("127.0.0.2", 0))))
        while flood[sockets.MOST_UNVERIFIED].recv(99):  # until the site has hung up on it
            pass
        assert slow.recv(99).startswith(b"\xff")
        slow.setblocking(False)
        with pytest.raises(BlockingIOError):
            slow.recv(99)


def test_a_stream_for_payloads_that_is_dropped_as_it_opens_is_dialled_again(start):
    # The first caller is `find_site`, and the second the stream for messages.
    _, a, b = tapped(start, dropped={3, 4, 5})
    post(b, 0, data := os.urandom(10**5))
    assert fetched(a, 1) == data


def test_a_link_ends_if_its_streams_for_payloads_never_open(start):
    with pytest.raises(PeerError, match="lost its connection"):  # noqa: PT012
        _, a, b = tapped(start, dropped=range(3, 10**6))
        post(b, 0, bytes(10**5)), fetched(a, 1)


def test_heartbeats_go_on_while_a_call_holds_the_gil():
    addresses = [local(), local()]

    def work(site):
        connect(network := started(site, addresses, timeout=1))
        if site:
            ctypes.PyDLL(None).sleep(3)
        post(network, 1 - site, b"still here")
        found = fetched(network, 1 - site)
        network.leave(10)
        return found

    assert results(work, 2) == [b"still here"] * 2


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="there is no IPv6")
def test_sites_on_ipv4_and_ipv6_meet_through_a_relay_that_stays_until_they_are_done(start):
    port, pairs = free_port(), [(0, 1), (1, 2)]
    relay = start(0, [f"127.0.0.1:{port}", "", ""], listen=str(port), pairs=pairs)
    a = start(1, [f"127.0.0.1:{port}", "", ""], pairs=pairs)
    b = start(2, [f"[::1]:{port}", "", ""], pairs=pairs)
    connect(relay, a, b)
    wait_until(lambda: relay.protocol.state.directory.records[1].relayed == {2: 0})
    (leaving := threading.Thread(target=relay.leave, args=(60,))).start()
    wait_until(lambda: 0 in a.protocol.state.end_reasons)
    post(a, 2, data := os.urandom(3_000_000))
    assert fetched(b, 1) == data
    a.leave(10), b.leave(10), leaving.join()
