import brute_force
import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import graphs, links_of
from scipy.optimize import approx_fprime

import eigengossip as eg
from eigengossip.design.schedules.colouring import matchings_of
from eigengossip.design.schedules.periods import lower_bound
from eigengossip.design.schedules.rounds import Rounds
from eigengossip.design.schedules.sampling import Matchings

# The eight nodes of Wang et al. (2019), in their matchings.
SPLIT = [
    [tuple(map(int, link)) for link in matching.split()]
    for matching in ("15 67 04 23", "17 36", "10 37 56", "12 70", "31")
]
EIGHT = nx.Graph([link for matching in SPLIT for link in matching])


def law_of(gossip):
    random = gossip.schedule
    groups = [
        [(*link, w) for link, w in zip(random.links[own], random.weights[own], strict=True)]
        for own in random.groups == np.arange(len(random.probabilities))[:, None]
    ]
    return brute_force.groups_law(gossip.n, groups, random.probabilities)


@settings(max_examples=300)
@given(st.integers(2, 25), st.floats(0.1, 1), st.integers(0, 2**16))
def test_links_split_into_few_matchings(n, density, seed):
    graph = nx.gnp_random_graph(n, density, seed=seed)
    graph.add_edge(0, 1)
    colours = matchings_of(n, links := links_of(graph))
    assert colours.max() <= max(dict(graph.degree).values())
    for colour in range(colours.max() + 1):
        assert np.bincount(links[colours == colour].ravel()).max() == 1


@pytest.mark.parametrize(
    ("budget", "second", "weight", "kept", "gain"),
    [(0.25, 0.280601, 0.553994, 0.816113, 1.87347), (0.5, 0.561202, 0.396429, 0.643977, 0.626572)],
)
def test_matcha_matches_a_semidefinite_solver(budget, second, weight, kept, gain):
    design = eg.design.schedule(EIGHT, budget=budget, objective="gap", matchings=SPLIT)
    random = design.gossip.schedule
    mean = sum(chance * matrix for chance, matrix in law_of(design.gossip)[0])
    assert np.linalg.eigvalsh(np.eye(8) - mean)[1] / random.weights[0] == pytest.approx(
        second, 1e-5
    )
    assert random.weights == pytest.approx(weight, 1e-3)
    assert (1 - design.spectral_gap, design.noise_gain) == pytest.approx((kept, gain), 1e-3)
    assert "negative weights" in design.notes[-1]


@settings(max_examples=12)
@given(graphs(3, 6), st.sampled_from([0.1, 0.5, 1]), st.booleans())
def test_a_schedule_keeps_its_rules_and_is_never_above_matcha(graph, budget, signed):
    design = eg.design.schedule(graph, budget=budget, signed=signed)
    matcha = eg.design.schedule(graph, budget=budget, signed=signed, objective="gap")
    assert design.noise_gain <= matcha.noise_gain + 1e-9
    for each in (design, matcha):
        (law,) = law_of(each.gossip)
        assert each.noise_gain == pytest.approx(brute_force.noise_gain([law]), abs=1e-9)
        assert each.gossip.schedule.probabilities.mean() <= budget + 1e-12
        assert signed or min(matrix.min() for chance, matrix in law if chance) > -1e-12
    np.testing.assert_array_equal(
        *(it.gossip.schedule.probabilities.shape for it in (design, matcha))
    )


@pytest.mark.parametrize("name", ["gaia", "geantdistance"])
def test_the_true_gain_is_well_below_matchas_on_real_networks(data, name):
    ours, matcha, _ = eg.design.schedule(
        data / "networks" / f"{name}.gml", budget=0.25, signed=True
    ).compare()
    assert matcha["name"] == "MATCHA"
    assert ours["noise_gain"] < 0.85 * matcha["noise_gain"]


@given(graphs(3, 6))
def test_the_gradient_of_a_random_schedule_matches_differences(graph):
    network = eg.topology(graph).network
    space = Matchings(network, matchings_of(network.n, network.links), 0.6)
    x = space.even() * np.random.default_rng(0).uniform(0.7, 1, len(space.even()))
    slopes = approx_fprime(x, lambda x: space.noise_gain(x).value, 1e-6)
    np.testing.assert_allclose(space.noise_gain(x).gradient, slopes, rtol=1e-3, atol=1e-3)


@given(graphs(3, 6))
def test_the_gradient_of_a_period_matches_differences(graph):
    links = links_of(graph)
    space, used = Rounds(len(graph), links, 9), np.ones((3, len(links)), bool)
    x = np.random.default_rng(0).uniform(0.02, 0.18, used.size)
    slopes = approx_fprime(x, lambda x: space.noise_gain(used, x).value, 1e-7)
    np.testing.assert_allclose(space.noise_gain(used, x).gradient, slopes, rtol=1e-3, atol=1e-4)


@given(st.integers(2, 30), st.integers(1, 4), st.booleans())
def test_a_period_is_never_worse_than_the_known_ones(n, peers, directed):
    design = eg.design.periodic(nodes=n, peers=peers, directed=directed)
    for spec in [f"base:{n},degree={peers}"] + [f"one-peer-exp:{n}"] * directed:
        assert design.noise_gain <= eg.analyze(spec).noise_gain + 1e-9
    assert design.noise_gain >= lower_bound(n, peers) - 1e-9
    assert directed or design.gossip.symmetric
    for t in range(design.gossip.period):
        matrix = brute_force.dense(design.gossip, t)
        assert matrix.min() >= 0
        talks = matrix * (1 - np.eye(n)) > 0
        assert max(talks.sum(axis=0).max(), talks.sum(axis=1).max()) <= peers


@given(graphs(3, 6), st.integers(1, 2))
def test_a_period_keeps_to_its_network(graph, peers):
    design = eg.design.periodic(graph, peers=peers)
    assert design.noise_gain == pytest.approx(
        brute_force.noise_gain(brute_force.fixed_law(design.gossip))
    )
    assert design.noise_gain <= min(row["noise_gain"] for row in design.compare()) + 1e-12
    assert design.analysis.max_degree <= peers
    assert all(graph.has_edge(*link) for link in design.gossip.network.links.tolist())


@pytest.mark.parametrize("network", ["hypercube:16", "exponential:16"])
def test_a_network_with_the_links_of_a_known_period_reaches_the_floor(network):
    assert eg.design.periodic(network).noise_gain == pytest.approx(0.6875)


def test_allowing_one_way_rounds_loses_nothing():
    gains = (eg.design.periodic(nodes=10, directed=it).noise_gain for it in (True, False))
    assert next(gains) <= next(gains) + 1e-9


def test_thousands_of_nodes_come_close_to_the_floor():
    assert eg.design.periodic(nodes=3000, peers=2).noise_gain < 1.001 * lower_bound(3000, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 0}, "above 0 and at most 1"),
        ({"budget": 50}, "above 0 and at most 1"),
        ({"matchings": SPLIT[:-1]}, "No matching holds the link between 1 and 3"),
        ({"matchings": [SPLIT[0] + SPLIT[1]]}, "Matching 0 must"),
        ({"matchings": [*SPLIT, [(0, 5)]]}, "Matching 5 must"),
    ],
)
def test_bad_schedules_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        eg.design.schedule(EIGHT, **arguments)
