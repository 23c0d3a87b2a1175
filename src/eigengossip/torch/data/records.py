"""Examples as Transformers has them: dictionaries of a model's arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigengossip.torch.models.losses import PADDING

_INPUTS, _LABELS = ("input_ids", "pixel_values", "input_values"), ("labels", "label")


@dataclass(frozen=True)
class Records:
    """Gives such examples as pairs. A ``causal`` model's labels are those of the next position."""

    records: Any
    causal: bool

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, position: int) -> tuple[Any, Any]:
        record = self.records[position]
        found = [
            next((record[k] for k in keys if k in record), None) for keys in (_INPUTS, _LABELS)
        ]
        if any(it is None for it in found):
            raise ValueError(
                f"Example {position} has {', '.join(record)}; give it one of {', '.join(_INPUTS)}, "
                "and labels."
            )
        inputs, labels = map(np.asarray, found)
        attended = np.asarray(record.get("attention_mask", [1]), bool)
        if not attended.all() and not (self.causal and (attended[:-1] >= attended[1:]).all()):
            raise ValueError(
                f"Example {position} needs its attention_mask, and a model is given one tensor; "
                "cut the examples to one length, or for a causal model pad them on the right."
            )
        if self.causal:
            return inputs[:-1], np.where(attended, labels, PADDING)[1:]
        return inputs, labels


def as_pairs(data: Any, *, causal: bool) -> Any:
    """Return a data set of dictionaries as one of pairs, and any other data as they are."""
    return Records(data, causal) if isinstance(first_of(data), Mapping) else data


def is_indexed(data: Any) -> bool:
    """Return whether data are a list of examples, or a map-style data set."""
    plain = isinstance(data, str | bytes | tuple | Mapping) or hasattr(data, "__array__")
    return not plain and hasattr(data, "__getitem__") and hasattr(data, "__len__")


def first_of(data: Any) -> Any:
    """Return the first example of such data, or else None."""
    return data[0] if is_indexed(data) and len(data) else None
