"""Blank, plain tensors to trace with, in place of those that are sharded or offloaded."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def twin_of_value(value: Any, blank: Callable[[Tensor], Tensor]) -> Any:
    if not isinstance(value, Tensor):
        return value
    if isinstance(value, nn.Parameter):
        return nn.Parameter(blank(value), value.requires_grad)
    return blank(value).requires_grad_(value.requires_grad)


def twin_of_module(module: nn.Module, kind: type[nn.Module], blank: Callable[[Tensor], Tensor]) -> nn.Module:
    """An instance of `kind` that shares all but the module's tensors."""

    def twins(values: dict[str, Any]) -> dict[str, Any]:
        return {name: twin_of_value(value, blank) for name, value in values.items()}

    twin = object.__new__(kind)
    vars(twin).update(twins(vars(module)), _parameters=twins(module._parameters), _buffers=twins(module._buffers))
    return twin
