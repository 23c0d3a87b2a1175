"""Forecasts beside simulation, in error and in time, and bounds beside the exact truth."""

from functools import partial

import numpy as np

import eigengossip as eg
from benchmarks.support.harness import fashion_mnist, mnist, print_table, seconds

METRICS = ("train_loss", "node_loss", "consensus_error")
ROUNDS, SEEDS = 10_000, 8
# 100 topologies of 200 nodes, most of them without a closed form.
CANDIDATES = [
    *(f"circulant:200,offsets=1+{offset}" for offset in range(2, 22)),
    *(f"regular:200,degree={degree},seed={seed}" for degree in (3, 4) for seed in range(40)),
]


def errors(datasets):
    """Compare the mean over the last three quarters of the rounds, which evens out the noise."""
    for data in datasets:
        for l2, spec in [(0.0, "ring:32"), (0.1, "ring:32"), (0.1, "torus:6x6"), (0.1, "tree:31")]:
            problem = eg.ridge(data, l2=l2)
            limit = eg.forecast(spec, problem, step_size=1e-6).max_step_size
            for share in (0.1, 0.5):
                settings = {"rounds": ROUNDS, "step_size": share * limit}
                curve = eg.forecast(spec, problem, **settings).curve
                runs = eg.simulate(spec, problem, seeds=SEEDS, evaluations=50, **settings).runs
                late, cells = curve.rounds >= ROUNDS / 4, []
                for name in METRICS:
                    seen = np.array([getattr(run.curve, name)[late].mean() for run in runs])
                    error = getattr(curve, name)[late].mean() / seen.mean() - 1
                    noise = seen.std(ddof=1) / seen.mean() / SEEDS**0.5
                    cells.append(f"{100 * error:+.1f} ± {100 * noise:.1f}")
                yield data.name, l2, f"`{spec}`", f"{limit:.3g}", share, *cells


def times(data):
    """Both sides start from the loaded data, and use every core."""

    def forecast_all():
        problem = eg.ridge(data, l2=0.01)
        return [eg.forecast(spec, problem, step_size=0.005) for spec in CANDIDATES]

    settings = {"rounds": ROUNDS, "step_size": 0.005, "evaluations": 1}
    ours = seconds(forecast_all)
    theirs = seconds(partial(eg.simulate, CANDIDATES, eg.ridge(data, l2=0.01), **settings))
    yield f"{ours:.1f} s", f"{theirs:.0f} s", f"{theirs / ours:.0f}x"


def looseness():
    """Divide each convex bound by the exact mean excess loss, at its own step and at the best."""
    problem = eg.quadratic()
    for spec in ("ring:32", "hypercube:32"):
        for rounds in (10**4, 10**6):

            def truth(step, spec=spec, rounds=rounds):
                h, n = problem.curvatures(), eg.topology(spec).n
                removed = step * h * (2 - step * h)
                left = -np.expm1((rounds + 1) * np.log1p(-removed)) / removed / (rounds + 1)
                floor = step**2 * problem.noise**2 / (len(h) * n * removed)
                return h @ (problem.minimiser() ** 2 * left + floor * (1 - left)) / 2

            best = min(map(truth, np.geomspace(1e-5, 0.9, 400)))
            cells = [
                f"{bound.value / truth(bound.step_size):.0f} ({bound.value / best:,.0f})"
                for bound in eg.bounds(spec, problem, rounds=rounds).guarantees
                if bound.case == "convex" and bound.statement != "proposition-2"
            ]
            yield f"`{spec}`", f"{rounds:,}", *cells


def main():
    print_table(["Topology", "Rounds", "Proposition 1", "Theorem 1", "Sharper"], looseness())
    header = ["Data", "l2", "Topology", "Largest step", "Share of it"]
    datasets = mnist(), fashion_mnist()
    print_table([*header, "Train loss %", "Node loss %", "Consensus error %"], errors(datasets))
    print_table(["Forecast", "Simulate", "Ratio"], times(datasets[0]))


if __name__ == "__main__":
    main()
