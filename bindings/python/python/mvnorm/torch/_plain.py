"""Norms with at most a weight and a bias. Each gives None for a call that mvn does not cover, a mistake included."""

import torch
from torch import Tensor
from torch.jit import is_tracing

from mvnorm._options import Layout, Options
from mvnorm.torch._compile import stand_ins
from mvnorm.torch._dispatch import OPERAND_TYPES, forward
from mvnorm.torch._gpus import has_kernels
from mvnorm.torch._modes import is_transformed
from mvnorm.torch._sharded import is_sharded

MAX_RANK = 8
_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})
MAX_EPS = torch.finfo(torch.float32).max


def over_last_axes(
    x: Tensor,
    sizes: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    options: Options,
) -> Tensor | None:
    """The weight, the bias and the end of x's shape must be `sizes`."""
    if not 0 <= options.eps <= MAX_EPS or is_transformed():
        return None
    fits = is_plain(x) and takes(x, weight, bias, sizes) and x.shape[-len(sizes) :] == sizes
    return forward(x, None, weight, bias, None, None, dtype, None, options)[0] if fits else None


def over_groups(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    eps: float,
    layout: Layout,
) -> Tensor | None:
    """The weight and the bias must have a value for each channel."""
    if not is_plain(x) or not 0 <= eps <= MAX_EPS or is_transformed():
        return None
    shape = x.shape
    if len(shape) < 2 or groups <= 0 or shape[1] % groups or not takes(x, weight, bias, (shape[1],)):
        return None
    if layout == "contiguous":
        # The fast kernels need x and y laid out alike, so x is copied as PyTorch copies it.
        x = x.contiguous()
    # A formula would gather the sets that a DTensor cuts.
    if stand_ins.is_compiled() and not is_sharded(x):
        return stand_ins.group_norm(x, groups, weight, bias, eps, dtype, layout)
    return forward(x, None, weight, bias, None, None, dtype, None, Options(groups=groups, eps=eps, layout=layout))[0]


def steps_aside(x: Tensor) -> bool:
    """Whether a module leaves its norm to the compiler. Not that of a DTensor, which no backend would give back."""
    return not is_sharded(x) and stand_ins.steps_aside(x)


def is_plain(x: Tensor) -> bool:
    """Whether x is an ordinary tensor or a DTensor, whose shape may be asked for.

    None is under `torch.jit.trace`, whose graphs go on to ONNX and C++, which know only PyTorch's operators.
    """
    return type(x) in OPERAND_TYPES and not x.is_nested and not is_tracing()


def takes(x: Tensor, weight: Tensor | None, bias: Tensor | None, sizes: tuple[int, ...]) -> bool:
    return (
        x.dtype in _DTYPES
        and (has_kernels(x.get_device()) if x.is_cuda else x.is_cpu)
        and x.dim() <= MAX_RANK
        and _fits(weight, sizes)
        and _fits(bias, sizes)
    )


def _fits(parameter: Tensor | None, sizes: tuple[int, ...]) -> bool:
    return parameter is None or (
        type(parameter) in OPERAND_TYPES and parameter.dtype in _DTYPES and parameter.shape == sizes
    )
