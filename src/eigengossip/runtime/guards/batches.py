"""Nodes that take the same batches, and so do the work of one."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from eigengossip.core.arrays import Array
from eigengossip.runtime.guards.sampling import checksum, model_sample
from eigengossip.runtime.transport.peers import Peers

_STEPS = 12  # that go into a fingerprint
_COMPARED_AT = {2**k for k in range(4, 11)}
_NEAREST = 8  # nodes on either side, by number, with which it compares
_ALIKE = 0.5  # the least cosine of gradients on the same tokens, with the same targets
_SUMS = 8  # into which a gradient's sample is folded


class Batches:
    """Publishes a fingerprint of this node's first steps, and compares it with the others'.

    The fingerprint has the gradients, and a checksum of the inputs if those include tokens, which
    tell even where the nodes' dropout or arithmetic differs.
    """

    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._peers, self._steps, self._rows = peers, 0, list[list[float]]()
        # A scripted module takes no hook.
        self._model = nn.Module() if isinstance(model, torch.jit.ScriptModule) else model
        self._inputs = _Inputs()

    def stepped(self, parameters: Sequence[Tensor]) -> None:
        """Note a step, while its gradients are still there."""
        self._steps += 1
        if self._steps == 1:  # By now the model has been compiled and copied, without the hook.
            self._hook = self._model.register_forward_pre_hook(self._inputs, with_kwargs=True)
            self._peers.on_close.append(self._hook.remove)
        elif self._steps <= _STEPS:
            sums = model_sample(parameters, gradients=True).reshape(-1, _SUMS).sum(0)
            self._rows.append([self._inputs.taken(), *sums.tolist()])
        if self._steps == _STEPS:
            self._hook.remove()
            self._peers.publish(f"batches of {self._peers.rank}", np.ravel(self._rows).tolist())
        elif self._steps in _COMPARED_AT:
            self._compare()

    def _compare(self) -> None:
        peers, own = self._peers, np.array(self._rows)
        for node in range(peers.size)[max(0, peers.rank - _NEAREST) : peers.rank + _NEAREST + 1]:
            theirs = peers.published(f"batches of {node}") if node != peers.rank else ()
            if len(theirs) == own.size and peers.decided(partial(_same, own, theirs)):
                first, second = sorted([peers.rank, node])
                raise ValueError(
                    f"{peers.kind.title()}s {first} and {second} take the same batches, so they do "
                    "the work of one. Split the data by a GossipSampler, or seed the draws of each "
                    f"{peers.kind} by its number. If they are meant to be the same, say "
                    "same_batches=True."
                )


class _Inputs:
    """A hook that sums what the model is first given in each step."""

    def __init__(self) -> None:
        self._sums: list[Tensor] | None = None

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or self._sums is not None:
            return
        given, self._sums = tree_leaves([args, kwargs]), []
        tensors = [it for it in given if isinstance(it, Tensor)]
        readable = all(it is None or isinstance(it, Tensor | int | float | str) for it in given)
        # Equal features may have other targets at each node, whereas tokens are their own.
        if readable and any(it.dtype in (torch.int32, torch.int64) for it in tensors):
            with suppress(RuntimeError):  # A sparse or nested tensor has no plain bytes.
                self._sums = list(map(checksum, tensors))

    def taken(self) -> float:
        sums, self._sums = self._sums or [], None
        with suppress(RuntimeError):  # Those that were made under vmap cannot be read.
            return float(sum(map(int, sums)) % (2**31 - 1))
        return 0.0


@np.errstate(all="ignore")
def _same(own: Array, published: Sequence[float]) -> bool:
    """Compare two fingerprints. What does not vary from step to step is no batch."""
    theirs, norm = np.reshape(published, own.shape), np.linalg.norm
    gradients, others = own[:, 1:], theirs[:, 1:]
    if (own[:, 0] == theirs[:, 0]).all() and 2 * len(set(own[:, 0])) > len(own):
        return bool(np.vdot(gradients, others) > _ALIKE * norm(gradients) * norm(others))
    sizes = norm(gradients, axis=1)
    varied = (gradients @ gradients[0] < 0.999 * sizes * sizes[0]).any()
    return bool(varied and (norm(gradients - others, axis=1) <= 1e-4 * sizes).all())
