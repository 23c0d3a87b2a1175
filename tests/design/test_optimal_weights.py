import networkx as nx
import numpy as np
import pytest
from brute_force import dense, gain_and_gap, weighted
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import connected, graphs, links_of
from scipy.optimize import approx_fprime, minimize

import eigengossip as eg
from eigengossip.design.descent import Point
from eigengossip.design.networks import metropolis_weights
from eigengossip.design.weighting import goals, optimal, probes
from eigengossip.design.weighting.noise import Noise
from eigengossip.design.weighting.polytope import Polytope

# The small example of Xiao and Boyd's fastest-mixing weights, as CVX ships it.
EXAMPLE = nx.from_dict_of_lists(
    {0: [1, 4], 1: [2, 3, 6, 7], 2: [3, 6], 3: [7], 4: [5, 6], 5: [6], 6: [7], 7: []}
)
SKEWED = eg.Constants(noise=2, heterogeneity=0.3)


def matrix_of(n, links, weights):
    return weighted(n, [(i, j, w) for (i, j), w in zip(links, weights, strict=True)])


def by_formula(matrix, objective="noise", damping=1.0, problem=SKEWED):
    squares = np.linalg.eigvalsh(matrix - 1 / len(matrix)) ** 2
    if (gap := 1 - squares.max()) <= 1e-9:
        return 1e9
    gain = np.mean(squares / (1 - damping * squares))
    blend = problem.noise**2 * gain + problem.heterogeneity**2 * (1 - gap) / gap**2
    return {"noise": gain, "gap": (1 - gap) / gap, "blend": blend}[objective]


def by_a_general_solver(graph, signed, **goal):
    n, links = len(graph), links_of(graph)

    def slack(weights):
        return matrix_of(n, links, weights).ravel()

    found = minimize(
        lambda weights: by_formula(matrix_of(n, links, weights), **goal),
        metropolis_weights(n, links),
        method="SLSQP",
        constraints=[] if signed else [{"type": "ineq", "fun": slack}],
        tol=1e-10,
    )
    weights = Polytope(n, links, signed).repaired(found.x)
    return by_formula(matrix_of(n, links, weights), **goal)


@pytest.mark.parametrize(
    ("network", "least", "least_signed"),
    [
        (EXAMPLE, 0.239932866, 0.23916),
        ("line:4", 0.39175614, 0.39176),
        ("line:10", 1.579270525, 1.57927),
        ("star:8", 2.079527244, 1.33551),
        ("ring:16", 1.252866048, 1.25287),
        ("hypercube:8", 1 / 6, 1 / 6),
    ],
)
def test_the_optima_of_a_semidefinite_solver_are_matched(network, least, least_signed):
    assert eg.design.weights(network, tolerance=1e-7).noise_gain == pytest.approx(least, abs=1e-7)
    signed = eg.design.weights(network, signed=True, tolerance=1e-7)
    assert signed.noise_gain == pytest.approx(least_signed, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "least"), [("geantdistance", 1.4079085), ("exodus", 1.2942781), ("ebone", 1.5103218)]
)
def test_real_networks_reach_their_optima(data, name, least):
    design = eg.design.weights(data / "networks" / f"{name}.gml")
    assert least - 1e-7 <= design.noise_gain <= (1 + design.optimality_gap) * least + 1e-7
    assert design.optimality_gap <= 1e-4


@pytest.mark.parametrize(
    ("network", "signed", "modulus"),
    [
        (EXAMPLE, False, 0.6810),
        (EXAMPLE, True, 0.6433),
        ("line:10", False, np.cos(np.pi / 10)),
        ("star:8", False, 6 / 7),
        (nx.random_geometric_graph(60, 0.25, seed=3), False, 0.9461),
    ],
)
def test_fastest_mixing_matches_published_values(network, signed, modulus):
    design = eg.design.weights(network, objective="gap", signed=signed)
    assert (1 - design.spectral_gap) ** 0.5 == pytest.approx(modulus, abs=1e-4)


@given(graphs(most=7), st.sampled_from(["noise", "gap", "blend"]), st.booleans(), st.booleans())
def test_no_general_solver_gets_below_the_proof(graph, kind, signed, loose):
    settings = {"problem": SKEWED if kind == "blend" else None, "tolerance": 0.3 if loose else None}
    design = eg.design.weights(graph, objective=kind, signed=signed, **settings)
    matrix = dense(design.gossip)
    assert design.optimality_gap <= (0.3 if loose else 1e-4)
    rival = by_a_general_solver(graph, signed, objective=kind)
    assert by_formula(matrix, kind) <= (1 + design.optimality_gap) * rival + 1e-9
    assert signed or not design.analysis.violations
    assert not matrix[nx.to_numpy_array(graph, range(len(graph))) + np.eye(len(graph)) == 0].any()


@pytest.mark.parametrize("kind", ["noise", "blend"])
def test_damping_has_an_optimum_of_its_own(kind):
    graph, problem = connected(8, 0.2, 1), SKEWED if kind == "blend" else None
    design = eg.design.weights(graph, problem=problem, damping=0.5)
    value = by_formula(dense(design.gossip), kind, 0.5)
    assert value == pytest.approx(design.compare()[0]["objective"])
    assert value <= 1.0001 * by_a_general_solver(graph, False, objective=kind, damping=0.5)
    assert value < by_formula(dense(eg.design.weights(graph, problem=problem).gossip), kind, 0.5)


@pytest.mark.parametrize("signed", [False, True])
def test_damping_never_cuts_a_bridge(signed):
    stars = nx.Graph([(0, 1), *((leaf % 2, leaf) for leaf in range(2, 14))])
    design = eg.design.weights(stars, damping=0, signed=signed)
    assert design.spectral_gap > 0
    assert "Metropolis weights were mixed in" in design.notes[0]


def test_the_blend_is_measured_from_data():
    problem = eg.ridge("digits", l2=0.01, partition="sorted")
    measured, design = (
        eg.measure_constants(problem, 9),
        eg.design.weights("grid:3x3", problem=problem),
    )
    values = [row["objective"] for row in design.compare()]
    assert values[0] == pytest.approx(by_formula(dense(design.gossip), "blend", problem=measured))
    assert values[0] == min(values)


@given(graphs(most=7), st.sampled_from([1, 0.6]), st.booleans())
def test_derivatives_match_differences(graph, damping, drifting):
    n, links = len(graph), links_of(graph)
    drift = (np.eye(n) - 1 / n)[:, :2] if drifting and damping == 1 else None
    noise, weights = Noise(n, links, damping, drift), 0.9 * metropolis_weights(n, links)
    slopes = approx_fprime(weights, lambda w: noise(w).value, 1e-7)
    np.testing.assert_allclose(noise(weights).gradient, slopes, rtol=1e-4, atol=1e-4)
    if drift is None:
        assert noise(weights).value == pytest.approx(
            by_formula(matrix_of(n, links, weights), "noise", damping)
        )
        bends = approx_fprime(weights, lambda w: noise(w).gradient, 1e-7)
        np.testing.assert_allclose(noise.hessian(weights), bends, rtol=1e-4, atol=1e-4)


def test_sparse_products_match_full_ones(monkeypatch):
    links = eg.topology("regular:300").network.links
    noise, weights = Noise(300, links), np.random.default_rng(0).uniform(0.1, 0.24, 600)
    assert noise._is_sparse
    quick = noise(weights)
    monkeypatch.setattr(Noise, "_is_sparse", False)
    for ours, theirs in zip(quick, noise(weights), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-13)


@pytest.mark.parametrize("factorised", [True, False])
def test_probes_come_close_to_the_dense_optimum(monkeypatch, factorised):
    network = nx.connected_watts_strogatz_graph(400, 6, 0.1, seed=0)
    best = eg.design.weights(network)
    for module in (goals, optimal):
        monkeypatch.setattr(module, "DENSE_NODES", 100)
    monkeypatch.setattr(probes.fill, "front", lambda _: 0 if factorised else 10**6)
    design = eg.design.weights(network)
    usual = eg.analyze(network).noise_gain
    assert design.noise_gain < best.noise_gain + 0.2 * (usual - best.noise_gain)
    assert design.optimality_gap is None
    assert "no certificate" in design.notes[-1]
    assert not design.analysis.violations


def test_a_warm_start_follows_names_and_saves_steps():
    graph = nx.relabel_nodes(nx.random_geometric_graph(60, 0.25, seed=3), "n{}".format)
    old = eg.design.weights(graph).gossip
    changed = nx.Graph(sorted(graph.edges, reverse=True))
    changed.remove_node("n7")
    changed.add_edge("n3", "new")
    cold, warm = [], []
    first = eg.design.weights(changed, progress=cold.append)
    second = eg.design.weights(changed, start=old, progress=warm.append)
    assert second.noise_gain == pytest.approx(first.noise_gain, rel=1e-4)
    assert warm[0] - warm[-1] < 0.2 * (cold[0] - cold[-1])


def test_a_warm_start_passes_over_nodes_that_share_a_name():
    def labelled(n):
        graph = nx.path_graph(n)
        nx.set_node_attributes(graph, dict(enumerate("abcxxd")), "label")
        return graph

    again = eg.design.weights(labelled(5), start=eg.design.weights(labelled(6)).gossip)
    assert again.noise_gain == pytest.approx(eg.design.weights("line:5").noise_gain, rel=1e-4)


@pytest.mark.parametrize("network", ["line:100", "star:40"])
@pytest.mark.parametrize("zeta", [1e-8, 1e-5, 1e-3, 100])
def test_the_blend_is_proved_whichever_term_is_the_larger(network, zeta):
    problem = eg.Constants(noise=1, heterogeneity=zeta)
    assert eg.design.weights(network, problem=problem).optimality_gap <= 1e-4


def test_names_and_costs_are_kept():
    graph = nx.Graph([("a", "b", {"latency": 3}), ("b", "c", {"latency": 4})])
    network = eg.design.weights(graph).gossip.network
    assert (network.names, network.costs["latency"].tolist()) == (tuple("abc"), [3, 4])


def test_a_complete_network_averages_exactly():
    design = eg.design.weights("complete:5000", objective="gap")
    assert (design.noise_gain, design.optimality_gap) == (0, 0)


def test_fastest_mixing_can_be_worse_than_metropolis():
    rows = eg.design.weights("geometric:64,radius=0.25,seed=1").compare()
    gains = {row["name"]: row["noise_gain"] for row in rows}
    assert gains["noise-optimal"] < gains["Metropolis"] < gains["fastest-mixing"]
    assert gains["Metropolis"] == pytest.approx(
        gain_and_gap(dense("geometric:64,radius=0.25,seed=1"))[0]
    )


@pytest.mark.parametrize(
    ("network", "settings", "message"),
    [
        ("isolated:4", {}, "no path leads from 0 to 1"),
        ("ring:1", {}, "takes 2 to"),
        ("ring:1e8", {}, "takes 2 to"),
        ("ring:8", {"objective": "fast"}, "Unknown objective"),
        ("ring:8", {"objective": "blend"}, "needs sigma and zeta"),
        ("ring:8", {"objective": "gap", "problem": SKEWED}, "use blend"),
        ("ring:8", {"objective": "gap", "damping": 0.5}, "not to the gap"),
        ("ring:8", {"damping": 2}, "at most 1"),
        ("ring:8", {"time_limit": -1}, "time_limit"),
        ("ring:8", {"start": "one-peer-exp:8"}, "static and symmetric"),
        ("ring:8", {"start": nx.path_graph("xyz")}, "shares no link"),
        ("ring:5000", {"signed": True}, "Above 4,000 nodes"),
        ("regular:200,degree=150", {"objective": "gap"}, "up to 12,000 links"),
    ],
)
def test_bad_requests_are_explained(network, settings, message):
    with pytest.raises(ValueError, match=message):
        eg.design.weights(network, **settings)


def test_a_negative_value_is_not_taken_for_a_proof():
    def objective(weights):
        return Point(
            float(np.square(weights - 0.3).sum()) - 1, 2 * (weights - 0.3), 0 * weights + 2
        )

    allowed = Polytope(3, np.array([[0, 1], [1, 2]]))
    *_, last = allowed.minimise(objective, np.array([0.1, 0.2]), 1e-4, convexity=None)
    assert (last.value, last.gap) == (pytest.approx(-1), np.inf)
