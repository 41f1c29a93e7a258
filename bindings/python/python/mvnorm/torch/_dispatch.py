"""Chooses how a call reaches the runtime. PyTorch's dispatcher costs more than a launch, so eager calls go round it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from mvnorm._options import Options
from mvnorm.torch import _gradients, _ops, _steps
from mvnorm.torch._steps import PLAIN_TYPES

OPERAND_TYPES: list[type] = [*PLAIN_TYPES]
"""The types that the operators are known to work on. `_sharding_rules` adds those of `torch.distributed`."""
SHARDED_STEPS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}
"""It also adds DTensor's forward and backward steps, which eager calls take in place of the operators."""

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_backward = partial(_steps.backward, _steps.launch)


def is_transformed() -> bool:
    """Whether forward-mode AD or one of `torch.func`'s transforms is at work."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_watched() -> bool:
    """Whether a compiler, a tracer or a mode needs to see the call."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or (_len_torch_function_stack() > 0 and not has_only_a_default_device())
        # Modes that come before dispatch have their own stack. The flag, which all threads share, is quicker to read.
        or (_python_dispatch._is_in_torch_dispatch_mode and _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )


def has_only_a_default_device() -> bool:
    """`torch.set_default_device` is a function mode that whole programs run under, and that watches nothing."""
    return _len_torch_function_stack() == 1 and type(torch._C._get_function_stack_at(0)) is DeviceContext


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


class Mvnorm(torch.autograd.Function):
    """Joins a finished call to the graph. Each argument costs time, so all that has no gradient travels as one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, scale: Tensor | None, bias: Tensor | None, call: Any
    ) -> tuple[Tensor, ...]:
        y, total, row_scale, statistics, options = call
        _gradients.save(ctx, x, residual, scale, bias, total, statistics, options)
        return (y,) if total is None and row_scale is None else (y, total, row_scale)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None, *_: object) -> _gradients.Gradients:
        # Under `create_graph`, the operator leaves a node for the second derivative.
        step: Callable[..., Any] = _ops.backward
        if not torch.is_grad_enabled() and has_memory(dy) and has_memory(dsum):
            if is_direct(dy, dsum):
                step = _backward
            elif not is_watched() and type(dy) in SHARDED_STEPS:
                step = SHARDED_STEPS[type(dy)][1]
        return (*_gradients.gradients(ctx, step, dy, dsum), None)


# `Function.apply` only adds support for the transforms, which never come here.
record = super(torch.autograd.Function, Mvnorm).apply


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
    is_recorded = torch.is_grad_enabled() and (
        x.requires_grad
        or (scale is not None and scale.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )
    saves_statistics = is_recorded and _gradients.exist(moments, out_dtype)
    if is_direct(x, residual, scale, bias, out_scale, moments):
        outputs = _steps.forward(_steps.launch, *inputs, saves_statistics, options)
    elif not is_watched() and type(x) in SHARDED_STEPS:
        outputs = SHARDED_STEPS[type(x)][0](*inputs, saves_statistics, options)
    else:
        # `torch.jit.trace` checks that it gets the same graph with gradients off.
        return torch.ops.mvnorm.normalize(*inputs, saves_statistics and not torch.jit.is_tracing(), *options)
    return record(x, residual, scale, bias, (*outputs, options)) if is_recorded else outputs
