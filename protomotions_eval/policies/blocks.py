"""Batches of any size as calls of one size, which round alike. `RowwiseCall` does the same for fixed tensors."""

import torch


def fixed_blocks(rows: int, size: int) -> tuple[torch.Tensor, ...]:
    """Indices [size] that cover the rows in order. The last block is filled up with the last row."""
    return torch.arange(-(-rows // size) * size).clamp(max=rows - 1).split(size)
