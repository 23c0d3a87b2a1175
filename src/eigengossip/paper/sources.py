"""Finding the paper's data sets among what the user has, and preparing them."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import eigengossip as eg
from eigengossip.problems.data.dataset import Examples
from eigengossip.problems.data.load import Data

_DEBIAN_DATA = Path("/usr/share/datasets")
_QUICK_EXAMPLES = 5000


class _Known(NamedTuple):
    title: str
    examples: int
    spelling: str


_KNOWN = {
    "fashion-mnist": _Known("Fashion-MNIST", 60_000, r"fashion"),
    "mnist": _Known("MNIST", 60_000, r"(?<![a-z])mnist"),
    "cifar10": _Known("CIFAR-10", 50_000, r"cifar(?![-_]?100)"),
}


def load(needed: Collection[str], given: Data | list[Data], quick: bool) -> dict[str, eg.Dataset]:
    """Return the data for each name, called what a figure should call it."""
    offered = [] if given is None else given if isinstance(given, list) else [given]
    known = {name: path for source in offered for name, path in _recognised(source).items()}
    stand_ins = [source for source in offered if not _recognised(source)]
    if len(stand_ins) > 1:
        raise ValueError(
            f"Cannot tell which experiments {stand_ins[0]} and {stand_ins[1]} are for; run them "
            "one at a time, or name the folders mnist, fashion-mnist and cifar10."
        )
    if len(needed) == len(known) == 1:  # as in `figure4 --data mnist`
        stand_ins += known.values()

    def source(name: str) -> Data:
        if name in known or stand_ins:
            return known.get(name) or stand_ins[0]
        return _within(_DEBIAN_DATA).get(name, "digits" if quick else name)

    return {
        name: _labelled(eg.load_data(source(name), targets="classes"), quick)
        for name in sorted(needed)
    }


def unit_length(data: eg.Dataset) -> eg.Dataset:
    """Scale every example to length 1."""

    def scaled(examples: Examples) -> Examples:
        features = examples.features()
        lengths = np.linalg.norm(features, axis=1, keepdims=True)
        return Examples(np.divide(features, lengths, features, where=lengths > 0), examples.targets)

    return replace(data, train=scaled(data.train), test=scaled(data.test))


def _named(text: str) -> str | None:
    return next((key for key, it in _KNOWN.items() if re.search(it.spelling, text, re.I)), None)


def _recognised(source: Data) -> dict[str, Data]:
    """Return the known data sets that a source is, or else that it holds, going by names."""
    if not isinstance(source, str | os.PathLike):
        return {}
    path = Path(source).expanduser().absolute()
    name = _named(path.parent.name if path.name == "raw" else path.name)
    return {name: source} if name else _within(path)


def _within(folder: Path) -> dict[str, Path]:
    children = sorted(folder.glob("*/"), reverse=True)
    return {name: child for child in children if (name := _named(child.name))}


def _labelled(data: eg.Dataset, quick: bool) -> eg.Dataset:
    if quick:
        train, test = _thinned(data.train, _QUICK_EXAMPLES), _thinned(data.test, 1000)
        data = replace(data, train=train, test=test)
    known, count = _KNOWN.get(_named(data.name) or ""), len(data.train)
    if known is None:
        return replace(data, name=f"{data.name} ({count:,} examples)")
    subset = f" (a subset of {count:,} images)" if count < known.examples else ""
    return replace(data, name=known.title + subset)


def _thinned(examples: Examples, most: int) -> Examples:
    kept = slice(None, None, -(-len(examples) // most))
    return replace(examples, stored=examples.stored[kept], targets=examples.targets[kept])
