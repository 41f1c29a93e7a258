"""Tries a module out before any call, on inputs whose shapes are guessed from its weights."""

import inspect
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from mvnorm.torch._eager.plans import Untraceable, plan_for
from mvnorm.torch._eager.twins import twin_of_module
from mvnorm.torch._modes import without_function_modes

_SIZE_ATTRIBUTES = ("normalized_shape", "num_channels", "num_features", "hidden_size", "dim")
_ANY_WIDTH = 16


def obstacle(module: nn.Module, swapped: type[nn.Module], dtype: torch.dtype) -> str | None:
    """Why mvn would not compute the module in this type, as an instance of `swapped`. It is not run, nor changed."""
    forward, obstacles, failures = type(module).forward, [], []
    if not inspect.isfunction(forward):
        return "has a forward that is no Python function"
    _, *parameters = inspect.signature(forward).parameters.values()
    defaults = [it.default for it in parameters if it.kind < it.VAR_POSITIONAL]
    required = sum(default is inspect.Parameter.empty for default in defaults)
    # A gate may be needed though its default is None.
    counts = sorted({required or 1, required + sum(default is None for default in defaults) or 1})
    with torch.inference_mode(False), torch.enable_grad(), without_function_modes():
        twin = twin_of_module(module, swapped, partial(_blank, dtype=dtype))
        for shape, count in product(_shapes(twin), counts):
            args = tuple(torch.empty(shape, dtype=dtype, device="cpu", requires_grad=True) for _ in range(count))
            try:
                plan = plan_for({"forward": forward, "module": twin, "args": args, "kwargs": {}})
            except Untraceable as untraceable:
                failures.append(str(untraceable))
                continue
            if plan.obstacle is None:
                return None
            obstacles.append(plan.obstacle)
    # A failure may be only a wrong guess.
    return (obstacles or sorted(failures, key=lambda failure: "fake tensors" in failure))[0]


def _blank(like: Tensor, dtype: torch.dtype) -> Tensor:
    """On the CPU, since a weight may be offloaded or sharded until the module is called."""
    return torch.empty(like.shape, dtype=dtype if like.is_floating_point() else like.dtype, device="cpu")


def _shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    """Tokens with the weights' axes last, and then images, sounds and videos with their channels first."""
    stated = [getattr(module, name, None) for name in _SIZE_ATTRIBUTES]
    stated = [(it,) if isinstance(it, int) and it > 1 else it for it in stated]
    known = [tensor.shape for tensor in module.parameters() if tensor.numel() > 1] + stated
    shape = next((tuple(it) for it in known if isinstance(it, (tuple, list)) and it), (_ANY_WIDTH,))
    if shape[-1] == 1 or shape[0] == 1:
        batch = () if shape[0] == 1 else (2,)
        yield *batch, *(3 if size == 1 else size for size in shape)
    else:
        yield 2, 3, *shape
    width = max(shape)
    yield from ((2, width, 3, 5), (2, width, 3), (2, width, 3, 5, 7), (2, 3, 5, width))
