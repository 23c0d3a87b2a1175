"""Designed graphs and schedules beside their baselines.

Network files that are given as arguments join those on which schedules are compared.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import mean

import eigengossip as eg
from benchmarks.support.harness import print_table, real_networks, use_one_core

CROSS_SILO = "gaia.gml", "amazon_us.gml", "geantdistance.gml", "exodus.gml", "ebone.gml"
TABLES = "aws-latencies.csv", "aws_latency_long.csv"
OVERLAYS = ("spanning tree", "shortest ring", "nearest")


def graphs():
    eg.design.graph(nodes=8, degree=3)  # compiles the search
    for nodes, degree in [(64, 3), (64, 4), (256, 4), (1000, 4)]:
        design = eg.design.graph(nodes=nodes, degree=degree)
        gains = {row["name"].partition(":")[0]: row["noise_gain"] for row in design.compare()}
        cells = (gains.get(name) for name in ("random graph", "torus"))
        one_way = eg.design.graph(nodes=nodes, degree=degree, directed=True)
        timed = (f"{it.noise_gain:.3f} ({it.seconds:.0f} s)" for it in (design, one_way))
        yield nodes, degree, *timed, *(f"{it:.3f}" if it else "" for it in cells)


def fronts():
    """Divide the front's Q by each overlay's, at that overlay's time.

    A message takes a tenth of the spanning tree's slowest link.
    """
    for path in real_networks(*CROSS_SILO, *TABLES):
        given = eg.topology(path)
        cost = "distance" if path.suffix == ".gml" else None
        for network in [given] if given.network.complete else [given, eg.design.routed(given)]:
            transfer = eg.design.front(network, cost=cost, points=2).round_times[0] / 10
            front = eg.design.front(network, cost=cost, transfer=transfer)
            rows, cells = front.compare()[len(front.points) :], []
            for overlay in OVERLAYS:
                ratios = [
                    front.within(row["round_time"]).noise_gain / row["noise_gain"]
                    for row in rows
                    if overlay in row["name"]
                ]
                cells.append(f"{max(ratios):.2g}" if ratios else "")
            yield network.name, network.n, *cells, f"{front.seconds:.0f}"


def labels():
    for partition in ("dirichlet:0.1", "shards:2"):
        shares = eg.design.label_shares(eg.logistic("digits", partition=partition), 64)
        for degree in (3, 5):
            design = partial(eg.design.graph, nodes=64, degree=degree, labels=shares)
            one_way, _, stl_fw, *_ = design(directed=True).compare()
            rows = one_way, stl_fw, *design().compare()[:2]
            cells = [f"{row['noise_gain']:.3f} + {row['label_bias']:.3f}" for row in rows]
            yield f"`{partition}`", degree, *cells


def schedules(paths):
    savings = []
    for path in paths:
        pairs = [
            eg.design.schedule(path, budget=budget, signed=signed).compare()[:2]
            for signed in (True, False)
            for budget in (0.25, 0.5)
        ]
        savings.append([1 - ours["noise_gain"] / theirs["noise_gain"] for ours, theirs in pairs])
        more = max(ours["links_per_round"] / theirs["links_per_round"] for ours, theirs in pairs)
        yield path.stem, *(f"{saving:.0%}" for saving in savings[-1]), f"{more - 1:+.0%}"
    yield "Mean", *(f"{mean(column):.0%}" for column in zip(*savings, strict=True)), ""


def periods():
    for nodes, peers in [(25, 1), (25, 2), (100, 1), (1000, 1)]:
        one_way = eg.design.periodic(nodes=nodes, peers=peers)
        both = eg.design.periodic(nodes=nodes, peers=peers, directed=False)
        known = map(eg.analyze, (f"one-peer-exp:{nodes}", f"base:{nodes},degree={peers}"))
        yield nodes, peers, *(f"{it.noise_gain:.4f}" for it in (one_way, both, *known))


def main():
    use_one_core()
    print_table(["Nodes", "Degree", "Designed", "One-way", "Random", "Torus"], graphs())
    print_table(["Network", "Nodes", *OVERLAYS, "Seconds"], fronts())
    print_table(["Partition", "Degree", "One-way", "STL-FW", "Two-way", "Random"], labels())
    header = ["Network", "Signed, 0.25", "Signed, 0.5", "Non-negative, 0.25", "Non-negative, 0.5"]
    paths = [*map(Path, sys.argv[1:]), *real_networks(*CROSS_SILO)]
    print_table([*header, "Links a round, at most"], schedules(paths))
    print_table(["Nodes", "Peers", "One-way", "Two-way", "One-peer exponential", "Base"], periods())


if __name__ == "__main__":
    main()
