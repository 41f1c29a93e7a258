"""Gives a strict `torch.export` mvn's operator for a module that is one plain norm with a weight, as Llama's is."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from mvnorm._options import Options
from mvnorm.torch._compile.stand_ins import is_exporting
from mvnorm.torch._eager.plans import Untraceable, plan_for
from mvnorm.torch._modes import without_function_modes
from mvnorm.torch._plain import is_plain, over_last_axes
from mvnorm.torch._steps import PLAIN_TYPES

# The Dynamo of PyTorch 2.11 can pass only a module's id to a function that it does not trace.
_by_id: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def register(module: nn.Module) -> None:
    _by_id[id(module)] = module


def try_plain_norm(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Dynamo traces this."""
    if not is_exporting() or len(args) != 1 or kwargs:
        return None
    (x,) = args
    found = _plain_norm(id(module), x.dtype, x.device, x.dim()) if is_plain(x) else None
    if found is None:
        return None
    weight, bias, sizes, dtype, *options = found
    weight, bias = [None if name is None else getattr(module, name) for name in (weight, bias)]
    return over_last_axes(x, sizes, weight, bias, dtype, Options(*options))


def _plain_norm(module_id: int, dtype: torch.dtype, device: torch.device, rank: int) -> tuple[Any, ...] | None:
    """A `PlainNorm` whose options are spread out, since Dynamo's constants are plain tuples."""
    module: Any = _by_id.get(module_id)
    weight: Any = None if module is None else next(module.parameters(), None)
    # A subclass of the swapped class may have another `forward` round this one.
    if type(weight) not in PLAIN_TYPES or weight.device != device or "_shared_plans" not in vars(type(module)):
        return None
    with without_function_modes():
        x = torch.empty((*range(2, rank + 1), weight.numel()), dtype=dtype, device=device)
        call = {"forward": type(module).forward.__wrapped__, "module": module, "args": (x,), "kwargs": {}}
        try:
            whole = plan_for(call).whole
        except Untraceable:
            return None
    return whole and (*whole[:-1], *whole.options)


# Dynamo calls it, and does not trace it.
vars(_plain_norm)["_dynamo_marked_constant"] = True
