"""A corpus, cut into the windows that a language model trains on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.problems.data.text import Corpus
from eigengossip.torch.data.reading import Reader, Split
from eigengossip.torch.data.splits import Splits, evaluated_examples, hold_out

#: A larger corpus stays in its files, from which each minibatch is read.
MOST_HELD_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Windows:
    """Consecutive windows of some tokens, each with the token that follows each of its own."""

    runs: list[Array]
    context: int

    @cached_property
    def _starts(self) -> Indices:
        return np.cumsum([0, *(max(0, len(run) - 1) // self.context for run in self.runs)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, position: int) -> tuple[Array, Array]:
        k = int(np.searchsorted(self._starts, position, "right")) - 1
        first = (position - self._starts[k]) * self.context
        tokens = self.runs[k][first : first + self.context + 1].astype(np.int64)
        return tokens[:-1], tokens[1:]

    def stacked(self, shift: int, dtype: type) -> Array:
        """Return all inputs, or with a shift of 1 all targets."""
        sizes = self.context * np.diff(self._starts)
        runs = [run[shift : shift + size] for run, size in zip(self.runs, sizes, strict=True)]
        return np.concatenate(runs, dtype=dtype, casting="unsafe").reshape(-1, self.context)


def windows(corpus: Corpus, context: int, classes: int, test: Corpus | None = None) -> Splits:
    """Return the windows of a corpus. Without another to ``test`` on, a fixed fifth is held out."""
    train, notes = _split_of(corpus, context, 1 if test else 2), list(corpus.notes)
    if test:
        held_out = _split_of(test, context, 1)
    else:
        train, held_out, note = hold_out(train, "windows")
        notes.append(note)
    if len(train) > (evaluated := evaluated_examples(context, classes)):
        notes.append(f"Losses are estimates, from fixed samples of up to {evaluated:,} windows.")
    return Splits(corpus.name, train, held_out, classes, tuple(notes), True, evaluated)


def _split_of(corpus: Corpus, context: int, fewest: int) -> Split:
    found, size = Windows(corpus.runs, context), sum(map(len, corpus.runs))
    if len(found) < fewest:
        has = f"has {size:,} {'bytes' if corpus.of_bytes else 'tokens'}" if size else "is empty"
        raise ValueError(
            f"The text {corpus.name} {has}, and one window to train on and one to test on need "
            f"{2 * context + 1:,} at a context of {context:,}; give more text or less context."
        )
    kind = np.uint8 if corpus.of_bytes else np.int32
    if size * np.dtype(kind).itemsize <= MOST_HELD_BYTES:
        return Split((context,), found.stacked(0, kind), found.stacked(1, kind), None)
    reader, no_targets = Reader(found, np.arange(len(found))), np.empty((len(found), 0), np.uint8)
    return Split((context,), None, no_targets, None, reader, f"{corpus.digest} {context}")
