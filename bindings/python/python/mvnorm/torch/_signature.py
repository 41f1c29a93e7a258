"""All that a call of a formula settles apart from its values. Eager calls look it up, and so work nothing out."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm._formulas import Form
from mvnorm._options import Options
from mvnorm.torch._derivation import Derivation, derive
from mvnorm.torch._steps import PLAIN_TYPES

# axes, groups, channel_axis, eps and batch_invariant, as the operators take them.
Sets = tuple[Any, ...]
# An input's name, type, shape and strides. Sizes may be a compiler's symbols.
Input = tuple[str, torch.dtype, Sequence[int], Sequence[int]]


class Blank(NamedTuple):
    """A tensor that is yet to be allocated."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def beside(self, other: Tensor) -> Tensor:
        return other.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


class Signature:
    def __init__(self, text: str, sets: Sets, inputs: tuple[Input, ...]) -> None:
        axes, groups, channel_axis, eps, batch_invariant = self.sets = sets
        self.text, self.formula = text, _formulas.parse(text)
        self.options = Options(axes, groups, channel_axis, eps=eps, batch_invariant=batch_invariant)
        self.forms = tuple([_form(*tensor) for tensor in inputs])
        self.shapes = {name: shape for name, _, shape, _ in inputs}
        self.whole, outputs = _formulas.outputs(text, self.options, self.forms, self.shapes)
        self.outputs = {name: _blank(dtype, shape, order) for name, dtype, shape, order in outputs}

    @cached_property
    def derivation(self) -> Derivation:
        return derive(self.text, self.options, self.forms)

    @cached_property
    def saved(self) -> Blank:
        """It has no elements if the formula saves nothing."""
        shape = (*self.options.sets(self.whole, keep_axes=True), self.derivation.saved_values)
        return _blank("float32", shape, range(len(shape)))

    @cached_property
    def gradients(self) -> dict[str, Blank]:
        order = self.derivation.gradient_order
        return {name: _blank(dtype, self.shapes[name], order(name)) for name, dtype, *_ in self.forms}


_remembered = lru_cache(maxsize=256)(Signature)


def of_inputs(text: str, sets: Sets, inputs: tuple[Input, ...], is_concrete: bool) -> Signature:
    """Symbols belong to one trace, so a signature with any is not kept."""
    if isinstance(sets[0], list):
        sets = (tuple(sets[0]), *sets[1:])
    return (_remembered if is_concrete else Signature)(text, sets, inputs)


def of_tensors(text: str, sets: Sets, tensors: Mapping[str, Tensor]) -> Signature:
    inputs = tuple([(name, tensor.dtype, tensor.shape, tensor.stride()) for name, tensor in tensors.items()])
    is_concrete = all([type(t) in PLAIN_TYPES and not t._has_symbolic_sizes_strides for t in tensors.values()])
    return of_inputs(text, sets, inputs, is_concrete)


def _blank(dtype: str, shape: Sequence[int], order: Sequence[int]) -> Blank:
    return Blank(shape, _formulas.dense_strides(shape, order), getattr(torch, dtype))


def _form(name: str, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Form:
    return name, str(dtype).removeprefix("torch."), tuple(map(usual, shape)), tuple(map(usual, strides))


def usual(size: Any, symbols: Any = None) -> int:
    """A value that a compiler's symbol may have. Asking with `int` would tie the graph to that value.

    The size may also be the symbol's expression, with the environment of its `symbols`.
    """
    if isinstance(size, int):
        return size
    expression, symbols = (size, symbols) if symbols else (size.node.expr, size.node.shape_env)
    known = expression.xreplace(symbols.backed_var_to_val)
    # A size that depends on data has no example. Any block divides this one.
    return int(known.xreplace(dict.fromkeys(known.free_symbols, 128)))
