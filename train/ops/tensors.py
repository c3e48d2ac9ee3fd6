"""Tensor helpers that the stages share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def create_constant(values: Sequence[float] | Sequence[Sequence[float]] | np.ndarray | Tensor, like: Tensor) -> Tensor:
    """Compute `like.new_tensor(values)` without synchronizing a GPU.

    Args:
        values: The elements.
        like: Gives the type and the device.

    Returns:
        The tensor, which may share memory with `values`.
    """
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def gather_values(values: Tensor, indices: Tensor) -> Tensor:
    """Compute `values[indices]` in the form that exports to GatherElements, the fastest operator for scalars.

    Args:
        values: A one-dimensional tensor.
        indices: Non-negative indices, of any shape.

    Returns:
        The values, in the shape of `indices`.
    """
    return values.gather(0, indices.flatten()).reshape(indices.shape)
