"""What the forward step saves, and how its gradients follow: the same for eager and for traced calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mvnorm._native import Error
from mvnorm._options import Options

Gradients = Sequence[Tensor | None]


def exist(moments: Tensor | None, out_dtype: torch.dtype | None) -> bool:
    return moments is None and (out_dtype is None or out_dtype.itemsize > 1)


def save(
    ctx: Any,
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    total: Tensor | None,
    statistics: Tensor | None,
    options: Options,
) -> None:
    ctx.options, ctx.dx_dtype = options, None
    if residual is not None and total is not None:
        ctx.set_materialize_grads(False)
        ctx.dx_dtype = torch.promote_types(x.dtype, residual.dtype)
        ctx.residual_shape = residual.shape
        # The sum stands in for both of its terms, unless z was rounded to a type that only x can tell.
        if total.dtype == x.dtype or not options.round_before_scale:
            x, residual, total = total, None, None
    ctx.save_for_backward(x, residual, total, scale, bias, statistics)


def gradients(
    ctx: Any,
    backward: Callable[..., Gradients],
    dy: Tensor | None,
    dsum: Tensor | None,
    finds_statistics: bool = False,
) -> Gradients:
    """Of x, the residual, the scale and the bias. `backward` takes what `_steps.backward` takes after `run`."""
    saved = ctx.saved_tensors
    if saved[-1] is None and not finds_statistics:
        raise Error("a call with given moments or a quantized y has no gradient; run it under torch.no_grad()")
    for_x, for_residual, for_scale, for_bias = ctx.needs_input_grad[:4]
    wanted = (for_x or for_residual, for_scale, for_bias)
    dx, dscale, dbias = (
        (dsum, None, None) if dy is None else backward(dy, dsum, *saved, ctx.dx_dtype, wanted, ctx.options)
    )
    dresidual = _summed_to(dx, ctx.residual_shape, ctx.options) if for_residual and dx is not None else None
    return dx if for_x else None, dresidual, dscale, dbias


def _summed_to(dx: Tensor, shape: torch.Size, options: Options) -> Tensor:
    if options.groups is not None and len(shape) == 1:
        dx = dx.movedim(options.channel_axis, -1)
    return dx.sum_to_size(shape)
