"""A split's examples on a device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import Tensors
from eigengossip.torch.data.reading import Split


class DeviceSplit:
    """Serves examples in one precision. Those that are held are uploaded once, pixels as bytes."""

    def __init__(self, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        self._split, self._device, self._dtype = split, device, dtype
        self._held = None if split.held is None else self._uploaded(split.held, split.targets)

    def __len__(self) -> int:
        return len(self._split)

    def minibatches(self, examples: Indices, seed: int, start: int) -> dict[str, Array]:
        """Return what `load` needs for the rounds from ``start`` on: indices, or the examples."""
        if (reader := self._split.reader) is None:
            return {"examples": examples}
        rounds = [
            reader.read(e, seed, Purpose.DROPOUT, t, 0) for t, e in enumerate(examples, start)
        ]
        inputs, targets = map(np.stack, zip(*rounds, strict=True))
        return {"inputs": inputs, "targets": targets}

    def load(self, minibatch: Tensors) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of a round's minibatch, with nodes on the first axis."""
        if "examples" in minibatch:
            return self._gathered(minibatch["examples"])
        return self._converted(minibatch["inputs"].clone(), minibatch["targets"].clone())

    def blocks(self, examples: Indices, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield inputs and targets for evaluation, the same every time."""
        for start in range(0, len(examples), size):
            block = examples[start : start + size]
            if self._held is not None:
                yield self._gathered(torch.from_numpy(block).to(self._device))
            else:
                assert self._split.reader
                read = self._split.reader.read(block, 0, Purpose.EVALUATION, start)
                yield self._converted(*self._uploaded(*read))

    def _uploaded(self, *arrays: Array) -> list[Tensor]:
        # PyTorch cannot share an array that is read-only or runs backwards.
        return [
            torch.from_numpy(np.require(a, requirements=["C", "W"])).to(self._device)
            for a in arrays
        ]

    def _gathered(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        assert self._held
        flat, shape = examples.flatten(), examples.shape
        return self._converted(
            *(torch.unflatten(t.index_select(0, flat), 0, shape) for t in self._held)
        )

    def _converted(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if scale := self._split.scale:
            inputs = inputs.to(self._dtype)
            if scale != 1:
                inputs.div_(scale)
        return inputs, targets.to(self._dtype) if targets.is_floating_point() else targets
