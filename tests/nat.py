"""Sites in network namespaces of their own, behind the NATs that rented machines have.

Site 0 has a public address that is on none of its interfaces. Site 1 has one port, mapped to
another. Any others can only dial out. No packet leaves these namespaces.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from uuid import uuid4

RULES = """
table ip nat {
  chain arriving {
    type nat hook prerouting priority -100
    ip daddr 203.0.113.5 dnat to 10.9.0.2
    ip daddr 203.0.113.6 tcp dport 41022 dnat to 10.9.1.2:29400
  }
  chain leaving {
    type nat hook postrouting priority 100
    snat to ip saddr map {
      10.9.0.2 : 203.0.113.5, 10.9.1.2 : 203.0.113.6, 10.9.2.2 : 203.0.113.7,
      10.9.3.2 : 203.0.113.8, 10.9.4.2 : 203.0.113.9
    }
  }
  chain passing {
    type filter hook forward priority 0; policy drop
    ct state established,related accept
    ct status dnat accept
  }
}
"""


def possible():
    tools = all(map(shutil.which, ["ip", "nft", "unshare"])) and os.geteuid() == 0
    return tools and not subprocess.run(["unshare", "-n", "true"], check=False).returncode


def _ip(words, **options):
    subprocess.run(["ip", *words.split()], check=True, text=True, **options)


@contextmanager
def sites(count=4):
    """Yield the namespace of each of up to five sites."""
    router, *names = (f"eg{uuid4().hex[:8]}" for _ in range(count + 1))
    with ExitStack() as undo:
        for name in router, *names:
            _ip(f"netns add {name}")
            undo.callback(_ip, f"netns delete {name}")
        for site, name in enumerate(names):
            _ip(f"-n {router} link add port{site} up type veth peer name eth0 netns {name}")
            _ip(f"-n {router} address add 10.9.{site}.1/24 dev port{site}")
            _ip(f"-n {name} address add 10.9.{site}.2/24 dev eth0")
            _ip(f"-n {name} link set eth0 up"), _ip(f"-n {name} link set lo up")
            _ip(f"-n {name} route add default via 10.9.{site}.1")
        _ip(
            f"netns exec {router} tee /proc/sys/net/ipv4/ip_forward", input="1", capture_output=True
        )
        _ip(f"netns exec {router} nft -f -", input=RULES)
        yield names
