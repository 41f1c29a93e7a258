"""The derivatives of the backward step. No kernel computes them, so autograd derives them from the formula."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mvnorm._options import Options

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "leaky-relu": functional.leaky_relu,
    "elu": functional.elu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def gradients(
    inputs: Sequence[Any], seeds: Sequence[Tensor | None], sum_dtype: torch.dtype | None, options: Options
) -> list[Tensor | None]:
    """Of the `inputs` dy, x, residual, scale and bias, from the `seeds` of dx, dscale and dbias."""
    goes_higher = torch.is_grad_enabled()
    with torch.enable_grad():
        variables: list[Any] = [None if tensor is None else _variable(tensor) for tensor in inputs]
        dy, x, residual, scale, bias = variables
        y = _normalize(x, residual, scale, bias, inputs[1].dtype, sum_dtype, options)
        seeded = [None if seed is None else variable for variable, seed in zip((x, scale, bias), seeds, strict=True)]
        first = _differentiate([y], [dy], seeded, create_graph=True)
        return _differentiate(first, seeds, variables, create_graph=goes_higher)


def _variable(tensor: Tensor) -> Tensor:
    """A new node in f32, so that derivatives are partial even where the inputs depend on each other."""
    return (tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()).float()


def _differentiate(
    outputs: Sequence[Tensor | None],
    seeds: Sequence[Tensor | None],
    variables: Sequence[Tensor | None],
    *,
    create_graph: bool,
) -> list[Tensor | None]:
    """`torch.autograd.grad`, with None for whatever is absent."""
    pairs = [(output, seed) for output, seed in zip(outputs, seeds, strict=True) if output is not None]
    present = [variable for variable in variables if variable is not None]
    if not pairs or not present:
        return [None] * len(variables)
    roots, weights = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, present, weights, create_graph=create_graph, allow_unused=True))
    return [None if variable is None else next(found) for variable in variables]


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    x_dtype: torch.dtype,
    sum_dtype: torch.dtype | None,
    options: Options,
) -> Tensor:
    """Like the backward step, it ignores `nan_to_zero`."""
    channel_axis = options.channel_axis % x.dim()

    def aligned(tensor: Tensor) -> Tensor:
        is_per_channel = options.groups is not None and tensor.dim() == 1
        return tensor.view(len(tensor), *[1] * (x.dim() - 1 - channel_axis)) if is_per_channel else tensor

    total = x if residual is None else _rounded(x + aligned(residual), sum_dtype or x_dtype)
    if options.groups is None:
        y = _standardized(total, options.axes, options)
    else:
        grouped = total.unflatten(channel_axis, (options.groups, x.shape[channel_axis] // options.groups))
        axes = [axis for axis in range(1, grouped.dim()) if axis != channel_axis]
        y = _standardized(grouped, axes, options).flatten(channel_axis, channel_axis + 1)
    if options.round_before_scale:
        y = _rounded(y, x_dtype)
    y = y * ((1 if scale is None else aligned(scale)) + options.scale_offset)
    if bias is not None:
        y = y + aligned(bias)
    if options.activation is None:
        return y
    return _ACTIVATIONS[options.activation](y, *([] if options.alpha is None else [options.alpha]))


def _standardized(total: Tensor, axes: Sequence[int] | None, options: Options) -> Tensor:
    deviations = total - total.mean(axes, keepdim=True) if options.mean else total
    if not options.variance:
        return deviations
    variance = deviations.square().mean(axes, keepdim=True)
    if not options.eps_outside:
        return deviations * (variance + options.eps).rsqrt()
    # The root has no slope at 0, where the variance's term counts as 0.
    is_constant = variance == 0
    return deviations / (variance.masked_fill(is_constant, 1).sqrt().masked_fill(is_constant, 0) + options.eps)


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds the values, and not their gradients."""
    return tensor + (tensor.to(dtype) - tensor).detach()
