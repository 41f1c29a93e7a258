"""The steps as custom operators, for compilers and tracers. An output that a call lacks is an empty tensor."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from mvnorm._options import Options
from mvnorm.torch import _gradients, _second_order, _steps

# Saved programs hold these arguments, so a new one goes last and has a default.
_OPTIONS = (
    "int[]? axes, SymInt? groups, int channel_axis, bool subtracts_mean, bool variance, float eps, bool eps_outside, "
    "float scale_offset, bool round_before_scale, str? activation, float? alpha, bool nan_to_zero, "
    'bool batch_invariant, str layout="kept"'
)
_FIELDS = len(Options._fields)


def _define(name: str, schema: str, step: Callable[..., Any]) -> Any:
    op = torch.library.custom_op(f"mvnorm::{name}", partial(step, _steps.launch), mutates_args=(), schema=schema)
    op.register_fake(partial(step, lambda *_: None))
    return op


def _flat(step: Callable[..., Any]) -> Callable[..., Any]:
    """Operators take the options field by field, and cannot return None. PyTorch drops defaults from the end."""
    start = list(inspect.signature(step).parameters)[2:].index("options")

    def flat(run: _steps.Run, first: Tensor, *rest: Any) -> Any:
        outputs = step(run, first, *rest[:start], Options(*rest[start:]))
        if isinstance(outputs, Tensor):
            return outputs
        return tuple(first.new_empty(0) if output is None else output for output in outputs)

    return flat


_forward = _define(
    "normalize",
    "(Tensor x, Tensor? residual, Tensor? scale, Tensor? bias, Tensor? out_scale, Tensor? moments, "
    f"ScalarType? out_dtype, ScalarType? sum_dtype, bool saves_statistics, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _flat(_steps.forward),
)
_backward = _define(
    "normalize_backward",
    "(Tensor dy, Tensor? dsum, Tensor x, Tensor? residual, Tensor? sum, Tensor? scale, Tensor? bias, "
    f"Tensor statistics, ScalarType? dx_dtype, bool[] wanted, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _flat(_steps.backward),
)
_define("moments", f"(Tensor x, Tensor? residual, {_OPTIONS}) -> Tensor", _flat(_steps.moments))
_define("merge_moments", "(Tensor shards) -> Tensor", _steps.merge)


def backward(*arguments: Any) -> _gradients.Gradients:
    """Like `_steps.backward`, but it finds the statistics if a graph that was traced without gradients saved none."""
    dy, dsum, x, residual, total, scale, bias, statistics, dx_dtype, wanted, options = arguments
    if statistics is None:
        with torch.no_grad():
            sum_dtype = None if total is None else total.dtype
            statistics = _forward(x, residual, scale, bias, None, None, None, sum_dtype, True, *options)[-1]
    outputs = _backward(dy, dsum, x, residual, total, scale, bias, statistics, dx_dtype, wanted, *options)
    return [output if is_wanted else None for output, is_wanted in zip(outputs, wanted, strict=True)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    options, saves_statistics = Options(*inputs[-_FIELDS:]), inputs[-_FIELDS - 1]
    x, residual, scale, bias, _, moments, out_dtype = inputs[:7]
    ctx.has_sum, ctx.has_gradient = residual is not None, _gradients.exist(moments, out_dtype)
    _, total, _, statistics = output
    ctx.mark_non_differentiable(statistics)
    _gradients.save(
        ctx, x, residual, scale, bias, total if ctx.has_sum else None, statistics if saves_statistics else None, options
    )


def _differentiate(ctx: Any, dy: Tensor | None, dsum: Tensor | None, *_: Tensor | None) -> _gradients.Gradients:
    return _padded(ctx, _gradients.gradients(ctx, backward, dy, dsum if ctx.has_sum else None, ctx.has_gradient))


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    dy, _, x, residual, total, scale, bias, _, _, ctx.wanted = inputs[:-_FIELDS]
    ctx.options, ctx.sum_dtype = Options(*inputs[-_FIELDS:]), None if total is None else total.dtype
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(dy, x, residual, scale, bias)


def _differentiate_backward(ctx: Any, *seeds: Tensor | None) -> _gradients.Gradients:
    used = [seed if is_wanted else None for seed, is_wanted in zip(seeds, ctx.wanted, strict=True)]
    for_dy, for_x, for_residual, for_scale, for_bias = _second_order.gradients(
        ctx.saved_tensors, used, ctx.sum_dtype, ctx.options
    )
    return _padded(ctx, (for_dy, used[0], for_x, for_residual, None, for_scale, for_bias))


def _padded(ctx: Any, first: _gradients.Gradients) -> _gradients.Gradients:
    """A gradient for each of an operator's arguments, from those of the first ones."""
    return tuple(gradient if is_needed else None for is_needed, gradient in zip_longest(ctx.needs_input_grad, first))


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(_differentiate_backward, setup_context=_save_backward)
