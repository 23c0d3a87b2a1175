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

_POOLS = {
    functional.max_pool2d,
    functional.avg_pool2d,
    functional.adaptive_avg_pool2d,
    torch.max_pool2d,
}


class NodesAsChannels(TorchFunctionMode):
    """Inside `torch.vmap`, applies this module's rules to whatever calls their functions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) == 3 and _is_own(args[1]) and args[1].ndim == 2:
            return _Ruled.apply(_linear, *args)  # type: ignore[no-untyped-call]
        if func is torch.conv2d and len(args) == 7 and _is_own(args[1]) and args[0].ndim == 4:
            return _Ruled.apply(partial(_convolution, args[3:]), *args[:3])  # type: ignore[no-untyped-call]
        if func in _POOLS and args and args[0].ndim == 4:
            rule = partial(_pooling, lambda images: func(images, *args[1:], **kwargs))
            return _Ruled.apply(rule, args[0])  # type: ignore[no-untyped-call]
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape  # What was a view in the model's layout may be a copy in ours.
        return func(*args, **kwargs)


def _is_own(weight: Tensor) -> bool:
    """Return whether each node has its own. For a frozen weight, nodes are just more examples."""
    return not isinstance(weight, nn.Parameter)


class _Ruled(torch.autograd.Function):
    """The public way to hand `torch.vmap` a rule."""

    @staticmethod
    def forward(*args: Any) -> Tensor:
        rule, *tensors = args
        return rule(*(None if tensor is None else tensor[None] for tensor in tensors))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        def nodes_first(tensor: Tensor | None, axis: int | None) -> Tensor | None:
            if tensor is None or axis == 0:
                return tensor
            if axis is None:
                return tensor.expand(info.batch_size, *tensor.shape)
            return tensor.movedim(axis, 0)

        return args[0](*map(nodes_first, args[1:], in_dims[1:])), 0


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With the weight on the left, its gradient comes out in the weight's own layout.
    columns = inputs.reshape(len(inputs), -1, inputs.shape[-1]).mT
    outputs = weight @ columns if bias is None else torch.baddbmm(bias[..., None], weight, columns)
    return outputs.mT.reshape(*inputs.shape[:-1], -1)


def _convolution(
    options: tuple[Any, ...], images: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    nodes, (stride, padding, dilation, groups) = len(images), options
    biases = None if bias is None else bias.flatten()
    outputs = torch.conv2d(
        _joined(images), weight.flatten(0, 1), biases, stride, padding, dilation, nodes * groups
    )
    return _parted(outputs, nodes)


def _pooling(pool: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return _parted(pool(_joined(images)), len(images))


def _joined(images: Tensor) -> Tensor:
    """Turn ``(nodes, batch, channels, H, W)`` into ``(batch, nodes * channels, H, W)``."""
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def _parted(images: Tensor, nodes: int) -> Tensor:
    return images.permute(0, 2, 3, 1).unflatten(3, (nodes, -1)).permute(3, 0, 4, 1, 2)
