"""A site's report, as the state of each site and link."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import bridged, restricted
from eigengossip.io.display import html_table
from eigengossip.runtime.protocol.directory import MembershipView, Overlay
from eigengossip.runtime.protocol.messages import Record, StatusReport, Telemetry
from eigengossip.runtime.status.findings import findings
from eigengossip.runtime.status.parts import UNHEALTHY, LinkStatus, SiteStatus
from eigengossip.theory.analysis import analyze

_STALLED_SECONDS, _STALLED_STEPS = 300.0, 20
_DRAWS = 64  # of a random schedule, which stand for all once sites are missing
_UNKNOWN = Telemetry(math.nan, None, 0, math.nan, math.nan, math.nan, 0, {}, None, {}, (), "")


@dataclass(frozen=True)
class JobStatus:
    """How a job is doing, as one of its sites sees it.

    Attributes
    ----------
    asked
        The number of that site.
    topology, algorithm
        The names of those that the job trains with.
    sites, links
        A `SiteStatus` for each site that is listed, and a `LinkStatus` for each link in use.
    spectral_gap, noise_gain, exact
        Those of the gossip among the sites that are present, and whether both are exact. They are
        NaN if the topology is a function of the round.
    findings
        What holds the job back, and what would cure it, in sentences.
    """

    asked: int
    topology: str
    algorithm: str
    sites: tuple[SiteStatus, ...]
    links: tuple[LinkStatus, ...]
    spectral_gap: float
    noise_gain: float
    exact: bool
    findings: tuple[str, ...]

    @property
    def healthy(self) -> bool:
        """Whether each site that has not left is at work, with finite metrics."""
        return not any(it.state in UNHEALTHY or it.not_finite for it in self.sites)

    def as_dict(self) -> dict[str, Any]:
        """Return what ``status --json`` prints."""
        return {"healthy": self.healthy} | asdict(self)

    def _repr_html_(self) -> str:
        return html_table(map(asdict, self.sites), *self.findings)


def job_status(report: StatusReport) -> JobStatus:
    """Work out what a report says."""
    roster, records = report.roster, {it.site: it for it in report.records}
    overlay = Overlay(len(roster.addresses), roster.links)
    gossip = roster.document and roster.gossip()
    reachable = MembershipView(records, report.site, overlay).reachable
    # The site that was asked may be on its way in, and not yet a part of the job.
    views = (
        MembershipView(records, site, overlay) for site in sorted(reachable, key=report.site.__ne__)
    )
    view = max(views, key=lambda it: sum(records[site].running for site in it.present))
    present = view.present if report.elastic else reachable
    names = (gossip and gossip.network.names) or [None] * overlay.n
    sites = tuple(
        _site(k, names[k], address, records.get(k), _state(report, records.get(k), view, present))
        for k, address in enumerate(roster.addresses)
    )
    used = {*view.links, *view.bridges} if report.elastic else overlay.links
    links = tuple(_link(records[a], records[b]) for a, b in sorted(used) if {a, b} <= present)
    gap, gain, exact = math.nan, math.nan, False
    if gossip:
        current = _repaired(gossip, view) if report.elastic else gossip
        found = analyze(current)
        gap, gain = (
            math.nan if it is None else it for it in (found.spectral_gap, found.noise_gain)
        )
        drawn = current is not gossip and gossip.schedule.period is None
        exact = not (drawn or found.spectral_gap_error or found.noise_gain_error)
    cures = {site: (it.telemetry or _UNKNOWN).cure for site, it in records.items()}
    said = tuple(findings(sites, links, cures, by_clock=report.by_clock))
    name = gossip.name if gossip else "a function of the round"
    return JobStatus(report.site, name, report.algorithm, sites, links, gap, gain, exact, said)


def _state(
    report: StatusReport, record: Record | None, view: MembershipView, present: Iterable[int]
) -> str:
    if record is None:
        return "absent"
    if record.left:
        return "left"
    if record.site not in view.reachable:
        return "lost"
    if record.poll < report.poll:
        return "silent"
    own = record.telemetry or _UNKNOWN
    if record.purpose and record.running:
        return "waiting"
    idle = own.time - (own.stepped or own.time)
    if record.stalled or (idle > _STALLED_SECONDS and idle * own.speed > _STALLED_STEPS):
        return "stalled"
    if record.running and record.site in present and own.stepped:
        return "training"
    others = (view.records[site].telemetry for site in view.reachable - {record.site})
    return "joining" if report.elastic and any(it and it.stepped for it in others) else "starting"


def _site(
    site: int, name: str | None, address: str, record: Record | None, state: str
) -> SiteStatus:
    own, gone = (record and record.telemetry) or _UNKNOWN, state in ("lost", "left", "silent")
    now = time.time() if gone else own.time
    saved, when = own.checkpoint or (None, math.nan)
    return SiteStatus(
        *(site, name, (record.address if record else address) or None, state),
        rounds=None if own is _UNKNOWN else own.rounds,
        steps_per_second=math.nan if gone else own.speed,
        waiting=math.nan if gone else own.waiting,
        learning_rate=own.learning_rate,
        metrics=own.metrics,
        bytes_sent=own.bytes_sent,
        seconds_since_step=now - (own.stepped or math.nan),
        checkpoint_rounds=saved,
        seconds_since_checkpoint=now - when,
    )


def _link(first: Record, second: Record) -> LinkStatus:
    a, b = first.telemetry or _UNKNOWN, second.telemetry or _UNKNOWN
    drift = math.nan
    if len(a.weights) == len(b.weights) and (size := np.linalg.norm(np.add(a.weights, b.weights))):
        drift = float(2 * np.linalg.norm(np.subtract(a.weights, b.weights)) / size)
    unmeasured = math.nan, math.nan
    ends = a.links.get(second.site, unmeasured), b.links.get(first.site, unmeasured)
    latency, rate = np.fmin(*ends).tolist()
    relay = first.relayed.get(second.site)
    return LinkStatus((first.site, second.site), latency, rate, drift, relay)


def _repaired(gossip: Gossip, view: MembershipView) -> Gossip:
    """Return the gossip among those present, repaired as the sites repair it."""
    if len(view.present) == gossip.n and view.links == view.overlay.links:
        return gossip
    added, kept = view.weighted_bridges, sorted(view.present)
    turns = (
        gossip.schedule.mixing(k, gossip.seed) for k in range(gossip.schedule.period or _DRAWS)
    )
    matrices = [
        bridged(restricted(it, view.links), added).matrix().toarray()[kept][:, kept] for it in turns
    ]
    return replace(topology(matrices), steps=gossip.steps, local_steps=gossip.local_steps)
