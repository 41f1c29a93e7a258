"""A region's shape and sets as mvn takes them, and the views that give each tensor that shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, fx

from mvnorm.torch._match.axes import Factor, Layout, Run, finest, flat
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.region import Region
from mvnorm.torch._match.terms import CASTS, Shape, Size, Term, Unfit, plain
from mvnorm.torch._signature import usual

_MAX_RANK = 8
_MAX_TENSORS = 19  # with gradients, each of which needs a name too


@dataclass(frozen=True, eq=False)
class Port:
    """A tensor of the program, which the formula sees as `reshape(pieces).permute(order).reshape(shape)`."""

    node: fx.Node
    pieces: Shape
    order: tuple[int, ...]
    shape: Shape
    outwards: tuple[int, ...]
    """The formula's axes along which it varies, from the innermost in memory."""
    is_overwritten: bool
    """Whether a later call may write to its memory."""


class Frame:
    """Its axes are the region's factors, with neighbours merged unless some tensor keeps them apart."""

    def __init__(self, region: Region) -> None:
        region.slot()
        self._region, program = region, region.program
        inputs = {term: region.layouts[term] for term in region.inputs()}
        outputs = {node: program.step_of[node].results[node] for node in region.outputs()}
        if not outputs or any(term.dtype not in CASTS for term in outputs.values()):
            raise Unfit("has no result of a type that formulas write")
        if len(inputs) + len(outputs) > _MAX_TENSORS or not any(map(region.is_whole, inputs)):
            raise Unfit("has too many tensors, or none as large as its sets")

        # An input is merged only within an axis of its own. An output is new, so it only has to be dense.
        runs = [finest(run) for layout in inputs.values() for run in layout]
        output_runs = [_in_memory(example(node), region.layouts[term]) for node, term in outputs.items()]
        along_last = [region.run_of(term) for term in region.terms() if _runs_along_last(region, term)]
        blocks = {run[0] for run in along_last}
        # In the order of an input's, so that it needs no permutation. A rotation or a block fixes the last axis.
        lead = next(filter(region.is_whole, inputs))
        self._factors = region.factors if along_last else flat(inputs[lead])
        self._axes = _merged(self._factors, region.reduced, runs, output_runs, blocks)
        last = self._axes[-1]
        if any(last[-len(run) :] != run or run[0] not in region.reduced for run in along_last):
            raise Unfit("has a rotation or a block along an axis that is not its last")

        is_whole = not along_last and all(map(region.is_whole, outputs.values()))
        self.groups = self._join_groups([*runs, *output_runs]) if is_whole else None
        if self.groups is None:
            self._axes = _padded(self._axes, lead.shape)
        self.shape: Shape = tuple(map(_size, self._axes))
        self.axes = tuple(index for index, axis in enumerate(self._axes) if {*axis} & {*region.reduced})
        if len(self.shape) > _MAX_RANK:
            raise Unfit("has too many axes")
        self.inputs = {term: self._port(program.holder[term], term) for term in inputs}
        self.outputs = {term: self._port(node, term) for node, term in outputs.items()}

    def _join_groups(self, runs: Sequence[Run]) -> int | None:
        """If the sets are groups of an image's channels, gives the channels one axis again, and counts the groups."""
        kept = [axis for axis in self._axes if axis[0] not in self._region.reduced]
        if not 1 <= len(kept) <= 2 or self._axes[: len(kept)] != kept or len(self._axes) < len(kept) + 2:
            return None
        *batch, groups, width = self._axes[: len(kept) + 1]
        if not isinstance(_size(groups), int) or not all(_keeps_together(run, groups[-1], width[0]) for run in runs):
            return None
        self._axes = [*(batch or [()]), groups + width, *self._axes[len(kept) + 1 :]]
        return int(_size(groups))

    def _port(self, node: fx.Node, term: Term) -> Port:
        layout = self._region.layouts[term]
        axis_of = {factor: index for index, axis in enumerate(self._axes) for factor in axis}
        pieces = _joined(flat(layout), lambda *pair: pair in pairwise(self._axes[axis_of[pair[0]]]))
        order = sorted(range(len(pieces)), key=lambda index: self._factors.index(pieces[index][0]))
        outwards = dict.fromkeys(axis_of[factor] for factor in reversed(_in_memory(example(node), layout)))
        writers = [step for step in self._region.program.writers(term) if step not in self._region.members]
        shape = tuple(_size(tuple(factor for factor in axis if factor in flat(layout))) for axis in self._axes)
        return Port(node, tuple(map(_size, pieces)), tuple(order), shape, tuple(outwards), bool(writers))


def _padded(axes: list[Run], like: Shape) -> list[Run]:
    """With axes of one element, where a tensor has them or else in front, so that tensors seldom need a view."""
    if [*map(_size, axes)] != [size for size in like if size != 1] or like[-1] == 1:
        return [()] * (len(like) - len(axes)) + axes
    remaining = iter(axes)
    return [() if size == 1 else next(remaining) for size in like]


def _runs_along_last(region: Region, term: Term) -> bool:
    return term.op == "rotate" or (term.op == "amax" and not region.is_over_sets(term))


def _in_memory(tensor: Tensor, layout: Layout) -> Run:
    """Its factors, from the outermost. An axis that is broadcast comes first."""
    strides = [usual(stride) or math.inf for stride in tensor.stride()]
    return flat(tuple(layout[axis] for axis in sorted(range(len(layout)), key=lambda axis: -strides[axis])))


def _keeps_together(run: Run, outer: Factor, inner: Factor) -> bool:
    return (outer, inner) in pairwise(run) or (outer not in run and inner not in run)


def _merged(factors: Run, reduced: Run, inputs: list[Run], outputs: list[Run], blocks: set[Factor]) -> list[Run]:
    """`blocks` has the first factor of each block."""

    def can_merge(outer: Factor, inner: Factor) -> bool:
        # An output with a value for each block lacks the block's own factors.
        runs = inputs + [run for run in outputs if inner in run or inner not in blocks]
        return (outer in reduced) == (inner in reduced) and all(_keeps_together(run, outer, inner) for run in runs)

    return _joined(factors, can_merge)


def _joined(factors: Run, belong_together: Callable[[Factor, Factor], bool]) -> list[Run]:
    runs: list[Run] = []
    for factor in factors:
        runs += [(*runs.pop(), factor) if runs and belong_together(runs[-1][-1], factor) else (factor,)]
    return runs


def _size(run: Run) -> Size:
    return plain(math.prod(factor.size for factor in run))
