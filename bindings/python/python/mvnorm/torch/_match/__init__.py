"""Finds the normalizations in a traced graph, and writes each with its neighbours as a formula.

```text
graph  →  steps with terms  →  a region round each reduction  →  its frame, and its text
          program, rules       region, axes                       frame, algebra, text
```
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from mvnorm.torch._match.algebra import Expression
from mvnorm.torch._match.calls import arguments, example
from mvnorm.torch._match.frame import Frame, Port
from mvnorm.torch._match.program import Program, Step
from mvnorm.torch._match.recorder import tensors_in
from mvnorm.torch._match.region import Region, grow
from mvnorm.torch._match.terms import STATISTICS, Shape, Term, Unfit
from mvnorm.torch._match.text import Text, express

__all__ = ["Match", "Matcher", "Miss", "Port"]


@dataclass(frozen=True)
class Miss:
    """A norm that no formula holds."""

    node: fx.Node
    reason: str


@dataclass(frozen=True)
class Match:
    node: fx.Node
    """The call that holds its first reduction."""
    text: str
    shape: Shape
    axes: tuple[int, ...]
    """Those that a set spans. With `groups`, it spans only a part of the first, which is axis 1."""
    groups: int | None
    inputs: dict[str, Port]
    scalars: dict[str, fx.Node]
    """The numbers that a compiler has as symbols."""
    outputs: dict[str, list[Port]]
    operations: frozenset[str]
    has_gradient: bool
    views: frozenset[fx.Node]
    """Those of its results that the region passed through. They stay, if needed, and must follow the formula."""
    region: Region = field(repr=False)

    @property
    def lead(self) -> Port:
        """The text's first input with the whole shape, whose layout the outputs get."""
        return next(port for port in self.inputs.values() if port.shape == self.shape)

    @property
    def results(self) -> list[Port]:
        return [port for ports in self.outputs.values() for port in ports]


class Matcher:
    """Iterating gives the norms in order. Whoever replaces a match must `take` it before asking for the next."""

    def __init__(self, graph: fx.Graph, rounds_all: bool = False) -> None:
        """Needs the fake mode of the graph's examples to be on. With `rounds_all`, every step rounds to its type."""
        self.program, self._rounds_all = Program(graph), rounds_all
        self._spent: set[Step] = set()

    def __iter__(self) -> Iterator[Match | Miss]:
        for step in self.program.steps:
            reduction = next((term for term in step.terms if term.op in STATISTICS), None)
            try:
                if step.obstacle and not step.terms and _is_named_as_a_norm(step):
                    raise Unfit(step.obstacle)
                if reduction and step not in self._spent and (match := self._match(step, reduction)):
                    yield match
            except Unfit as unfit:
                if _is_named_as_a_norm(step) or isinstance(unfit, _Exposed):
                    yield Miss(step.nodes[0], str(unfit))

    def take(self, match: Match) -> fx.Node:
        """Gives the node whose place the formula takes."""
        region, slot = match.region, match.region.slot()
        self._spent.update(step for step in region.members if not step.is_view)
        for step in filter(region.is_derived, region.members):
            step.position = max(step.position, slot.position) if step.is_view else slot.position
        return slot.nodes[0]

    def _check(self, region: Region) -> None:
        frame = Frame(region)
        if _has_gradient(frame) and any(_hides_a_stop(region, step) for step in region.members):
            raise Unfit("uses a value whose gradient PyTorch stops")
        # Whether a formula's cast can stand for the program's depends on the values that reach it.
        if any(term.dtype == torch.int8 for term in region.terms()):
            express(region, frame.outputs, _has_gradient(frame), self._rounds_all)

    def _match(self, seed: Step, reduction: Term) -> Match | None:
        region = grow(Region(self.program, seed, reduction), self._spent, self._check)
        frame = Frame(region)
        has_gradient = _has_gradient(frame)
        values = express(region, frame.outputs, has_gradient, self._rounds_all)
        if not any(value.divides_by_a_spread for value in values.values()):
            return None
        self._spent.update(step for step in region.members if any(term.op in STATISTICS for term in step.terms))
        _check_privacy(region, values)
        text = Text(values)
        return Match(
            node=seed.nodes[0],
            text=str(text),
            shape=frame.shape,
            axes=frame.axes,
            groups=frame.groups,
            inputs={name: frame.inputs[term] for name, term in text.inputs.items()},
            scalars={name: region.symbols()[term] for name, term in text.scalars.items()},
            outputs={name: [frame.outputs[term] for term in terms] for name, terms in text.outputs.items()},
            operations=frozenset(part.op for value in values.values() for part in value.parts),
            has_gradient=has_gradient,
            views=frozenset(step.nodes[0] for step in region.members if step.is_view and region.is_derived(step)),
            region=region,
        )


def _has_gradient(frame: Frame) -> bool:
    return any(example(port.node).requires_grad for port in frame.outputs.values())


def _hides_a_stop(region: Region, step: Step) -> bool:
    """PyTorch takes no gradient through a fused norm's statistics, say. A formula stops only at a comparison."""
    stopped = [
        node for node, term in step.results.items() if term.dtype != torch.bool and not example(node).requires_grad
    ]
    reads_tracked = any(tensor.requires_grad for tensor in tensors_in(arguments(step.nodes[0])))
    return reads_tracked and any(region.has(user) for node in stopped for user in node.users)


class _Exposed(Unfit):
    pass


def _check_privacy(region: Region, values: dict[Term, Expression]) -> None:
    """Only a call that returns its statistics beside its result, as BatchNorm's does, may hand them on."""
    for term, value in values.items():
        others = [each for each in region.program.maker[term].results.values() if each is not term]
        is_beside = any(each in region.layouts and region.is_whole(each) for each in others)
        if value.has(*STATISTICS) and not value.is_normalized and not is_beside:
            raise _Exposed("has an intermediate value that another call uses or changes")


def _is_named_as_a_norm(step: Step) -> bool:
    names = [operator.overloadpacket.__name__ for operator in step.operators]
    return any(name.endswith(("_norm", "_norm_legit")) or name.startswith(("var", "std")) for name in names)
