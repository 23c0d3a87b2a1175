import networkx as nx
import numpy as np
import pytest
from brute_force import dense

import eigengossip as eg
from eigengossip.design.graphs.labels import shares_of
from eigengossip.design.graphs.permutations import stl_fw

COUNTS = np.array([[8, 2], [1, 9], [5, 5]])
NAMED = eg.topology(nx.complete_graph(["Oslo", "Lima", "Pune"])).network


@pytest.mark.parametrize("spec", ["tree:7", "exponential:7"])
def test_the_bias_is_where_a_steady_pull_leads(spec):
    shares, matrix = np.random.default_rng(0).dirichlet([1] * 3, 7), dense(spec)
    x = np.zeros_like(shares)
    for _ in range(1000):
        x = matrix @ (x + shares)
    assert eg.design.label_bias(spec, shares) == pytest.approx(x.var(axis=0).sum())


def test_neighbours_are_chosen_to_complete_each_others_classes():
    shares = np.eye(4)[np.arange(16) // 4]
    aware = eg.design.graph(nodes=16, degree=3, labels=shares, noise=0.3)
    assert eg.design.label_bias(aware.gossip, shares) < 0.01
    assert eg.design.label_bias(eg.design.graph(nodes=16, degree=3).gossip, shares) > 0.1


def test_stl_fw_gives_each_node_every_class_in_as_many_steps():
    """Le Bars et al. show this for nodes that hold one class each."""
    shares = np.eye(4)[np.arange(24) % 4]
    gossip = stl_fw(shares, 3).gossip("", eg.topology("complete:24").network)
    np.testing.assert_allclose(dense(gossip) @ shares, 0.25, atol=1e-12)
    assert (eg.analyze(gossip).max_degree, gossip.doubly_stochastic) == (3, True)


def test_rows_that_count_from_one_are_put_in_order(tmp_path):
    (path := tmp_path / "labels.csv").write_text("node,a,b\n3,5,5\n1,8,2\n2,1,9")
    np.testing.assert_allclose(shares_of(path, eg.topology("complete:3").network), COUNTS / 10)


def test_shares_are_those_that_the_simulator_deals():
    problem = eg.logistic("digits", partition="dirichlet:0.3")
    drawn = problem.task(4, 7, 4000, np.dtype(float)).minibatches(0, 1)[0]
    seen = [np.bincount(problem.dataset.train.targets[own], minlength=10) / 4000 for own in drawn]
    np.testing.assert_allclose(eg.design.label_shares(problem, 4, seed=7), seen, atol=0.03)


@pytest.mark.parametrize(
    "text",
    [
        "8,2\n1,9\n5,5",
        "cats;dogs\n0,8;0,2\n0,1;0,9\n0,5;0,5",
        "Class counts\n\nNode,cats,dogs\nPune,5,5\nOslo,8,2\n\nLima,1,9\n",
        "Oslo\t8\t2\nLima\t1\t9\nPune\t5\t5",
        ",0,1\n0,8,2\n1,1,9\n2,5,5",
        "node,0,1\nOslo,8,2\nLima,1,9\nPune,5,5",
        "0,1\n8,2\n1,9\n5,5",
        "rank,a,b\n2,5,5\n0,8,2\n1,1,9",
        "a,b,Node\n5,5,2\n8,2,0\n1,9,1",
    ],
)
def test_a_table_of_labels_is_read_as_people_save_it(tmp_path, text):
    (path := tmp_path / "labels.csv").write_text(text)
    np.testing.assert_allclose(shares_of(path, NAMED), COUNTS / 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8,2\n1,9", "a row for each of 3 nodes"),
        ("Oslo,8,2\nRome,1,9\nPune,5,5", "line 2: Rome is not a node"),
        ("Oslo,8,2\nOslo,1,9\nPune,5,5", "Oslo has more than one row"),
        ("8,2\n0,0\n5,5", "node Lima"),
        ("8,2\n-1,9\n5,5", "node Lima"),
        ("8,2\n1,many\n5,5", "line 2"),
        ("0,8,2\n1,1,9\n2,5,5", "could be"),
        ("node,a,b\n0,8,\n1,1,\n2,5,", "2 cells, not 3"),
    ],
)
def test_a_bad_table_of_labels_is_explained(tmp_path, text, message):
    (path := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        shares_of(path, NAMED)
