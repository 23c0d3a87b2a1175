"""`feedback.choco` for a codec of blocks, in two passes over a CPU's memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from eigengossip.algorithms.parts.blocks import Integers, OddLevels
from eigengossip.algorithms.parts.codecs import Codec
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows

_FEWEST_NUMBERS = 2**16  # in a message, from which the kernel is worth loading


@dataclass
class CpuRound(Round):
    """The round of an engine that holds all nodes on a CPU, and owns the state."""

    def code_change(self, y: Rows, codec: Codec, copy: Rows, total: Rows) -> bool:
        """Use the kernel if the rows are float32 and W is sparse. Return whether it has run."""
        assert self.traffic
        arrays: list[Any] = [
            it if isinstance(it, np.ndarray) else it.numpy() for it in (y, copy, total)
        ]
        mixing = self.traffic.mixing(self.index)
        suits = all(it.dtype == np.float32 and it.size >= _FEWEST_NUMBERS for it in arrays)
        if not (suits and type(codec) in (Integers, OddLevels) and not mixing.rank):
            return False

        from eigengossip.simulation.engines import block_kernel

        assert isinstance(codec, Integers)
        direct, odd = mixing.direct, isinstance(codec, OddLevels)
        changes = block_kernel.encode(arrays[0], arrays[1], np.float32(codec.top), odd)
        weights = direct.data.astype(np.float32)
        block_kernel.add_corrections(arrays[2], changes, direct.indptr, direct.indices, weights)
        self.sent += codec.size(y.shape[1])
        return True
