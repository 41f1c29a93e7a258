"""What to compute, apart from the arrays."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex

from mvnorm._native import Error

Axes = SupportsIndex | Iterable[SupportsIndex] | None
Layout = Literal["kept", "contiguous", "suggested", "elementwise"]


class Options(NamedTuple):
    """The native module reads the fields by position."""

    axes: Sequence[int] | None = None
    groups: int | None = None
    channel_axis: int = 1
    mean: bool = True
    variance: bool = True
    eps: float = 1e-5
    eps_outside: bool = False
    scale_offset: float = 0.0
    round_before_scale: bool = False
    activation: str | None = None
    alpha: float | None = None
    nan_to_zero: bool = False
    batch_invariant: bool = False
    layout: Layout = "kept"
    """Of the tensors that `mvnorm.torch` allocates; see its `_layouts`."""

    def sets(self, shape: Sequence[int], *, keep_axes: bool = False) -> tuple[int, ...]:
        """The shape of an array with a value for each set. Bad axes and groups are the runtime's to report."""
        if self.axes is None:
            return (*shape[:1], max(self.groups or 0, 0))
        if self.axes == (-1,) and not keep_axes:
            return tuple(shape)[:-1]
        reduced = [axis + len(shape) if axis < 0 else axis for axis in self.axes]
        if keep_axes:
            return tuple([1 if axis in reduced else size for axis, size in enumerate(shape)])
        return tuple([size for axis, size in enumerate(shape) if axis not in reduced])


def chosen_axes(axes: Axes, groups: int | None) -> tuple[int, ...] | None:
    """The last axis, unless axes or groups are given."""
    if axes is None:
        return (-1,) if groups is None else None
    if isinstance(axes, int):
        return (axes,)
    # An array can be iterated unless it has no axes of its own.
    several: Any = axes if isinstance(axes, Iterable) and getattr(axes, "ndim", None) != 0 else [axes]
    try:
        return tuple([operator.index(axis) for axis in several])
    except TypeError:
        raise TypeError(f"axes is {axes!r}; pass an integer, or several") from None


def wrong_dtype(keyword: str, given: object, library: str) -> Error:
    return Error(f"{keyword} is {given!r}; pass one of {library}'s own float16, bfloat16, float32, int8 or fp8 types")


def check_fused(residual: object, sum_dtype: object, out_scale_shape: Sequence[int] | None) -> None:
    """The mistakes that the runtime cannot see."""
    if sum_dtype is not None and residual is None:
        raise Error("sum_dtype needs a residual; pass one, or leave it out")
    if out_scale_shape is not None and any(size != 1 for size in out_scale_shape):
        raise Error(f"out_scale has shape {list(out_scale_shape)}; give it one element")


def results(*outputs: object) -> Any:
    """y alone, or a tuple of the outputs that there are."""
    present = [output for output in outputs if output is not None]
    return present[0] if len(present) == 1 else tuple(present)
