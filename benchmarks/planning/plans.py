"""A plan beside an exhaustive sweep of the same options, on real networks and fresh seeds.

``python -m benchmarks.planning.plans [NETWORK...]``. Logistic regression on the digits stands in
for the model of Marfoq et al. (2020), of 45 Mbit and 25.4 ms a minibatch.
"""

import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import eigengossip as eg
from benchmarks.support.harness import print_table, real_networks, use_one_core
from eigengossip.algorithms.presets import algorithms
from eigengossip.planning.options import Option
from eigengossip.planning.planner import LOCAL_STEPS, MOMENTA
from eigengossip.planning.search import Search
from eigengossip.planning.trials import TrialRunner, grid_index
from eigengossip.timing.rounds import Machines

PARAMETERS = 1_405_000
COMPUTE, BATCH, MAX_ROUNDS = 0.0254, 16, 3000
GRID = range(grid_index(0.5), grid_index(20) + 1)
SWEEP_SEEDS, JUDGING_SEEDS, JUDGED = range(100, 102), range(200, 224), 5
Choice = tuple[Option, int]


def mean_seconds(
    runner: TrialRunner, choice: Choice, seeds: range, limit: float = math.inf
) -> float:
    option, index = choice
    most = min(MAX_ROUNDS, limit / option.price)
    rounds = fmean([runner.run(option, index, seed, most).reached for seed in seeds])
    return rounds * option.price


def sweep(runner: TrialRunner, options: list[Option]) -> dict[Choice, float]:
    """Try every option at every step size, stopping a run at 1.5 times the best time so far."""
    times: dict[Choice, float] = {}
    cheapest = sorted(options, key=lambda option: option.price * (1 + option.noise_gain) ** 0.25)
    for choice in ((option, index) for option in cheapest for index in GRID):
        limit = 1.5 * min(times.values(), default=math.inf)
        times[choice] = mean_seconds(runner, choice, SWEEP_SEEDS, limit)
    return times


def scenario(path: Path, partition: str) -> Iterator[str]:
    links, problem = eg.read_links(path, bandwidth="1Gbit"), eg.logistic(partition=partition)
    size = {"parameters": PARAMETERS, "compute": f"{COMPUTE}s", "batch_size": BATCH}
    start = time.process_time()
    plan = eg.plan(links, problem, **size, routed=True, max_rounds=MAX_ROUNDS)
    planned = time.process_time()
    machines, basis = Machines(links, PARAMETERS, COMPUTE), plan.basis
    search = Search(machines, {}, LOCAL_STEPS[basis], MOMENTA[basis], routed=True)
    options = list(search.options(algorithms("tracking")))
    runner = TrialRunner(problem, BATCH, 300, plan.target)
    times = sweep(runner, options)
    swept = time.process_time()

    named = {option.name: option for option in options}
    ours = named[plan.recommended], grid_index(plan.best.step_size)
    finalists = {ours, *sorted(times, key=times.get)[:JUDGED]}
    judged = {choice: mean_seconds(runner, choice, JUDGING_SEEDS) for choice in finalists}
    best = min(judged, key=judged.get)
    yield from (path.stem, partition, plan.recommended)
    yield f"{plan.best.seconds_to_target:.1f}, {judged[ours]:.1f}"
    yield f"{judged[ours] / judged[best] - 1:.0%} ({best[0].name})"
    yield f"{planned - start:.0f} s, {(planned - start) / (swept - planned):.0%}"


if __name__ == "__main__":
    use_one_core()
    eg.plan(3, rounds=10, seeds=1)  # Compile the kernels.
    header = ["Network", "Data", "Choice", "Seconds: planned, judged"]
    header += ["Behind the best"]
    header += ["Planning, and its share of the sweep"]
    paths = real_networks(*(sys.argv[1:] or ["gaia.gml"]))
    print_table(header, (scenario(it, data) for it in paths for data in ("iid", "dirichlet:0.1")))
