"""Formulas on tensors. Eager calls go round PyTorch's dispatcher, and all others through `_formula_ops`."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm._native import Error, noted
from mvnorm._options import Axes, chosen_axes
from mvnorm.torch import _dispatch, _formula_gradients, _formula_ops, _formula_steps, _signature
from mvnorm.torch._compile import stand_ins
from mvnorm.torch._modes import is_recording, is_transformed
from mvnorm.torch._replay import Joined, replayed
from mvnorm.torch._sharded import is_sharded


def evaluate(
    formula: str,
    inputs: Mapping[str, Tensor | float],
    *,
    axes: Axes = None,
    groups: int | None = None,
    channel_axis: int = 1,
    eps: float = 1e-5,
    batch_invariant: bool = False,
    out: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Like `mvnorm.evaluate`, and differentiable. Compilers and tracers see a custom operator that holds the text.

    A gradient through `amax`, `ceil_pow2` or a quantized output raises `mvnorm.Error` in the backward pass. A call
    with `out` raises at once if it needs a gradient.
    """
    return replayed(_evaluate, formula, inputs, axes, groups, channel_axis, eps, batch_invariant, out)


def _evaluate(
    formula: str,
    inputs: Mapping[str, Tensor | float],
    axes: Axes,
    groups: int | None,
    channel_axis: int,
    eps: float,
    batch_invariant: bool,
    out: Mapping[str, Tensor] | None,
) -> dict[str, Tensor]:
    out = {} if out is None else out
    input_names, output_names = _formulas.check_names(formula, inputs, out)
    tensors, scalars = split({name: inputs[name] for name in input_names})
    for name, tensor in out.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if is_transformed():
        raise Error("formulas do not work with forward-mode AD or torch.func; use the plain norms there")
    every = [*tensors.values(), *out.values()]
    is_recorded = is_recording() and any([tensor.requires_grad for tensor in every])
    if is_recorded and out:
        raise Error("a call with out has no gradient, and a tensor requires one; run it under torch.no_grad()")

    sets = (chosen_axes(axes, groups), groups, channel_axis, eps, batch_invariant)
    if _dispatch.is_direct(*every):
        outputs = directly(formula, sets, tensors, scalars, {name: out[name] for name in output_names if name in out})
        if out:
            noted(torch.autograd.graph.increment_version, tuple(out.values()))
        return {name: out.get(name, output) for name, output in zip(output_names, outputs, strict=True)}

    call = (formula, " ".join([*tensors, *scalars]), list(tensors.values()), [*scalars.values()])
    if not out or any([is_sharded(tensor) for tensor in every]):
        if stand_ins.is_compiled():
            stand_ins.use_direct_launches()
        # `torch.jit.trace` checks that it gets the same graph with gradients off.
        outputs = torch.ops.mvnorm.evaluate(*call, *sets, is_recorded and not torch.jit.is_tracing())
        results = dict(zip(output_names, outputs, strict=False))
        return results | _copied(results, out) if out else results
    if torch.jit.is_tracing():
        raise Error("torch.jit.trace would lose the writes to out; leave it out, or use torch.export")
    missing = [name for name in output_names if name not in out]
    fresh = torch.ops.mvnorm.empty_outputs(*call, " ".join([*out]), *sets) if missing else []
    results = dict(zip(missing, fresh, strict=True))
    written = {name: out[name] if name in out else results[name] for name in output_names}
    torch.ops.mvnorm.evaluate_into(*call, list(written.values()), *sets)
    return written


def _copied(results: dict[str, Tensor], out: Mapping[str, Any]) -> dict[str, Tensor]:
    """For DTensors, which may be sharded otherwise than the results are."""
    for name, output in out.items():
        result = results[name]
        if not is_sharded(output) or not is_sharded(result):
            raise Error(f"{name} and the inputs are not all DTensors; convert them with DTensor.from_local")
        if (output.dtype, output.shape) != (result.dtype, result.shape):
            raise Error(f"{name} is {output.dtype} {list(output.shape)}; pass {result.dtype} {list(result.shape)}")
        if any([placement.is_partial() for placement in output.placements]):
            raise Error(f"{name} is Partial, and an output is not a sum over ranks; replicate or shard it")
    return {name: output.copy_(results[name]) for name, output in out.items()}


def split(inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The tensors, and the scalars."""
    tensors, scalars = {}, {}
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, (Real, torch.SymInt, torch.SymFloat)):
            scalars[name] = float(value)
        else:
            raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor or a number")
    if not tensors:
        raise Error("every input is a number; pass a tensor")
    return tensors, scalars


def directly(
    text: str, sets: _signature.Sets, tensors: dict[str, Tensor], scalars: dict[str, float], given: dict[str, Tensor]
) -> Sequence[Any]:
    """The outputs in the order of the text. Those that are `given` are None, and autograd knows nothing of them."""
    signature = _signature.of_tensors(text, sets, tensors)
    is_recorded = is_recording() and any([tensor.requires_grad for tensor in tensors.values()])
    fresh, saved = _formula_steps.forward(signature, tensors, scalars, given, is_recorded)
    outputs = tuple(map(fresh.get, signature.outputs))
    if not is_recorded:
        return outputs
    inputs = tuple(tensors.values())
    return MvnormFormula.join(inputs, outputs, *_formula_gradients.kept(signature, inputs, scalars, outputs, saved))


class MvnormFormula(Joined):
    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return replayed(_differentiate, ctx.saved_tensors, ctx.call, seeds)


def _differentiate(
    kept: Sequence[Any], facts: _formula_gradients.Facts, seeds: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    step = _formula_steps.backward if _dispatch.is_direct(*seeds) else _formula_ops.backward
    return *_formula_gradients.gradients(kept, facts, step, seeds), None
