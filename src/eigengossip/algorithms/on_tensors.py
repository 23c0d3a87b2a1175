"""A user's code that calls PyTorch, where the rows are NumPy's."""

import sys
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from eigengossip.algorithms.round import Round


class OnEither:
    """Calls functions on arrays until one refuses them, and from then on on tensors."""

    def __init__(self) -> None:
        self._refused = False

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return a function's result as arrays. It must not change its arguments."""
        if self._refused:
            return _on_tensors(function, arguments)
        sent = [(it, it.sent) for it in arguments if isinstance(it, Round)]
        try:
            return function(*arguments)
        except (TypeError, AttributeError):
            if "torch" not in sys.modules:
                raise
            for now, before in sent:
                now.sent = before
            result, self._refused = _on_tensors(function, arguments), True
            return result


def _on_tensors(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    import torch

    from eigengossip.core.tensors import tree_map

    rounds: list[tuple[Round, Round]] = []

    def tensor(value: Any) -> Any:
        if isinstance(value, Round):
            rounds.append((value, seen := copy(value)))
            seen.multiply = lambda rows: tensor(value.multiply(array(rows)))
            seen.uniform = lambda: tensor(value.uniform())
            return seen
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    def array(value: Any) -> Any:
        return value.numpy() if isinstance(value, torch.Tensor) else value

    result = function(*tree_map(tensor, arguments))
    for now, seen in rounds:
        now.sent = seen.sent
    return tree_map(array, result)
