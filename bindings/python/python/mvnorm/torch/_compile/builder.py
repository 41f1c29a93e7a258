"""Adds calls to Dynamo's graph. Each gets its example, as Dynamo's own have."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from mvnorm.torch._match import calls
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.terms import Size, shape_of, size_of

aten = torch.ops.aten

# By the names of SymPy's classes, and of PyTorch's additions to them.
_ARITHMETIC = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "FloorDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": torch.sym_max, "Min": torch.sym_min,
}  # fmt: skip
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Builder:
    """Its calls go just before a node, and count as coming from the same line of the program."""

    def __init__(self, before: fx.Node) -> None:
        self._before = before
        self.nodes: list[fx.Node] = []
        inputs = [node for node in before.graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt)]
        self._symbols = {size_of(example(node)): node for node in inputs}

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.add(target, *args, **kwargs)
        node.meta["example_value"] = calls.call(node)
        return node

    def add(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """With no example."""
        with self._before.graph.inserting_before(self._before):
            node = self._before.graph.call_function(target, args, kwargs)
        node.meta.update({key: value for key, value in self._before.meta.items() if key in _PROVENANCE})
        self.nodes.append(node)
        return node

    def erase(self) -> None:
        while self.nodes:
            self._before.graph.erase_node(self.nodes.pop())

    def can_compute(self, *sizes: Size) -> bool:
        """From the graph's inputs. A size that depends on data is not among those."""
        unknown = [size for size in sizes if not isinstance(size, int) and not size.is_Integer]
        unknown = [size for size in unknown if size not in self._symbols]
        return all(type(size).__name__ in _ARITHMETIC and self.can_compute(*size.args) for size in unknown)

    def size(self, size: Size) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self._symbols:
            return self._symbols[size]
        return reduce(partial(self.call, _ARITHMETIC[type(size).__name__]), map(self.size, size.args))

    def reshape(self, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
        if shape_of(example(node)) == tuple(shape):
            return node
        return self.call(aten.reshape.default, node, [*map(self.size, shape)])

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if example(node).dtype == dtype else self.call(aten._to_copy.default, node, dtype=dtype)
