"""An optimiser that stands in for another, before schedulers, scalers and frameworks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from eigengossip.runtime.introspection import called_within, caller
from eigengossip.runtime.wrapped.optimizers import each_of, parameters_of


class Wrapper(Optimizer):
    """Shares the groups and the state of ``optimizer``, and saves a state of its own with them."""

    optimizer: Optimizer

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.__setstate__({})  # which sets up the hooks, and not a second list of groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The wrapped optimiser's groups, so a scheduler may be given either."""
        groups = self.optimizer.param_groups
        if caller().f_code.co_name == "_unflatten_optim_state_dict":
            return [groups[0] | {self._key: None}, *groups[1:]]  # It loads the keys that it sees.
        return groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        """The wrapped optimiser's state."""
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The wrapped optimiser's defaults."""
        return self.optimizer.defaults

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients."""
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the wrapped optimiser."""
        self.optimizer.add_param_group(param_group)

    def __getattr__(self, name: str) -> Callable[[], None]:
        """Pass on ``train`` and ``eval``, which schedule-free optimisers have."""
        wrapped = each_of(self.optimizer) if name in ("train", "eval") else []
        if not (methods := [getattr(each, name) for each in wrapped if hasattr(each, name)]):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def call() -> None:
            for method in methods:
                method()

        return call

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """True to a GradScaler, which would otherwise skip the step on a rank that overflowed.

        False to Lightning, which would otherwise refuse to clip the gradients.
        """
        return caller().f_globals["__name__"].startswith("torch.")

    @property
    def _key(self) -> str:
        """The key under which a group holds the wrapper's own state."""
        return "gossip"

    @contextmanager
    def _undoing(self, undo: Callable[[], None]) -> Iterator[None]:
        """Undo a change afterwards, in the mode that a schedule-free optimiser was in before."""
        before = self._training
        try:
            yield
        finally:
            after = self._training
            self._set_training(before)
            undo()
            self._set_training(after)

    def _set_training(self, mode: bool) -> None:
        if mode != self._training:
            (self.train if mode else self.eval)()

    @property
    def _training(self) -> bool:
        return any(group.get("train_mode") for group in self.param_groups)

    def _overflowed(self) -> bool:
        """Undo a GradScaler's factor, and return whether it found a gradient that is not finite."""
        if (scale := vars(self).get("grad_scale")) is not None:
            for parameter in parameters_of(self.optimizer):
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        return bool(vars(self).get("found_inf", False))

    def _only_fills_state(self) -> bool:
        """Return whether ``torch.distributed.checkpoint`` is stepping, to make the state appear."""
        idle = not (any(group.get("lr") for group in self.param_groups) or self.state)
        return idle and called_within("_init_optim_state") is not None

    def _packed(self, plain: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """Return the wrapped optimiser's ``state_dict``, with this one's under ``gossip``.

        ``torch.distributed.checkpoint`` keeps the groups and nothing beside them, so the first
        group refers to the same. There it is in a tuple, which is stored as one value.
        """
        (first, *rest), held = plain["param_groups"], {self._key: (own,)}
        groups = [first | held, *rest]
        frame = called_within("_get_optim_state_dict")
        if frame and frame.f_locals["info"].flatten_optimizer_state_dict:
            # Flattening repeats a group's values for each of its parameters.
            groups = [first, *rest, {"params": first["params"][:1]} | held]
        return plain | {"param_groups": groups, "gossip": own}

    def _unpacked(self, saved: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        """Undo `_packed`: return the plain state, that under ``gossip``, and that in the group.

        The last two differ if `load_checkpoint` has taken the model from another file.
        """
        groups = saved.get("param_groups") or [{}]
        within = groups[0].get(self._key, [{}])[0]
        own = saved.get("gossip") or within
        groups = [
            {key: value for key, value in group.items() if key.partition("-")[0] != "gossip"}
            for group in groups
        ]
        plain = {key: value for key, value in saved.items() if key != "gossip"}
        return plain | {"param_groups": groups}, own, within or own
