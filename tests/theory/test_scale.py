import math
import tracemalloc

import networkx as nx
import numpy as np
import pytest

import eigengossip as eg
from eigengossip.theory.gains import gain
from eigengossip.theory.measures import effective_neighbours, neglia_alpha, tracking_noise_gain

N = 10**7


@pytest.mark.parametrize(
    ("spec", "noise", "gap"),
    [
        (f"ring:{N}", N / 8 + 3**0.5 / 4 - 1, 8 * math.pi**2 / (3 * N**2)),
        (f"line:{N}", N / 4 + 3**0.5 / 4 - 1, 2 * math.pi**2 / (3 * N**2)),
        (f"star:{N}", (N - 2) * (N - 1) ** 2 / (N * (2 * N - 1)), (2 * N - 1) / N**2),
        (f"ring:{N},directed", (N**2 - 1) / (3 * N) - 1 + 1 / N, math.sin(math.pi / N) ** 2),
        (f"random-matching:{N}", (N - 1) * (N - 2) / N**2, N / (2 * (N - 1))),
    ],
)
def test_closed_forms_keep_their_digits_in_little_memory(spec, noise, gap):
    tracemalloc.start()
    found = eg.analyze(spec)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.noise_gain == pytest.approx(noise, rel=1e-10)
    assert found.spectral_gap == pytest.approx(gap, rel=1e-10, abs=0)
    assert peak < 2 * N


def test_a_large_torus_follows_its_asymptote():
    expected = 5 * math.log(4e6) / (8 * math.pi) - 0.39806
    assert eg.analyze("torus:2000x2000").noise_gain == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("spec", "method"),
    [
        ("hypercube:134217728", "closed-form"),
        ("one-peer-exp:100000000", "closed-form"),
        ("grid:10x10", "dense"),
        ("grid:60x50", "factorisation"),
        ("tree:50000", "factorisation"),
        ("regular:2000", "dense"),
        ("regular:10000", "stochastic"),
        ("base:100", "dense"),
        ("base:10000", "stochastic"),
        ("ring:10000,drop=0.1", "stochastic"),
    ],
)
def test_the_method_follows_structure_and_size(spec, method):
    assert gain.choose_method(eg.topology(spec)) == method


@pytest.mark.parametrize("spec", ["ring:20000", "torus:100x100"])
def test_a_large_graph_without_its_formula_gets_the_formulas_numbers(spec):
    anonymous = eg.topology(eg.topology(spec).matrix())
    found, known = eg.analyze(anonymous), eg.analyze(spec)
    assert found.method == "factorisation"
    assert found.noise_gain == pytest.approx(known.noise_gain, rel=1e-8)
    assert found.spectral_gap == pytest.approx(known.spectral_gap, rel=1e-7, abs=0)
    for measure in (tracking_noise_gain, effective_neighbours, neglia_alpha):
        value, error = measure(anonymous)
        assert value == pytest.approx(measure(spec).value, 1e-8, 4 * error)
        assert error < 0.005 * value


def test_chebyshev_steps_on_a_large_graph_get_the_formulas_numbers():
    sources = "torus:40x50", eg.topology("torus:40x50").matrix()
    known, found = (eg.analyze(eg.topology(s, steps=3, chebyshev=True)) for s in sources)
    assert found.method == "factorisation"
    assert found.noise_gain == pytest.approx(known.noise_gain, rel=1e-8)
    assert found.spectral_gap == pytest.approx(known.spectral_gap, rel=1e-8)


def test_a_large_expander_has_the_gain_of_the_kesten_mckay_law():
    x = 12**0.5 * np.cos(np.linspace(0, np.pi, 2001))
    squares = ((1 + x) / 5) ** 2
    expected = np.average(squares / (1 - squares), weights=(12 - x**2) / (16 - x**2))
    found = eg.analyze("regular:20000")
    assert found.noise_gain == pytest.approx(expected, rel=0.01)
    assert 0 < found.noise_gain_error < 0.005 * expected


def test_a_large_schedule_is_probed():
    found = eg.analyze("one-peer-exp:4096,directed=false")
    expected = eg.analyze("one-peer-exp:4096").noise_gain
    assert (found.method, found.spectral_gap) == ("stochastic", 1)
    assert found.noise_gain == pytest.approx(expected, abs=4 * found.noise_gain_error)


def test_a_large_disconnected_graph_has_effective_neighbours():
    graph = nx.disjoint_union(nx.empty_graph(1000), nx.caveman_graph(200, 5))
    assert effective_neighbours(graph) == pytest.approx((2000 / 1200, 0))


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: eg.analyze("ring:30000", method="dense"), "limited to 20,000 nodes"),
        (lambda: eg.analyze("equidyn:3000", method="dense"), "limited to 2,000 nodes"),
        (lambda: eg.analyze("ring:3000,directed", method="stochastic"), "mixes too slowly"),
        (lambda: eg.analyze("grid:3x4000", method="stochastic"), "4,001 hops across"),
        (lambda: tracking_noise_gain("torus:300x300,drop=0.1"), "settles too slowly"),
        (lambda: eg.eigenvalues("ring:100000000"), "At most"),
    ],
)
def test_work_beyond_the_limits_is_refused(call, says):
    with pytest.raises(ValueError, match=says):
        call()


def test_a_real_road_network_is_exact_and_matches_its_eigenvalues(data):
    gossip = eg.topology(data / "networks" / "road-minnesota.mtx", largest_component=True)
    found, slow = eg.analyze(gossip), eg.analyze(gossip, method="dense")
    assert found.method == "factorisation"
    assert found.noise_gain == pytest.approx(slow.noise_gain, rel=1e-8)
    assert found.spectral_gap == pytest.approx(slow.spectral_gap, rel=1e-8)
