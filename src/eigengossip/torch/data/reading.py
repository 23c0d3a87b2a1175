"""A split of examples, and reading a PyTorch ``Dataset`` into one, even if it augments them."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import require_memory
from eigengossip.core.tensors import CPU
from eigengossip.torch.generators import forked_state, reseed

#: Inputs of more bytes than this are read when they are needed.
MOST_HELD_BYTES = 2**31
_BLOCK = 64  # examples read under one seed
_PROBES = 64  # examples read again, to see whether they change


@dataclass(frozen=True, eq=False)
class Reader:
    """Some examples of a data set, by their positions in it."""

    dataset: Any
    positions: Indices

    def read(
        self, examples: Indices, seed: int, purpose: Purpose, *counters: int
    ) -> tuple[Array, Array]:
        """Return inputs and targets, with any augmentation drawn from this stream."""
        with forked_state(CPU):
            reseed(CPU, seed, purpose, *counters)
            pairs = [_example(self.dataset, k) for k in self.positions[examples].ravel().tolist()]
        inputs, targets = zip(*pairs, strict=True)
        return _stacked(inputs, examples.shape), _stacked(targets, examples.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """The training or the test examples.

    Attributes
    ----------
    shape
        Of one input.
    held
        All the inputs, or None if they are too large to hold.
    scale
        The held number that stands for 1, or None if integers must stay integers.
    reader
        Where inputs come from that are not held, or are different at each reading.
    digest
        Tells examples that are not held from others.
    """

    shape: tuple[int, ...]
    held: Array | None
    targets: Array
    scale: int | None
    reader: Reader | None = None
    digest: str = ""

    def __len__(self) -> int:
        return len(self.targets)

    def subset(self, examples: Indices) -> "Split":
        """Return some of the examples."""
        held = None if self.held is None else self.held[examples]
        reader = self.reader and replace(self.reader, positions=self.reader.positions[examples])
        return replace(self, held=held, targets=self.targets[examples], reader=reader)


def read_dataset(dataset: Any) -> tuple[Split, tuple[str, ...]]:
    """Read and check every example, and return them with notes for the user."""
    if not hasattr(dataset, "__len__") or not (count := len(dataset)):
        raise ValueError("The Dataset is empty or has no length; give it examples and __len__.")
    reader = Reader(dataset, np.arange(count))
    probes = np.linspace(0, count - 1, _PROBES).astype(np.int64)
    once, again, reseeded = (reader.read(probes, seed, Purpose.EVALUATION) for seed in (0, 0, 1))
    first, held = once[0][0, ...], None
    if first.nbytes * count <= MOST_HELD_BYTES:
        require_memory(2 * first.nbytes * count, "Holding the Dataset", "use a Subset of it")
        held = np.empty((count, *first.shape), first.dtype)

    digest, targets = hashlib.sha256(f"{first.dtype}{first.shape}".encode()), []
    for start in range(0, count, _BLOCK):
        examples = reader.positions[start : start + _BLOCK]
        block = reader.read(examples, 0, Purpose.EVALUATION, start)
        for part, usual in zip(block, once, strict=True):
            _require_alike((usual[0], part[0]))
            if not np.isfinite(part).all():
                bad = start + np.argwhere(~np.isfinite(part))[0, 0]
                raise ValueError(f"Example {bad} holds NaN or infinity; fill it in or drop it.")
            digest.update(part.tobytes())
        targets.append(block[1])
        if held is not None:
            held[examples] = block[0]

    notes: tuple[str, ...] = ()
    repeatable, varies = _same(once, again), not _same(once, reseeded)
    if not repeatable:
        notes = (
            "The Dataset has a random generator of its own, so runs on it do not repeat exactly; "
            "draw from torch, numpy.random or random to fix that.",
        )
    elif varies:
        notes = (
            "The Dataset is random, so training reads it afresh and evaluation uses one draw.",
        )
    needed = reader if varies or held is None else None
    scale = 1 if first.dtype.kind == "f" else None
    split = Split(first.shape, held, np.concatenate(targets), scale, needed, digest.hexdigest())
    return split, notes


def _same(one: tuple[Array, Array], other: tuple[Array, Array]) -> bool:
    return all(map(np.array_equal, one, other))


def _example(dataset: Any, position: int) -> tuple[Array, Array]:
    example = dataset[position]
    if not isinstance(example, tuple | list) or len(example) != 2:
        raise ValueError(
            f"Example {position} of the Dataset is not a pair; make it return (input, target)."
        )
    inputs, target = (_numbers(part, position) for part in example)
    return inputs, target if target.dtype.kind == "f" else target.astype(np.int64)


def _numbers(value: Any, position: int) -> Array:
    if isinstance(value, torch.Tensor):
        return np.array(
            (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        )
    if isinstance(value, np.ndarray | np.generic | int | float | list):
        with suppress(ValueError):  # a ragged list
            if (array := np.array(value)).dtype.kind in "biuf":
                return array
    raise ValueError(
        f"Example {position} of the Dataset holds a {type(value).__name__}; make its input and "
        "its target each a tensor or a number, for images with a transform such as ToTensor()."
    )


def _stacked(arrays: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
    _require_alike(arrays)
    return np.stack(arrays).reshape(shape + arrays[0].shape)


def _require_alike(arrays: tuple[Array, ...]) -> None:
    if len(forms := {(array.dtype, array.shape) for array in arrays}) > 1:
        first, second, *_ = sorted(f"{dtype} {shape}" for dtype, shape in forms)
        raise ValueError(
            f"The Dataset's examples differ in shape or type ({first} and {second}); "
            "pad, crop or convert them to match."
        )
