"""The order of a tensor's dimensions in memory, which compiled code takes for granted."""

from collections.abc import Sequence

import torch


def dimension_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost; for a tensor with gaps, row-major order."""
    plain = list(range(tensor.dim()))
    # With one channel, both layouts have the same bytes. Only the strides then tell ATen which kernels to use.
    channels_last = [0, *plain[2:], 1] if tensor.dim() in (4, 5) else plain
    for order in (plain, channels_last):
        if tensor.stride() == _strides(tensor.shape, order):
            return order
    for order in (plain, channels_last, sorted(plain, key=lambda dim: -tensor.stride(dim))):
        if tensor.permute(order).is_contiguous():
            return order
    return plain


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return torch.empty_permuted(shape, order, device="meta").stride()


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor, detached, and dense in that order of dimensions."""
    return tensor.detach().permute(order).contiguous().as_strided(tensor.shape, _strides(tensor.shape, order)).detach()
