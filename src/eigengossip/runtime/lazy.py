"""Tensors that are computed only if they are used, so that a rule need not copy the model."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from eigengossip.algorithms.round import Handle, Message, Round, Step, WrappedRound
from eigengossip.algorithms.rows import Rows, State
from eigengossip.core.tensors import tree_map

_PROPERTIES = Tensor.shape, Tensor.dtype, Tensor.device, Tensor.ndim, Tensor.itemsize
_METADATA = {it.__get__ for it in _PROPERTIES}  # type: ignore[union-attr]
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__}


class Lazy(Tensor):
    """Has a shape, a type and a device. Any other use computes its `value`, once."""

    compute: Callable[[], Tensor] | None
    _value: Tensor

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        compute: Callable[[], Tensor],
    ) -> "Lazy":
        """Return a tensor that stands for what ``compute`` gives."""
        lazy = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        lazy.compute = compute
        return lazy

    @property
    def value(self) -> Tensor:
        """The plain tensor."""
        if self.compute:
            self._value, self.compute = self.compute(), None
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*computed(args), **computed(kwargs or {}))


def computed(given: Any) -> Any:
    """Return a value, or a container of such, with a plain tensor in place of each `Lazy`."""
    return tree_map(lambda it: it.value if isinstance(it, Lazy) else it, given)


def deferring(step: Step, x: Rows, gradient: Lazy, state: State, now: Round) -> Any:
    """Return what a rule's step does, in place on the parameters x if that is possible.

    The rule gets lazy tensors, and its calls of ``descend`` and ``mix`` are put off. If it returns
    without having read a value, they are made in place, and nothing is copied. Otherwise they are
    made as the values are needed, and each earlier value is copied before it is overwritten.
    """
    deferred = _Deferred(x, gradient, now)
    try:
        result = step(deferred.next_value(), gradient, state, deferred)
        if isinstance(result, tuple):
            state = computed(result[1])
            result = x if deferred.is_latest(result[0]) else computed(result[0]), state
        deferred.make_calls(keep=False)
        return result
    finally:
        deferred.close()


class _Deferred(WrappedRound):
    def __init__(self, x: Rows, gradient: Lazy, now: Round) -> None:
        super().__init__(now)
        self._x, self._gradient = x, gradient
        self._calls: list[Callable[[], object]] = []  # each of which makes the next of the values
        self._values, self._done = list[weakref.ref[Lazy]](), 0

    def descend(self, x: Rows, direction: Rows) -> Rows:
        own = self._gradient if direction is self._gradient and direction.compute else None
        start = self._x if self.is_latest(x) else computed(x)
        self._calls.append(
            partial(self._now.descend, start, computed(direction) if own is None else own)
        )
        if start is not self._x or own is None:  # The rule may yet change what it has passed.
            self.make_calls(keep=True)
        return self.next_value()

    def mix(self, *messages: Message) -> Any:
        if len(messages) == 1 and self.is_latest(messages[0]):
            self._calls.append(partial(self._now.mix, self._x))
            return self.next_value()
        return self._at_once(self._now.mix, *messages)

    def add_correction(self, x: Rows, message: Message) -> Rows:
        return self._at_once(self._now.add_correction, x, message) if self.exchanges else x

    def start_correction(self, message: Message) -> Handle:
        return self._at_once(self._now.start_correction, message)

    def start_swap(self, message: Message) -> Handle:
        return self._at_once(self._now.start_swap, message)

    def next_value(self) -> Lazy:
        """Return what the parameters will be after all calls so far."""
        x, compute = self._x, partial(self._value, len(self._calls))
        self._values.append(weakref.ref(value := Lazy.of(x.shape, x.dtype, x.device, compute)))
        return value

    def is_latest(self, value: Any) -> bool:
        """Return whether something is the last `next_value`, and has not been used."""
        return value is self._values[-1]() and isinstance(value, Lazy) and bool(value.compute)

    def make_calls(self, stop: int | None = None, *, keep: bool) -> None:
        """Make the calls up to some number, and ``keep`` all that the rule may still ask for."""
        for call in self._calls[self._done : stop]:
            if keep:
                computed([self._values[self._done](), self._gradient])
            call()
            self._done += 1

    def close(self) -> None:
        """Make the values that were never computed raise, as the parameters will move on."""
        for value in (it() for it in self._values):
            if value is not None and value.compute:
                value.compute = _stale

    def _value(self, number: int) -> Tensor:
        self.make_calls(number, keep=True)
        return self._x.clone()

    def _at_once(self, call: Callable[..., Any], *arguments: Any) -> Any:
        self.make_calls(keep=True)
        return call(*computed(arguments))


def _stale() -> NoReturn:
    raise ValueError("An algorithm has kept x from an earlier round; keep it in the state.")
