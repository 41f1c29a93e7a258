"""Formulas on tensors, and the custom operators that hold their text."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm._native import Error
from mvnorm._options import Axes, Options, chosen_axes
from mvnorm.torch import _dispatch
from mvnorm.torch._steps import LIBRARY, aligned_copies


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
    """Like `mvnorm.evaluate`. Compilers and tracers see a custom operator that holds the text.

    A formula has no gradient: the backward pass raises `mvnorm.Error`, and so does a call with `out` that needs one.
    """
    out = {} if out is None else out
    input_names, output_names = _formulas.check_names(formula, inputs, out)
    tensors, scalars = _tensors_and_scalars(input_names, inputs)
    for name, tensor in out.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if _dispatch.is_transformed():
        raise Error("formulas do not work with forward-mode AD or torch.func; use the plain norms there")
    every = [*tensors.values(), *out.values()]
    is_recorded = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in every])
    if is_recorded and out:
        raise Error("a call with out has no gradient, and a tensor requires one; run it under torch.no_grad()")

    axes = chosen_axes(axes, groups)
    if not is_recorded and _dispatch.is_direct(*every):
        options = _options(axes, groups, channel_axis, eps, batch_invariant)
        results = _empty_outputs(formula, tensors, out, options)
        _launch(formula, tensors, scalars, results, out, options)
        if out:
            torch.autograd.graph.increment_version(list(out.values()))
    else:
        call = (formula, " ".join([*tensors, *scalars]), list(tensors.values()), [*scalars.values()])
        sets = (axes, groups, channel_axis, eps, batch_invariant)
        if not out:
            return dict(zip(output_names, torch.ops.mvnorm.evaluate(*call, *sets), strict=True))
        if torch.jit.is_tracing():
            raise Error("torch.jit.trace would lose the writes to out; leave it out, or use torch.export")
        missing = [name for name in output_names if name not in out]
        fresh = torch.ops.mvnorm.empty_outputs(*call, " ".join([*out]), *sets) if missing else []
        results = dict(zip(missing, fresh, strict=True))
        written = [out[name] if name in out else results[name] for name in output_names]
        torch.ops.mvnorm.evaluate_into(*call, written, *sets)
    return {name: out[name] if name in out else results[name] for name in output_names}


def _tensors_and_scalars(names: Sequence[str], inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, float]]:
    tensors, scalars = {}, {}
    for name in names:
        value = inputs[name]
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, (Real, torch.SymInt, torch.SymFloat)):
            scalars[name] = float(value)
        else:
            raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor or a number")
    if not tensors:
        raise Error("every input is a number; pass a tensor")
    return tensors, scalars


def _options(
    axes: Sequence[int] | None, groups: int | None, channel_axis: int, eps: float, batch_invariant: bool
) -> Options:
    axes = None if axes is None else tuple(axes)
    return Options(axes, groups, channel_axis, eps=eps, batch_invariant=batch_invariant)


def _empty_outputs(
    text: str, tensors: dict[str, Tensor], given: Collection[str], options: Options
) -> dict[str, Tensor]:
    forms = tuple([_form(name, tensor) for name, tensor in tensors.items()])
    first, fresh = next(iter(tensors.values())), {}
    for name, dtype, shape, order in _formulas.outputs(text, options, forms, tensors, given):
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis], stride = stride, stride * shape[axis]
        fresh[name] = first.new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
    return fresh


def _form(name: str, tensor: Tensor) -> _formulas.Form:
    shape, strides = tuple(tensor.shape), tensor.stride()
    if type(tensor) not in _dispatch.PLAIN_TYPES or tensor._has_symbolic_sizes_strides:
        shape, strides = tuple(map(_example, shape)), tuple(map(_example, strides))
    return name, str(tensor.dtype).removeprefix("torch."), shape, strides


def _example(size: Any) -> int:
    """A value that a compiler's symbol may have. Asking with `int` would tie the graph to that value."""
    if isinstance(size, int):
        return size
    node = size.node
    known = node.expr.xreplace(node.shape_env.backed_var_to_val)
    # A size that depends on data has no example. Any block divides this one.
    return int(known.xreplace(dict.fromkeys(known.free_symbols, 128)))


def _launch(
    text: str,
    tensors: dict[str, Tensor],
    scalars: dict[str, float],
    fresh: dict[str, Tensor],
    given: Mapping[str, Tensor],
    options: Options,
) -> None:
    formula = _formulas.parse(text)
    try:
        LIBRARY.evaluate(formula, options, tensors | scalars, fresh, given)
    except Error:
        if not (copies := aligned_copies(tensors)):
            raise
        LIBRARY.evaluate(formula, options, tensors | copies | scalars, fresh, given)


def _by_name(
    names: str, tensors: Sequence[Tensor], scalars: Sequence[float]
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """An operator's `names` are those of its tensors and then of its scalars, with spaces between them."""
    listed = names.split()
    first, rest = listed[: len(tensors)], listed[len(tensors) :]
    return dict(zip(first, tensors, strict=True)), dict(zip(rest, scalars, strict=True))


def _run(text: str, names: str, tensors: list[Tensor], scalars: list[float], *sets: Any) -> list[Tensor]:
    (arrays, numbers), options = _by_name(names, tensors, scalars), _options(*sets)
    fresh = _empty_outputs(text, arrays, (), options)
    _launch(text, arrays, numbers, fresh, {}, options)
    return list(fresh.values())


def _run_into(
    text: str, names: str, tensors: list[Tensor], scalars: list[float], outputs: list[Tensor], *sets: Any
) -> None:
    given = dict(zip(_formulas.names(text)[1], outputs, strict=True))
    _launch(text, *_by_name(names, tensors, scalars), {}, given, _options(*sets))


def _allocate(
    text: str, names: str, tensors: list[Tensor], scalars: list[float], given: str, *sets: Any
) -> list[Tensor]:
    return list(_empty_outputs(text, _by_name(names, tensors, scalars)[0], given.split(), _options(*sets)).values())


def _refuse_gradient(*_: object) -> Tensor:
    raise Error("a formula has no gradient; run it under torch.no_grad(), or detach its inputs")


def _save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.forms = [(tensor.shape, tensor.dtype) if tensor.requires_grad else None for tensor in inputs[2]]


def _differentiate(ctx: Any, seeds: Sequence[Tensor]) -> tuple[Any, ...]:
    """The refusal is an operator, since a compiler traces the backward pass even if it is never run."""
    gradients = [form and torch.ops.mvnorm.refuse_gradient(seeds, *form) for form in ctx.forms]
    return None, None, gradients, *[None] * (len(ctx.needs_input_grad) - 3)


# Saved programs hold these arguments, so a new one goes last and has a default.
_CALL = "str formula, str names, Tensor[] tensors, float[] scalars"
_SETS = "int[]? axes, int? groups, int channel_axis, float eps, bool batch_invariant"

_evaluate = torch.library.custom_op("mvnorm::evaluate", _run, mutates_args=(), schema=f"({_CALL}, {_SETS}) -> Tensor[]")
_evaluate.register_fake(lambda *arguments: _allocate(*arguments[:4], "", *arguments[4:]))
_evaluate.register_autograd(_differentiate, setup_context=_save)

torch.library.custom_op(
    "mvnorm::evaluate_into",
    _run_into,
    mutates_args=["outputs"],
    schema=f"({_CALL}, Tensor(a!)[] outputs, {_SETS}) -> ()",
).register_fake(lambda *_: None)

# A compiler takes no operator that both writes tensors and returns a list. This one dissolves into allocations.
torch.library.define("mvnorm::empty_outputs", f"({_CALL}, str given, {_SETS}) -> Tensor[]")
torch.library.impl("mvnorm::empty_outputs", "CompositeImplicitAutograd", _allocate)

torch.library.custom_op(
    "mvnorm::refuse_gradient",
    _refuse_gradient,
    mutates_args=(),
    schema="(Tensor[] seeds, SymInt[] shape, ScalarType dtype) -> Tensor",
).register_fake(lambda seeds, shape, dtype: seeds[0].new_empty(shape, dtype=dtype))
