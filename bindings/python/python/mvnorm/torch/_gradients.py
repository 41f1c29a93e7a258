"""What the forward step saves, and how its gradients follow: the same for eager and for traced calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mvnorm._native import Error
from mvnorm._options import Options

Gradients = Sequence[Tensor | None]
# x, the residual, the sum, the scale, the bias and the statistics.
Kept = tuple[Tensor | None, ...]
# The options and, with a residual, dx's type and the residual's shape.
Facts = tuple[Options, torch.dtype | None, Any]


def exist(moments: Tensor | None, out_dtype: torch.dtype | None) -> bool:
    return moments is None and (out_dtype is None or out_dtype.itemsize > 1)


def kept(
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    total: Tensor | None,
    statistics: Tensor | None,
    options: Options,
) -> tuple[Kept, Facts]:
    if residual is None or total is None:
        return (x, residual, total, scale, bias, statistics), (options, None, None)
    facts = options, torch.promote_types(x.dtype, residual.dtype), residual.shape
    # The sum stands in for both of its terms, unless z was rounded to a type that only x can tell.
    if total.dtype == x.dtype or not options.round_before_scale:
        x, residual, total = total, None, None
    return (x, residual, total, scale, bias, statistics), facts


def from_kept(
    saved: Kept,
    facts: Facts,
    needs: Sequence[bool],
    backward: Callable[..., Gradients],
    dy: Tensor | None,
    dsum: Tensor | None,
    finds_statistics: bool = False,
) -> Gradients:
    """Of x, the residual, the scale and the bias. `backward` takes what `_steps.backward` takes after `run`."""
    if saved[-1] is None and dy is not None and not finds_statistics:
        raise Error("a call with given moments or a quantized y has no gradient; run it under torch.no_grad()")
    (for_x, for_residual, for_scale, for_bias, *_), (options, dx_dtype, residual_shape) = needs, facts
    wanted = (for_x or for_residual, for_scale, for_bias)
    dx, dscale, dbias = (dsum, None, None) if dy is None else backward(dy, dsum, *saved, dx_dtype, wanted, options)
    dresidual = _summed_to(dx, residual_shape, options) if for_residual and dx is not None else None
    return dx if for_x else None, dresidual, dscale, dbias


def save(ctx: Any, *call: Any) -> None:
    """For an operator. It takes the arguments of `kept`."""
    tensors, ctx.call = kept(*call)
    ctx.set_materialize_grads(ctx.call[-1] is None)
    ctx.save_for_backward(*tensors)


def gradients(ctx: Any, *rest: Any) -> Gradients:
    """For an operator. The rest are the arguments of `from_kept`, from `backward` on."""
    return from_kept(ctx.saved_tensors, ctx.call, ctx.needs_input_grad, *rest)


def _summed_to(dx: Tensor, shape: torch.Size, options: Options) -> Tensor:
    if options.groups is not None and len(shape) == 1:
        dx = dx.movedim(options.channel_axis, -1)
    if dx.dim() > len(shape) and hasattr(dx, "placements"):
        # `sum_to_size` drops these axes with a view, which a DTensor refuses beside a sharded axis of one element.
        dx = dx.sum(tuple(range(dx.dim() - len(shape))))
    return dx.sum_to_size(shape)
