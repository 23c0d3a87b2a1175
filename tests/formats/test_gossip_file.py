"""The files in fixtures/gossip-v1 stand for those that users keep. Never write them again."""

import json
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import Chebyshev

import eigengossip as eg

STORED = Path(__file__).parents[1] / "fixtures" / "gossip-v1"
KINDS = ["uniform", "cycle", "circulants", "bulk", "random-links", "random-matching", "equidyn"]


def stored(kind):
    return json.loads((STORED / f"{kind}.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_1_file_opens_whole(tmp_path, kind):
    eg.save_topology(
        eg.topology(STORED / f"{kind}.json", name=stored(kind)["name"]), tmp_path / "again.json"
    )
    assert stored(kind)["schedule"]["kind"] == kind
    assert json.loads((tmp_path / "again.json").read_text()) == stored(kind)


def test_stored_static_gossip_keeps_its_names_costs_and_lone_node(check):
    graph = nx.Graph([("Zürich", "Lima")])
    links = [("Oslo", "Zürich", 12.5), ("Zürich", "Rome", 8), ("Rome", "Lima", 90)]
    graph.add_weighted_edges_from([*links, ("Zürich", "Lima", np.nan)], weight="latency")
    graph.add_node("Pune")
    check(eg.topology(STORED / "cycle.json"), graph, "latency")


def test_stored_steps_are_a_chebyshev_polynomial_in_every_second_round():
    rates, modes = np.linalg.eigh(nx.laplacian_matrix(nx.cycle_graph(5)).toarray() / 3)
    polynomial = Chebyshev.basis(3, domain=[rates[1], rates[-1]])
    expected = modes @ np.diag(polynomial(rates) / polynomial(0)) @ modes.T
    gossip = eg.topology(STORED / "uniform.json")
    np.testing.assert_array_equal(gossip.matrix(0).toarray(), np.eye(5))
    np.testing.assert_allclose(gossip.matrix(1).toarray(), expected, atol=1e-13)


def test_stored_bulk_keeps_the_slowest_wave_of_a_line():
    wave = np.cos(np.pi * (np.arange(4) + 0.5) / 4) / np.sqrt(2)
    second = (1 + np.sqrt(2)) / 3
    expected = 0.25 * np.eye(4) + 0.75 / 4 + (second - 0.25) * np.outer(wave, wave)
    matrix = eg.topology(STORED / "bulk.json").matrix().toarray()
    np.testing.assert_allclose(matrix, expected, atol=1e-13)


def test_stored_circulants_take_turns():
    gossip = eg.topology(STORED / "circulants.json")
    for t, offset in enumerate([1, 2, 1]):
        expected = (np.eye(4) + np.roll(np.eye(4), offset, axis=1)) / 2
        np.testing.assert_array_equal(gossip.matrix(t).toarray(), expected)


@pytest.mark.parametrize(
    ("kind", "weight", "rounds"),
    [
        ("random-links", 1 / 3, ["03 12", "12", "03 12", "03", "03", "03 12 23"]),
        ("random-matching", 0.5, ["12 34", "01 24", "04 12", "03 14", "13 24", "14 23"]),
        ("equidyn", 0.4, ["01 23", "12 34", "03 14", "02 13", "01 23", "02 14"]),
    ],
)
def test_stored_random_gossip_replays_the_links_that_it_first_drew(kind, weight, rounds):
    gossip = eg.topology(STORED / f"{kind}.json")
    for t, links in zip([0, 1, 2, 3, 4, 10**9], rounds, strict=True):
        graph = nx.empty_graph(gossip.n)
        graph.add_edges_from(tuple(map(int, link)) for link in links.split())
        expected = np.eye(gossip.n) - weight * nx.laplacian_matrix(graph).toarray()
        np.testing.assert_allclose(gossip.matrix(t).toarray(), expected, atol=1e-15)


def test_a_matrix_may_have_a_low_rank_part(file, tmp_path):
    entries = {"rows": [0, 1, 2, 3], "columns": [0, 1, 2, 3], "values": [0.5] * 4}
    entries |= {"left": [[1.0]] * 4, "right": [[0.125]] * 4}
    document = stored("circulants") | {"schedule": {"kind": "cycle", "matrices": [entries]}}
    eg.save_topology(eg.topology(file(json.dumps(document), "first.json")), tmp_path / "again.json")
    gossip = eg.topology(tmp_path / "again.json")
    np.testing.assert_array_equal(gossip.matrix().toarray(), np.eye(4) / 2 + 0.125)
    assert gossip.mixing().rank == 1


def test_unknown_keys_are_ignored(file):
    assert eg.topology(file(json.dumps(stored("cycle") | {"plan": [1]}), "plan.json")).n == 5


def test_a_later_version_asks_for_an_upgrade(file):
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        eg.topology(file(json.dumps(stored("cycle") | {"version": 2}), "gossip.json"))


def test_a_truncated_file_is_refused(file):
    with pytest.raises(ValueError, match="not valid JSON"):
        eg.topology(file(json.dumps(stored("cycle"))[:-30], "gossip.json"))


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("cycle", "0.75", "0.7", "does not sum to 1"),
        ("cycle", "0.75", "null", "not a number"),
        ("cycle", '"Oslo", ', "", "one name"),
        ("cycle", "12.5, ", "", "one cost"),
        ("cycle", '"nodes": 5', '"nodes": 4', "one name"),
        ("cycle", '"seed"', '"sead"', "'seed' is missing"),
        ("cycle", '"version": 1, ', "", "version must be"),
        ("cycle", "[0, 1], [1, 2]", "[0, 2], [1, 2]", "not a link"),
        ("cycle", '"cycle"', '"spiral"', "not a kind of schedule"),
        ("uniform", "[3, 4]", "[3, 5]", "out of range"),
        ("circulants", '"offsets": [1]', '"offsets": [0]', "distinct offset"),
        ("circulants", '"steps": 1', '"steps": 2', "static symmetric"),
        ("random-links", "0.5]", "1.5]", "probability"),
        ("random-links", '[2, 3]], "weights"', '[0, 2]], "weights"', "not a link"),
    ],
)
def test_a_damaged_file_is_refused_with_its_fault(file, kind, old, new, message):
    with pytest.raises(ValueError, match=f"damaged gossip file .*{message}"):
        eg.topology(file(json.dumps(stored(kind)).replace(old, new), "gossip.json"))


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_a_file_with_one_wrong_value_is_refused_or_still_keeps_the_mean(
    tmp_path_factory, kind, data
):
    document = stored(kind)
    parent, key = data.draw(st.sampled_from(list(places(document))))
    parent[key] = data.draw(st.sampled_from([None, "x", -1, 0, 0.5, 3, 10**30, [], {}, [[1]]]))
    path = tmp_path_factory.mktemp("damaged") / "gossip.json"
    path.write_text(json.dumps(document))
    try:
        gossip = eg.topology(path)
    except ValueError:
        return
    np.testing.assert_allclose(gossip.matrix(1).sum(axis=0), 1)
