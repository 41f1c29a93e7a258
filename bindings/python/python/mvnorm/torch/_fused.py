"""The whole operation, and its steps for sets that are sharded. What mvn does not do raises `mvnorm.Error`."""

from typing import Any

import torch
from torch import Tensor

from mvnorm._native import Error
from mvnorm._options import Axes, Options, check_fused, chosen_axes, results, wrong_dtype
from mvnorm.torch import _dispatch, _steps
from mvnorm.torch._modes import is_transformed
from mvnorm.torch._replay import replayed


def normalize(
    x: Tensor,
    *,
    axes: Axes = None,
    groups: int | None = None,
    channel_axis: int = 1,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    mean: bool = True,
    variance: bool = True,
    eps: float = 1e-5,
    eps_outside: bool = False,
    scale_offset: float = 0.0,
    round_before_scale: bool = False,
    activation: str | None = None,
    alpha: float | None = None,
    nan_to_zero: bool = False,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    sum_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    moments: Tensor | None = None,
) -> Any:
    """Like `mvnorm.normalize`, and differentiable unless y is quantized or `moments` stand in for x's own."""
    _check_tensors(x, scale, bias, residual, out_scale, moments)
    for keyword, dtype in ("out_dtype", out_dtype), ("sum_dtype", sum_dtype):
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise wrong_dtype(keyword, dtype, "torch")
    check_fused(residual, sum_dtype, None if out_scale is None else out_scale.shape)
    options = Options(
        chosen_axes(axes, groups), groups, channel_axis, mean, variance, eps, eps_outside, scale_offset,
        round_before_scale, activation, alpha, nan_to_zero, batch_invariant,
    )  # fmt: skip
    if moments is not None and moments.shape != (wanted := (*options.sets(x.shape), 3)):
        raise Error(f"moments has shape {list(moments.shape)}; x's sets need {list(wanted)}")
    outputs = replayed(_dispatch.forward, x, residual, scale, bias, out_scale, moments, out_dtype, sum_dtype, options)
    computes_scale = out_dtype is not None and out_dtype.itemsize == 1 and out_scale is None
    return results(outputs[0], None if residual is None else outputs[1], outputs[2] if computes_scale else None)


def moments(
    x: Tensor,
    *,
    axes: Axes = None,
    groups: int | None = None,
    channel_axis: int = 1,
    residual: Tensor | None = None,
    mean: bool = True,
    batch_invariant: bool = False,
) -> Tensor:
    """Each set's count, mean and sum of squared deviations in f64: `[*kept axes, 3]` or `[N, groups, 3]`, detached."""
    _check_tensors(x, residual)
    options = Options(chosen_axes(axes, groups), groups, channel_axis, mean, batch_invariant=batch_invariant)
    if _dispatch.is_direct(x, residual):
        return _steps.moments(_steps.launch, x, residual, options)
    result: Tensor = torch.ops.mvnorm.moments(x.detach(), None if residual is None else residual.detach(), *options)
    return result


def merge_moments(stacked: Tensor) -> Tensor:
    """The moments of whole sets, from those of their shards stacked on axis 0. A count of 0 is the identity."""
    _check_tensors(stacked)
    if stacked.dtype != torch.float64 or stacked.dim() < 2 or stacked.shape[-1] != 3:
        raise Error(f"the shards are {stacked.dtype} of shape {list(stacked.shape)}; pass f64 of [shards, ..., 3]")
    if _dispatch.is_direct(stacked):
        return _steps.merge(_steps.launch, stacked)
    merged: Tensor = torch.ops.mvnorm.merge_moments(stacked.detach())
    return merged


def _check_tensors(*tensors: object) -> None:
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if is_transformed():
        raise Error("the fused forms do not work with forward-mode AD or torch.func; use the plain norms there")
