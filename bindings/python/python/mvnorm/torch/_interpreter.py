"""A formula's backward step in PyTorch's elementary operators, which autograd can differentiate again.

It follows the graph that the kernels are made from, in f32. Every value broadcasts to the formula's shape.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mvnorm._formulas import OUTPUT_TYPES
from mvnorm.torch import _sharded
from mvnorm.torch._signature import Signature


def _bell(v: Tensor) -> Tensor:
    return v.sigmoid() * (-v).sigmoid()


def _ceil_pow2(v: Tensor) -> Tensor:
    fraction = v.frexp().mantissa
    return torch.where(v < 0, torch.nan, torch.where((fraction > 0.5) & (fraction < 1), v / fraction, v))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Neg": torch.neg,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Recip": torch.reciprocal,
    "MulAdd": lambda a, b, c: a * b + c,
    "Normalize": lambda v, rstd, pivot=0, shift=0: (v - pivot) * rstd + shift,
    "Select(Less)": lambda a, b, yes, no: torch.where(a < b, yes, no),
    "Select(LessOrEqual)": lambda a, b, yes, no: torch.where(a <= b, yes, no),
    "Select(Equal)": lambda a, b, yes, no: torch.where(a == b, yes, no),
    "Abs": torch.abs,
    "Min": torch.minimum,
    "Max": torch.maximum,
    "Sqrt": torch.sqrt,
    "Rsqrt": torch.rsqrt,
    "Exp": torch.exp,
    "Ln": torch.log,
    "Erf": torch.erf,
    "Softplus": functional.softplus,
    "CeilPow2": _ceil_pow2,
    "Activation(Relu)": torch.relu,
    "Activation(LeakyRelu)": lambda v, alpha: torch.where(v > 0, v, alpha * v),
    "Activation(Elu)": lambda v, alpha: torch.where(v > 0, v, alpha * v.clamp(max=0).expm1()),
    "Activation(Silu)": functional.silu,
    "Activation(Gelu)": functional.gelu,
    "Activation(GeluTanh)": partial(functional.gelu, approximate="tanh"),
    "Activation(Sigmoid)": torch.sigmoid,
    "Activation(Tanh)": torch.tanh,
    "Slope(Relu)": lambda v: (v > 0).float(),
    "Slope(LeakyRelu)": lambda v, alpha: torch.where(v > 0, 1, alpha),
    "Slope(Elu)": lambda v, alpha: torch.where(v > 0, 1, alpha * v.clamp(max=0).exp()),
    "Slope(Silu)": lambda v: v.sigmoid() + v * _bell(v),
    "Slope(Gelu)": lambda v: torch.ops.aten.gelu_backward(torch.ones_like(v), v),
    "Slope(GeluTanh)": lambda v: torch.ops.aten.gelu_backward(torch.ones_like(v), v, approximate="tanh"),
    "Slope(Sigmoid)": _bell,
    "Slope(Tanh)": lambda v: 4 * _bell(2 * v),
}

_STATISTICS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "Pivot": lambda v, axes: v.mean(axes, True),
    "Offset": lambda v, axes: (v - v.mean(axes, True)).mean(axes, True),
    "Variance": lambda v, axes: (v - v.mean(axes, True)).square().mean(axes, True),
    "MeanSquare": lambda v, axes: v.square().mean(axes, True),
    "Largest": lambda v, axes: v.abs().amax(axes, True),
    "Sum": lambda v, axes: v.sum(axes, True),
}


def backward(
    signature: Signature,
    tensors: dict[str, Tensor],
    scalars: dict[str, float],
    seeds: dict[str, Tensor],
    _saved: None,
    wanted: Sequence[str],
) -> dict[str, Tensor]:
    """Like `_formula_steps.backward`. It measures the sets again, so that its results depend on `tensors` alone."""
    if steps := _sharded.STEPS.get(type(next(iter(seeds.values())))):
        return steps.interpret(signature, tensors, scalars, seeds, wanted)
    return of_part(signature, signature, tensors, scalars, seeds, wanted)


def of_part(
    signature: Signature,
    part: Signature,
    tensors: dict[str, Tensor],
    scalars: dict[str, float],
    seeds: dict[str, Tensor],
    wanted: Sequence[str],
) -> dict[str, Tensor]:
    """The step for a `part` of the call that has whole sets. All parts take the same graph, even an empty one."""
    derivation, sets = signature.derivation, _Sets(signature, part)
    step = derivation.step(tuple(seeds), tuple(wanted), False).allowed()
    number = partial(torch.full, (), dtype=torch.float32, device=next(iter(seeds.values())).device)
    inputs = derivation.respelled({name: sets.aligned(tensor.float()) for name, tensor in tensors.items()})
    inputs |= derivation.respelled({name: number(value) for name, value in scalars.items()})
    inputs |= derivation.respelled({name: sets.spread(seed.float()) for name, seed in seeds.items()}, "d")
    kinds: dict[str, Callable[..., Tensor]] = {
        "Constant": number,
        "Epsilon": lambda _: number(signature.options.eps),
        "SetLen": lambda _: number(sets.count),
        "Input": inputs.__getitem__,
        "Apply": lambda function, *arguments: _FUNCTIONS[function](*arguments),
        "Round": _rounded,
        "Reduce": sets.reduce,
        "BlockMax": lambda size, v: _block_max(size, v.expand(part.whole)),
        "Rotate": lambda distance, v: _rotated(distance, v.expand(part.whole)),
    }
    values: list[Tensor] = []
    for kind, detail, arguments in step.nodes():
        values.append(kinds[kind](detail, *[values[argument] for argument in arguments]))

    results, gradients = {name: (values[node], is_summed) for name, node, is_summed in step.results()}, {}
    for name in wanted:
        (value, is_summed), (shape, _, dtype) = results[f"d{derivation.spelling[name]}"], part.gradients[name]
        gradients[name] = (sets.summed_to if is_summed or 0 in part.whole else _shaped)(value, shape).to(dtype)
    return gradients


class _Sets:
    """With groups, a value of a set is repeated for each of its channels."""

    def __init__(self, signature: Signature, part: Signature) -> None:
        self._whole, options = part.whole, part.options
        self._axes: Any = options.axes
        self._groups, self._channel_axis = options.groups, options.channel_axis % len(self._whole)
        self.count = math.prod(signature.whole) // max(math.prod(signature.options.sets(signature.whole)), 1)

    def aligned(self, tensor: Tensor) -> Tensor:
        """An input."""
        is_per_channel = self._groups is not None and tensor.dim() == 1
        return (
            tensor.view(len(tensor), *[1] * (len(self._whole) - 1 - self._channel_axis)) if is_per_channel else tensor
        )

    def spread(self, tensor: Tensor) -> Tensor:
        """An output."""
        if self._groups is None or tensor.dim() != 2:
            return tensor
        channels = tensor.repeat_interleave(self._whole[self._channel_axis] // tensor.shape[1], 1)
        return channels[(..., *[None] * (len(self._whole) - 2))].movedim(1, self._channel_axis)

    def reduce(self, statistic: str, value: Tensor) -> Tensor:
        value = value.expand(self._whole)
        if self._groups is None:
            return _STATISTICS[statistic](value, self._axes)
        grouped = value.movedim(self._channel_axis, 1).reshape(len(value), self._groups, self.count)
        return self.spread(_STATISTICS[statistic](grouped, (2,)).squeeze(2))

    def summed_to(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        value = value.expand(self._whole)
        is_per_channel = self._groups is not None and len(shape) == 1
        return (value.movedim(self._channel_axis, -1) if is_per_channel else value).sum_to_size(shape)


def _shaped(value: Tensor, shape: Sequence[int]) -> Tensor:
    return value.expand((*[1] * (value.dim() - len(shape)), *shape)).reshape(shape).contiguous()


def _rounded(name: str, value: Tensor) -> Tensor:
    """Rounds the values, and not their gradients."""
    dtype, plain = getattr(torch, OUTPUT_TYPES[name]), value.detach()
    if dtype == torch.int8:
        plain = plain.nan_to_num().clamp(-127, 127).round()
    elif dtype.itemsize == 1:
        plain = plain.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return plain.to(dtype).float() + torch.where(value.isfinite(), value - value.detach(), 0)


def _block_max(size: int, value: Tensor) -> Tensor:
    return value.unflatten(-1, (-1, size)).abs().amax(-1).repeat_interleave(size, -1)


def _rotated(distance: int, value: Tensor) -> Tensor:
    runs = value.reshape(*value.shape[:-1], value.shape[-1] // (2 * distance), 2 * distance)
    return torch.cat((-runs[..., distance:], runs[..., :distance]), -1).reshape(value.shape)
