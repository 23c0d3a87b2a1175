"""Trying a model before a run: whether it works, what it costs, and whether its nodes stack.

Nothing here is timed, so the same model, batch size and device always get the same answer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from eigengossip.core.draws import Purpose
from eigengossip.torch.engine.replicas import Replicas
from eigengossip.torch.generators import host_generators, reseed
from eigengossip.torch.models import losses
from eigengossip.torch.models.factory import failure_on
from eigengossip.torch.models.losses import Loss

# The activations, in numbers, that pass through a model at once. More would fall out of a CPU's
# cache, or crowd a GPU's memory.
_CPU_NUMBERS, _GPU_BYTES_EACH = 3 * 2**20, 64


def capacity(device: torch.device, each: int) -> int:
    """Return how many things of so many activations should pass through a model at once."""
    if device.type != "cuda":
        return max(1, _CPU_NUMBERS // each)
    return max(1, torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_EACH // each)


def activations(
    module: nn.Module, loss: Loss, classes: int | None, inputs: Tensor, targets: Tensor
) -> int:
    """Train one node on a batch, and count the numbers an example keeps for the backward pass.

    Raises
    ------
    ValueError
        If the model, the loss and the data do not fit together.
    """
    replicas, kept = Replicas(module), {}
    x = replicas.start(1)

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor.detach()

    def checked(outputs: Any, targets: Tensor) -> Tensor:
        _require_fit(loss, classes, losses.logits(outputs), targets)
        return loss(outputs, targets)

    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            replicas.add_gradients(
                0 * x, checked, x, replicas.buffers(1), inputs[None].clone(), targets[None]
            )
    except (_WrongOutputs, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise failure_on(inputs, error) from error
    for weights in (x, *module.parameters()):
        kept.pop(weights.untyped_storage().data_ptr(), None)
    return max(sum(kept.values()), inputs.numel()) // len(inputs)


def refuse_hidden_state(
    module: nn.Module, loss: Loss, classes: int | None, inputs: Tensor, targets: Tensor
) -> None:
    """Raise ValueError if training changes a number or a tensor in a plain attribute.

    The two passes are alike, so an attribute that only caches or shows a value stays the same.
    """
    seen = []
    for _ in range(2):
        reseed(inputs.device, 0, Purpose.PROBE)
        activations(module, loss, classes, inputs, targets)
        seen.append(
            {
                (path, name): value.detach().clone() if isinstance(value, Tensor) else value
                for path, part in module.named_modules()
                for name, value in vars(part).items()
                if isinstance(value, int | float | Tensor)
            }
        )
    for (path, name), value in seen[0].items():
        if not _close(value, seen[1].get((path, name), value)):
            raise ValueError(
                f"{type(module.get_submodule(path)).__name__}.{name} changes as the model trains, "
                "but all nodes would share it, and no checkpoint would hold it; make it a buffer "
                "with register_buffer."
            )


def _close(first: Any, second: Any) -> bool:
    """Compare numbers or tensors. `torch.testing` would take a second to import what it needs."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return repr(first) == repr(second)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.allclose(first.to_dense(), second.to_dense(), atol=1e-5, equal_nan=True)


def can_stack(
    module: nn.Module,
    loss: Loss,
    nodes: int,
    inputs: Tensor,
    targets: Tensor,
    *,
    autocast: bool = False,
) -> bool:
    """Return whether so many nodes are worth stacking, and give what a loop does when they are."""
    if nodes < 2:
        return False
    looped, stacked = Replicas(module), Replicas(module, 2, autocast=autocast)
    x, buffers = looped.start(2), looped.buffers(2)
    reseed(x.device, 0, Purpose.PROBE)
    x += 0.01 * torch.randn_like(x)
    before = host_generators()
    try:
        stacked.add_gradients(
            0 * x, loss, x, looped.buffers(2), *(torch.stack([t, t]) for t in (inputs, targets))
        )
        expected, found = (
            r.scores(losses.averaged(loss), x, buffers, inputs, targets) for r in (looped, stacked)
        )
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The loop has run, so this is one of the many things that vmap refuses.
        return False
    # What a model draws outside PyTorch, such as a layer to skip, stacked nodes would share.
    return host_generators() == before and torch.allclose(found, expected, rtol=1e-3, atol=1e-6)


class _WrongOutputs(ValueError):
    """The outputs do not suit a default loss."""


def _require_fit(loss: Loss, classes: int | None, outputs: Any, targets: Tensor) -> None:
    if loss is losses.cross_entropy and losses.class_count(outputs, targets) < (classes or 0):
        wanted = f"one output for each of the {classes} classes"
    elif loss is losses.half_squared_error and not (
        isinstance(outputs, Tensor) and outputs.numel() == targets.numel()
    ):
        wanted = f"outputs of the targets' shape {tuple(targets.shape)}"
    else:
        return
    found = (
        f"the shape {tuple(outputs.shape)}"
        if isinstance(outputs, Tensor)
        else f"a {type(outputs).__name__}"
    )
    raise _WrongOutputs(
        f"The model returns {found} for a batch of {len(targets)}; "
        f"give it {wanted}, or pass a loss."
    )
