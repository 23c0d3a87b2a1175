"""The protocol on a fake network: ``python -m benchmarks.sites.protocol_cases [CASES]``.

``python tests/fake_jobs.py SEED`` replays a case that has failed.
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.support.harness import print_table

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from fake_jobs import Case


def judged(seed):
    try:
        return Case(seed).run().tally()
    except AssertionError as error:
        print(f"Seed {seed} has failed: {error}", flush=True)
        return Counter(cases=1, failed=1)


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        found = sum(
            pool.map(judged, range(int(*sys.argv[1:] or [100_000])), chunksize=100), Counter()
        )
    counts = {"failed": 0} | dict(sorted(found.items()))
    print_table(list(counts), [[f"{count:,}" for count in counts.values()]])
