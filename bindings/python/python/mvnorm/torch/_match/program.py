"""A traced graph as steps, each with terms for its results.

The graph may be Dynamo's, whose calls can work in place and stand for many operators, or one of ATen's operators alone.
A step is one call, which a formula takes whole or not at all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from mvnorm.torch._match import calls
from mvnorm.torch._match.calls import example, storages
from mvnorm.torch._match.recorder import Recorder, opaque, tensors_in
from mvnorm.torch._match.terms import VIEWS, Term, shape_of


@dataclass(eq=False)
class Step:
    nodes: list[fx.Node]
    """The call, and those that only pick its results apart or prepare its arguments."""
    position: int
    setting: object
    """Steps with different settings run under different modes, and stay apart."""
    has_autograd: bool
    """Whether gradients are enabled for it."""
    results: dict[fx.Node, Term] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    """Those that it computes, each after its arguments. There are none if no formula can hold it."""
    operators: list[Any] = field(default_factory=list)
    obstacle: str | None = None
    shows_a_write: bool = False
    """Whether it works in place, and another value than its result changes with that."""

    @property
    def is_view(self) -> bool:
        """A copy counts as one, since it has the same values."""
        return bool(self.terms) and all(term.op in VIEWS for term in self.terms)


class Program:
    def __init__(self, graph: fx.Graph) -> None:
        """Needs the fake mode of the graph's examples to be on. It may change the graph, but not what that computes."""
        self.steps: list[Step] = []
        self.step_of: dict[fx.Node, Step] = {}
        self.maker: dict[Term, Step] = {}
        """For each term that a node holds: the step that made it, or that last wrote to its memory."""
        self.holder: dict[Term, fx.Node] = {}

        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._sharing: dict[object, list[fx.Node]] = defaultdict(list)
        self._writers: dict[object, list[Step]] = defaultdict(list)
        self._values: dict[fx.Node, Any] = {}
        self._rewritten: dict[tuple[fx.Node, Step], Term] = {}

        changes = self._transforms = 0
        has_autograd = torch.is_grad_enabled()
        with torch.no_grad(), calls.following_autocast() as follow:
            for node in graph.nodes:
                follow(node)
                changes += calls.changes_state(node)
                self._transforms += calls.transforms_begun(node)
                has_autograd = node.args[0] if calls.switches_autograd(node) else has_autograd
                self._add(node, (changes, repr(node.meta.get("custom"))), has_autograd)
        is_altered = calls.alteration_test(graph)
        for step in self.steps:
            if any(map(is_altered, step.nodes)):
                step.terms, step.obstacle = [], "has a tensor that gets a hook, or is reshaped or detached in place"

    def users(self, step: Step) -> set[Step]:
        return {self.step_of[user] for node in step.nodes for user in node.users} - {step}

    def writers(self, term: Term) -> list[Step]:
        """The steps that may change a node's term after it was made."""
        everyone = [step for storage in storages(example(self.holder[term])) for step in self._writers[storage]]
        return [step for step in everyone if step.position > self.maker[term].position]

    def _add(self, node: fx.Node, setting: object, has_autograd: bool) -> None:
        if calls.is_item(node):
            step = self.step_of[node.args[0]]
            step.nodes.append(node)
            value = self._values[node.args[0]][node.args[1]]
        else:
            step = Step([node], self._positions[node], setting, has_autograd)
            self.steps.append(step)
            value = self._run(node, step)
        self.step_of[node], self._values[node] = step, value
        for storage in storages(example(node)):
            self._sharing[storage].append(node)
        if isinstance(value, Term):
            self.maker[value], self.holder[value] = step, node
            step.results[node] = value

    def _run(self, node: fx.Node, step: Step) -> Any:
        """Gives a term in place of each tensor of its result."""
        recorded = self._record(node) if not self._transforms and calls.can_be_recorded(node) else None
        if recorded is None:
            for storage in storages(calls.may_write(node)):
                self._writers[storage].append(step)
            return _for_tensors(opaque, example(node))

        recorder, result = recorded
        step.operators, step.obstacle = recorder.operators, recorder.obstacle
        # Even a call that returns its argument gives a term of its own.
        value = _for_tensors(lambda tensor: recorder.term(tensor).reshape(shape_of(tensor)), result)
        written = storages(recorder.written) & storages(calls.arguments(node))
        step.shows_a_write = bool(written) and not self._could_be_out_of_place(node, result, written)
        if not step.shows_a_write:
            self._hold(step, _used(node, value))
        for storage in written:
            self._writers[storage].append(step)
        return value

    def _record(self, node: fx.Node) -> tuple[Recorder, Any] | None:
        inputs = [each for each in node.all_input_nodes if isinstance(example(each), Tensor)]
        # Two nodes can hold one tensor, and then have the same values.
        recorder = Recorder([(example(each), self._read(each)) for each in inputs])
        try:
            with recorder:
                result = calls.call(node)
        except Exception:  # The tracer ran it under some state that is not set here. It stays as it is.
            return None
        return (recorder, result) if _forms(result) == _forms(example(node)) else None

    def _read(self, node: fx.Node) -> Term:
        term: Term = self._values[node]
        if writers := self.writers(term):
            last = max(writers, key=lambda step: step.position)
            term = self._rewritten.setdefault((node, last), opaque(example(node)))
            self.maker[term], self.holder[term] = last, node
        return term

    def _could_be_out_of_place(self, node: fx.Node, result: object, written: set[object]) -> bool:
        """Whether only its own result shows what it wrote, once later calls use that in place of its argument."""
        sharing = [each for storage in written for each in self._sharing[storage]]
        if storages(result) != written or any(each.op in ("placeholder", "get_attr") for each in sharing):
            return False

        def is_later(user: fx.Node) -> bool:
            return self._positions[user] > self._positions[node]

        for each in sharing:
            if example(each) is result:
                each.replace_all_uses_with(node, is_later)
        return not any(is_later(user) for each in sharing for user in each.users)

    def _hold(self, step: Step, results: Iterable[Term]) -> None:
        """Gives the step its terms, if formulas have them all."""
        terms = list(self._own_terms(results, set()))
        if any(term.op in ("tensor", "part", "round") for term in terms):
            return
        reads_past = any(term.op == "rotate" or (term.op == "cast" and term.dtype == torch.int8) for term in terms)
        if not reads_past or self._absorb(step, {arg for term in terms for arg in term.args}):
            step.terms = terms

    def _absorb(self, step: Step, ends: set[Term]) -> bool:
        """Makes the calls that cut, negate or round its arguments a part of the step, unless anything else could tell.

        `ends` are the terms that the step reads in place of their results.
        """
        call = step.nodes[0]
        given = [self._read(node) for node in call.all_input_nodes if isinstance(example(node), Tensor)]
        skipped = set(self._makers(given, ends))
        nodes = sorted(node for each in skipped for node in each.nodes)
        writers = {writer for end in ends & self.holder.keys() for writer in self.writers(end)}
        if writers - skipped or any(each.shows_a_write or each.setting != step.setting for each in skipped):
            return False
        if any(user is not call and user not in nodes for node in nodes for user in node.users):
            return False
        for node in nodes:
            call.prepend(node)
            self.step_of[node] = step
        step.nodes += nodes
        for each in skipped:
            self.steps.remove(each)
        for storage in storages([*map(example, nodes)]):
            self._writers[storage] = [step if each in skipped else each for each in self._writers[storage]]
        return True

    def _own_terms(self, terms: Iterable[Term], seen: set[Term]) -> Iterator[Term]:
        for term in terms:
            if term not in seen and term not in self.holder:
                seen.add(term)
                yield from self._own_terms(term.args, seen)
                yield term

    def _makers(self, terms: Iterable[Term], ends: set[Term]) -> Iterator[Step]:
        """Of the terms and of what they depend on, back to the ends."""
        for term in terms:
            if term not in ends:
                yield from [self.maker[term]] if term in self.maker else []
                yield from self._makers(term.args, ends)


def _for_tensors(function: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_for_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def _forms(value: object) -> list[object]:
    return [(shape_of(tensor), tensor.dtype) for tensor in tensors_in(value)]


def _used(node: fx.Node, value: Any) -> list[Term]:
    """Those of a call's terms that the graph needs. A tuple that is passed on whole cannot be replaced."""
    if isinstance(value, Term):
        return [value]
    if not isinstance(value, list) or not all(map(calls.is_item, node.users)):
        return []
    return [value[user.args[1]] for user in node.users if user.users and isinstance(value[user.args[1]], Term)]
