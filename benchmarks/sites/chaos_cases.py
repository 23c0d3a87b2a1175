"""``tests/chaos.py`` on real links: ``python -m benchmarks.sites.chaos_cases [SEED...]``.

Sites are 5 ms apart, in network namespaces, so it needs root. A cut link loses its packets.
"""

import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.support import wan
from benchmarks.support.harness import print_table

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import chaos

CASES, SECONDS, SIDE_BY_SIDE = 100, 10, 3


class Networked(chaos.Case):
    names: list[str]

    def enter(self, site):
        wan.enter(self.names[site])

    def cut(self, a, b, *, down):
        wan.cut(self.names, a, b, down=down)


def run(seed, *, disturbed):
    with tempfile.TemporaryDirectory() as folder:
        case = Networked(seed, Path(folder), SECONDS, wan.addresses(4 + seed % 2))
        with wan.network(np.full((case.n, case.n), 5), 1000) as case.names:
            return chaos.run(case, disturbed=disturbed)


@cache
def undisturbed(job):
    return run(job, disturbed=False)[0][0]


def judged(seed):
    """Return the worst site's loss, relative to an undisturbed run's, and the faults."""
    try:
        losses, faults = run(seed, disturbed=True)
    except AssertionError as error:
        print(f"Seed {seed} has failed: {error}", flush=True)
        return np.nan, []
    off = np.abs(np.array(losses) / undisturbed(seed % chaos.JOBS) - 1).max()
    print(f"Seed {seed}: {len(faults)} faults, {off:.3%} off", file=sys.stderr, flush=True)
    return off, faults


if __name__ == "__main__":
    os.environ |= wan.ENVIRONMENT
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        offs, faults = zip(*pool.map(judged, map(int, sys.argv[1:] or range(CASES))), strict=True)
    print(Counter(fault.split()[0] for each in faults for fault in each), end="\n\n")
    found = [len(offs), np.isnan(offs).sum(), f"{np.nanmedian(offs):.3%}", f"{np.nanmax(offs):.3%}"]
    print_table(["Cases", "Failed", "Loss off by: median", "Most"], [found])
