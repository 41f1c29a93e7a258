"""Pairs matches that one call can compute: one formula on adjacent slices, such as query heads and key heads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import fx

from mvnorm.torch._match import Match, Port
from mvnorm.torch._match.terms import Shape, Term

_MAX_NAMES = 24


@dataclass(frozen=True)
class Siblings:
    first: Match
    second: Match
    axis: int
    """The one of the formula's along which the second follows the first."""
    whole: fx.Node
    span: tuple[int, int, int]
    """The axis of the whole, and the start and the stop of both slices together."""
    differing: tuple[str, ...]
    """The broadcast inputs that each has for itself, such as a weight."""

    @property
    def shape(self) -> Shape:
        sizes = enumerate(zip(self.first.shape, self.second.shape, strict=True))
        return tuple(own + other if axis == self.axis else own for axis, (own, other) in sizes)

    @property
    def text(self) -> str:
        """A mask along the axis chooses between the inputs that differ."""
        choices = (f"let {name} = if is_first != 0 {{ {name}a }} else {{ {name}b }}; " for name in self.differing)
        return "".join(choices) + self.first.text


def siblings(first: Match, second: Match, slot: fx.Node) -> Siblings | None:
    """The call would take the first's `slot`."""
    if not (_is_simple(first) and _is_simple(second)) or _kind(first) != _kind(second):
        return None
    low, high = _slice(first), _slice(second)
    if not low or not high or low.args != high.args:
        return None
    (dim, start, middle, step), (*where, stop, other_step) = low.detail, high.detail
    axis = _axis(first, low)
    if (where, step, other_step) != ([dim, middle], 1, 1) or axis is None or axis != _axis(second, high):
        return None
    if any(
        own != other for index, (own, other) in enumerate(zip(first.shape, second.shape, strict=True)) if index != axis
    ):
        return None

    program, differing = first.region.program, []
    for name, port in first.inputs.items():
        other = second.inputs[name]
        if port is not first.lead:
            maker = program.step_of[other.node]
            is_ready = maker.position < program.step_of[slot].position and not program.writers(
                maker.results[other.node]
            )
            if not is_ready or port.shape[axis] != 1 or port.shape != other.shape:
                return None
            differing += [name] if _view(port) != _view(other) else []
    if len(first.inputs) + len(first.outputs) + len(differing) >= _MAX_NAMES or low.args[0] not in program.holder:
        return None
    # A formula's input may be a copy of the slice, whereas the call reads the whole.
    if program.writers(low.args[0]):
        return None
    return Siblings(first, second, axis, program.holder[low.args[0]], (dim, start, stop), tuple(differing))


def _is_simple(match: Match) -> bool:
    ports = [*match.inputs.values(), *match.results]
    are_whole = all(port.shape == match.shape and _is_in_order(port) for port in (match.lead, *match.results))
    return are_whole and not (
        match.has_gradient or match.groups or match.scalars or any(p.is_overwritten for p in ports)
    )


def _is_in_order(port: Port) -> bool:
    return list(port.order) == sorted(port.order)


def _kind(match: Match) -> tuple[object, ...]:
    return match.text, match.axes, len(match.shape), match.region.setting


def _view(port: Port) -> tuple[object, ...]:
    return port.node, port.pieces, port.order


def _slice(match: Match) -> Term | None:
    term = match.region.program.step_of[match.lead.node].results[match.lead.node]
    while term.op == "reshape":
        term = term.args[0]
    return term if term.op == "part" else None


def _axis(match: Match, part: Term) -> int | None:
    """The kept axis that begins where the slice's own does."""
    elements = math.prod(part.shape[part.detail[0] :])
    kept = (axis for axis, size in enumerate(match.shape) if axis not in match.axes and isinstance(size, int))
    return max((axis for axis in kept if math.prod(match.shape[axis:]) == elements), default=None)
