"""The operation in f64, from PyTorch's elementary operators, and comparisons against it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The promised L2 errors of gradients, which results meet too.
ERRORS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
ACTIVATIONS = {
    None: lambda v: v,
    "relu": lambda v: v.clamp(min=0),
    "leaky-relu": functional.leaky_relu,
    "elu": functional.elu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu-tanh": lambda v: v / 2 * (1 + ((2 / torch.pi) ** 0.5 * (v + 0.044715 * v**3)).tanh()),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def normalize(
    x: Tensor,
    *,
    axes: Sequence[int] = (-1,),
    groups: int | None = None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    mean: bool = True,
    variance: bool = True,
    eps: float = 1e-5,
    eps_outside: bool = False,
    scale_offset: float = 0.0,
    activation: str | None = None,
    alpha: float | None = None,
) -> Any:
    def aligned(t: Tensor) -> Tensor:
        return t.double().reshape(-1, *[1] * (x.dim() - 2)) if groups and t.dim() == 1 else t.double()

    total = x.double() if residual is None else x.double() + aligned(residual)
    z, axes = (total.reshape(len(x), groups, -1), (2,)) if groups else (total, axes)
    if mean:
        z = z - z.mean(axes, keepdim=True)
    if variance:
        var = z.square().mean(axes, keepdim=True)
        z = z / (var.sqrt() + eps if eps_outside else (var + eps).sqrt())
    y = z.reshape(x.shape) * (1 if scale is None else aligned(scale) + scale_offset)
    y = ACTIVATIONS[activation](y + (0 if bias is None else aligned(bias)), *([] if alpha is None else [alpha]))
    return y if residual is None else (y, total)


def assert_near(actual: Tensor, exact: Tensor, error: float | None = None) -> None:
    assert actual.shape == exact.shape
    distance = (actual.double() - exact.double()).norm()
    assert distance <= (error or ERRORS[actual.dtype]) * exact.double().norm()


def assert_same_function(ours: Callable[[], Any], exact: Callable[[], Any], leaves: Sequence[Tensor]) -> None:
    """Compares the results, and their gradients for the leaves."""
    results = [result if isinstance(result, tuple) else (result,) for result in (ours(), exact())]
    seeds = [torch.randn_like(output) for output in results[0]]
    actual, wanted = [(*outputs, *torch.autograd.grad(outputs, leaves, seeds)) for outputs in results]
    error = max(ERRORS[tensor.dtype] for tensor in actual)
    for pair in zip(actual, wanted, strict=True):
        assert_near(*pair, error)


def leaf(*shape: int, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
