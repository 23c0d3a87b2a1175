import networkx as nx
import pandas as pd
from numpy.testing import assert_allclose

import eigengossip as eg


def test_a_data_frame_keeps_its_labels_whatever_the_order_of_its_columns():
    graph = nx.path_graph(["Oslo", "Bern", "Rome"])
    frame = nx.to_pandas_adjacency(graph)[["Rome", "Oslo", "Bern"]]
    gossip = eg.topology(frame, read_as="adjacency")
    assert gossip.network.names == ("Oslo", "Bern", "Rome")
    assert_allclose(gossip.matrix().toarray(), eg.topology(graph).matrix().toarray())


def test_a_data_frame_without_labels_is_a_matrix():
    assert eg.topology(pd.DataFrame([[0.5, 0.5], [0.5, 0.5]], columns=["a", "b"])).n == 2
