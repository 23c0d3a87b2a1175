import networkx as nx
import numpy as np
import pytest


@pytest.fixture
def file(tmp_path):
    def write(text, name="network.txt"):
        path = tmp_path / name
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def graph():
    """Six nodes of unequal degree, inserted out of order, with a latency on each link."""
    graph = nx.Graph()
    links = [(3, 1, 12.5), (1, 0, 3.0), (0, 3, 7.25), (3, 5, 80.0), (5, 2, 1.5), (2, 4, 9.0)]
    graph.add_weighted_edges_from([*links, (1, 4, 6.0)], weight="latency")
    return graph


@pytest.fixture
def cities(graph):
    return nx.relabel_nodes(
        graph, dict(enumerate(["Oslo", "Zürich", "Lima", "Rome", "東京", "Pune"]))
    )


@pytest.fixture(scope="session")
def check():
    """Compare gossip with Metropolis weights on a graph, node by node."""

    def compare(gossip, graph, cost=None):
        names = [gossip.network.name_of(node) for node in range(gossip.n)]
        graph = nx.relabel_nodes(graph, str)
        assert sorted(names) == sorted(graph)
        if all(map(str.isdecimal, names)):
            assert names == sorted(names, key=int)
        expected = np.zeros((gossip.n, gossip.n))
        for u, v in graph.edges:
            i, j = names.index(u), names.index(v)
            expected[i, j] = expected[j, i] = 1 / (1 + max(graph.degree[u], graph.degree[v]))
        expected += np.diag(1 - expected.sum(axis=1))
        np.testing.assert_allclose(gossip.matrix().toarray(), expected, atol=1e-15)
        if cost:
            latencies = [graph[names[i]][names[j]]["latency"] for i, j in gossip.network.links]
            np.testing.assert_allclose(gossip.network.costs[cost], latencies)

    return compare
