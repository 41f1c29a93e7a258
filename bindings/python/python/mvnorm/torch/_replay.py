"""Lets eager calls skip their Python, by replaying what the first call of their kind did."""

from collections.abc import Callable
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import is_autocast_enabled, is_grad_enabled, is_inference_mode_enabled
from torch._C import _is_any_autocast_enabled
from torch._C._dynamo import guards

from mvnorm import _native
from mvnorm.torch._modes import is_transformed, is_watched
from mvnorm.torch._signature import Blank, Signature
from mvnorm.torch._steps import LIBRARY, PLAIN_TYPES

_Result = TypeVar("_Result")

# It allocates as Inductor's code does.
replay = _native.Replayer(
    LIBRARY,
    PLAIN_TYPES,
    (NoneType, bool, torch.dtype, Signature),
    guards._empty_strided_cpu,
    guards._empty_strided_cuda,
    lambda x, blank: Blank(*blank).beside(x),
    getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
).call
"""Takes a function, its arguments, and a number that stands for any modes on which the function depends."""


def replayed(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, where calls of one kind differ only in their tensors' addresses and values.

    What the function does must follow from the kind and from the modes of autograd and autocast. If it launches once,
    on its arguments and on new outputs, any other effect of it must go through `_native.noted`.
    """
    if is_watched() or is_transformed():
        return function(*arguments)
    modes = +(is_grad_enabled() and not is_inference_mode_enabled())
    if _is_any_autocast_enabled():
        modes += 2 * is_autocast_enabled("cuda") + 4 * is_autocast_enabled("cpu")
    return replay(function, arguments, modes)


class Joined(torch.autograd.Function):
    """Joins a finished call to autograd's graph. A subclass has the `backward`."""

    @classmethod
    def join(
        cls, inputs: tuple[Any, ...], outputs: tuple[Any, ...], kept: tuple[Any, ...], facts: object
    ) -> tuple[Any, ...]:
        """Gives the outputs. `backward` finds `kept` in `ctx.saved_tensors`, and `facts` in `ctx.call`.

        Each argument of `forward` costs time, so all but the inputs travel as one, which comes last. So does a tuple
        round a single output.
        """
        # `Function.apply` only adds support for the transforms, which never come here.
        apply, is_single = super(torch.autograd.Function, cls).apply, len(outputs) == 1
        joined = _native.noted(apply, *inputs, (outputs[0] if is_single else outputs, kept, facts))
        return (joined,) if is_single else joined

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        outputs, ctx.to_save, ctx.call = arguments[-1]
        ctx.materialize_grads = False
        return outputs
