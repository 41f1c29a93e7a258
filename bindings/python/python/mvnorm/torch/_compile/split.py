"""Splits the calls that bundle a norm's neighbour with other work, so that a formula can take the neighbour alone.

A rule takes a builder, the call's node and its arguments. It gives the node with the call's result, or else None
before it has built anything.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from mvnorm.torch._compile.builder import Builder, aten
from mvnorm.torch._compile.rotary import Respeller, Rotation
from mvnorm.torch._match.calls import (
    alteration_test,
    changes_state,
    example,
    is_item,
    is_plain,
    is_pytorchs_own,
    name_of,
)
from mvnorm.torch._match.terms import shape_of, size_of

Rule = Callable[..., fx.Node | None]

_HALVES = (torch.float16, torch.bfloat16)


def _bias(build: Builder, node: fx.Node, *args: Any, **kwargs: Any) -> fx.Node | None:
    """On a GPU, Inductor adds a convolution's bias apart too, but only after every pass."""
    bias, result = kwargs.pop("bias", args[2] if len(args) > 2 else None), example(node)
    if bias is None or len(args) < 2:
        return None
    product = build.add(node.target, *args[:2], *([None, *args[3:]] if args[2:] else []), **kwargs)
    product.meta["example_value"] = torch.empty_like(result).requires_grad_(result.requires_grad)
    along_channels = (*shape_of(example(bias)), *[1] * (example(args[1]).dim() - 2))
    return build.add(operator.add, product, build.reshape(build.cast(bias, result.dtype), along_channels))


def _learnt_bias(build: Builder, node: fx.Node, *args: Any, **kwargs: Any) -> fx.Node | None:
    """A product adds its bias for nothing. But the bias's gradient takes a pass, which a formula can spare."""
    learns = len(args) == 3 and args[2] is not None and example(args[2]).requires_grad and example(node).requires_grad
    is_worthwhile = learns and example(args[1]).dim() == 2 and len(node.users) == 1
    return _bias(build, node, *args, **kwargs) if is_worthwhile else None


def _batch_norm(
    build: Builder,
    _: fx.Node,
    input: fx.Node,
    running_mean: fx.Node | None,
    running_var: fx.Node | None,
    weight: fx.Node | None = None,
    bias: fx.Node | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> fx.Node | None:
    """The running statistics follow from the batch's."""
    shape = shape_of(example(input))
    if not training or running_mean is None or running_var is None or not build.can_compute(*shape):
        return None
    results = build.call(torch.native_batch_norm, input, weight, bias, None, None, True, 0.0, eps)
    y, mean, rstd = (build.call(operator.getitem, results, index) for index in range(3))
    variance = build.call(torch.relu, build.call(operator.sub, build.call(torch.pow, _detached(build, rstd), -2), eps))
    count = size_of(example(input).numel() // example(input).shape[1])
    unbiased = build.call(
        operator.truediv, build.call(operator.mul, variance, build.size(count)), build.size(count - 1)
    )
    for running, new in (running_mean, _detached(build, mean)), (running_var, unbiased):
        change = build.call(operator.mul, build.call(operator.sub, new, running), momentum)
        build.add(operator.iadd, running, change).meta["example_value"] = example(running)
    return y


def _detached(build: Builder, node: fx.Node) -> fx.Node:
    return build.call(torch.detach, node)


def _dropout(
    build: Builder, _: fx.Node, input: fx.Node, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> fx.Node | None:
    """As Inductor would draw it."""
    x = example(input)
    if not training or inplace or not isinstance(p, float) or not 0 < p < 1:
        return None
    if (
        not x.is_floating_point()
        or not build.can_compute(*shape_of(x), *map(size_of, x.stride()))
        or not x.is_contiguous()
    ):
        return None
    drawn = build.call(aten.rand.default, [*map(build.size, shape_of(x))], dtype=torch.float32, device=x.device)
    return build.add(operator.mul, build.call(operator.mul, input, build.call(operator.gt, drawn, p)), 1 / (1 - p))


def _patched_group_norm(build: Builder, node: fx.Node, x: fx.Node, groups: Any, *rest: Any) -> fx.Node:
    """PyTorch's own has the same values. Autocast gives it the same type too."""
    weight, bias, eps, *_ = rest
    return build.add(torch.group_norm, x, groups, weight, bias, eps)


_CONVOLUTIONS = [getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)]
_PRODUCTS = {
    *_CONVOLUTIONS, functional.linear, functional.scaled_dot_product_attention,
    torch.matmul, operator.matmul, torch.bmm, torch.mm,
}  # fmt: skip
_RULES: dict[object, Rule] = {
    **dict.fromkeys(_CONVOLUTIONS, _bias),
    functional.linear: _learnt_bias,
    functional.batch_norm: _batch_norm,
    torch.ops.mvnorm.group_norm.default: _patched_group_norm,
}


def _show_casts(product: fx.Node) -> list[fx.Node]:
    """Autocast narrows a product's arguments inside the call. This gives those casts calls of their own."""
    build, dtype = Builder(product), example(product).dtype

    def is_cast(arg: object) -> bool:
        is_computed = isinstance(arg, fx.Node) and arg.op.startswith("call") and isinstance(example(arg), Tensor)
        return is_computed and dtype in _HALVES and example(arg).dtype == torch.float32

    with torch.set_grad_enabled(example(product).requires_grad):
        # Attention's fourth argument, its mask, may be f32 with no autocast.
        product.args = (
            *(build.cast(arg, dtype) if is_cast(arg) else arg for arg in product.args[:3]),
            *product.args[3:],
        )
    return build.nodes


@contextmanager
def split_calls(graph: fx.Graph, may_draw: bool) -> Iterator[None]:
    """At the end, each call is put together again unless a part of it has left the graph.

    With `may_draw`, dropout is split too, and so draws other numbers than eager PyTorch does.
    """
    rules, respeller = _RULES | ({functional.dropout: _dropout} if may_draw else {}), Respeller(graph)
    splits, casts, is_altered = [], [], alteration_test(graph)

    def can_split(node: fx.Node) -> bool:
        return _has_plain_examples(node) and not is_altered(node)

    for node in list(graph.nodes):
        if node.target in _PRODUCTS and can_split(node):
            casts += _show_casts(node)
        if node.target in rules and can_split(node):
            build = Builder(node)
            with torch.set_grad_enabled(example(node).requires_grad):
                result = rules[node.target](build, node, *node.args, **node.kwargs)
            if result is not None:
                splits.append(_Split([node], node, result, build.nodes))
        elif (rotation := respeller.found_at(node)) and (calls := _calls_of(rotation)):
            build = Builder(node)
            with torch.set_grad_enabled(example(rotation.result).requires_grad):
                result = respeller.respell(build, rotation)
            if result is not None:
                splits.append(_Split(calls, rotation.result, result, build.nodes))
    yield
    remaining = set(graph.nodes)
    for split in splits:
        if remaining.issuperset(split.parts):
            split.undo()
    for cast in remaining.intersection(casts):
        cast.replace_all_uses_with(cast.args[0])
        graph.erase_node(cast)


def _calls_of(rotation: Rotation) -> list[fx.Node]:
    """In order. There are none if the program uses one of them for something else, or switches a mode among them."""
    given, found = {rotation.x, *rotation.tables}, set[fx.Node]()
    waiting = [rotation.last, *(user for user in rotation.result.users if user < rotation.last)]
    while waiting:
        if (node := waiting.pop()) not in given | found:
            found.add(node)
            waiting += node.all_input_nodes
    inner = found - {rotation.result}
    if not all(is_pytorchs_own(node) and found.issuperset(node.users) for node in inner):
        return []
    node = min(found)
    while node is not rotation.last and not changes_state(node):
        node = node.next
    return sorted(found) if node is rotation.last else []


def _has_plain_examples(node: fx.Node) -> bool:
    values = [example(each) for each in (node, *node.all_input_nodes)]
    return isinstance(values[0], Tensor) and all(
        is_plain(it) if isinstance(it, Tensor) else it is not None for it in values
    )


class _Split:
    """Puts `parts`, which give `result`, in the place of `calls`, which give `old`."""

    def __init__(self, calls: list[fx.Node], old: fx.Node, result: fx.Node, parts: list[fx.Node]) -> None:
        self.parts, self._old, self._result = parts, old, result
        self._calls = {call: (call.args, call.kwargs) for call in calls}
        # An argument may be replaced meanwhile. The part that reads it then has the new one in its place.
        self._places = {arg: (part, index) for part in parts for index, arg in enumerate(_arguments(part))}
        result.meta["example_value"] = example(old)
        old.replace_all_uses_with(result, lambda user: user not in calls)
        for call in reversed(calls):
            call.graph.erase_node(call)

    def undo(self) -> None:
        graph = self._result.graph
        current = {arg: _arguments(part)[index] for arg, (part, index) in self._places.items()}
        with graph.inserting_before(self.parts[-1]):
            for call, arguments in self._calls.items():
                current[call] = graph.create_node(call.op, call.target, *fx.map_arg(arguments, current.__getitem__))
                current[call].meta = call.meta
        self._result.replace_all_uses_with(current[self._old])
        for part in reversed(self.parts):
            if not part.users:  # Rotations share their tables.
                graph.erase_node(part)


def _arguments(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def answer_questions(graph: fx.Graph) -> None:
    """To ask about a tensor is not to use it. Sizes are computed from the graph's inputs, and unused answers go."""
    for node in reversed(list(graph.nodes)):
        if _is_a_question(node.args[0] if is_item(node) else node):
            build, value = Builder(node), example(node)
            if type(value) in (int, torch.SymInt) and build.can_compute(size_of(value)):
                _replace(node, build.size(size_of(value)))
            if not node.users:
                graph.erase_node(node)
        elif _asks_for_a_type(node):
            node.target, node.args = "to", (node.args[0], example(node).dtype)


def _asks_for_a_type(node: fx.Node) -> bool:
    is_type_as = node.target == "type_as" and len(node.args) == 2 and _has_plain_examples(node)
    return is_type_as and example(node.args[0]).device == example(node).device


def _is_a_question(node: fx.Node) -> bool:
    name = name_of(node)
    asks = name in ("size", "numel", "dim", "getattr") or name.lstrip("_").startswith(("is_", "are_"))
    module = getattr(node.target, "__module__", None) or ""
    # Anyone's operator can have such a name, and effects.
    is_builtin = node.op == "call_method" or module in ("torch", "builtins") or module.startswith("torch._C")
    return asks and is_builtin and not isinstance(example(node), Tensor)


def _replace(node: fx.Node, value: fx.Node | int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda arg: value if arg is node else arg)
