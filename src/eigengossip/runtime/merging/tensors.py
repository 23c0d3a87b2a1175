"""Tensors that stay in their files, and are read and written a chunk at a time."""

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eigengossip.io.files import replacing
from eigengossip.runtime.checkpoints.file import DamagedError
from eigengossip.runtime.row import TensorRow, mapped
from eigengossip.runtime.shards.share import Box, Share
from eigengossip.runtime.shards.spread import Spread
from eigengossip.runtime.transport.peers import as_bytes

_CHUNK = 2**20
_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL", torch.complex64: "C64"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}


class Stored(NamedTuple):
    """A tensor. ``read`` gives a run of its entries, as a row."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    @classmethod
    def of(
        cls, shape: Sequence[int], parts: Sequence[Tensor], boxes: Sequence[Box | None]
    ) -> "Stored":
        """Return the tensor that some boxes make up. Raise `DamagedError` if any is missing."""
        if sum(it.width for it in {Share.of([shape], [box]) for box in boxes}) != math.prod(shape):
            raise DamagedError("it lacks the file of a rank that held a shard")
        return cls(tuple(shape), parts[0].dtype, Spread.of_boxes(shape, parts, boxes).__getitem__)

    @classmethod
    def full(cls, tensor: Tensor) -> "Stored":
        """Return a tensor that is not sharded."""
        return cls(tuple(tensor.shape), tensor.dtype, TensorRow([tensor]).read)


def read_safetensors(folder: Path) -> dict[str, Stored]:
    """Return the tensors of all such files in a folder."""
    found = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    found[name] = Stored.full(mapped(file.get_tensor(name)))
        except SafetensorError as error:
            raise DamagedError(f"{path} is damaged ({error})") from error
    return found


def write_safetensors(path: Path, tensors: Mapping[str, Stored]) -> None:
    """Write a file. The library's own writer would need all of them in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    ordered, end = sorted(tensors.items(), key=lambda it: -it[1].dtype.itemsize), 0
    for name, (shape, dtype, _) in ordered:
        if dtype not in _CODES:
            raise ValueError(f"{name} has the type {dtype}, which safetensors cannot hold.")
        place = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, (shape, _, read) in ordered:
            for start in range(0, size := math.prod(shape), _CHUNK):
                values = read(slice(start, min(start + _CHUNK, size)))
                file.write(as_bytes(values.contiguous()).numpy().data)
