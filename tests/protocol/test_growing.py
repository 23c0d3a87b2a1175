"""Sites that were not listed, on the fake network."""

import pytest
from fake_jobs import Case, Site
from hypothesis import given
from hypothesis import strategies as st

from eigengossip.runtime.protocol.roster import Roster


class Growing(Case):
    """The last sites come later, each with the list up to itself and a graph of its own."""

    hasty = False

    def __init__(self, seed, faults):
        self.founders, self.graphs, self.due = 2 + seed % 2, {}, {}
        super().__init__(seed, self.founders + 1 + seed // 2 % 2, faults=faults, listening={0, 1})
        self.least = min(self.least, self.founders)
        for site in range(self.founders, self.n):
            self.graphs[site] = self.random.choice(["ring", "line", "star", "complete"])
            self.due[site] = self.random.choice([3, 3, 6.5])
            self._at(self.due[site], self.start, site)
        self.together = seed % 3 == 0  # Both list all, and may disagree on the graph.

    def command(self, site):
        if site < self.founders:
            return self.founders, self.graph
        return self.n if self.together else site + 1, self.graphs[site]

    def start(self, site):
        if self.network.now >= self.due.get(site, 0):
            super().start(site)

    def check_the_majority(self):
        """A majority of the founders is none of the whole job."""

    def check_the_end(self):
        refused = [it for it in self.sites if "the topology is" in str(it.error)]
        assert all(it.site >= self.founders and self.together for it in refused)
        if not refused:
            super().check_the_end()
        ended = [
            it.protocol.state.job.roster for it in self.sites if it.result and len(it.result) > 1
        ]
        if not self.faults:
            assert len({it.digest for it in ended}) == 1
            assert refused or all(len(it.result) == self.n for it in self.sites)


@pytest.mark.parametrize("faults", [0, 2])
def test_joins_end_in_one_job(faults):
    for seed in range(40):
        Growing(seed, faults).run()


@pytest.mark.parametrize("delay", [0, 0.01, 0.1, 3])
@pytest.mark.parametrize("seed", range(0, 20, 4))
def test_of_two_that_claim_one_number_one_stays(seed, delay):
    case = Growing(seed, 0)
    case._seconds, case.network.timeout, case.addresses[2] = 30, 2, "first"

    def rival():
        first = case.network.processes.get(2)
        case.sites.append(Site(case, 2, "second"))
        case.network.processes["other"] = first

    case.network.after(case.due[2] + delay + 1e-6, rival)
    assert case.network.run(200)
    (loser,) = [it for it in case.sites if it.error]
    assert "Another process is site 2" in str(loser.error)
    assert loser.address == "second" or delay < 1
    assert all(len(it.result) == 3 for it in case.sites if it is not loser)


ROSTERS = st.builds(
    lambda n, graph: Roster(("",) * n, (), f"{graph}:{n}"), st.integers(2, 4), st.sampled_from("ab")
)


@given(st.lists(ROSTERS, min_size=2, max_size=5), st.randoms())
def test_sites_that_hear_each_other_in_any_order_agree_on_a_longest_roster(given, random):
    held = list(given)
    for _ in range(60 * len(held)):
        a, b = random.randrange(len(held)), random.randrange(len(held))
        held[a] = held[a].merged(held[b])
    for _ in range(2):
        for a in range(len(held)):
            for other in held:
                held[a] = held[a].merged(other)
    (agreed,) = set(held)
    assert len(agreed.addresses) == max(len(it.addresses) for it in given)
    assert {it.digest for it in given} <= {agreed.digest, *agreed.earlier}
