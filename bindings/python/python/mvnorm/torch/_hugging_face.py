"""The RMSNorms of Hugging Face's models, recognized by their code.

transformers has a class for each model, and names prove nothing: `Gemma3RMSNorm` adds 1 to its weight and
`Gemma3nRMSNorm` does not. So each formula is spelled out here, and a class matches only if it compiles to the same
instructions. A release that rewrites a formula stops matching, and `patch` then reports the norm as left.

Pickled models name this module and its two styles.
"""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from mvnorm._options import Options
from mvnorm.torch._plain import is_plain, over_last_axes, steps_aside


class _Llama:
    def forward(self: Any, x: Tensor) -> Tensor:
        dtype = x.dtype
        x = x.to(torch.float32)
        mean_square = x.pow(2).mean(-1, keepdim=True)
        x = x * torch.rsqrt(mean_square + self.variance_epsilon)
        return self.weight * x.to(dtype)


class _Gemma:
    def _norm(self: Any, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self: Any, x: Tensor) -> Tensor:
        y = self._norm(x.float())
        y = y * (1.0 + self.weight.float())
        return y.type_as(x)


class LlamaStyle(nn.Module):
    """Rounds to x's type before the weight, so a wider weight widens the result."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        options = Options((-1,), mean=False, eps=self.variance_epsilon, round_before_scale=True, layout="elementwise")
        y = _over_last_axis(x, weight, None if x.dtype is weight.dtype else torch.float32, options)
        return _Llama.forward(self, x) if y is None else y


class GemmaStyle(nn.Module):
    """Scales by 1 + weight, and rounds once."""

    weight: Tensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        options = Options((-1,), mean=False, eps=self.eps, scale_offset=1.0, layout="elementwise")
        y = _over_last_axis(x, self.weight, None, options)
        return _Gemma.forward(self, x) if y is None else y


def _over_last_axis(x: Tensor, weight: Tensor, dtype: torch.dtype | None, options: Options) -> Tensor | None:
    """The formulas also broadcast a weight of another shape."""
    return (
        over_last_axes(x, weight.shape, weight, None, dtype, options)
        if is_plain(weight) and weight.dim() == 1 and not steps_aside(x)
        else None
    )


def stand_in(module: nn.Module) -> type[nn.Module] | None:
    """The class that computes what `module` does, if its code is one of the formulas."""
    for formula, ours in (_Llama, LlamaStyle), (_Gemma, GemmaStyle):
        methods = [method for method in vars(formula).values() if isinstance(method, FunctionType)]
        if all(_runs(module, method) for method in methods if not method.__name__.startswith("__")):
            return ours
    return None


def _runs(module: nn.Module, method: FunctionType) -> bool:
    theirs = getattr(getattr(module, method.__name__, None), "__func__", None)
    return isinstance(theirs, FunctionType) and _meaning(theirs) == _meaning(method)


def _meaning(function: FunctionType) -> tuple[object, ...]:
    """What decides a function's result. The names of its variables and its annotations do not."""
    code = function.__code__
    globals_used = [function.__globals__.get(name) is torch for name in code.co_names]
    return code.co_argcount, code.co_code, code.co_consts, code.co_names, globals_used
