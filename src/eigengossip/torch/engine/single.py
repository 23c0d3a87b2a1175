"""A dense layer on one example for each node, on a CPU.

The time goes into reading the weights. PyTorch's matrix-vector products do that at a fraction of
the memory's speed, and take a further pass for the weights' gradient.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from eigengossip.core.arrays import LINE_BYTES, Array
from eigengossip.core.simd import STRIP_BYTES, add_scaled, dot, load, load_line, store

_FEWEST_WEIGHTS = 8192  # of one node. A smaller layer is not worth compiling for.


def suits(rows: Tensor, weight: Tensor, total: Tensor) -> bool:
    """Return whether `Single` applies to a layer."""
    return (
        rows.shape[1] == 1
        and weight.is_cpu
        and rows.dtype == weight.dtype
        and weight.shape[2] * weight.itemsize >= STRIP_BYTES
        and weight.shape[1] * weight.shape[2] >= _FEWEST_WEIGHTS
        and weight.stride()[1:] == total.stride()[1:] == (weight.shape[2], 1)
    )


class Single(torch.autograd.Function):
    """``rows @ weight.mT + bias``, which adds the weight's gradient to ``total``."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor
    ) -> Tensor:
        """Return the outputs."""
        ctx.save_for_backward(rows)
        ctx.weight, ctx.total = _span(weight), _span(total)
        outputs = rows.new_empty(len(rows), 1, weight.shape[1])
        _forward(*ctx.weight, _matrix(rows), _matrix(outputs))
        return outputs if bias is None else outputs.add_(bias[:, None])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the rows and the bias."""
        (slope,), (rows,) = slopes, ctx.saved_tensors
        for_rows = rows.new_zeros(rows.shape)
        _backward(*ctx.weight, *ctx.total, _matrix(rows), _matrix(slope), _matrix(for_rows))
        return for_rows, None, slope[:, 0] if ctx.needs_input_grad[2] else None, None


def _matrix(rows: Tensor) -> Array:
    return rows.contiguous().numpy(force=True)[:, 0]


def _span(matrices: Tensor) -> tuple[Array, int]:
    """Return the memory from the first node's matrix to the last one's, and the step between."""
    (nodes, height, width), stride = matrices.shape, matrices.stride(0)
    flat = matrices.detach().as_strided([(nodes - 1) * stride + height * width], [1])
    return flat.numpy(), stride


@numba.njit(cache=True, nogil=True)
def _forward(weights: Array, stride: int, inputs: Array, outputs: Array) -> None:
    width, strip = inputs.shape[1], STRIP_BYTES // inputs.itemsize
    whole = width - width % strip
    # The last strip overlaps the one before, and meets zeros where it does.
    rest = np.zeros(strip, inputs.dtype)
    for node in range(len(inputs)):
        rest[strip - width % strip :] = inputs[node, whole:]
        for k in range(outputs.shape[1]):
            row = node * stride + k * width
            total = dot(load(weights, (row + width - strip,)), load(rest, (0,)))
            for j in range(0, whole, strip):
                total += dot(load(weights, (row + j,)), load(inputs, (node, j)))
            outputs[node, k] = total


@numba.njit(cache=True, nogil=True)
def _backward(
    weights: Array, stride: int, sums: Array, step: int, inputs: Array, slopes: Array, result: Array
) -> None:
    width, line = inputs.shape[1], LINE_BYTES // inputs.itemsize
    whole = width - width % line
    for node in range(len(inputs)):
        for k in range(slopes.shape[1]):
            slope, row, total = slopes[node, k], node * stride + k * width, node * step + k * width
            if slope == 0:  # After a ReLU, about half of the rows need not be read at all.
                continue
            for j in range(0, whole, line):
                back = add_scaled(
                    load_line(result, (node, j)), slope, load_line(weights, (row + j,))
                )
                store(result, (node, j), back)
                more = add_scaled(
                    load_line(sums, (total + j,)), slope, load_line(inputs, (node, j))
                )
                store(sums, (total + j,), more)
            for j in range(whole, width):
                result[node, j] += slope * weights[row + j]
                sums[total + j] += slope * inputs[node, j]
