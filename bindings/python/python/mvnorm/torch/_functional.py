"""The norms of `torch.nn.functional`. A call that mvn does not cover goes to PyTorch, and so does a mistake."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mvnorm._options import Layout, Options
from mvnorm.torch._dispatch import OPERAND_TYPES
from mvnorm.torch._plain import MAX_RANK, is_plain, over_groups, over_last_axes
from mvnorm.torch._replay import replayed

_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps
_LAST_AXES = {count: tuple(range(-count, 0)) for count in range(1, MAX_RANK + 1)}

# The norms that autocast runs in f32 differ between devices and releases, so PyTorch is asked.
_AUTOCAST_TO_FLOAT32 = frozenset(
    (name, device)
    for name in ("layer_norm", "rms_norm", "group_norm", "instance_norm")
    for device in ("cpu", "cuda")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device.upper()}")
)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Like `torch.nn.functional.layer_norm`."""
    y = replayed(try_layer_norm, input, normalized_shape, weight, bias, eps, "kept")
    return functional.layer_norm(input, normalized_shape, weight, bias, eps) if y is None else y


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Like `torch.nn.functional.rms_norm`."""
    y = replayed(try_rms_norm, input, normalized_shape, weight, eps, "kept")
    return functional.rms_norm(input, normalized_shape, weight, eps) if y is None else y


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Like `torch.nn.functional.group_norm`."""
    y = replayed(try_group_norm, input, num_groups, weight, bias, eps, "kept")
    return functional.group_norm(input, num_groups, weight, bias, eps) if y is None else y


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Like `torch.nn.functional.instance_norm`. Running statistics are left to PyTorch."""
    has_own_statistics = use_input_stats and running_mean is None and running_var is None
    if has_own_statistics and (y := replayed(try_instance_norm, input, weight, bias, eps, "kept")) is not None:
        return y
    return functional.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def try_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, layout: Layout
) -> Tensor | None:
    """This and the next three give None for a call that is PyTorch's."""
    # Beside one of `torch.fx`'s proxies, the shape may be one too.
    if type(x) not in OPERAND_TYPES or len(shape) not in _LAST_AXES:
        return None
    options = Options(_LAST_AXES[len(shape)], eps=eps, layout=layout)
    return over_last_axes(x, tuple(shape), weight, bias, _autocast_dtype("layer_norm", x), options)


def try_rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None, layout: Layout
) -> Tensor | None:
    if type(x) not in OPERAND_TYPES or len(shape) not in _LAST_AXES:
        return None
    options = Options(_LAST_AXES[len(shape)], mean=False, eps=_DEFAULT_RMS_EPS if eps is None else eps, layout=layout)
    return over_last_axes(x, tuple(shape), weight, None, _autocast_dtype("rms_norm", x), options)


def try_group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, layout: Layout
) -> Tensor | None:
    return over_groups(x, groups, weight, bias, _autocast_dtype("group_norm", x), eps, layout)


def try_instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, layout: Layout
) -> Tensor | None:
    # PyTorch refuses sets of one element.
    if not is_plain(x) or x.shape[2:].numel() <= 1:
        return None
    return over_groups(x, x.shape[1], weight, bias, _autocast_dtype("instance_norm", x), eps, layout)


def _autocast_dtype(name: str, x: Tensor) -> torch.dtype | None:
    """The result's type, where autocast changes it."""
    device = "cuda" if type(x) in OPERAND_TYPES and x.is_cuda else "cpu"
    return torch.float32 if (name, device) in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled(device) else None
