"""Follows a formula's axes through the reshapes, permutations and broadcasts of a program.

The tensor that a norm reduces is cut into *factors*, finely enough that each axis of every tensor near it is a run of
them. A tensor's *layout* has that run for each of its axes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mvnorm.torch._match.terms import REDUCTIONS, Shape, Size, Term, Unfit, quotient

_MISMATCH = "has axes that do not line up"


@dataclass(eq=False)
class Factor:
    size: Size
    halves: tuple[Factor, ...] = ()
    """The outer and the inner, once a reshape has cut it."""


Run = tuple[Factor, ...]
Layout = tuple[Run, ...]


def finest(factors: Iterable[Factor]) -> Run:
    return tuple(leaf for factor in factors for leaf in (finest(factor.halves) or (factor,)))


def flat(layout: Layout) -> Run:
    return finest(factor for run in layout for factor in run)


def are_same(first: Layout, second: Layout) -> bool:
    return list(map(finest, first)) == list(map(finest, second))


def fresh(shape: Shape) -> Layout:
    return tuple(() if size == 1 else (Factor(size),) for size in shape)


def deal(factors: Sequence[Factor], shape: Sequence[Size]) -> Layout:
    """Hands out the factors in order, cutting one where an axis ends inside it."""
    left = list(reversed(finest(factors)))

    def run(size: Size) -> Iterator[Factor]:
        while size != 1:
            if not left:
                raise Unfit(_MISMATCH)
            factor = left.pop()
            if (rest := quotient(size, factor.size)) is not None:
                size = rest
                yield factor
            elif (inner := quotient(factor.size, size)) is not None:
                factor.halves = Factor(size), Factor(inner)
                left.extend(reversed(factor.halves))
            else:
                raise Unfit(_MISMATCH)

    layout = tuple(tuple(run(size)) for size in shape)
    if left:
        raise Unfit(_MISMATCH)
    return layout


def of_result(term: Term, known: Sequence[Layout | None], every: Run) -> Layout | None:
    """From the layouts of those of its arguments that have one. `every` is all the formula's factors."""
    given = [layout for layout in known if layout is not None]
    if not given:
        return None
    if term.op == "reshape":
        return deal(flat(given[0]), term.shape)
    if term.op == "permute":
        return tuple(given[0][axis] for axis in term.detail)
    if term.op in REDUCTIONS:
        return tuple(() if axis in term.detail else run for axis, run in enumerate(given[0]))
    padded = [((),) * (len(term.shape) - len(layout)) + layout for layout in given]
    return _completed(tuple(next(filter(None, runs), ()) for runs in zip(*padded, strict=True)), term.shape, every)


def of_argument(term: Term, layout: Layout, argument: Term, every: Run) -> Layout:
    """From the layout of the term."""
    if term.op == "reshape":
        return deal(flat(layout), argument.shape)
    if term.op == "permute":
        return tuple(layout[term.detail.index(axis)] for axis in range(len(layout)))
    if term.op in REDUCTIONS:
        return _completed(layout, argument.shape, every)
    runs = layout[len(layout) - len(argument.shape) :]
    return tuple(() if size == 1 else run for size, run in zip(argument.shape, runs, strict=True))


def _completed(layout: Layout, shape: Shape, every: Run) -> Layout:
    """Gives the axes that have no run yet the factors that are missing."""
    sizes = [1 if run else size for run, size in zip(layout, shape, strict=True)]
    if all(size == 1 for size in sizes):
        return layout
    present = flat(layout)
    dealt = deal([factor for factor in finest(every) if factor not in present], sizes)
    return tuple(run or new for run, new in zip(layout, dealt, strict=True))
