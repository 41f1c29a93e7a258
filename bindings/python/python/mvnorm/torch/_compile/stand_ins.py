"""What mvn's norms do inside `torch.compile`, whichever backend it has. `torch.export` keeps mvn's operators.

Inductor is as fast as mvn on a row norm or a BatchNorm alone, and fuses its neighbours too. So those modules step
aside, and the backend `mvnorm` then finds them as it finds any norm. On groups mvn wins even alone.
"""

from typing import Any

import torch
from torch import Tensor

from mvnorm._options import Layout
from mvnorm.torch import _compile, _layouts
from mvnorm.torch._compile.launch import laid_out, order_of

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


def is_compiled() -> bool:
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


def steps_aside(x: Tensor) -> bool:
    """Not for a size that depends on data, which some of PyTorch's norms cannot be traced with."""
    if not is_compiled():
        return False
    holds = torch.fx.experimental.symbolic_shapes.guard_or_false
    return all([holds(size > 1) or holds(size == 1) for size in x.shape])


def is_exporting() -> bool:
    """Traced by PyTorch 2.11, the question would always be answered with yes."""
    return torch.compiler.is_exporting()


def use_direct_launches() -> bool:
    """Teaches Inductor to launch formulas without PyTorch's dispatcher."""
    return _compile.inductor() is not None


# Dynamo calls these, and does not trace them.
vars(is_exporting)["_dynamo_marked_constant"] = vars(use_direct_launches)["_dynamo_marked_constant"] = True


def group_norm(x: Tensor, groups: int, *others: Any) -> Tensor:
    """The others are the weight, the bias, eps, the result's type if it is not x's, and its layout."""
    use_direct_launches()
    return torch.ops.mvnorm.group_norm.default(x, groups, *others)


def _as_a_formula(
    x: Tensor, groups: int, w: Tensor | None, b: Tensor | None, eps: float, dtype: torch.dtype | None, layout: Layout
) -> Tensor:
    tensors = {name: tensor for name, tensor in {"x": x, "w": w, "b": b}.items() if tensor is not None}
    text = f"y = (norm(x){' * w' * ('w' in tensors)}{' + b' * ('b' in tensors)}) as {_TYPES[dtype or x.dtype]}"
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
    sets = None, int(groups), 1, eps, False
    y = torch.ops.mvnorm.evaluate(text, " ".join(tensors), [*tensors.values()], [], *sets, saves)[0]
    order = order_of(_layouts.empty_like(x, dtype, layout))
    return y if order_of(y) == order else laid_out(y, order)


# The backend's pass sees this call. After that it dissolves.
torch.library.define(
    "mvnorm::group_norm",
    "(Tensor x, SymInt groups, Tensor? weight, Tensor? bias, float eps, ScalarType? dtype, str layout) -> Tensor",
)
torch.library.impl("mvnorm::group_norm", "CompositeImplicitAutograd", _as_a_formula)
