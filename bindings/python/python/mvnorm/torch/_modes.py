"""Which of PyTorch's tracers, transforms and modes are at work on this thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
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

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_recording() -> bool:
    """Whether autograd records calls. `enable_grad` does not undo inference mode, which Dynamo cannot ask about."""
    return torch.is_grad_enabled() and (is_compiling() or not torch.is_inference_mode_enabled())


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


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Such as a default device."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(_len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
