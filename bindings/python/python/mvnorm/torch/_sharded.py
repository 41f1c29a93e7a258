"""The steps for tensors of `torch.distributed`, which is imported only where it is used."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Steps(NamedTuple):
    """Eager calls take the first two in place of the operators. The last makes a second derivative possible."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    interpret: Callable[..., dict[str, Tensor]]


STEPS: dict[type, Steps] = {}
"""`_sharding_rules` adds DTensor's."""


def is_sharded(tensor: object) -> bool:
    return type(tensor) in STEPS
