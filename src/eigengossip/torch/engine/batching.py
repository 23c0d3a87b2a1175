"""How `torch.vmap` should run the layers that take the time, when each node has its own weights.

Its own rules copy images between one layout for convolutions and another for pooling, neither of
which vectorises over a few channels. Here the nodes are groups of channels from the first
convolution to the last, and channels are the innermost axis. Layers in between keep that layout.

A rule takes and returns tensors whose first axis is the node, and autograd follows it as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_functorch: Any = torch._C._functorch
_MANY_ROWS = 64
_POOLS = {
    functional.max_pool2d,
    functional.avg_pool2d,
    functional.adaptive_avg_pool2d,
    torch.max_pool2d,
}


class NodesAsChannels(TorchFunctionMode):
    """Inside a `torch.vmap` over so many nodes, applies the rules to calls of their functions.

    ``totals`` maps weights to the tensors in which their gradients add up. A dense layer adds to
    that directly, and gives autograd no gradient for its weight.
    """

    def __init__(self, nodes: int, totals: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._nodes, self._totals, self._level = nodes, totals, _functorch.current_level()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) == 3 and _is_own(args[1]) and args[1].ndim == 2:
            return self._apply(partial(_linear, self._totals), *args)
        if func is torch.conv2d and len(args) == 7 and _is_own(args[1]) and args[0].ndim == 4:
            return self._apply(partial(_convolution, args[3:]), *args[:3])
        if func in _POOLS and args and args[0].ndim == 4:
            return self._apply(partial(_pooling, lambda x: func(x, *args[1:], **kwargs)), args[0])
        if func is functional.group_norm and args[0].ndim == 4:
            scales = kwargs["weight"], kwargs["bias"]
            return self._apply(partial(_group_norm, args[1], kwargs["eps"]), args[0], *scales)
        if func is functional.scaled_dot_product_attention and _unmasked(args, kwargs):
            return self._apply(partial(_attention, kwargs), *args)
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape  # What was a view in the model's layout may be a copy in ours.
        return func(*args, **kwargs)

    def mapped(self, tensor: Tensor) -> Tensor:
        """Return a tensor whose first axis is the node as if it were an argument of the vmap."""
        return _functorch._add_batch_dim(tensor, 0, self._level)

    def _apply(self, rule: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
        # These are the calls with which vmap wraps and unwraps. The public way to give it a rule,
        # an autograd.Function, takes longer than a small layer. Should they change, the trial
        # before a run fails, and the nodes are looped.
        level, nodes = self._level, self._nodes
        bare = [
            t if t is None else _functorch._remove_batch_dim(t, level, nodes, 0) for t in tensors
        ]
        inside = _functorch.pop_dynamic_layer_stack()
        try:
            result = rule(*bare)
        finally:
            _functorch.push_dynamic_layer_stack(inside)
        return self.mapped(result)


def _is_own(weight: Tensor) -> bool:
    """Return whether each node has its own. For a frozen weight, nodes are just more examples."""
    return not isinstance(weight, nn.Parameter)


def _linear(
    totals: dict[Tensor, Tensor], inputs: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    rows = inputs.reshape(len(inputs), -1, inputs.shape[-1])
    total, kind = totals.get(weight), inputs.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and weight.dtype == torch.float32:
        rows, weight = rows.bfloat16(), weight.bfloat16()  # for the backward pass too
    outputs = _Dense.apply(rows, weight, bias, total)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], -1)


class _Dense(torch.autograd.Function):
    """``rows @ weight.mT + bias``. At small batches, moving the gradient takes most of the time."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.total = total
        return rows.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(rows, weight.mT)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (rows, weight) = grad_outputs, ctx.saved_tensors
        for_rows, for_weight, for_bias, _ = ctx.needs_input_grad
        if ctx.total is not None and rows.shape[1] >= _MANY_ROWS:
            ctx.total.add_(grad.mT.bmm(rows))  # Adding in place would loop over the nodes.
        elif ctx.total is not None:
            add_product = ctx.total.addcmul_ if rows.shape[1] == 1 else ctx.total.baddbmm_
            add_product(grad.mT, rows)
        return (
            grad.bmm(weight) if for_rows else None,
            grad.mT.bmm(rows) if for_weight and ctx.total is None else None,
            grad.sum(1) if for_bias else None,
            None,
        )


def _convolution(
    options: tuple[Any, ...], images: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    nodes, (stride, padding, dilation, groups) = len(images), options
    biases = None if bias is None else bias.flatten()
    filters = weight.permute(0, 1, 3, 4, 2).contiguous().flatten(0, 1).permute(0, 3, 1, 2)
    outputs = torch.conv2d(
        _as_channels(images), filters, biases, stride, padding, dilation, nodes * groups
    )
    return _by_node(outputs, nodes)


def _group_norm(groups: int, eps: float, images: Tensor, *scales: Tensor | None) -> Tensor:
    weight, bias = (None if scale is None else scale.flatten() for scale in scales)
    nodes = len(images)
    return _by_node(
        functional.group_norm(_as_channels(images), nodes * groups, weight, bias, eps), nodes
    )


def _unmasked(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return len(args) == 3 and all(t.ndim == 4 for t in args) and options.get("attn_mask") is None


def _attention(options: dict[str, Any], *inputs: Tensor) -> Tensor:
    """Treat the nodes as more examples, where vmap would loop over them."""
    queries, keys, values = (tensor.flatten(0, 1) for tensor in inputs)
    joined = functional.scaled_dot_product_attention(queries, keys, values, **options)
    return joined.unflatten(0, (len(inputs[0]), -1))


def _pooling(pool: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return _by_node(pool(_as_channels(images)), len(images))


def _as_channels(images: Tensor) -> Tensor:
    """Turn ``(nodes, batch, channels, H, W)`` into ``(batch, nodes * channels, H, W)``."""
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def _by_node(images: Tensor, nodes: int) -> Tensor:
    """Undo `_as_channels`."""
    return torch.unflatten(images.permute(0, 2, 3, 1), 3, (nodes, -1)).permute(3, 0, 4, 1, 2)
