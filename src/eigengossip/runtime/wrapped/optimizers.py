"""Several optimisers as one, such as Muon and AdamW, and ZeRO's as an ordinary one."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from eigengossip.runtime.errors import PeerError

_GATHERING = timedelta(minutes=5)


class Combined(Optimizer):
    """Has the groups and the state of some optimisers, in their order, and steps them all."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        held = [p for each in optimizers for p in set(parameters_of(each))]
        if len(set(held)) < len(held):
            raise ValueError("Two of the optimisers hold the same parameter; give it to one.")
        if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            raise ValueError(
                "LBFGS evaluates the closure itself, so it must be the only optimiser."
            )
        self.__setstate__({})  # which sets up the hooks, and not a second list of groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of all optimisers."""
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        """A view of the state of all."""
        return _State(self.optimizers)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The settings that all have, as a scheduler may set those in every group."""
        first, *rest = (each.defaults for each in self.optimizers)
        return {key: value for key, value in first.items() if all(key in it for it in rest)}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Evaluate the closure once, and step each."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for each in self.optimizers:
            each.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients."""
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Return what one optimiser with all the groups would."""
        saved, start = list(map(state_dict_of, self.optimizers)), 0
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        for own, each in zip(saved, self.optimizers, strict=True):
            joined["state"] |= {start + k: value for k, value in own["state"].items()}
            for group in own["param_groups"]:
                numbers = [start + k for k in group["params"]]
                joined["param_groups"].append(group | {"params": numbers})
            start += len(parameters_of(each))
        extras = [{key: value for key, value in own.items() if key not in joined} for own in saved]
        return joined | {"extras": extras} if any(extras) else joined

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Undo `state_dict`. The parameters may go by numbers or by names."""
        groups, saved = iter(state_dict["param_groups"]), state_dict["state"]
        extras = state_dict.get("extras", [{}] * len(self.optimizers))
        for each, more in zip(self.optimizers, extras, strict=True):
            own = list(islice(groups, len(each.param_groups)))
            numbers = {key: k for k, key in enumerate(key for it in own for key in it["params"])}
            own = [group | {"params": [numbers[key] for key in group["params"]]} for group in own]
            state = {k: saved[key] for key, k in numbers.items() if key in saved}
            each.load_state_dict(more | {"state": state, "param_groups": own})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse, as it is not clear which would take it."""
        raise ValueError("There are several optimisers here; add the group to one of them.")


class _State(MutableMapping[Tensor, Any]):
    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._holder(parameter).state[parameter]

    def __setitem__(self, parameter: Tensor, value: Any) -> None:
        self._holder(parameter).state[parameter] = value

    def __delitem__(self, parameter: Tensor) -> None:
        del self._holder(parameter).state[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in each.state for each in self._optimizers)

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for each in self._optimizers for parameter in each.state)

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)

    def _holder(self, parameter: Tensor) -> Optimizer:
        for each in self._optimizers:
            if parameter in each.state:
                return each
        return {p: each for each in self._optimizers for p in parameters_of(each)}[parameter]


def as_one(given: Any) -> Optimizer:
    """Return an optimiser, or a list of them, as one."""
    several = list(given) if isinstance(given, list | tuple) else [given]
    if not (several and all(isinstance(each, Optimizer) for each in several)):
        raise ValueError(
            "GossipOptimizer takes a module, its optimiser or a list of them, and then the gossip."
        )
    return several[0] if len(several) == 1 else Combined(several)


def each_of(optimizer: Optimizer) -> list[Optimizer]:
    """Undo `as_one`."""
    return optimizer.optimizers if isinstance(optimizer, Combined) else [optimizer]


def stepping(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimisers that compute this rank's updates, and hold their state."""
    return [getattr(it, "optim", it) if _is_zero(it) else it for it in each_of(optimizer)]


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """Return the parameters of all its groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def learning_rates(optimizer: Optimizer) -> list[float]:
    """Return each group's learning rate, or 0 for one that has none."""
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def has_zero(optimizer: Optimizer) -> bool:
    """Return whether a ``ZeroRedundancyOptimizer`` shards any of its state over the ranks."""
    return any(map(_is_zero, each_of(optimizer)))


def state_dict_of(optimizer: Any) -> dict[str, Any]:
    """Return a ``state_dict``. Under ZeRO the first rank gets all, as frameworks save only that."""
    if not _is_zero(optimizer):
        return optimizer.state_dict()
    optimizer.consolidate_state_dict()
    if optimizer.rank == 0:
        saved = optimizer.state_dict()
        return saved | {"state": {k: own for k, own in saved["state"].items() if own}}
    held = optimizer.optim.state
    state = {k: held[p] for k, p in enumerate(parameters_of(optimizer)) if p in held}
    return Optimizer.state_dict(optimizer) | {"state": state}


def require_all_ranks(group: dist.ProcessGroup) -> None:
    """Wait for the ranks of a Gloo group, without which ZeRO's ``state_dict`` would hang."""
    try:
        dist.monitored_barrier(group, _GATHERING)
    except RuntimeError as error:
        raise PeerError(
            "ZeRO's state is spread over the ranks, and not all have asked for it; call "
            "state_dict or save_checkpoint on each, which Trainer does not do."
        ) from error


def _is_zero(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")  # Its class is slow to import.
