import networkx as nx
import pytest
from brute_force import dense

import eigengossip as eg


@pytest.mark.parametrize(
    ("gossip", "parts"),
    [
        ("ring:8", []),
        ("ring:1", []),
        ("complete:8", []),
        ("tree:9,steps=3", []),
        ("equistatic:16", []),
        ("ring:9,weights=max-degree", []),
        ("base:6", ["static"]),
        ("ring:8,drop=0.1", ["static"]),
        ("ring:8,local-steps=2", ["static"]),
        ("exponential:8", ["symmetric"]),
        ("one-peer-exp:8", ["static", "symmetric"]),
        ([[0.5, 0.2], [0.5, 0.8]], ["symmetric", "doubly-stochastic"]),
        ("star:8,weights=best-constant", ["non-negative"]),
        ("star:8,weights=best-constant,drop=0.1", ["static", "non-negative"]),
        ("star:8,steps=1,chebyshev", ["non-negative"]),
        ("isolated:8", ["connected"]),
        ("ring:8,weights=max-degree", ["aperiodic"]),
        ("grid:2x2,weights=max-degree,steps=2", ["aperiodic"]),
    ],
)
def test_exactly_the_parts_that_fail_are_named(gossip, parts):
    assert list(eg.analyze(gossip).violations) == parts


@pytest.mark.parametrize("options", ["", ",steps=2", ",steps=3", ",steps=3,chebyshev"])
@pytest.mark.parametrize("spec", ["star:8,weights=best-constant", "tree:9,weights=best-constant"])
def test_the_lowest_entry_of_a_round_is_reported(spec, options):
    lowest = dense(spec + options).min()
    expected = f"W has negative entries, down to {lowest:.3g}" if lowest < -1e-12 else None
    assert eg.analyze(spec + options).violations.get("non-negative") == expected


def test_components_are_named_from_the_largest():
    graph = nx.Graph([("a", "b"), ("p", "q"), ("q", "r"), ("r", "s")])
    assert (
        eg.analyze(graph)
        .violations["connected"]
        .endswith("in 2 components: 4 nodes (p, q, r, ...); (a, b)")
    )
    assert eg.analyze("isolated:10").violations["connected"].endswith("(3); 6 more")
