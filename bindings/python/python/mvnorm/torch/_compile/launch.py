"""What Inductor's generated code calls in place of a formula's operators: it allocates, and these only launch.

Cached code names this module and its classes, and passes them the operators' own arguments.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm._options import Options
from mvnorm.torch import _formula_ops
from mvnorm.torch._formula_steps import launch
from mvnorm.torch._replay import replay
from mvnorm.torch._signature import usual


class Forward:
    """A call takes the inputs, the outputs and then `saved`, if there is one."""

    def __init__(self, text: str, names: str, scalars: Sequence[float], sets: Sequence[Any], saves: bool) -> None:
        axes, groups, channel_axis, eps, batch_invariant = sets
        self._formula = _formulas.parse(text)
        self._options = Options(axes and tuple(axes), groups, channel_axis, eps=eps, batch_invariant=batch_invariant)
        listed = names.split()
        self._read = listed[: len(listed) - len(scalars)]
        self._scalars = dict(zip(listed[len(self._read) :], scalars, strict=True))
        self._written = [*_formulas.names(text)[1], *(["saved"] if saves else [])]
        # A replay knows a function by its address, and each look at a method makes a new one.
        self._launch_first = self._launch

    def __call__(self, *arguments: Any) -> None:
        replay(self._launch_first, arguments, 0)

    def _launch(self, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        inputs = dict(zip(self._read, read, strict=False), **self._scalars)
        launch(self._formula, "normalize", self._options, inputs, dict(zip(self._written, written, strict=False)), {})


class Backward(Forward):
    """A call takes the inputs' sizes, then what the step reads, the seeds and `saved`, and then the gradients."""

    def __init__(
        self, text: str, forms: str, names: str, scalars: Sequence[float], seeded: str, wanted: str, sets: Sequence[Any]
    ) -> None:
        super().__init__(text, names, scalars, sets, saves=False)
        self._read += [*(f"d{name}" for name in seeded.split()), "saved"]
        self._written = [f"d{name}" for name in wanted.split()]

        @lru_cache(maxsize=64)
        def others(sizes: tuple[int, ...]) -> dict[str, Any]:
            return _formula_ops.of_backward(text, forms, sizes, tuple(sets)).derivation.unread | self._scalars

        self._others = others

    def _launch(self, read: Sequence[Tensor], written: Sequence[Tensor], sizes: tuple[int, ...] = ()) -> None:
        inputs = self._others(sizes) | dict(zip(self._read, read, strict=False))
        launch(self._formula, "backward", self._options, inputs, dict(zip(self._written, written, strict=False)), {})


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its axes from the outermost in memory."""
    return _formulas.memory_order([*map(usual, tensor.shape)], [*map(usual, tensor.stride())])


def _blank(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.new_empty_strided(x.shape, _formulas.dense_strides(x.shape, order))


# A copy with these axes from the outermost, which keeps the program's views valid. Under Inductor it is no copy.
_laid_out = torch.library.custom_op(
    "mvnorm::laid_out",
    lambda x, order: _blank(x, order).copy_(x),
    mutates_args=(),
    schema="(Tensor x, int[] order) -> Tensor",
)
_laid_out.register_fake(_blank)
_laid_out.register_autograd(lambda _, gradient: (gradient, None))
laid_out = torch.ops.mvnorm.laid_out.default


def mask_of_first(count: int, shape: Sequence[int], device: torch.device) -> Tensor:
    return (torch.arange(shape[0], device=device) < count).view(*shape)


# A mask that is set at the first `count` indices, on the device of `like`. Under Inductor it is a constant.
torch.library.custom_op(
    "mvnorm::first_of",
    lambda like, count, shape: mask_of_first(count, shape, like.device),
    mutates_args=(),
    schema="(Tensor like, int count, int[] shape) -> Tensor",
).register_fake(lambda like, count, shape: like.new_empty(shape, dtype=torch.bool))
first_of = torch.ops.mvnorm.first_of.default
