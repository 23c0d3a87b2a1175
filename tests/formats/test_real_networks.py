import json
import math
import os
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import eigengossip as eg

MANIFEST = Path(os.environ.get("EIGENGOSSIP_DATA", "")) / "networks" / "manifest.json"
ENTRIES = json.loads(MANIFEST.read_text())["networks"] if MANIFEST.is_file() else []


@pytest.mark.parametrize("entry", ENTRIES, ids=[entry["file"] for entry in ENTRIES])
def test_a_public_network_gives_the_answer_in_its_manifest(data, entry):
    gossip = eg.topology(data / "networks" / entry["file"])
    found = eg.analyze(gossip)
    assert (found.nodes, found.edges) == (entry["nodes"], entry["edges"])
    assert found.connected == entry["connected"]
    assert gossip.components().max() + 1 == entry["components"]
    assert found.spectral_gap == pytest.approx(entry["p"], rel=1e-6)
    assert found.noise_gain == pytest.approx(math.inf if entry["Q"] is None else entry["Q"])
    if entry.get("costs_only"):
        assert gossip.network.costs
        assert "costs" in " ".join(gossip.notes)


def test_the_manifest_lists_every_public_network(data):
    files = {path.name for path in (data / "networks").iterdir()}
    assert files == {"manifest.json", *(entry["file"] for entry in ENTRIES)}


def test_the_largest_component_of_a_public_network_keeps_its_names(data):
    path = data / "networks" / "DeutscheTelekom.graphml"
    graph = nx.read_graphml(path)
    largest = max(nx.connected_components(graph), key=len)
    gossip = eg.topology(path, largest_component=True)
    assert sorted(gossip.network.names) == sorted(graph.nodes[node]["label"] for node in largest)
    assert gossip.connected


def test_a_public_latency_table_keeps_the_mean_of_both_directions(data):
    path = data / "networks" / "aws-latencies.csv"
    table = np.loadtxt(path, str, delimiter=",")
    latencies = table[1:, 1:].astype(float)
    network = eg.topology(path).network
    assert network.names == tuple(table[0, 1:])
    expected = ((latencies + latencies.T) / 2)[np.triu_indices(network.n, 1)]
    np.testing.assert_allclose(network.costs["cost"], expected)
