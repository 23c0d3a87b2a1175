"""Small connected graphs for property-based tests."""

import networkx as nx
import numpy as np
from hypothesis import strategies as st


def connected(n, density, seed):
    graph = nx.random_labeled_tree(n, seed=seed)
    graph.add_edges_from(nx.gnp_random_graph(n, density, seed=seed).edges)
    return graph


def graphs(least=3, most=10):
    return st.builds(connected, st.integers(least, most), st.floats(0, 0.7), st.integers(0, 2**16))


def links_of(graph):
    return np.array(sorted(map(sorted, graph.edges)))
