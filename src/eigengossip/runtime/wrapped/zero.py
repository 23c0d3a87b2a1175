"""``ZeroRedundancyOptimizer``, which spreads another optimiser's state over a site's ranks."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from eigengossip.runtime.errors import PeerError

_GATHERING = timedelta(minutes=5)


def is_zero(optimizer: Optimizer) -> bool:
    """Tell it by a method, as its class is slow to import."""
    return hasattr(optimizer, "consolidate_state_dict")


def state_dict(optimizer: Any) -> dict[str, Any]:
    """Return any optimiser's. Under ZeRO the first rank gets all, as frameworks save only that."""
    if not is_zero(optimizer):
        return optimizer.state_dict()
    optimizer.consolidate_state_dict()
    if optimizer.rank == 0:
        saved = optimizer.state_dict()
        return saved | {"state": {k: own for k, own in saved["state"].items() if own}}
    held, parameters = (
        optimizer.optim.state,
        (p for it in optimizer.param_groups for p in it["params"]),
    )
    state = {k: held[p] for k, p in enumerate(parameters) if p in held}
    return Optimizer.state_dict(optimizer) | {"state": state}


def require_all_ranks(group: dist.ProcessGroup) -> None:
    """Wait for the ranks of a Gloo group, without which `state_dict` would hang."""
    try:
        dist.monitored_barrier(group, _GATHERING)
    except RuntimeError as error:
        raise PeerError(
            "ZeRO's state is spread over the ranks, and not all have asked for it; call "
            "state_dict or save_checkpoint on each, which Trainer does not do."
        ) from error
