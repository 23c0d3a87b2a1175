"""Answering `status`, whose caller has the key and is no site.

The site that is asked raises the number of the poll in its record. Each site that sees a higher
number puts fresh figures in its own. So a job that nobody watches sends next to nothing for this.
"""

from collections.abc import Callable

from eigengossip.runtime.protocol.link import Link, Phase
from eigengossip.runtime.protocol.messages import StatusReport, Telemetry
from eigengossip.runtime.protocol.state import State

_ANSWER_SECONDS = 3.0  # for all sites to answer a poll
_REFRESH_SECONDS = 30.0  # so that something is known of a site that has been lost


class Polls:
    """Polls the sites, and reports.

    Attributes
    ----------
    telemetry
        Gives this site's figures, without waiting for the training thread.
    """

    def __init__(self, state: State) -> None:
        self._state, self._refreshed = state, state.now
        self._waiting: dict[Link, tuple[int, float]] = {}  # with the poll, and its deadline
        self.telemetry: Callable[[], Telemetry | None] = lambda: None

    def asked(self, link: Link) -> None:
        """Start a poll for a caller."""
        self.refresh(poll := self._state.own.poll + 1)
        self._waiting[link] = poll, self._state.now + _ANSWER_SECONDS

    def refresh(self, poll: int = 0) -> None:
        """Publish this site's figures, which answers a poll."""
        self._refreshed = self._state.now
        self._state.publish(telemetry=self.telemetry(), poll=max(poll, self._state.own.poll))

    def review(self) -> None:
        """Answer the callers whose polls are complete, or out of time."""
        state, job, view = self._state, self._state.job, self._state.directory.view
        if state.now > self._refreshed + _REFRESH_SECONDS:
            self.refresh()
        for link, (poll, deadline) in list(self._waiting.items()):
            complete = all(view.records[site].poll >= poll for site in view.reachable)
            if complete or state.now > deadline or link.phase is Phase.ENDED:
                del self._waiting[link]
                algorithm, _ = job.facts.get("the algorithm", ("", ""))
                about = tuple(view.records.values()), algorithm, job.elastic, job.by_clock
                state.send(link, StatusReport(job.site, poll, job.roster, *about))
                state.close(link)
