"""Row-wise computation in chunks, which bounds the memory of intermediate tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def map_chunks(function: Callable[..., Sequence[Tensor]], chunk_size: int, *inputs: Tensor) -> list[Tensor]:
    """Compute `function(*inputs)` in chunks of rows.

    Args:
        function: Returns tensors whose row i depends only on row i of its arguments.
        chunk_size: The maximum number of rows per call.
        inputs: Tensors with equal numbers of rows.

    Returns:
        Each output of `function`, concatenated over the chunks.
    """
    chunks = zip(*(tensor.split(chunk_size) for tensor in inputs), strict=True)
    outputs = [function(*chunk) for chunk in chunks]
    return [torch.cat(output_chunks) for output_chunks in zip(*outputs, strict=True)]
