"""Chooses how a call reaches the runtime. PyTorch's dispatcher costs more than a launch, so eager calls go round it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mvnorm._options import Options
from mvnorm.torch import _gradients, _ops, _sharded, _steps
from mvnorm.torch._modes import is_recording, is_watched
from mvnorm.torch._replay import Joined, replayed
from mvnorm.torch._steps import PLAIN_TYPES

OPERAND_TYPES: list[type] = [*PLAIN_TYPES]
"""The types that the operators are known to work on. `_sharding_rules` adds those of `torch.distributed`."""

_backward = partial(_steps.backward, _steps.launch)


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether the tensors' memory holds their values, and nothing needs to see the call."""
    if is_watched():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_neg() or tensor.is_meta):
            return False
    return True


def has_memory(gradient: Tensor | None) -> bool:
    """Autograd's lazy zeros have none, nor do its batches of gradients."""
    return gradient is None or (torch._C._has_storage(gradient) and not gradient._is_zerotensor())


class Mvnorm(Joined):
    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None, *_: object) -> _gradients.Gradients:
        return replayed(_differentiate, ctx.saved_tensors, ctx.call, ctx.needs_input_grad, dy, dsum)


def _differentiate(
    saved: _gradients.Kept, facts: _gradients.Facts, needs: Sequence[bool], dy: Tensor | None, dsum: Tensor | None
) -> _gradients.Gradients:
    # Under `create_graph`, the operator leaves a node for the second derivative.
    step: Callable[..., Any] = _ops.backward
    if not is_recording() and has_memory(dy) and has_memory(dsum):
        if is_direct(dy, dsum):
            step = _backward
        elif not is_watched() and _sharded.is_sharded(dy):
            step = _sharded.STEPS[type(dy)].backward
    return (*_gradients.from_kept(saved, facts, needs, step, dy, dsum), None)


def forward(
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    out_scale: Tensor | None,
    moments: Tensor | None,
    out_dtype: torch.dtype | None,
    sum_dtype: torch.dtype | None,
    options: Options,
) -> tuple[Any, ...]:
    """y, the sum and the computed scales. Those that the call lacks are placeholders, or are left off the end."""
    inputs = (x, residual, scale, bias, out_scale, moments, out_dtype, sum_dtype)
    is_recorded = is_recording() and (
        x.requires_grad
        or (scale is not None and scale.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )
    saves_statistics = is_recorded and _gradients.exist(moments, out_dtype)
    if is_direct(x, residual, scale, bias, out_scale, moments):
        outputs = _steps.forward(_steps.launch, *inputs, saves_statistics, options)
    elif not is_watched() and _sharded.is_sharded(x):
        outputs = _sharded.STEPS[type(x)].forward(*inputs, saves_statistics, options)
    else:
        # `torch.jit.trace` checks that it gets the same graph with gradients off.
        return torch.ops.mvnorm.normalize(*inputs, saves_statistics and not torch.jit.is_tracing(), *options)
    if not is_recorded:
        return outputs
    y, total, row_scale, statistics = outputs
    results = (y,) if total is None and row_scale is None else (y, total, row_scale)
    kept = _gradients.kept(x, residual, scale, bias, total, statistics, options)
    return Mvnorm.join((x, residual, scale, bias), results, *kept)
