"""The operation in f64, from PyTorch's elementary operators, and comparisons against it."""

from collections.abc import Callable, Mapping, Sequence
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


def assert_same_function(
    ours: Callable[[], Any],
    exact: Callable[[], Any],
    leaves: Sequence[Tensor],
    coarse: Mapping[int, torch.dtype] | None = None,
) -> None:
    """Compares the results, and their gradients for the leaves, each within the bound of its own type.

    A gradient whose terms hold a rounded normalized value has the bound of that type, which `coarse` gives by leaf.
    """
    results = [result if isinstance(result, tuple) else (result,) for result in (ours(), exact())]
    for pair in zip(*results, strict=True):
        assert_near(*pair)
    seeds = [torch.randn_like(output) for output in results[0]]
    gradients = [torch.autograd.grad(outputs, leaves, seeds) for outputs in results]
    for position, (actual, wanted) in enumerate(zip(*gradients, strict=True)):
        assert_near(actual, wanted, ERRORS[(coarse or {}).get(position, actual.dtype)])


def derivatives(function: Any, call: dict[str, Any], order: int) -> tuple[Tensor, ...]:
    """Of a loss whose own gradient depends on the results, for the call's tensors."""
    outputs = function(**call)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [value for value in call.values() if isinstance(value, Tensor)]
    for _ in range(order):
        # Each element has its own phase, since a loss that treats them alike has gradients that cancel.
        loss = sum((t.double().flatten() / 8 + torch.arange(t.numel(), device=t.device)).sin().sum() for t in outputs)
        outputs = torch.autograd.grad(loss, leaves, create_graph=True)
    return outputs


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds the values, and not their gradients."""
    return value + (value.to(dtype) - value).detach()


def leaf(*shape: int, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
