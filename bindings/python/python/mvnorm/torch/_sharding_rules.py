"""What the operators do with DTensors: each runs on this rank's shards. Importing this registers the rules.

PyTorch's `register_sharding` would not do, since a rule of that kind can neither exchange moments nor change an
argument such as the number of groups.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from mvnorm import _formulas
from mvnorm._options import Options
from mvnorm.torch import _dispatch, _exchange, _formula_sharding, _layouts, _ops, _sharded, _steps
from mvnorm.torch._gradients import Gradients
from mvnorm.torch._sharding import Frame, Sharding

_launched_forward: Callable[..., Any] = partial(_steps.forward, _steps.launch)
_launched_backward = partial(_steps.backward, _steps.launch)

# A parallel layer's result has the second type until its collective ends. It waits, and then runs any operator.
_dispatch.OPERAND_TYPES.extend([DTensor, AsyncCollectiveTensor])


def _rule(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of the operator that has the function's name."""
    operator = f"mvnorm::{function.__name__}"
    torch.library.register_torch_dispatch(operator, DTensor, lambda _cls, _op, _types, args, _: function(*args))
    return function


def _divided(x: Tensor, others: Sequence[Tensor | None], options: Options, cuts_sets: bool) -> tuple[Frame, Sharding]:
    """x and the residual, which comes first among the `others`, decide. The rest tell only the mesh."""
    frame, (residual, *rest) = Frame(x.shape, options), others
    leads = [(tensor, frame.broadcast(tensor.shape)) for tensor in (x, residual) if tensor is not None]
    leads += [(tensor, (None,) * tensor.dim()) for tensor in rest if tensor is not None]
    return frame, Sharding(frame, leads, () if cuts_sets else frame.reduced)


def _order(x: Tensor, options: Options) -> Sequence[int]:
    """Of the axes of a result that is shaped like x."""
    if options.layout == "elementwise":
        return _formulas.memory_order(x.shape, x.stride())
    is_row_major = _layouts.memory_format(x, options.layout) == torch.contiguous_format
    return () if is_row_major else (0, *range(2, x.dim()), 1)


def _forward(x: Tensor, residual: Tensor | None, *rest: Any) -> _steps.Outputs:
    """Like `_steps.forward`. The statistics of cut sets are their moments. Others get an axis for mean and rstd."""
    scale, bias, out_scale, given, out_dtype, sum_dtype, saves_statistics, options = rest
    computes_scale = out_dtype is not None and out_dtype.itemsize == 1 and out_scale is None
    # Moments say nothing of a set's largest result, and are those of a sum in the residual's type.
    cuts_sets = not computes_scale and (residual is None or sum_dtype in (None, residual.dtype))
    frame, sharding = _divided(x, [residual, scale, bias, out_scale, given], options, cuts_sets)
    inputs = [*map(sharding.local, (x, residual, scale, bias)), sharding.local(out_scale, ())]
    own_moments, groups, own_options = sharding.local(given, (*frame.sets, None)), sharding.groups, sharding.options
    if groups and given is None:
        own_moments = _exchange.merged(_exchange.own_moments(inputs[0], inputs[1], own_options), groups)
    call = (*inputs, own_moments, out_dtype, sum_dtype, saves_statistics and not groups)
    y, total, row_scale, statistics = (
        _launched_forward(*call, own_options)
        if _dispatch.is_direct(*inputs, own_moments)
        else torch.ops.mvnorm.normalize(*call, *own_options)
    )

    sets, whole, order = options.sets(x.shape), frame.output(x.dim()), _order(x, options)
    if saves_statistics and groups:
        statistics = sharding.joined(own_moments, (*sets, 3), (*frame.sets, None))
    elif saves_statistics:
        kinds = 2 if options.mean else 1
        statistics = statistics.view(kinds, *own_options.sets(y.shape))
        statistics = sharding.joined(statistics, (kinds, *sets), (None, *frame.sets))
    per_set = options.sets(x.shape, keep_axes=True)
    return (
        sharding.joined(y, x.shape, whole, order),
        None if residual is None else sharding.joined(total, x.shape, whole, order),
        sharding.joined(row_scale, per_set, frame.output(len(per_set))) if computes_scale else None,
        statistics if saves_statistics else None,
    )


def _backward(dy: Tensor, dsum: Tensor | None, x: Tensor, *rest: Any) -> Gradients:
    """Like `_steps.backward`."""
    residual, total, scale, bias, statistics, dx_dtype, wanted, options = rest
    has_moments = statistics.dtype == torch.float64
    frame, sharding = _divided(x, [residual, statistics], options, has_moments)
    tensors = [sharding.local(tensor) for tensor in (dy, dsum, x, residual, total, scale, bias)]
    if has_moments:
        step: Any = partial(_exchange.backward, sharding.groups)
        given = sharding.local(statistics, (*frame.sets, None))
    else:
        step = _launched_backward if _dispatch.is_direct(*tensors) else _ops.backward
        given = sharding.local(statistics, (None, *frame.sets)).flatten()
    found = step(*tensors, given, dx_dtype, wanted, sharding.options)
    return [
        None if own is None else sharding.joined(own, tensor.shape, frame.broadcast(tensor.shape), order, is_sum=True)
        for own, tensor, order in zip(found, (x, scale, bias), (_order(x, options), (), ()), strict=True)
    ]


_sharded.STEPS[DTensor] = _sharded.Steps(torch.no_grad()(_forward), _backward, _formula_sharding.interpret)


def _as_operator(step: Callable[..., Any], leading: int, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The options' fields follow the `leading` arguments, and an output that the call lacks is empty."""
    outputs = step(*arguments[:leading], Options(*arguments[leading:]))
    first = next(argument for argument in arguments if isinstance(argument, DTensor))
    return tuple(
        DTensor.from_local(first.to_local().new_empty(0), first.device_mesh) if output is None else output
        for output in outputs
    )


@_rule
def normalize(*arguments: Any) -> tuple[Tensor, ...]:
    return _as_operator(_forward, 9, arguments)


@_rule
def normalize_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _as_operator(_backward, 10, arguments)


@_rule
def moments(x: Tensor, residual: Tensor | None, *fields: Any) -> Tensor:
    frame, sharding = _divided(x, [residual], Options(*fields), cuts_sets=True)
    own = _exchange.own_moments(sharding.local(x), sharding.local(residual), sharding.options)
    shape = (*frame.options.sets(x.shape), 3)
    return sharding.joined(_exchange.merged(own, sharding.groups), shape, (*frame.sets, None))


@_rule
def merge_moments(shards: Tensor) -> Tensor:
    frame, sharding = _divided(shards, [None], Options((0, -1)), cuts_sets=False)
    return sharding.joined(
        torch.ops.mvnorm.merge_moments(sharding.local(shards)), shards.shape[1:], (*frame.sets, None)
    )


_rule(_formula_sharding.evaluate)
_rule(_formula_sharding.evaluate_backward)
