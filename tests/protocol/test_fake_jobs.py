"""The protocol on a fake network and clock. ``python tests/fake_jobs.py SEED`` replays a case."""

from collections import Counter
from itertools import count

import pytest
from fake_jobs import FAULTS, TIMEOUT, Case

from eigengossip.runtime.protocol.exchanges import Exchanges
from eigengossip.runtime.protocol.link import Link, Relation
from eigengossip.runtime.protocol.state import STALL_TIMEOUTS, State
from eigengossip.runtime.protocol.version import ModelVersion


def tally(seeds):
    found = Counter()
    for seed in seeds:
        try:
            found += Case(seed).run().tally()
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
    return found


def logged(case, words):
    return [(when, text) for site in case.sites for when, text in site.log if words in text]


def test_a_thousand_jobs_keep_their_mean_and_their_majority_and_come_to_an_end():
    found = tally(range(1000))
    assert min(found[kind.split()[0]] for kind in FAULTS) > 200
    assert min(found["healed"], found["models_taken"]) > 600
    assert {2, 3, 4, 5, 8, 16, 32, 64} == {Case(seed).n for seed in range(1000)}


def test_a_seed_replays_its_case():
    first, again = Case(7).run(), Case(7).run()
    assert logged(first, "") == logged(again, "") != []
    assert [site.result for site in first.sites] == [site.result for site in again.sites]


def lone_site(seed):
    """Site 0 of three is cut off, and steps at a pace that gives it the more work."""
    case = Case(seed, 3, faults=0, graph="ring", seconds=50, listening=range(3))
    case.strike("split", 3, 30, part={0})
    return case.run()


@pytest.mark.parametrize("seed", range(6))
def test_a_lone_site_never_overwrites_a_majority(seed):
    assert [site.site for site, *_ in lone_site(seed).taken] == [0]


def test_the_checks_notice_a_rule_that_goes_by_work_alone(monkeypatch):
    monkeypatch.setattr(ModelVersion, "outvotes", lambda *_: False)
    with pytest.raises(AssertionError, match="has given up a majority's work"):
        list(map(lone_site, range(6)))


def test_the_checks_notice_an_exchange_that_is_given_up_at_one_end(monkeypatch):
    collect = Exchanges.collect

    def forgetful(self, key, purpose):
        counted = yield from collect(self, key, purpose)
        for exchange in self._begun.pop(key):
            del exchange.pairing.exchanges[key]
        return counted

    monkeypatch.setattr(Exchanges, "collect", forgetful)
    with pytest.raises(AssertionError, match=r"differ|one end"):
        tally(range(100))


def test_the_checks_notice_a_wait_that_never_ends(monkeypatch):
    monkeypatch.setattr(Link, "reset", lambda *_: None)
    monkeypatch.setattr(State, "suspect", lambda *_: False)
    with pytest.raises(AssertionError, match=r"for ever|apart|not come"):
        tally(range(100))


@pytest.mark.parametrize("seed", range(8))
def test_a_silent_site_is_not_waited_for_and_the_mean_is_kept_exactly(seed):
    case = Case(seed, 4, faults=0, graph="ring", seconds=20, listening=range(4), timeout=10)
    case.strike("freeze", 5, 6, site=3)
    case.run()
    assert not case.taken
    assert not [when for when, _ in logged(case, "lost its link") if when < 20]
    during = [when for when in case.network.processes[0].step_times if 7.5 < when < 11]
    assert len(during) >= 1
    assert logged(case, "has site 3 back")
    if not (case.by_clock or case.delayed):  # Otherwise the last exchange may be under way.
        assert sum(it.model.x for it in case.sites) == pytest.approx(case.gradients, abs=1e-9)


@pytest.mark.parametrize(("timeouts", "stays"), [(5, True), (STALL_TIMEOUTS + 5, False)])
def test_a_site_that_is_alive_is_waited_for_up_to_a_limit(timeouts, stays):
    case = Case(0, 2, faults=0, graph="line", seconds=100, listening=range(2))
    case.by_clock, case.speeds[1] = False, timeouts * TIMEOUT / case.step
    case.network.run(90)
    said = [text for _, text in logged(case, "Site 0 goes on without")]
    assert not said if stays else "which has not stepped for 40 s" in said[0]


def test_a_slow_link_is_not_declared_dead():
    case = Case(0, 3, faults=0, graph="ring", seconds=100, listening=range(3))
    case.network.payload_seconds = 20 * TIMEOUT
    assert not logged(case.run(), "goes on without")
    assert case.counted


@pytest.mark.parametrize("seed", range(8))
def test_two_sites_that_only_dial_out_find_another_relay(seed):
    case = Case(seed, 4, faults=0, graph="ring", seconds=25, listening=[0, 1])
    case.network.after(8, lambda: case.network.kill(case.network.processes[0]))
    case.run()
    links = logged(case, "Site 2 has a link to site 3")
    assert [text[-15:] for _, text in links] == ["through site 0.", "through site 1."]
    assert links[1][0] < 11
    assert not case.taken
    assert all(len(it.result) == 3 for it in case.sites if it.site)


@pytest.mark.parametrize("seed", range(12))
def test_a_model_that_was_once_handed_on_is_no_reason_to_pair_after_a_long_split(seed):
    case = Case(seed, 4, faults=0, graph="line", seconds=70, listening=range(4))
    case.least = 1
    case.strike("kill", 6, 1, site=1), case.strike("kill", 11, 1, site=2)
    case.strike("kill", 11, 8, site=3), case.strike("split", 30, 25, part={1})
    case.network.after(55.01, lambda: case.network.cut([(0, 1), (3, 1)], down=True))
    case.network.after(60, lambda: case.network.cut([(0, 1), (3, 1)], down=False))
    late = [text for when, text in logged(case.run(), "takes") if when > 55]
    assert [text[:6] for text in late] == ["Site 1"]


@pytest.mark.parametrize("seed", [5680, 7360])
def test_of_two_equal_parts_one_gives_way_and_no_model_goes_back(seed):
    case = Case(seed).run()
    takers = [site.site for site, own, *_ in case.taken if own]
    assert len(takers) == len(set(takers)) == 4


def test_no_model_is_taken_from_a_part_that_has_merged_with_this_one_meanwhile():
    assert [site.site for site, *_ in Case(12628).run().taken] == [3]


def test_a_site_that_joins_as_a_collective_call_begins_does_not_lead_a_second():
    assert [len(site.result) for site in Case(99171).run().sites] == [4] * 4


def test_a_site_in_a_collective_call_pairs_before_its_first_step_and_awaits_a_late_record():
    case = Case(0, 2, faults=0, graph="line", seconds=10, listening=range(2))
    case.least, case.step = 2, 100.0  # So they stay before their first step.
    case.network.run(3)
    protocol = case.network.processes[0].protocol
    link = protocol.state.neighbours[1]
    protocol.state.publish(collective=1, purpose="an evaluation", tree=((1, 0),))
    assert next(protocol.collectives.fetch(1, {}, [1], "an evaluation", 100)) is None
    link.reset(link.pairing.incarnations)
    protocol.membership.review()
    assert (link.pairing.relation, bool(link.pairing.request)) == (Relation.UNDECIDED, True)


@pytest.mark.parametrize(
    ("graph", "victims"), [("ring", {1, 4}), ("line", {2}), ("star", {0}), ("line", set())]
)
def test_a_collective_call_that_begins_at_a_loss_has_all_survivors(graph, victims):
    for seed in range(10):
        case = Case(seed, 6, faults=0, graph=graph, seconds=12, listening=range(6))
        network = case.network
        for tick in count(1000):
            network.run(tick / 100)
            if any(it.protocol.state.own.purpose for it in case.sites):
                break
        for site in victims:
            network.kill(network.processes[site])
        if not victims:
            network.reset(next(iter(network.ways.values())))
        survivors = set(range(6)) - victims
        assert all(it.result.keys() >= survivors for it in case.run().sites if it.site in survivors)


@pytest.mark.parametrize(("seed", "site"), [(156, 3), (242, 2)])
def test_a_site_that_is_too_late_for_a_collective_call_says_that_it_was_alone(seed, site):
    case = Case(seed).run()
    assert case.network.processes[site].result.keys() == {site}
    assert [text[:6] for _, text in logged(case, "has only its own model")] == [f"Site {site}"]
