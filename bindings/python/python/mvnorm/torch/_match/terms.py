"""Terms: what ATen's operators compute, in the few operations that a formula has, with shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

# An integer, or SymPy's expression for a compiler's symbol. Comparing two of those ties no graph to a size.
Size = Any
Shape = tuple[Size, ...]

FLOATS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
CASTS = FLOATS | {torch.float8_e4m3fn: "f8e4m3", torch.float8_e5m2: "f8e5m2", torch.int8: "i8"}
MASKS = (torch.bool, torch.uint8)

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
STATISTICS = ("mean", "var", "mean_square")
REDUCTIONS = (*STATISTICS, "amax")
VIEWS = ("broadcast", "reshape", "permute")


class Unfit(Exception):
    """No formula can hold this. The message completes a sentence about a norm."""


@dataclass(eq=False, repr=False)
class Term:
    """One value. `op` is an operator or a function of formulas, a view, or one of these:

    - `tensor` is made by something that has no terms, `number` is `detail`, and `symbol` is a number that varies.
    - `part` is the elements of its argument at `detail`, which is an axis, a start, a stop and a step.
    - `round` is to the nearest whole number. Formulas have it only as a part of a cast to int8.
    - `cast` converts to `dtype`, and `if` chooses by its first argument.
    - `clamp_min` and `clamp_max` are `max` and `min` but for the gradient at a tie.

    A reduction keeps the axes in `detail` with one element each. `rotate` has its distance there, and `permute` its
    order.
    """

    op: str
    args: tuple[Term, ...]
    shape: Shape
    dtype: torch.dtype = torch.float32
    detail: Any = None

    def __add__(self, other: Value) -> Term:
        return apply("+", self, other)

    def __sub__(self, other: Value) -> Term:
        return apply("-", self, other)

    def __mul__(self, other: Value) -> Term:
        return apply("*", self, other)

    def __truediv__(self, other: Value) -> Term:
        return apply("/", self, other)

    def reshape(self, shape: Sequence[Size]) -> Term:
        return Term("reshape", (self,), tuple(shape), self.dtype)

    def broadcast(self, shape: Sequence[Size]) -> Term:
        return Term("broadcast", (self,), tuple(shape), self.dtype)

    def permute(self, order: Sequence[int]) -> Term:
        return Term("permute", (self,), tuple(self.shape[axis] for axis in order), self.dtype, tuple(order))

    def reduce(self, op: str, axes: Sequence[int]) -> Term:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        return Term(op, (self,), shape, detail=tuple(axes))

    def axes(self, dims: int | Sequence[int] | None) -> tuple[int, ...]:
        """Counted from the front. As in PyTorch's reductions, none means all."""
        listed = [dims] if isinstance(dims, int) else dims or range(len(self.shape))
        return tuple(sorted(dim % len(self.shape) for dim in listed if self.shape))

    def count(self, axes: Sequence[int]) -> int:
        count = math.prod(self.shape[axis] for axis in axes)
        if not isinstance(count, int):
            raise Unfit("sums over a size that varies")
        return count


Value = Term | float


def as_term(value: Value) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, torch.SymFloat):
        return Term("symbol", (), (), detail=value.node.expr)
    if isinstance(value, (int, float)) and abs(value) <= torch.finfo(torch.float32).max:
        return Term("number", (), (), detail=float(value))
    raise Unfit(f"has the number {value}")


def apply(op: str, *values: Value) -> Term:
    """An operation on each element, with broadcasting."""
    args = tuple(map(as_term, values))
    backwards = zip_longest(*(reversed(arg.shape) for arg in args), fillvalue=1)
    return Term(op, args, tuple(next((size for size in sizes if size != 1), 1) for sizes in backwards)[::-1])


def size_of(size: int | torch.SymInt) -> Size:
    return size if isinstance(size, int) else plain(size.node.expr)


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(size_of, tensor.shape))


def plain(size: Size) -> Size:
    return size if isinstance(size, int) or not size.is_Integer else int(size)


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is known to be whole."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    result = size / divisor
    return plain(result) if result.is_integer else None
