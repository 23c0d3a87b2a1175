"""What the benchmarks share: their data, their cores, and timing in turns."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import eigengossip as eg

_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def mnist() -> eg.Dataset:
    """Load ``$EIGENGOSSIP_DATA/mnist``, or download it."""
    folder = os.environ.get("EIGENGOSSIP_DATA")
    return eg.load_data(Path(folder) / "mnist" if folder else "mnist")


@cache
def fashion_mnist() -> eg.Dataset:
    """Load Debian's copy, or download it."""
    return eg.load_data(
        _DEBIAN_FASHION_MNIST if _DEBIAN_FASHION_MNIST.is_dir() else "fashion-mnist"
    )


def use_one_core() -> None:
    """Start this script again on one core, so that every library sizes its thread pool to it."""
    if len(cores := os.sched_getaffinity(0)) > 1:
        os.sched_setaffinity(0, [max(cores)])
        os.execv(sys.executable, sys.orig_argv)


def seconds(call: Callable[[], Any]) -> float:
    """Time one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare_times(calls: dict[str, Callable[[], Any]], repeats: int = 7) -> dict[str, float]:
    """Return each call's median time. After a warm-up they take turns, so noise hits all alike."""
    laps = [[seconds(call) for call in calls.values()] for _ in range(repeats + 1)][1:]
    return dict(zip(calls, map(median, zip(*laps, strict=True)), strict=True))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, a row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def real_networks(*names: str) -> list[Path]:
    """Return those of the files that are in ``$EIGENGOSSIP_DATA/networks``."""
    paths = [Path(os.environ.get("EIGENGOSSIP_DATA", ""), "networks", name) for name in names]
    for path in paths:
        if not path.is_file():
            print(f"Skipping {path.name}, which is not in $EIGENGOSSIP_DATA.", file=sys.stderr)
    return [path for path in paths if path.is_file()]
