"""Every design gives valid gossip whenever it is stopped, and that gossip travels."""

from functools import partial

import networkx as nx
import numpy as np
import pytest
from brute_force import dense

import eigengossip as eg

NETWORK = nx.les_miserables_graph().subgraph(nx.k_core(nx.les_miserables_graph(), 8))
DESIGNS = {
    "noise": partial(eg.design.weights, NETWORK),
    "gap": partial(eg.design.weights, NETWORK, objective="gap"),
    "graph": partial(eg.design.graph, NETWORK, degree=3, effort=0.1),
    "one-way": partial(eg.design.graph, nodes=12, degree=2, directed=True, effort=0.1),
    "random": partial(eg.design.schedule, NETWORK),
    "matcha": partial(eg.design.schedule, NETWORK, objective="gap"),
    "rounds": partial(eg.design.periodic, NETWORK, peers=3),
    "shifts": partial(eg.design.periodic, nodes=25),
}


def interrupt_at(count):
    heard = []

    def hear(value):
        heard.append(value)
        if len(heard) == count:
            raise KeyboardInterrupt

    return hear


@pytest.mark.parametrize("kind", DESIGNS)
def test_a_stopped_design_is_valid_and_says_so(kind):
    whole = DESIGNS[kind]()
    for design, status in [
        (DESIGNS[kind](time_limit=0), "time-limit"),
        (DESIGNS[kind](progress=interrupt_at(3)), "interrupted"),
    ]:
        assert (whole.status, design.status) == ("finished", status)
        assert any("stopped the search" in note for note in design.notes)
        assert design.spectral_gap > 0
        if kind == "noise":
            assert whole.noise_gain < design.noise_gain
            assert design.noise_gain <= (1 + design.optimality_gap) * whole.noise_gain


def test_a_stopped_front_and_ranking_keep_what_they_have():
    front = eg.design.front(NETWORK, transfer=1, progress=interrupt_at(2))
    assert front.status == "interrupted"
    assert all(point.spectral_gap > 0 for point in front.points)
    assert eg.design.links(NETWORK, count=1, time_limit=0).status == "time-limit"


def press_ctrl_c(*_):
    raise KeyboardInterrupt


def test_ctrl_c_inside_a_side_job_is_not_taken_for_its_result(monkeypatch):
    design = eg.design.weights(NETWORK, objective="gap")
    monkeypatch.setattr("eigengossip.design.weighting.noise.Noise.__call__", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        design.compare()
    ranking = eg.design.links(NETWORK, count=2)
    assert ranking.status == "interrupted"
    assert [edit.optimal_noise_gain for edit in ranking.additions] == [None, None]


def test_ctrl_c_before_the_search_of_a_front_leaves_the_usual_overlays(monkeypatch):
    monkeypatch.setattr("eigengossip.design.graphs.spanning.cheapest", press_ctrl_c)
    front = eg.design.front(NETWORK, transfer=1)
    assert front.status == "interrupted"
    assert front.points[-1].noise_gain <= eg.analyze(NETWORK).noise_gain + 1e-12


def test_an_unfinished_matcha_is_no_baseline():
    ours, even = eg.design.schedule("grid:4x4", time_limit=0).compare()
    assert even["name"] == "equal chances, Metropolis"
    assert ours["noise_gain"] <= even["noise_gain"] + 1e-12


@pytest.mark.parametrize("kind", DESIGNS)
def test_a_design_can_be_saved_trained_on_and_drawn(kind, tmp_path):
    design = DESIGNS[kind]()
    eg.save_topology(design.gossip, tmp_path / "design.json")
    again = eg.topology(tmp_path / "design.json")
    assert eg.analyze(again).noise_gain == pytest.approx(design.noise_gain)
    assert again.network.names == design.gossip.network.names
    np.testing.assert_array_equal(dense(again, 3), dense(design.gossip, 3))

    titles = [axes.get_title() for axes in eg.plot_design(design).axes]
    assert f"{design.gossip.name}: Q = {design.noise_gain:.3g}" in titles

    # Where the curvature is nil, the consensus error is the noise gain.
    flat = eg.quadratic(40, smoothness=1e-9, strong_convexity=1e-9)
    (run,) = eg.simulate(again, flat, step_size=1, rounds=601, evaluations=300).runs
    settled = run.curve.consensus_error[run.curve.rounds > 100].mean()
    assert settled == pytest.approx(design.noise_gain, rel=0.1)
