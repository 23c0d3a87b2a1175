"""Calling one site, as a caller that is no site."""

import secrets
from time import monotonic

from eigengossip.core.limits import number
from eigengossip.runtime.network.addresses import Address
from eigengossip.runtime.network.connections import Connections
from eigengossip.runtime.network.key import KEY, key_in_use
from eigengossip.runtime.network.sockets import WRONG_KEY
from eigengossip.runtime.network.switch import Switch
from eigengossip.runtime.protocol import events as e
from eigengossip.runtime.protocol.messages import StatusReport, StatusRequest
from eigengossip.runtime.status.job import JobStatus, job_status


def status(address: str, *, timeout: float = 10.0) -> JobStatus:
    """Ask any one site of a running job how all are doing. No site stops training for this.

    Parameters
    ----------
    address
        The ``HOST:PORT`` of a site that listens. The caller needs the job's key, as a site does.
    timeout
        The seconds to wait for its answer.

    Raises
    ------
    ConnectionError
        If the site does not answer, or has another key.
    """
    place, seconds = Address.parse(address), number("timeout", timeout, positive=True, most=1e6)
    connections = Connections(key_in_use(), None, seconds)
    try:
        found = _ask(Switch(0, connections, 0), str(place), monotonic() + seconds)
    finally:
        connections.sockets.destroy()
    if isinstance(found, StatusReport):
        return job_status(found)
    usual = "check that it runs, or ask another site"
    advice = f"set {KEY} to what `eigengossip key` prints there" if found == WRONG_KEY else usual
    raise ConnectionError(f"The site at {place} {found}; {advice}.")


def _ask(switch: Switch, address: str, deadline: float) -> StatusReport | str:
    """Return a site's report, or what it has done instead."""
    switch.act(e.Dial(link := secrets.randbits(62), address))
    while (left := deadline - monotonic()) > 0:
        for event in switch.wait(left):
            match event:
                case e.Opened():
                    switch.act(e.Send(link, StatusRequest()))
                case e.Received(message=StatusReport() as report):
                    return report
                case e.Ended():
                    return event.reason
    return e.NO_ANSWER
