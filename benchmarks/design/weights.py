"""The time that optimal weights take, beside CVXPY, mixingmatrix and dense eigenvectors."""

import resource
from functools import partial

import cvxpy as cp
import mixingmatrix
import networkx as nx
import numpy as np

import eigengossip as eg
from benchmarks.support.harness import compare_times, print_table, use_one_core


def incidence(network):
    return np.subtract(*np.eye(network.n)[network.links.T]).T


def by_cvxpy(network):
    """Minimise Q with SCS, as ``1 / (1 - x^2)`` is the mean of ``1 / (1 - x)`` and ``1 / (1 + x)``.

    ``matrix_frac`` of the identity is one cone for each inverse. ``tr_inv`` would be n of them.
    """
    n, ends = network.n, incidence(network)
    weights, identity = cp.Variable(network.link_count, nonneg=True), np.eye(n)
    spread = identity - 1 / n - ends @ cp.diag(weights) @ ends.T
    traces = sum(cp.matrix_frac(identity, identity + sign * spread) for sign in (-1, 1))
    problem = cp.Problem(cp.Minimize(traces / (2 * n) - 1), [abs(ends) @ weights <= 1])
    return problem.solve(cp.SCS)


def noise():
    for spec in ("geometric:64,radius=0.25,seed=1", "grid:8x8", "regular:64,degree=4"):
        gossip = eg.topology(spec)
        calls = {"ours": partial(eg.design.weights, gossip)}
        calls["theirs"] = partial(by_cvxpy, gossip.network)
        ours, theirs = compare_times(calls, repeats=3).values()
        gains = calls["ours"]().noise_gain, calls["theirs"]()
        cells = f"{ours:.3f}", f"{theirs:.2f}", f"{theirs / ours:.0f}x"
        yield f"`{spec}`", *cells, *(f"{gain:.5f}" for gain in gains)


def gap():
    """Run the peer with its defaults, and ask for the same tolerance."""
    graphs = {
        "Geometric, 60 nodes": nx.random_geometric_graph(60, 0.25, seed=3),
        "Grid, 8 by 8": nx.convert_node_labels_to_integers(nx.grid_2d_graph(8, 8)),
        "Small world, 100 nodes": nx.connected_watts_strogatz_graph(100, 6, 0.1, seed=0),
        "Small world, 200 nodes": nx.connected_watts_strogatz_graph(200, 6, 0.1, seed=0),
    }
    for name, graph in graphs.items():
        calls = {"ours": partial(eg.design.weights, graph, objective="gap", tolerance=1e-6)}
        calls["theirs"] = partial(mixingmatrix.solve, graph)
        ours, theirs = compare_times(calls, repeats=1).values()
        moduli = (1 - calls["ours"]().spectral_gap) ** 0.5, calls["theirs"]().slem
        cells = f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x"
        yield name, *cells, *(f"{modulus:.7f}" for modulus in moduli)


def small_world():
    graph, reached = nx.connected_watts_strogatz_graph(2000, 6, 0.1, seed=0), []

    def stop_at_target(gain):
        if gain <= 0.506:
            raise KeyboardInterrupt

    def design():
        reached.append(eg.design.weights(graph, progress=stop_at_target).noise_gain)

    eigh = partial(np.linalg.eigh, eg.topology(graph).matrix().toarray())
    ours, theirs = compare_times({"ours": design, "theirs": eigh}, repeats=2).values()
    yield f"{max(reached):.4f}", f"{ours:.1f}", f"{theirs:.2f}", f"{ours / theirs:.1f}"


def sizes(*specs):
    for spec in specs:
        gossip = eg.topology(spec)
        design = eg.design.weights(gossip)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        gains = eg.analyze(gossip).noise_gain, design.noise_gain
        proof = "None" if design.optimality_gap is None else f"{design.optimality_gap:.1g}"
        cells = proof, f"{design.seconds:.1f}", f"{peak:.2f}"
        yield f"`{spec}`", *(f"{gain:.4g}" for gain in gains), *cells


def main():
    use_one_core()
    header = ["Network", "Q, Metropolis", "Q, designed", "Proved gap", "Seconds", "Peak GB so far"]
    medium = ["geometric:500", "tree:500", "line:500", "regular:500,degree=4", "geometric:2000"]
    print_table(header, sizes(*medium, "geometric:50000"))
    print_table(["Network", "Seconds", "CVXPY", "Ratio", "Q", "CVXPY's Q"], noise())
    print_table(["Network", "Seconds", "mixingmatrix", "Ratio", "Modulus", "Theirs"], gap())
    print_table(["Q", "Seconds", "One eigh", "In eigh calls"], small_world())


if __name__ == "__main__":
    main()
