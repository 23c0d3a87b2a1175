"""What the tests of interrupted and distributed sweeps share."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from numpy.testing import assert_equal

from eigengossip.problems.quadratic import Quadratic


def numbers(sweep):
    return [
        (run.topology, run.algorithm, run.step_size, run.seed, run.bytes_per_round, *run.curve)
        for run in sweep.runs
    ]


def assert_same_numbers(left, right):
    assert left.complete
    assert_equal(numbers(left), numbers(right))


def idle():
    """Let other processes run, in a loop that waits for an event. No test depends on how long."""
    time.sleep(0.005)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline, "what was awaited has not happened"
        idle()
    return found


@dataclass(frozen=True)
class Watched(Quadratic):
    """A quadratic that logs every process that unpickles it."""

    log: str

    def __setstate__(self, state):
        vars(self).update(state)
        with Path(self.log).open("a") as file:
            print(os.getpid(), file=file)

    def deliveries(self):
        return Path(self.log).read_text().split()
