"""Which link two sites keep when both have called, with events fed by hand."""

from random import Random

import pytest

from eigengossip.runtime.protocol import events as e
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.messages import Accept, Hello
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.protocol.version import ModelVersion


@pytest.mark.parametrize(
    ("elastic", "second_process", "kept"), [(False, 7, 1), (False, 8, 2), (True, 7, 2)]
)
def test_a_silent_link_gives_way_only_if_nothing_on_it_can_be_lost(elastic, second_process, kept):
    job = Job(0, Roster(("a:1", "b:1"), ((0, 1),)), Facts(), timeout=1, elastic=elastic)
    version = ModelVersion(0, 0, 0, frozenset())
    protocol = Protocol(job, version, Random(0), 0)

    def link(number, process, now):
        protocol.handle(e.Opened(number, 0.001, None), now)
        for message in Hello(1, process, job.digest, "", version), Accept():
            protocol.handle(e.Received(number, message, None), now)

    link(1, 7, 0)
    for tenth in range(30):  # The other site's Python stands still, with its second call half made.
        protocol.handle(e.Tick(), tenth / 10)
    link(2, second_process, 3)
    assert protocol.state.neighbours[1].id == kept


def test_jobs_that_differ_beyond_the_facts_that_fit_a_message_blame_no_tensor_wrongly():
    roster, shared = Roster(("a:1", "b:1"), ((0, 1),)), {f"tensor {k}": 0 for k in range(9000)}
    jobs = [Job(k, roster, Facts.of(shared | {"the last tensor": k}), timeout=1) for k in (0, 1)]
    sites = [Protocol(job, job.untrained, Random(job.site), 0) for job in jobs]
    events = [[e.Opened(1, 0.001)]] * 2
    for _ in range(3):
        acts = [
            [it for one in own for it in site.handle(one, 0)]
            for site, own in zip(sites, events, strict=True)
        ]
        events = [
            [e.Received(1, it.message) for it in own if type(it) is e.Send] for own in acts[::-1]
        ]
    for site in sites:
        (found,) = site.state.disagreements
        assert "the tensors differ" in found
