"""Writes a region as a formula's text.

Names go by position, so that the layers of a model share one text, and with it one kernel.
"""

import math
import struct
from collections import Counter
from collections.abc import Collection

import torch

from mvnorm.torch._match.algebra import Algebra, Expression
from mvnorm.torch._match.axes import flat
from mvnorm.torch._match.region import Region
from mvnorm.torch._match.terms import CASTS, COMPARISONS, VIEWS, Term
from mvnorm.torch._requirement import VERSION

# How tightly each binds. Whatever is not listed needs no brackets.
_BINDING = {"if": 0, "+": 1, "-": 1, "*": 2, "/": 2, "cast": 3, "neg": 4} | dict.fromkeys(COMPARISONS, 0)
# The function, and the comparisons that find a value beyond the bound, and within it.
_CLAMPS = {"clamp_min": ("max", "<", ">"), "clamp_max": ("min", ">", "<")}


def express(region: Region, outputs: Collection[Term], has_gradient: bool, rounds_all: bool) -> dict[Term, Expression]:
    """An expression for each output.

    A value is rounded to its type where the program converts it, either way, and where it is an output. The other
    intermediate values stay in f32, as they do under Inductor, unless `rounds_all`.
    """
    terms, algebra = region.terms(), Algebra()
    rounded = {*outputs, *(term.args[0] for term in terms if term.op == "cast")}
    rounded |= {term for step in region.members for term in step.results.values() if rounds_all}
    values = {
        term: algebra.input(term, {*flat(region.layouts[term])}.isdisjoint(region.reduced), not region.is_whole(term))
        for term in region.inputs()
    }

    def to_type(value: Expression, dtype: torch.dtype) -> Expression:
        return algebra.make("cast", value, detail=dtype) if dtype in CASTS else value

    def translate(term: Term, *args: Expression) -> Expression:
        if term.op in VIEWS:
            return args[0]
        if term.op == "number":
            return algebra.number(term.detail)
        if term.op == "symbol":
            return algebra.input(term, is_per_set=True, is_parameter=True)
        if term.op == "cast":
            return to_type(args[0], term.dtype)
        if term.op in _CLAMPS:
            return _clamped(algebra, term.op, args[0], args[1], has_gradient)
        if term.op == "amax" and not region.is_over_sets(term):
            return algebra.make("amax", *args, detail=math.prod(factor.size for factor in region.run_of(term)))
        return algebra.make(term.op, *args, detail=term.detail if term.op == "rotate" else None)

    for term in terms:
        value = translate(term, *(values[arg] for arg in term.args))
        values[term] = to_type(value, term.dtype) if term in rounded else value
    return {term: values[term] for term in outputs}


def _clamped(algebra: Algebra, op: str, value: Expression, bound: Expression, has_gradient: bool) -> Expression:
    """At a tie, PyTorch before 2.14 gives the value all the gradient. Later it gets none, or half beside a tensor."""
    function, beyond, within = _CLAMPS[op]
    extreme, favours_value = algebra.make(function, value, bound), VERSION < (2, 14)
    if has_gradient and bound.op == "number":
        return algebra.make("if", algebra.make(beyond if favours_value else f"{beyond}=", value, bound), bound, value)
    if has_gradient and favours_value:
        return algebra.make("if", algebra.make(f"{within}=", value, bound), value, extreme)
    return extreme


class Text:
    def __init__(self, outputs: dict[Term, Expression]) -> None:
        self.inputs: dict[str, Term] = {}
        self.scalars: dict[str, Term] = {}
        self.outputs: dict[str, list[Term]] = {}
        """Several of the program's tensors can be one output."""
        self._counts = Counter[str]()
        self._names: dict[Expression, str] = {}
        self._statements: list[str] = []
        self._stored: dict[Expression, dict[torch.dtype, list[Term]]] = {}
        for term, value in outputs.items():
            self._stored.setdefault(value, {}).setdefault(term.dtype, []).append(term)
        parts = frozenset().union(*(value.parts for value in outputs.values()))
        self._uses = Counter(arg for part in parts for arg in part.args)
        for value in outputs.values():
            self._write(value)

    def __str__(self) -> str:
        return "; ".join(self._statements)

    def _fresh(self, letter: str) -> str:
        self._counts[letter] += 1
        return f"{letter}{self._counts[letter]}"

    def _write(self, value: Expression, binding: int = 0) -> str:
        """Where an operator with this `binding` takes it. First come the statements that it needs."""
        if value in self._names:
            return self._names[value]
        if value.op == "input":
            name = self._fresh("p" if value.is_parameter else "x")
            (self.scalars if value.detail.op == "symbol" else self.inputs)[name] = value.detail
            self._names[value] = name
            text, own = name, 5
        else:
            text, own = self._spell(value), _BINDING.get(value.op, 5)
        for dtype, terms in self._stored.get(value, {}).items():
            self.outputs[name := self._fresh("y")] = terms
            is_rounded = value.op == "cast" and value.detail == dtype
            self._statements.append(f"{name} = {text if is_rounded else _cast(text, own, dtype)}")
            text, own = self._names.setdefault(value, name), 5
        if value not in self._names and value.args and self._uses[value] > 1:
            self._names[value] = self._fresh("v")
            self._statements.append(f"let {self._names[value]} = {text}")
        return self._names.get(value) or _bracketed(text, own, binding)

    def _spell(self, value: Expression) -> str:
        op, args = value.op, value.args
        if op == "number":
            return _number(value.detail)
        if op in COMPARISONS:
            return f"if {self._condition(value)} {{ 1 }} else {{ 0 }}"
        if op == "if":
            return f"if {self._condition(args[0])} {{ {self._write(args[1])} }} else {{ {self._write(args[2])} }}"
        if op == "cast":
            return f"{self._write(args[0], _BINDING[op])} as {CASTS[value.detail]}"
        if op == "neg":
            return f"-{self._write(args[0], 5)}"
        if op in _BINDING:
            return f"{self._write(args[0], _BINDING[op])} {op} {self._write(args[1], _BINDING[op] + 1)}"
        return f"{op}({', '.join([*map(self._write, args), *([str(value.detail)] if value.detail else [])])})"

    def _condition(self, comparison: Expression) -> str:
        # As in Rust, a type before `<` would start a list of generic arguments, so a cast gets brackets.
        left, right = (self._write(arg, 4 if arg.op == "cast" else 1) for arg in comparison.args)
        return f"{left} {comparison.op} {right}"


def _bracketed(text: str, own: int, binding: int) -> str:
    return f"({text})" if own < binding else text


def _cast(text: str, own: int, dtype: torch.dtype) -> str:
    return f"{_bracketed(text, own, _BINDING['cast'])} as {CASTS[dtype]}"


def _number(value: float) -> str:
    """With the fewest digits that give the same f32."""
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    shortest = next(each for each in rounded if struct.pack("f", each) == struct.pack("f", value))
    text = repr(abs(shortest)).removesuffix(".0").replace("e-0", "e-").replace("e+", "e")
    return f"(-{text})" if math.copysign(1, value) < 0 else text
