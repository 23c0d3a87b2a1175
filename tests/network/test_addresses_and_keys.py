"""Where a site listens, and the key that it uses."""

import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import free_port

from eigengossip.cli import main
from eigengossip.runtime.network.addresses import Address, sites_of
from eigengossip.runtime.network.key import key_in_use

EVERYWHERE = {"0.0.0.0", "::"}


@pytest.fixture
def own_key(tmp_path, monkeypatch):
    monkeypatch.delenv("EIGENGOSSIP_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "eigengossip" / "key"


def test_a_key_is_made_once_for_its_owner_alone_and_is_all_that_the_command_prints(own_key, capsys):
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(lambda _: key_in_use(), range(8)))
    assert stat.S_IMODE(own_key.stat().st_mode) == 0o600
    with pytest.raises(SystemExit):
        main(["key"])
    assert capsys.readouterr() == (own_key.read_text(), "") == (f"{key.text}\n", "")
    assert key.text not in repr(key)


def test_a_pasted_key_is_the_same_key_and_the_variable_comes_first(own_key, monkeypatch):
    text = key_in_use().text
    own_key.write_bytes(f"\ufeff {text.upper()} \r\n\r\n".encode())
    assert key_in_use().text == text
    monkeypatch.setenv("EIGENGOSSIP_KEY", " " + "A" * 64 + "\n")
    assert key_in_use().text == "a" * 64


@pytest.mark.parametrize("text", ["correct horse battery staple", "c0ffee" * 10])
def test_a_passphrase_or_half_a_key_is_refused_without_being_quoted(text, monkeypatch):
    monkeypatch.setenv("EIGENGOSSIP_KEY", text)
    with pytest.raises(ValueError, match="EIGENGOSSIP_KEY is not a key") as caught:
        key_in_use()
    assert text[:6] not in str(caught.value)


@pytest.mark.parametrize(
    ("own", "other", "listen", "hosts"),
    [
        ("127.0.0.2", "127.0.0.3:1", None, {"127.0.0.2"}),
        ("127.0.0.2", "-", None, {"127.0.0.2"}),
        ("203.0.113.5", "-", None, EVERYWHERE),  # which is on no interface, as behind a NAT
        ("127.0.0.1", "203.0.113.5:1", None, EVERYWHERE),
        ("oslo", "-", None, EVERYWHERE),
        ("203.0.113.5", "-", "127.0.0.4:{}", {"127.0.0.4"}),
        ("203.0.113.5", "-", "{}", EVERYWHERE),
    ],
)
def test_a_site_listens_where_the_others_can_reach_it(own, other, listen, hosts, monkeypatch):
    look_up, port, inner = socket.getaddrinfo, free_port(), free_port()
    debian = {"oslo": "127.0.1.1"}  # which is what Debian makes of a machine's own name
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda a, *b, **c: look_up(debian.get(a, a), *b, **c)
    )
    with sites_of(0, [f"{own}:{port}", other], listen and listen.format(inner)).listener() as it:
        assert it.getsockname()[0] in hosts
        assert it.getsockname()[1] == (inner if listen else port)
        with pytest.raises(OSError, match=r"cannot listen at .*free port"):
            sites_of(0, [f"{own}:{port}", other], listen and listen.format(inner)).listener()


def test_the_variables_stand_in_for_the_arguments(monkeypatch):
    for name, value in {"SITE": "1", "SITES": "-, a:1 -", "LISTEN": "[::]:2", "JOB": "x"}.items():
        monkeypatch.setenv(f"EIGENGOSSIP_{name}", value)
    assert sites_of(None, None) == (1, (None, Address("a", 1), None), Address("::", 2), "x")
    with pytest.raises(ValueError, match="say that it only dials out"):
        sites_of(0, None)
    with pytest.raises(ValueError, match="let one listen"):
        sites_of(0, "-,-")
    assert sites_of(0, None, listen="").listener() is None
