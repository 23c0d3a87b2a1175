"""The state of the wrapped optimisers, which may be several, or be sharded by ZeRO."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.wrapped.combined import each_of, parameters_of

_GATHERING = timedelta(minutes=5)
_USUAL = "state", "param_groups"


def is_zero(optimizer: Optimizer) -> bool:
    """Return whether it is a ``ZeroRedundancyOptimizer``, a class that is slow to import."""
    return hasattr(optimizer, "consolidate_state_dict")


def stepping(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimisers that compute this rank's updates, and hold their state."""
    return [getattr(it, "optim", it) if is_zero(it) else it for it in each_of(optimizer)]


def state_tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield what this rank holds for its parameters."""
    for each in stepping(optimizer):
        for own in each.state.values():
            yield from filter(torch.is_tensor, own.values())


def state_dict(optimizer: Optimizer, ranks: Peers | None) -> dict[str, Any]:
    """Return the ``state_dict`` that one optimiser with all the groups would have, at a site."""
    if ranks and ranks.size > 1 and any(map(is_zero, each_of(optimizer))):
        try:
            dist.monitored_barrier(ranks.group, _GATHERING)
        except RuntimeError as error:
            raise PeerError(
                "ZeRO's state is spread over the ranks, and not all have asked for it; call "
                "state_dict or save_checkpoint on each, which Trainer does not do."
            ) from error
    first, *more = saved = [_state_dict(each) for each in each_of(optimizer)]
    if not more:
        return first
    state: dict[int, Any] = {}
    groups, start = [], 0
    for own in saved:
        state |= {start + k: value for k, value in own["state"].items()}
        groups += _renumbered(own["param_groups"], start)
        start += sum(len(group["params"]) for group in own["param_groups"])
    extras = [{key: value for key, value in own.items() if key not in _USUAL} for own in saved]
    return {"state": state, "param_groups": groups} | ({"extras": extras} if any(extras) else {})


def load_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Take up a `state_dict`. Its parameters may go by numbers or by names."""
    several, groups = each_of(optimizer), iter(saved["param_groups"])
    if len(several) == 1:  # ZeRO changes the state that it is given.
        optimizer.load_state_dict(saved | {"state": dict(saved["state"])})
        return
    for each, extras in zip(several, saved.get("extras", [{}] * len(several)), strict=True):
        own = list(islice(groups, len(each.param_groups)))
        numbers = {key: k for k, key in enumerate(key for it in own for key in it["params"])}
        own = [group | {"params": [numbers[key] for key in group["params"]]} for group in own]
        state = {numbers[key]: value for key, value in saved["state"].items() if key in numbers}
        each.load_state_dict(extras | {"state": state, "param_groups": own})


def _state_dict(optimizer: Any) -> dict[str, Any]:
    """Under ZeRO, the first rank gets the state of all, as a framework saves only that rank's."""
    if not is_zero(optimizer):
        return optimizer.state_dict()
    optimizer.consolidate_state_dict()
    if optimizer.rank == 0:
        saved = optimizer.state_dict()
        return saved | {"state": {k: own for k, own in saved["state"].items() if own}}
    held = optimizer.optim.state
    state = {k: held[p] for k, p in enumerate(parameters_of(optimizer)) if p in held}
    return Optimizer.state_dict(optimizer) | {"state": state}


def _renumbered(groups: list[dict[str, Any]], start: int) -> list[dict[str, Any]]:
    return [group | {"params": [start + k for k in group["params"]]} for group in groups]
