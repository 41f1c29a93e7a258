"""BatchNorm in training, as a formula over every axis but the channels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mvnorm.torch import _dispatch, _evaluate, _layouts
from mvnorm.torch._modes import is_transformed
from mvnorm.torch._plain import MAX_EPS, is_plain, takes
from mvnorm.torch._replay import replayed
from mvnorm.torch._sharded import is_sharded

APPLIES_STATISTICS = "applies its running statistics, and so reduces nothing"

_NORM = "y = norm(x) * weight + bias"
_WITH_STATISTICS = f"{_NORM}; level = mean(x); spread = var(x)"
# For each type of the running statistics, which these outputs replace.
_WITH_UPDATES = {
    dtype: f"""{_NORM};
        new_mean = (old_mean * kept + mean(x) * momentum) as {name};
        new_var = (old_var * kept + var(x) * unbiased_momentum) as {name}"""
    for dtype, name in [(torch.float16, "f16"), (torch.bfloat16, "bf16"), (torch.float32, "f32")]
}


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Like `torch.nn.functional.batch_norm`. Outside training nothing is reduced, and the call is left to PyTorch."""
    y = try_batch_norm(input, running_mean, running_var, weight, bias, momentum, eps) if training else None
    if y is None:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return y


def try_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor | None:
    """In training. It gives None for a call that is PyTorch's."""
    if not _is_covered(input, running_mean, running_var, weight, bias, eps):
        return None
    x = input.contiguous(memory_format=_layouts.memory_format(input, "suggested"))
    axes, per_set = (0, *range(2, x.dim())), (1, x.shape[1], *[1] * (x.dim() - 2))
    # With numbers for absent parameters the backward step never reads y, which models go on to change in place.
    inputs = {
        "x": x,
        "weight": 1.0 if weight is None else weight.view(per_set),
        "bias": 0.0 if bias is None else bias.view(per_set),
    }
    if running_mean is None or running_var is None:
        return _evaluate.evaluate(_NORM, inputs, axes=axes, eps=eps)["y"]

    count = x.numel() // x.shape[1]
    unbiased_momentum = momentum * count / (count - 1)
    is_direct = _dispatch.is_direct(x, running_mean, running_var, weight, bias)
    if is_direct and (running_mean.data_ptr() | running_var.data_ptr()) % running_mean.itemsize == 0:
        mean, var = running_mean.view(per_set), running_var.view(per_set)
        inputs |= {"old_mean": mean, "kept": 1 - momentum, "momentum": momentum}
        inputs |= {"old_var": var, "unbiased_momentum": unbiased_momentum}
        sets, updates = (axes, None, 1, eps, False), {"new_mean": mean, "new_var": var}
        return replayed(_evaluate.directly, _WITH_UPDATES[mean.dtype], sets, *_evaluate.split(inputs), updates)[0]

    # An operator that writes its arguments can have no gradient, and the runtime writes no misaligned tensor.
    y, level, spread = _evaluate.evaluate(_WITH_STATISTICS, inputs, axes=axes, eps=eps).values()
    for running, own, weighting in (running_mean, level, momentum), (running_var, spread, unbiased_momentum):
        # Unlike a view, a sum tells a DTensor which axis is left, even if there is a single channel.
        updated: Any = running.float() * (1 - momentum) + own.detach().sum(axes) * weighting
        # Under `implicit_replication`, a DTensor's statistics may go to an ordinary buffer.
        is_mixed = is_sharded(updated) and not is_sharded(running)
        running.copy_(updated.full_tensor() if is_mixed else updated)
    return y


def _is_covered(
    x: Tensor, mean: Tensor | None, var: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> bool:
    """False for every mistake, which PyTorch then reports."""
    if not is_plain(x) or x.dim() < 2 or not 0 < eps <= MAX_EPS or is_transformed():
        return False
    channels, others = x.shape[1], [tensor for tensor in (mean, var, weight, bias) if tensor is not None]
    return (
        takes(x, weight, bias, (channels,))
        and takes(x, mean, var, (channels,))
        and x.numel() > channels > 0
        and all([t.device == x.device and t.dtype == others[0].dtype in (x.dtype, torch.float32) for t in others])
        and (var is None if mean is None else var is not None and not (mean.requires_grad or var.requires_grad))
    )
