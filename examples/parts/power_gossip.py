"""A codec of rank 1, after Vogels et al.'s PowerGossip (2020), but with no warm start."""

import torch

import eigengossip as eg


class PowerGossip(eg.Codec):
    """Sends a matrix as the product of two vectors, and a vector as it is."""

    def encode(self, v, parameter):
        if len(parameter.shape) < 2:
            return (v,)
        matrices = v.flatten(2)
        longest = matrices.norm(dim=2, keepdim=True).argmax(1, keepdim=True)
        left = matrices @ matrices.take_along_dim(longest, 1).mT
        left = torch.nn.functional.normalize(left, dim=1, eps=1e-30)
        return left, left.mT @ matrices

    def decode(self, arrays, parameter):
        return arrays[0] if len(arrays) == 1 else arrays[0] @ arrays[1]
