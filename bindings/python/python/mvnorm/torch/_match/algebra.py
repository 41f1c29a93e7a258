"""A formula's expressions, in which views have vanished and equal values are one object.

The rewrites here turn each spelling of a statistic or a norm into the formula's own function for it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from mvnorm.torch._match.terms import COMPARISONS, STATISTICS, Term, Unfit

_NORMS = ("norm", "rms")
_SPREADS = ("var", "mean_square")
_I8_LIMIT = 127.001  # with room for the rounding of a scale such as 1 / 127


@dataclass(eq=False)
class Expression:
    """`op` is a term's, `norm`, `rms` or `input`. A cast has its type in `detail`, and an `amax` its block, if any."""

    op: str
    args: tuple[Expression, ...]
    detail: Any
    is_per_set: bool
    is_parameter: bool
    """Whether it depends only on numbers and on inputs that are broadcast."""

    @cached_property
    def parts(self) -> frozenset[Expression]:
        """It, and all that it depends on."""
        return frozenset([self]).union(*(arg.parts for arg in self.args))

    def has(self, *ops: str) -> bool:
        return any(part.op in ops for part in self.parts)

    @cached_property
    def divides_by_a_spread(self) -> bool:
        divisors = [part.args[-1] for part in self.parts if part.op in ("rsqrt", "/")]
        return self.has(*_NORMS) or any(divisor.is_per_set and divisor.has(*_SPREADS) for divisor in divisors)

    @property
    def is_normalized(self) -> bool:
        return any(not part.is_per_set and part.divides_by_a_spread for part in self.parts)


class Algebra:
    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Expression] = {}

    def input(self, term: Term, is_per_set: bool, is_parameter: bool) -> Expression:
        return Expression("input", (), term, is_per_set, is_parameter)

    def number(self, value: float) -> Expression:
        return self._made.setdefault(("number", repr(value)), Expression("number", (), value, True, True))

    def make(self, op: str, *args: Expression, detail: Any = None) -> Expression:
        if simpler := self._simpler(op, args, detail):
            return simpler
        reduces = op in STATISTICS or (op == "amax" and detail is None)
        is_per_set, is_parameter = all(arg.is_per_set for arg in args), all(arg.is_parameter for arg in args)
        return self._made.setdefault(
            (op, args, detail), Expression(op, args, detail, reduces or is_per_set, is_parameter)
        )

    def _simpler(self, op: str, args: tuple[Expression, ...], detail: Any) -> Expression | None:
        first, last = args[0], args[-1]
        if op == "mean" and first.op == "*" and first.args[0] is first.args[1]:
            return self.make("mean_square", first.args[0])
        if op in _SPREADS and (uncentred := _uncentred(first)):
            return self.make("var", uncentred)
        if op == "cast" and _is_exact(first, detail):
            return first
        if op == "cast" and detail == torch.int8:
            if _least(first) < -_I8_LIMIT:
                raise Unfit("may give -128, which a formula's int8 lacks")
            cast = Expression(op, (_unclamped(first),), detail, first.is_per_set, first.is_parameter)
            return self._made.setdefault((op, args, detail), cast)
        if op == first.op == "+" and _is_bias(last) and _is_bias(first.args[1]) and not first.is_parameter:
            # Two biases then take one addition for each element.
            return self.make("+", first.args[0], self.make("+", first.args[1], last))
        if op in ("mean_square", "amax") and first.op == "abs":
            return self.make(op, *first.args, detail=detail)
        if op == "if" and first.op not in COMPARISONS:
            return self.make("if", self.make("!=", first, self.number(0.0)), *args[1:])
        if op == "/" and last.op == "sqrt" and last.is_per_set and last.has(*_SPREADS):
            inverse = self.make("rsqrt", *last.args)
            return inverse if first is self.number(1.0) else self.make("*", first, inverse)
        if op in ("*", "/") and last is self.number(1.0):
            return first
        if op in ("*", "/") and last.op == "number" and (summed := _summed(first)):
            # A sum is a mean times the count, which the program may divide by again.
            mean, count = summed
            return mean if math.isclose(count * last.detail if op == "*" else last.detail / count, 1) else None
        if op == "*":
            return self._product(first, last) or self._product(last, first)
        return None

    def _product(self, value: Expression, factor: Expression) -> Expression | None:
        if factor.op == "sigmoid" and factor.args == (value,):
            return self.make("silu", value)
        if factor.op != "rsqrt":
            return None
        (radicand,) = factor.args
        orders = [radicand.args, radicand.args[::-1]] if radicand.op == "+" else [(radicand, self.number(0.0))]
        for spread, epsilon in orders:
            if epsilon.op == "number" and epsilon.detail >= 0:
                if spread.op == "mean_square" and spread.args == (value,):
                    return self.make("rms", value, epsilon)
                if spread.op == "var" and spread.args == (_uncentred(value),):
                    return self.make("norm", *spread.args, epsilon)
        return None


def _is_bias(value: Expression) -> bool:
    """A number is none, since a program may add and subtract a large one in order to round."""
    return value.is_parameter and value.has("input")


def _is_exact(value: Expression, dtype: torch.dtype) -> bool:
    """Whether rounding it to that type changes nothing."""
    if value.op in ("neg", "abs", "rotate", "amax"):
        return _is_exact(value.args[0], dtype)
    own = value.detail.dtype if value.op == "input" else value.detail if value.op == "cast" else torch.float32
    return dtype in (own, torch.float32)


def _unclamped(value: Expression) -> Expression:
    """Without the clamps that a cast to int8 has of itself."""
    sign = {"min": 1, "max": -1}.get(value.op, 0)
    is_needless = sign and value.args[1].op == "number" and sign * value.args[1].detail >= 127
    return _unclamped(value.args[0]) if is_needless else value


def _least(value: Expression) -> float:
    """A bound from below, for a value that is clamped, or divided by a scale from its own `amax`."""
    if value.op == "number":
        return float(value.detail)
    if value.op in ("max", "min"):
        return (max if value.op == "max" else min)(map(_least, value.args))
    if value.op == "/":
        return -_over(*value.args)
    if value.op == "*":
        return -min(_times(*value.args), _times(*value.args[::-1]))
    return -math.inf


def _over(value: Expression, divisor: Expression) -> float:
    """A bound on the magnitude of value / divisor."""
    op, args = divisor.op, divisor.args
    if op == "amax" and args == (value,):
        return 1.0
    if op == "max":
        return min(_over(value, arg) for arg in args)
    if op in ("*", "/", "+") and (number := _positive(args[1])):
        return _over(value, args[0]) * {"*": 1 / number, "/": number, "+": 1}[op]
    return math.inf


def _times(value: Expression, factor: Expression) -> float:
    """A bound on the magnitude of value * factor."""
    if factor.op == "/" and (number := _positive(factor.args[0])):
        return number * _over(value, factor.args[1])
    if factor.op == "*" and (number := _positive(factor.args[1])):
        return number * _times(value, factor.args[0])
    return math.inf


def _positive(value: Expression) -> float | None:
    return value.detail if value.op == "number" and value.detail > 0 else None


def _uncentred(value: Expression) -> Expression | None:
    """The v of `v - mean(v)`."""
    is_centred = value.op == "-" and value.args[1].op == "mean" and value.args[1].args == value.args[:1]
    return value.args[0] if is_centred else None


def _summed(value: Expression) -> tuple[Expression, float] | None:
    is_sum = value.op == "*" and value.args[0].op in STATISTICS and value.args[1].op == "number"
    return (value.args[0], value.args[1].detail) if is_sum and value.args[1].detail else None
