"""Grows a region, the steps that one formula replaces, from a reduction over its neighbours."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from torch import SymFloat, fx

from mvnorm.torch._match import axes
from mvnorm.torch._match.axes import Layout, Run, finest, flat
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.program import Program, Step
from mvnorm.torch._match.terms import CASTS, FLOATS, MASKS, REDUCTIONS, Term, Unfit, size_of

_BLOCKS = (16, 32, 64, 128)
_MAX_STEPS = 64


class Region:
    """It never changes: `joined` gives a larger one."""

    def __init__(self, program: Program, seed: Step, reduction: Term) -> None:
        self.program, self.setting = program, seed.setting
        layout = axes.fresh(reduction.args[0].shape)
        self._every, self._reduced = flat(layout), flat(tuple(layout[axis] for axis in reduction.detail))
        if not self._reduced:
            raise Unfit("has sets of one element")
        self.members: list[Step] = [seed]
        self.layouts: dict[Term, Layout] = {}
        self._place(reduction.args[0], layout, seed)
        self._place_step(seed)

    @property
    def factors(self) -> Run:
        return finest(self._every)

    @property
    def reduced(self) -> Run:
        """Those that a set spans."""
        return finest(self._reduced)

    def has(self, node: fx.Node) -> bool:
        return self.program.step_of[node] in self.members

    def is_whole(self, term: Term) -> bool:
        return len(flat(self.layouts[term])) == len(self.factors)

    def run_of(self, term: Term) -> Run:
        """The factors that a reduction or a rotation runs along."""
        layout = self.layouts[term.args[0]]
        return flat(layout[-1:] if term.op == "rotate" else tuple(layout[axis] for axis in term.detail))

    def is_over_sets(self, reduction: Term) -> bool:
        return set(self.run_of(reduction)) == set(self.reduced)

    def terms(self) -> list[Term]:
        return [term for step in self.members for term in step.terms]

    def inputs(self) -> list[Term]:
        own = set(terms := self.terms())
        return list(dict.fromkeys(arg for term in terms for arg in term.args if arg not in own))

    def symbols(self) -> dict[Term, fx.Node]:
        """The nodes that hold the numbers that a compiler has as symbols."""
        found = {}
        for step in self.members:
            given = [node for node in step.nodes[0].all_input_nodes if isinstance(example(node), SymFloat)]
            holders = {size_of(example(node)): node for node in given}
            for term in (term for term in step.terms if term.op == "symbol"):
                if term.detail not in holders:
                    raise Unfit("has a number that varies")
                found[term] = holders[term.detail]
        return found

    def outputs(self) -> list[fx.Node]:
        """A view is none: if it is needed, it stays in the graph, and what it views is one."""
        computed = [step for step in self.members if not step.is_view]
        return [node for step in computed for node in step.results if self.outsiders(node)]

    def outsiders(self, node: fx.Node) -> list[Step]:
        """The steps outside that use a node, or a view of it."""
        found = []
        for user in node.users:
            step = self.program.step_of[user]
            if step not in self.members:
                found.append(step)
            elif step.is_view:
                found += self.outsiders(user)
        return found

    def is_derived(self, step: Step) -> bool:
        """Whether a member's values are the formula's work. A view of an input is not."""
        makers = [self.program.step_of[node] for node in step.nodes[0].all_input_nodes]
        return not step.is_view or any(maker in self.members and self.is_derived(maker) for maker in makers)

    def slot(self) -> Step:
        """The member whose place the formula can take: after its inputs are made, and before they change or its
        outputs are needed. Nothing else moves, so the graph's effects keep their order."""
        inputs = self.inputs()
        waiting = [step for node in self.outputs() for step in self.outsiders(node)]
        waiting += [step for term in inputs for step in self.program.writers(term) if step not in self.members]
        deadline = min((step.position for step in waiting), default=math.inf)
        makers = [*map(self.program.maker.get, inputs), *map(self.program.step_of.get, self.symbols().values())]
        ready = max(step.position for step in makers if step)
        slots = [step for step in self.members if not step.is_view and ready < step.position < deadline]
        if not slots:
            raise Unfit("is interrupted by another call")
        return max(slots, key=lambda step: step.position)

    def joined(self, step: Step) -> Region:
        if not step.terms or step.setting != self.setting or len(self.members) == _MAX_STEPS:
            raise Unfit("has a neighbour that formulas lack")
        larger = copy.copy(self)
        larger.members = sorted([*self.members, step], key=lambda member: member.nodes[0])
        larger.layouts = dict(self.layouts)
        larger._place_step(step)
        return larger

    def _place_step(self, step: Step) -> None:
        """Carries the known layouts forward to the step's results, and from those back to all that it reads."""
        results = [term for term in step.results.values() if term in step.terms]
        forward = dict(self.layouts)
        for term in step.terms if not all(result in forward for result in results) else ():
            known = [forward.get(arg) for arg in term.args]
            if term not in forward and (layout := axes.of_result(term, known, self._every)) is not None:
                forward[term] = layout
        for result in results:
            if result not in forward:
                raise Unfit("has a result that does not depend on its sets")
            self._place(result, forward[result], step)
        for term in filter(self.layouts.__contains__, step.terms):
            self._check(term, step)
        for node, result in step.results.items():
            if result in step.terms and example(node).requires_grad and not _has_gradient(step, example(node).dtype):
                raise Unfit("needs a gradient through a quantization")

    def _place(self, term: Term, layout: Layout, step: Step) -> None:
        if not axes.are_same(self.layouts.setdefault(term, layout), layout) or len({*flat(layout)}) < len(flat(layout)):
            raise Unfit("uses one tensor along different axes")
        for arg in term.args if term in step.terms else ():
            if term.op in REDUCTIONS and arg in self.layouts:
                own = self.layouts[arg]
                if not axes.are_same(axes.of_result(term, [own], self._every) or (), layout):
                    raise Unfit("uses one tensor along different axes")
            else:
                own = axes.of_argument(term, layout, arg, self._every)
            self._place(arg, own, step)

    def _check(self, term: Term, step: Step) -> None:
        for arg in term.args:
            is_input = arg not in step.terms and self.program.maker[arg] not in self.members
            if is_input and arg.dtype not in (*FLOATS, *MASKS):
                raise Unfit(f"reads {str(arg.dtype).removeprefix('torch.')}")
        # The compiler fixes an operator's numbers, which suits an epsilon but not a gain that changes with each call.
        if any(arg.op == "symbol" for arg in term.args) and (term.op != "+" or self.is_whole(term)):
            raise Unfit("has a number that varies")
        if term.op in REDUCTIONS:
            run = self.run_of(term)
            is_block = term.op == "amax" and math.prod(factor.size for factor in run) in _BLOCKS
            if not self.is_whole(term.args[0]) or not (self.is_over_sets(term) or is_block):
                raise Unfit("reduces over other axes")


def _has_gradient(step: Step, dtype: object) -> bool:
    return (dtype in FLOATS or dtype not in CASTS) and all(term.op != "amax" for term in step.terms)


def grow(seed: Region, taken: Collection[Step], check: Callable[[Region], object]) -> Region:
    """First over the steps that use its results, and then over those that make its inputs.

    `check` raises `Unfit` for a region that is no formula. A larger one may be, as a comparison needs its choice.
    """
    region = _largest(_downstream(seed, taken), check)
    tried = set(taken)
    while makers := {seed.program.maker[term] for term in region.inputs()} - tried:
        # The latest first, so that all of a step's users have had their turn.
        tried.add(step := max(makers, key=lambda maker: maker.position))
        with suppress(Unfit):
            larger = region.joined(step)
            if step.is_view or _saves_work(region, larger, step):
                check(larger)
                region = larger
    return region


def _saves_work(region: Region, larger: Region, maker: Step) -> bool:
    """A broadcast value that others need is made anyway, and a mask is fewer bytes than what it compares."""
    needed = [term for node, term in maker.results.items() if larger.outsiders(node)]
    is_mask = any(term.dtype in MASKS for term in maker.results.values())
    reads_more = any(map(larger.is_whole, {*larger.inputs()} - {*region.layouts}))
    return all(map(larger.is_whole, needed)) and not (is_mask and reads_more)


def _downstream(seed: Region, taken: Collection[Step]) -> list[Region]:
    history, tried = [seed], {*taken, *seed.members}
    waiting = seed.program.users(seed.members[0]) - tried
    while waiting:
        tried.add(step := min(waiting, key=lambda user: user.position))
        with suppress(Unfit):
            larger = history[-1].joined(step)
            larger.slot()
            history.append(larger)
            waiting |= seed.program.users(step)
        waiting -= tried
    return history


def _largest(history: Iterable[Region], check: Callable[[Region], object]) -> Region:
    first, *others = history
    for region in reversed(others):
        with suppress(Unfit):
            check(region)
            return region
    check(first)
    return first
