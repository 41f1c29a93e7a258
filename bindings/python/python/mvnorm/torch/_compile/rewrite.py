"""Puts a call of `mvnorm::evaluate` in the place of each match."""

import operator
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, fx

from mvnorm._native import Error
from mvnorm.torch import _signature
from mvnorm.torch._compile.builder import Builder, aten
from mvnorm.torch._compile.launch import first_of, laid_out, order_of
from mvnorm.torch._compile.policy import only_views, readers
from mvnorm.torch._compile.siblings import Siblings, siblings
from mvnorm.torch._match import Match, Port
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.program import Step
from mvnorm.torch._match.terms import Shape, Term, shape_of, size_of

Order = tuple[int, ...]

_UNUSED_EPSILON = 1e-5  # Each norm in the text has its own.


def rehearse(match: Match) -> None:
    """Raises `mvnorm.Error` unless the runtime takes the formula, and makes of it what the program has."""
    build = Builder(match.region.slot().nodes[0])
    tensors = {name: example(_input(build, match, port, port.node)) for name, port in match.inputs.items()}
    build.erase()
    signature = _signature.of_tensors(match.text, _sets(match), tensors)
    for name, (port, *_) in match.outputs.items():
        if tuple(map(size_of, signature.outputs[name].shape)) != port.shape:
            raise Error(f"{name} would have another shape")
    if match.has_gradient:
        seeded = [name for name, ports in match.outputs.items() if any(example(it.node).requires_grad for it in ports)]
        wanted = [name for name, port in match.inputs.items() if example(port.node).requires_grad]
        signature.derivation.step(tuple(seeded), tuple(wanted), True).allowed()


class _Freedom(NamedTuple):
    """How an output may lie, whatever PyTorch's strides for it are. An order lists the axes from the outermost."""

    orders: set[Order] | None
    """Those that its users ask for, or None if one of them needs PyTorch's."""
    copies: dict[fx.Node, set[Order]]
    """The program's copies of it that only convolutions read, with the orders that those ask for."""

    def allows(self, order: Order) -> bool:
        return self.orders is not None and self.orders <= {order}


class Rewriter:
    def __init__(self, may_keep_layouts: bool) -> None:
        """With `may_keep_layouts`, the graph's results may keep channels_last where PyTorch's norms drop it."""
        self._may_keep_layouts = may_keep_layouts
        self._replaced: dict[fx.Node, fx.Node] = {}
        self._erased: set[fx.Node] = set()

    def replace(self, matches: Sequence[tuple[Match, fx.Node]]) -> None:
        """Each match comes with the node whose place it takes."""
        # Before any call changes the graph that the matches describe.
        free = {port: self._freedom(match, port) for match, _ in matches for port in match.results}
        joined = self._joined(matches)
        results: dict[int, list[fx.Node]] = {}
        for index, (match, slot) in enumerate(matches):
            build = Builder(slot)
            with torch.set_grad_enabled(match.has_gradient):
                if index in joined:
                    results[index], results[index + 1] = self._call_for_both(build, joined[index])
                is_sliced = index in results
                for ports, node in zip(
                    match.outputs.values(), results.get(index) or self._call(build, match), strict=True
                ):
                    self._deliver(build, match, ports, node, free, is_sliced)
            self._clear(match, slot)

    def _call(self, build: Builder, match: Match) -> list[fx.Node]:
        inputs = {name: self._input(build, match, port) for name, port in match.inputs.items()}
        return _evaluate(build, match, match.text, inputs)

    def _call_for_both(self, build: Builder, both: Siblings) -> tuple[list[fx.Node], list[fx.Node]]:
        first, second, axis, inputs = both.first, both.second, both.axis, {}
        sliced = build.call(aten.slice.Tensor, self._replaced.get(both.whole, both.whole), *both.span)
        for name, port in first.inputs.items():
            if name in both.differing:
                inputs[f"{name}a"] = self._input(build, first, port)
                inputs[f"{name}b"] = self._input(build, second, second.inputs[name])
            else:
                inputs[name] = (
                    build.reshape(sliced, both.shape) if port is first.lead else self._input(build, first, port)
                )
        count, end = first.shape[axis], both.shape[axis]
        if both.differing:
            inputs["is_first"] = build.call(first_of, sliced, count, [end, *[1] * (len(both.shape) - axis - 1)])
        results = _evaluate(build, first, both.text, inputs)
        return (
            [build.call(aten.slice.Tensor, node, axis, 0, count) for node in results],
            [build.call(aten.slice.Tensor, node, axis, count, end) for node in results],
        )

    def _input(self, build: Builder, match: Match, port: Port) -> fx.Node:
        return _input(build, match, port, self._replaced.get(port.node, port.node))

    def _deliver(
        self,
        build: Builder,
        match: Match,
        ports: list[Port],
        result: fx.Node,
        free: dict[Port, _Freedom],
        is_sliced: bool,
    ) -> None:
        for port in ports:
            node, order = _output(build, port, result), order_of(example(port.node))
            own = order_of(example(node))
            if not (_is_only_returned(port) if is_sliced else own == order or free[port].allows(own)):
                node = build.call(laid_out, node, list(order))
            elif port is not ports[0] or (port.is_overwritten and match.has_gradient):
                node = build.call(aten.clone.default, node)
            self._replaced[port.node] = node
            port.node.replace_all_uses_with(node)
            for copy, orders in free[port].copies.items():
                if orders == {order_of(example(node))}:
                    copy.replace_all_uses_with(node)
                    self._erase(copy)

    def _joined(self, matches: Sequence[tuple[Match, fx.Node]]) -> dict[int, Siblings]:
        """By the index of the first. Their results are slices, which Inductor would copy if they were returned."""
        joined: dict[int, Siblings] = {}
        for index, ((first, slot), (second, later)) in enumerate(pairwise(matches)):
            ports = [*first.results, *second.results]
            returned = [port for port in ports if _is_returned(first, port.node)]
            needs_no_copy = not returned or (self._may_keep_layouts and all(map(_is_only_returned, returned)))
            if index - 1 not in joined and slot < later and needs_no_copy and (both := siblings(first, second, slot)):
                joined[index] = both
        return joined

    def _clear(self, match: Match, slot: fx.Node) -> None:
        """Erases what the formula has replaced. A view of its results that is still needed moves behind it."""
        last = slot.prev
        # Several matches can have passed through one view.
        members = {node for step in match.region.members for node in step.nodes} - self._erased
        early = {node for node in match.views & members if node < slot}
        for node in sorted(members, reverse=True):
            if not node.users:
                self._erase(node)
            elif node in early:
                last.append(node)

    def _erase(self, node: fx.Node) -> None:
        self._erased.add(node)
        node.graph.erase_node(node)

    def _freedom(self, match: Match, port: Port) -> _Freedom:
        program = match.region.program
        # PyTorch's InstanceNorm, and before 2.15 its GroupNorm on a GPU, make a contiguous copy unasked.
        copies = [step.is_view for step in match.region.members if _changes_layout(step.nodes[0])]
        may_leave = self._may_keep_layouts and len(match.axes) > 1 and not any(copies)
        may_leave &= shape_of(example(match.lead.node)) == shape_of(example(port.node))
        # A gradient comes with PyTorch's strides, and autograd would copy it to any others.
        may_leave &= not match.has_gradient

        def orders(users: Iterable[fx.Node], may_leave: bool) -> set[Order] | None:
            ends = [end for user in users for end in ends_of(user) if not (may_leave and end.op == "output")]
            are_convolutions = all(aten.convolution.default in program.step_of[end].operators for end in ends)
            return {order_of(example(end)) for end in ends} if are_convolutions else None

        def ends_of(user: fx.Node) -> list[fx.Node]:
            step = program.step_of[user]
            passes = step.is_view and _keeps_axes(step.terms, example(port.node))
            return [end for later in user.users for end in ends_of(later)] if passes else [user]

        users = [user for user in port.node.users if user in match.views or not match.region.has(user)]
        needless = [user for user in users if _only_copies(program.step_of[user], port) and not port.is_overwritten]
        return _Freedom(orders(users, may_leave), {user: orders([user], False) or set() for user in needless})


def _evaluate(build: Builder, match: Match, text: str, inputs: dict[str, fx.Node]) -> list[fx.Node]:
    if match.region.members[0].has_autograd and not match.has_gradient:
        # Autograd would give the outputs a gradient, where the program's comparison or cast has none.
        inputs = {
            name: build.call(torch.detach, it) if example(it).requires_grad else it for name, it in inputs.items()
        }
    values = " ".join([*inputs, *match.scalars]), [*inputs.values()], [*match.scalars.values()]
    results = build.call(torch.ops.mvnorm.evaluate.default, text, *values, *_sets(match), match.has_gradient)
    return [build.call(operator.getitem, results, index) for index in range(len(match.outputs))]


def _is_only_returned(port: Port) -> bool:
    return all(user.op == "output" for user in port.node.users)


def _is_returned(match: Match, node: fx.Node) -> bool:
    return any(step.nodes[0].op == "output" for step in readers(match.region.program, node, only_views))


def _changes_layout(node: fx.Node) -> bool:
    before, after = example(node.all_input_nodes[0]), example(node)
    is_alike = isinstance(before, Tensor) and isinstance(after, Tensor) and shape_of(before) == shape_of(after)
    return is_alike and order_of(before) != order_of(after)


def _only_copies(step: Step, port: Port) -> bool:
    (node, *others), original = step.nodes, example(port.node)
    is_alike = step.is_view and not others and _keeps_axes(step.terms, original)
    return is_alike and node.args[0] is port.node and example(node).requires_grad == original.requires_grad


def _keeps_axes(terms: Sequence[Term], tensor: Tensor) -> bool:
    return all(term.op == "reshape" and term.shape == shape_of(tensor) for term in terms)


def _sets(match: Match) -> _signature.Sets:
    return None if match.groups else list(match.axes), match.groups, 1, _UNUSED_EPSILON, False


def _input(build: Builder, match: Match, port: Port, node: fx.Node) -> fx.Node:
    if port.is_overwritten and match.has_gradient:
        node = build.call(aten.clone.default, node)  # The backward step may need it as it was.
    if list(port.order) != sorted(port.order):
        node = build.call(aten.permute.default, build.reshape(node, port.pieces), list(port.order))
    return build.reshape(node, _shortest(match, port))


def _shortest(match: Match, port: Port) -> Shape:
    """An input's shape without the axes that broadcasting supplies, so that a weight needs no view."""
    varying = [axis for axis, size in enumerate(port.shape) if size != 1]
    if match.groups:
        return port.shape[1:2] if varying == [1] else port.shape
    return port.shape if port.shape == match.shape else port.shape[min(varying, default=len(port.shape)) :]


def _output(build: Builder, port: Port, node: fx.Node) -> fx.Node:
    original = example(port.node)
    if list(port.order) != sorted(port.order):
        node = build.reshape(node, [port.pieces[index] for index in port.order])
        node = build.call(aten.permute.default, node, [*map(port.order.index, range(len(port.order)))])
    node = build.reshape(node, shape_of(original))
    return build.call(torch.detach, node) if example(node).requires_grad and not original.requires_grad else node
