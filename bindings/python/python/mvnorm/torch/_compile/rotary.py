"""Respells rotary embeddings as `x * cos + rotate(x) * sin`, which is the spelling that a formula holds.

The others compute each half of the result apart, from tables that are half as wide as x. Here those tables are
widened, by one small kernel for all the rotations that share them.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mvnorm.torch._compile.builder import Builder, aten
from mvnorm.torch._compile.launch import first_of
from mvnorm.torch._match import calls
from mvnorm.torch._match.calls import example, storages
from mvnorm.torch._match.terms import FLOATS, Shape, shape_of, size_of

_SIGNS = {"add": 1, "sub": -1}


class _Weight(NamedTuple):
    """`sign` times a table, or times the elements at `place` along its last axes."""

    table: fx.Node
    sign: int = 1
    place: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        shape = shape_of(example(self.table)) + (2,) * example(self.table).is_complex()
        return shape[: len(shape) - len(self.place)]


@dataclass(frozen=True)
class Rotation:
    """It turns each pair (a, b) of `x` into the pair (aa·a + ab·b, ba·a + bb·b) of `result`."""

    x: fx.Node
    weights: tuple[_Weight, ...]
    """aa, ab, ba and bb."""
    is_interleaved: bool
    """Whether a pair is two neighbours, and not one element of each half of a row."""
    half: Shape
    """The shape of all the a's."""
    result: fx.Node
    last: fx.Node
    """The call after which the result is complete."""

    @property
    def tables(self) -> list[fx.Node]:
        return [weight.table for weight in self.weights]


class Respeller:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._tables: dict[object, list[fx.Node]] = {}

    def found_at(self, node: fx.Node) -> Rotation | None:
        """Must see each node in order."""
        if calls.changes_state(node):
            self._tables.clear()
        rotation = _SPELLINGS[name](node) if (name := _name(node)) in _SPELLINGS else None
        if rotation is None or not rotation.half:
            return None
        if not Builder(node).can_compute(*rotation.half, *shape_of(example(rotation.result))):
            return None
        tensors = [example(each) for each in (rotation.x, *rotation.tables)]
        are_floats = all(each.dtype.to_real() in FLOATS for each in tensors)
        forms = {(weight.shape, example(weight.table).dtype) for weight in rotation.weights}
        shape = rotation.weights[0].shape
        fits = len(forms) == 1 and shape[-1:] == rotation.half[-1:] and isinstance(shape[-1], int)
        fits = fits and len(shape) <= len(rotation.half) and Builder(node).can_compute(*shape)
        fits = fits and all(own in (1, size) for own, size in zip(shape[::-1], rotation.half[::-1], strict=False))
        return rotation if are_floats and fits and not storages(tensors) & self._written else None

    def respell(self, build: Builder, rotation: Rotation) -> fx.Node | None:
        """None if the result would get other strides."""
        wanted, (*rows, count) = example(rotation.result), rotation.half
        x = build.reshape(rotation.x, (*rows, 2 * count))
        spans = [(0, None, 2), (1, None, 2)] if rotation.is_interleaved else [(0, count), (count, None)]
        a, b = (build.call(aten.slice.Tensor, x, -1, *span) for span in spans)
        join = aten.stack.default if rotation.is_interleaved else aten.cat.default
        turned = build.reshape(build.call(join, [build.call(operator.neg, b), a], -1), (*rows, 2 * count))

        key = rotation.weights, rotation.is_interleaved, wanted.requires_grad
        tables = self._tables.get(key) or _widened(build, rotation)
        products = [build.call(operator.mul, *pair) for pair in zip((x, turned), tables[-2:], strict=True)]
        # A sum lies as its first term does.
        total = build.call(operator.add, *(products[::-1] if wanted.is_contiguous() else products))
        result = build.reshape(build.cast(total, wanted.dtype), shape_of(wanted))
        if _walk(example(result)) != _walk(wanted):
            build.erase()
            return None
        if self._tables.setdefault(key, tables)[0] not in build.nodes:
            build.nodes[:0] = tables
        return result

    @cached_property
    def _written(self) -> set[object]:
        """The memory that some call may change. Tracing has counted the writes of PyTorch's own."""
        others = [node for node in self._graph.nodes if node.op.startswith("call") and not calls.is_pytorchs_own(node)]
        tensors = [example(node) for node in self._graph.nodes if isinstance(example(node), Tensor)]
        return storages([*map(calls.may_write, others), *(it for it in tensors if it.is_inference() or it._version)])


def _widened(build: Builder, rotation: Rotation) -> list[fx.Node]:
    """The calls that make the two tables, which are the last. Unlike joins, choices fuse into one kernel."""
    start, (*rows, count) = len(build.nodes), rotation.weights[0].shape

    def read(weight: _Weight, sign: int = 1) -> fx.Node:
        node = build.call(torch.view_as_real, weight.table) if example(weight.table).is_complex() else weight.table
        for index in reversed(weight.place):
            node = build.call(aten.select.int, node, -1, index)
        node = build.call(aten.unsqueeze.default, node, -1 if rotation.is_interleaved else -2)
        return node if weight.sign == sign else build.call(operator.neg, node)

    def choose(first: fx.Node, second: fx.Node, inner_axes: int) -> fx.Node:
        like = build.call(torch.detach, first)
        return build.call(torch.where, build.call(first_of, like, 1, [2, *[1] * inner_axes]), first, second)

    aa, ab, ba, bb = rotation.weights
    inner = 0 if rotation.is_interleaved else 1
    both = choose(choose(read(aa), read(bb), inner), choose(read(ab, -1), read(ba), inner), len(rows) + 2)
    both = build.reshape(both, (2, *rows, 2 * count))
    for index in range(2):
        build.call(aten.select.int, both, 0, index)
    return build.nodes[start:]


# The spellings. Each takes the call that ends it.


def _joined(node: fx.Node) -> Rotation | None:
    """`cat((a * cos - b * sin, b * cos + a * sin), -1)`, or the same with `stack`."""
    if not node.args or not isinstance(halves := node.args[0], (list, tuple)) or len(halves) != 2:
        return None
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    if not _is_tensor(node) or dim not in (-1, example(node).dim() - 1) or "out" in node.kwargs:
        return None
    return _of_halves(halves, _name(node) == "stack", node, node)


def _filled(node: fx.Node) -> Rotation | None:
    """`y = empty_like(x)`, and then an assignment to each of `y[..., 0::2]` and `y[..., 1::2]`."""
    result = node.args[0]
    if not _is_tensor(result) or _name(result) != "empty_like":
        return None
    writes = sorted(result.users)[:2]
    places = [(..., slice(start, None, 2)) for start in (0, 1)]
    if writes[1:] != [node] or _name(writes[0]) != "setitem":
        return None
    if [write.args[:2] for write in writes] != [(result, place) for place in places]:
        return None
    rotation = _of_halves([write.args[2] for write in writes], True, result, node)
    if rotation is None or len(result.all_input_nodes) != 1:
        return None
    # The result's model may be x before it was reshaped to pairs.
    (model,), x = result.all_input_nodes, rotation.x
    is_reshaped = _name(x) in ("unflatten", "reshape", "view") and x.args[0] is model
    is_x = x is model or (is_reshaped and example(x).dtype == example(model).dtype)
    return replace(rotation, x=model) if is_x else None


def _as_complex(node: fx.Node) -> Rotation | None:
    """`view_as_real(view_as_complex(x) * turns)`."""
    for z, turns in permutations(_operands(node.args[0], "mul"), 2) if node.args else ():
        if _name(z) == "view_as_complex" and z.args and example(turns).is_complex() and not example(turns).is_conj():
            cos, sin = _Weight(turns, 1, (0,)), _Weight(turns, 1, (1,))
            return Rotation(z.args[0], (cos, sin._replace(sign=-1), sin, cos), True, shape_of(example(z)), node, node)
    return None


def _by_matrices(node: fx.Node) -> Rotation | None:
    """`m[..., 0] * x[..., 0] + m[..., 1] * x[..., 1]`, where m ends in 2 by 2 elements, and x in 1 by 2."""
    for (a, first, _), (b, second, _) in _sums(node):
        x, shape = _source(a), shape_of(example(node))
        columns = shape_of(example(first))[-1:] == shape_of(example(second))[-1:] == (2,)
        if x and columns and shape_of(example(a)) == (*shape[:-1], 1) and _are_halves(x, a, b, True):
            weights = tuple(_Weight(column, 1, (row,)) for row in range(2) for column in (first, second))
            return Rotation(x, weights, True, shape[:-1], node, node)
    return None


_SPELLINGS: dict[str | None, Callable[[fx.Node], Rotation | None]] = {
    **dict.fromkeys(["cat", "concat", "stack"], _joined),
    **{"setitem": _filled, "view_as_real": _as_complex, "add": _by_matrices},
}


def _of_halves(halves: Sequence[Any], is_interleaved: bool, result: fx.Node, last: fx.Node) -> Rotation | None:
    for ((a, *aa), (b, *ab)), ((a_again, *ba), (b_again, *bb)) in product(*map(_sums, halves)):
        x, half = _source(a), shape_of(example(a))
        pairs = (a, b), (a_again, b_again)
        if x and all(_source(one) is x and _are_halves(x, one, other, is_interleaved) for one, other in pairs):
            is_whole = all(shape_of(example(each)) == half for each in (*halves, b, a_again, b_again))
            if is_whole and size_of(example(result).numel()) == size_of(example(x).numel()):
                weights = tuple(_Weight(*weight) for weight in (aa, ab, ba, bb))
                return Rotation(x, weights, is_interleaved, half, result, last)
    return None


def _sums(node: Any) -> Iterator[Sequence[tuple[Any, ...]]]:
    """Each way to read it as a sum of two terms, each of which is a tensor, its weight and a sign."""
    for name, sign in _SIGNS.items():
        if (terms := _operands(node, name)) and not example(node).is_complex():
            for first, second in product(*(permutations(_operands(term, "mul"), 2) for term in terms)):
                yield from permutations([(*first, 1), (*second, sign)])


def _operands(node: Any, name: str) -> Sequence[Any]:
    """Its two tensors, if it is a call of that name with no other arguments."""
    if not isinstance(node, fx.Node) or _name(node) != name or node.kwargs or len(node.args) != 2:
        return ()
    return node.args if all(map(_is_tensor, (node, *node.args))) else ()


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(example(node), Tensor) and calls.is_plain(example(node))


def _name(node: fx.Node) -> str | None:
    return calls.name_of(node) if calls.is_pytorchs_own(node) else None


def _source(half: fx.Node) -> fx.Node | None:
    """The tensor that it was cut from."""
    cut = half.args[0] if calls.is_item(half) else half
    source = cut.args[0] if _name(cut) and cut.args else None
    return source if _is_tensor(source) and storages(example(source)) == storages(example(half)) else None


def _are_halves(x: fx.Node, a: fx.Node, b: fx.Node, is_interleaved: bool) -> bool:
    """Whether a and b are the first and the second elements of x's pairs, going by where they lie."""
    whole = example(x)
    if _source(b) is not x or not whole.dim() or 0 in shape_of(whole):
        return False
    size = size_of(whole.shape[-1])
    if not isinstance(size, int) or size % 2:
        return False
    # Places ignore axes of size 1, but a half is joined along its own last axis.
    if not is_interleaved and shape_of(example(a))[-1:] != (size // 2,):
        return False
    halves = whole.unflatten(-1, (-1, 2)).unbind(-1) if is_interleaved else whole.chunk(2, -1)
    return [*map(_place, halves)] == [_place(example(a)), _place(example(b))]


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, size_of(tensor.storage_offset()), _walk(tensor)


def _walk(tensor: Tensor) -> list[tuple[object, object]]:
    return [(size, size_of(step)) for size, step in zip(shape_of(tensor), tensor.stride(), strict=True) if size != 1]
