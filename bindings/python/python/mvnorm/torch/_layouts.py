"""How a result lies in memory, given x. Programs depend on it, since `view` works on some layouts only.

- `kept`: channels_last if x is, else contiguous.
- `contiguous`: always.
- `suggested`: channels_last if PyTorch's `suggest_memory_format` says so, else contiguous.
- `elementwise`: with its axes in the order of x's.

A compiler's x may have sizes that depend on data. Whatever cannot be told of those counts as false.
"""

from typing import Any

import torch
from torch import Tensor, _prims_common

from mvnorm._native import Error
from mvnorm._options import Layout

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Their axes, from the innermost.
_OUTWARDS = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


def empty_like(x: Tensor, dtype: torch.dtype | None, layout: Layout) -> Tensor:
    if layout == "elementwise" or (layout == "kept" and _is_contiguous(x)):
        return torch.empty_like(x) if dtype is None else torch.empty_like(x, dtype=dtype)
    return torch.empty_like(x, dtype=dtype, memory_format=memory_format(x, layout))


def memory_format(x: Tensor, layout: Layout) -> torch.memory_format:
    return _CHANNELS_LAST[x.dim()] if _takes_channels_last(x, layout) else torch.contiguous_format


def _is_contiguous(x: Tensor) -> bool:
    return _prims_common.is_contiguous_or_false(x) if x._has_symbolic_sizes_strides else x.is_contiguous()


def _takes_channels_last(x: Tensor, layout: Layout) -> bool:
    if layout not in ("kept", "contiguous", "suggested"):
        raise Error(f"there is no layout `{layout}`; choose one of kept, contiguous, suggested, elementwise")
    if layout == "contiguous" or x.dim() not in _CHANNELS_LAST:
        return False
    return _has_channels_last(x) if layout == "kept" else _suggests_channels_last(x)


def _has_channels_last(x: Tensor) -> bool:
    """Whether the channels are adjacent and the other axes in order, with or without gaps."""
    if not x._has_symbolic_sizes_strides and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()]):
        return True
    shape, strides, inner = x.shape, x.stride(), 1
    for axis in _OUTWARDS[len(shape)][1:]:
        if not _holds(shape[axis] == 1):
            if not _holds(strides[axis] >= inner):
                return False
            inner = strides[axis]
    return _holds(strides[1] == 1)


def _suggests_channels_last(x: Tensor) -> bool:
    """The rule of `suggest_memory_format`. PyTorch's own copy in Python imports SymPy, which takes long."""
    shape, strides, reach = x.shape, x.stride(), 1
    for axis in _OUTWARDS[len(shape)][:-1]:
        if not _holds(strides[axis] >= reach):
            return False
        reach = strides[axis] * shape[axis]
    # Samples of one element could be either.
    return _holds(strides[0] >= reach) and _holds(reach > strides[1])


def _holds(condition: Any) -> bool:
    return condition if isinstance(condition, bool) else torch.fx.experimental.symbolic_shapes.guard_or_false(condition)
