"""The derivatives of the options' backward step. They are those of the formula that the options spell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm._options import Options
from mvnorm.torch import _interpreter, _signature

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_DEFAULT_ALPHAS = {"leaky-relu": 0.01, "elu": 1.0}


def gradients(
    inputs: Sequence[Any], seeds: Sequence[Tensor | None], sum_dtype: torch.dtype | None, options: Options
) -> list[Tensor | None]:
    """Of the `inputs` dy, x, residual, scale and bias, from the `seeds` of dx, dscale and dbias."""
    names, goes_higher = ("dy", "x", "residual", "scale", "bias"), torch.is_grad_enabled()
    weights = {name: seed for name, seed in zip(("x", "scale", "bias"), seeds, strict=True) if seed is not None}
    if not weights:
        return [None] * len(names)
    text, numbers = spelled(options, inputs[1].dtype, None if inputs[2] is None else sum_dtype or inputs[1].dtype)
    sets = (options.axes, options.groups, options.channel_axis, options.eps, False)

    with torch.enable_grad():
        variables = {name: _variable(tensor) for name, tensor in zip(names, inputs, strict=True) if tensor is not None}
        tensors = {name: variable for name, variable in variables.items() if name != "dy"}
        signature = _signature.of_tensors(text, sets, tensors)
        scalars = {name: numbers[name] for name in _formulas.names(text)[0] if name not in tensors}
        first = _interpreter.backward(signature, tensors, scalars, {"y": variables["dy"]}, None, tuple(weights))
        found = torch.autograd.grad(
            [*first.values()], [*variables.values()], [*weights.values()], create_graph=goes_higher, allow_unused=True
        )
    return [*map(dict(zip(variables, found, strict=True)).get, names)]


def _variable(tensor: Tensor) -> Tensor:
    """A new node in f32, so that derivatives are partial even where the inputs depend on each other."""
    return (tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()).float()


def spelled(options: Options, x_dtype: torch.dtype, sum_dtype: torch.dtype | None) -> tuple[str, dict[str, float]]:
    """The formula, and a number for each input that is no tensor. Like the backward step, it ignores `nan_to_zero`."""
    x_type, sum_type = _TYPES[x_dtype], None if sum_dtype is None else _TYPES[sum_dtype]
    alpha = _DEFAULT_ALPHAS.get(options.activation or "", 0) if options.alpha is None else options.alpha
    numbers = {"scale": 1, "bias": 0, "offset": options.scale_offset, "alpha": alpha, "eps": options.eps}
    lines = ["let v = x" if sum_type is None else f"let v = (x + residual) as {sum_type}", "let m = mean(v)"]
    if options.variance and not options.eps_outside:
        lines.append("let v = norm(v)" if options.mean else "let v = rms(v)")
    elif options.mean:
        lines.append("let v = v - m")
    if options.variance and options.eps_outside:
        # The root has no slope at 0, where the variance's term counts as 0.
        root = "if s == 0 { 0 } else { sqrt(if s == 0 { 1 } else { s }) }"
        lines += ["let s = mean_square(v)", f"let v = v / ({root} + eps)"]
    lines.append(f"let v = v as {x_type if options.round_before_scale else 'f32'} * (scale + offset) + bias")
    if options.activation is not None:
        arguments = "v, alpha" if options.activation in _DEFAULT_ALPHAS else "v"
        lines.append(f"let v = {options.activation.replace('-', '_')}({arguments})")
    # The step would read an exact y in place of working it out, and the caller has none.
    return "; ".join([*lines, "y = v as f16"]), numbers
