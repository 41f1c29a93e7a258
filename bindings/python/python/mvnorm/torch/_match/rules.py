"""A rule for each of ATen's operators that a formula can hold. It takes terms in place of tensors.

An overload, and the form that works in place, share the rule of their operator. Whoever calls a rule reshapes its
result to the operator's, so no rule needs to drop reduced axes or to work out a view's shape.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from mvnorm.torch._match import rotations
from mvnorm.torch._match.terms import Term, Unfit, Value, apply, as_term, quotient, size_of

Rule = Callable[..., Term | Sequence[Term]]
AnyRule = TypeVar("AnyRule", bound=Rule)
Dims = int | Sequence[int] | None

RULES: dict[str, Rule] = {"cat": rotations.concatenate, "stack": rotations.stack}
RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "clone"})


def rule(*names: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Operations on each element.

_ALIKE = {
    **{name: name for name in ("abs", "neg", "sqrt", "rsqrt", "exp", "tanh", "erf", "relu", "silu", "sigmoid")},
    **{"mul": "*", "log": "ln", "maximum": "max", "minimum": "min", "clamp_min": "clamp_min", "clamp_max": "clamp_max"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "where": "if"},
}
RULES.update({name: partial(apply, op) for name, op in _ALIKE.items()})


def _times(value: Value, factor: float) -> Term:
    return as_term(value) if isinstance(factor, (int, float)) and factor == 1 else as_term(value) * factor


def _fixed(*numbers: Any) -> None:
    if not all(isinstance(number, (int, float)) for number in numbers):
        raise Unfit("has a parameter that varies")


RULES.update(
    add=lambda a, b, alpha=1: as_term(a) + _times(b, alpha),
    sub=lambda a, b, alpha=1: as_term(a) - _times(b, alpha),
    rsub=lambda a, b, alpha=1: as_term(b) - _times(a, alpha),
    reciprocal=lambda x: apply("/", 1, x),
    addcmul=lambda x, a, b, value=1: x + _times(a * b, value),
    addcdiv=lambda x, a, b, value=1: x + _times(a / b, value),
    masked_fill=lambda x, mask, value: apply("if", mask, value, x),
    scalar_tensor=lambda value, **_: as_term(value),
    gelu=lambda x, approximate="none": apply("gelu_tanh" if approximate == "tanh" else "gelu", x),
    leaky_relu=lambda x, slope=0.01: apply("leaky_relu", x, slope),
    mish=lambda x: x * apply("tanh", apply("softplus", x)),
)


@rule("div")
def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Term:
    if rounding_mode:
        raise Unfit("rounds a quotient")
    return apply("/", a, b)


@rule("pow")
def _power(x: Value, exponent: Value) -> Term:
    _fixed(exponent)
    base = as_term(x)
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent == 0.5 else "rsqrt", base)
    if exponent == -1:
        return apply("/", 1, base)
    if exponent in (2, 3):
        return base * base if exponent == 2 else base * base * base
    raise Unfit(f"raises to the power {exponent}")


@rule("clamp")
def _clamp(x: Term, min: Value | None = None, max: Value | None = None) -> Term:
    raised = x if min is None else apply("clamp_min", x, min)
    return raised if max is None else apply("clamp_max", raised, max)


@rule("hardtanh")
def _hardtanh(x: Term, low: float = -1, high: float = 1) -> Term:
    """It has no slope at its ends, whereas that of `clamp` depends on the version."""
    return apply("if", apply("<=", x, low), low, apply("if", apply(">=", x, high), high, x))


RULES.update(hardsigmoid=lambda x: _hardtanh(x + 3, 0, 6) / 6, hardswish=lambda x: x * _hardtanh(x + 3, 0, 6) / 6)


@rule("elu")
def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    _fixed(input_scale)
    if input_scale != 1:
        raise Unfit("scales an ELU's input")
    return _times(apply("elu", x, alpha), scale)


@rule("softplus")
def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    _fixed(beta, threshold)
    if beta != 1 or threshold < 20:
        raise Unfit("has a softplus with parameters")
    return apply("softplus", x)


@rule("_to_copy")
def _convert(x: Term, dtype: torch.dtype | None = None, **_: object) -> Term:
    if dtype is None or dtype == x.dtype:
        return x
    return Term("cast", (_unrounded(x) if dtype == torch.int8 else x,), x.shape, dtype)


@rule("round")
def _round(x: Term, decimals: int = 0) -> Term:
    if decimals != 0:
        raise Unfit("rounds to decimal places")
    return apply("round", x)


def _unrounded(x: Term) -> Term:
    """PyTorch's cast to int8 truncates, so programs round first. A formula's cast does that itself."""
    if x.op == "round":
        return Term("reshape", x.args, x.shape)
    if x.op == "reshape":
        return _unrounded(x.args[0]).reshape(x.shape)
    # Rounding and clamping to a whole number can change places.
    if x.op in ("clamp_min", "clamp_max") and x.args[1].op == "number" and x.args[1].detail.is_integer():
        return apply(x.op, _unrounded(x.args[0]), x.args[1])
    raise Unfit("truncates to int8")


# Views.

RULES.update(
    permute=lambda x, dims: x.permute([dim % len(dims) for dim in dims]),
    t=lambda x: x.permute(range(len(x.shape))[::-1]),
)


@rule("transpose")
def _transpose(x: Term, first: int, second: int) -> Term:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rule("expand")
def _expand(x: Term, sizes: Sequence[Any], implicit: bool = False) -> Term:
    own = (1,) * (len(sizes) - len(x.shape)) + x.shape
    return x.broadcast([old if new == -1 else new for old, new in zip(own, map(size_of, sizes), strict=True)])


@rule("repeat")
def _repeat(x: Term, times: Sequence[Any]) -> Term:
    """As `instance_norm` repeats its weights."""
    if len(x.shape) != 1 or len(times) != 1:
        raise Unfit("repeats several axes")
    return x.broadcast((size_of(times[0]), *x.shape))


@rule("slice")
def _slice(x: Term, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Term:
    dim, size = dim % len(x.shape), x.shape[dim]
    _fixed(size, start or 0, end or 0, step)
    start, stop, step = slice(start, end, step).indices(size)
    if (start, stop, step) == (0, size, 1):
        return x
    shape = (*x.shape[:dim], len(range(start, stop, step)), *x.shape[dim + 1 :])
    return Term("part", (x,), shape, x.dtype, (dim, start, stop, step))


@rule("select")
def _select(x: Term, dim: int, index: int) -> Term:
    _fixed(index)
    return _slice(x, dim, index, index + 1 or None)


@rule("split_with_sizes")
def _split(x: Term, sizes: Sequence[int], dim: int = 0) -> list[Term]:
    _fixed(*sizes)
    return [_slice(x, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


@rule("split")
def _split_evenly(x: Term, size: int, dim: int = 0) -> list[Term]:
    _fixed(size, x.shape[dim])
    return [_slice(x, dim, start, start + size) for start in range(0, x.shape[dim], size)]


RULES.update(unbind=lambda x, dim=0: _split_evenly(x, 1, dim))

# Reductions.


@rule("var")
def _variance(x: Term, dims: Dims = None, correction: float | None = None, keepdim: bool = False) -> Term:
    if not isinstance(correction, (int, float)) or correction != 0:
        raise Unfit("has an unbiased variance")
    return x.reduce("var", x.axes(dims))


def _root(square: Term) -> Term:
    """PyTorch's lengths and deviations have no slope at 0, where a square root's is infinite."""
    return apply("sqrt", apply("if", apply("==", square, 0), 0, square))


RULES.update(
    mean=lambda x, dims=None, keepdim=False, dtype=None: _convert(x, dtype).reduce("mean", x.axes(dims)),
    sum=lambda x, dims=None, keepdim=False, dtype=None: (
        _convert(x, dtype).reduce("mean", x.axes(dims)) * x.count(x.axes(dims))
    ),
    std=lambda *arguments, **keywords: _root(_variance(*arguments, **keywords)),
    var_mean=lambda x, dims=None, **keywords: (_variance(x, dims, **keywords), x.reduce("mean", x.axes(dims))),
    std_mean=lambda x, dims=None, **keywords: (_root(_variance(x, dims, **keywords)), x.reduce("mean", x.axes(dims))),
)


@rule("linalg_vector_norm")
def _length(x: Term, ord: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Term:
    _fixed(ord)
    if ord == math.inf:
        return x.reduce("amax", x.axes(dims))
    if ord != 2:
        raise Unfit(f"has a length of order {ord}")
    return _root(_convert(x, dtype).reduce("mean_square", x.axes(dims)) * x.count(x.axes(dims)))


@rule("amax")
def _largest(x: Term, dims: Dims = None, keepdim: bool = False) -> Term:
    magnitudes = x
    while magnitudes.op in ("reshape", "cast"):
        magnitudes = magnitudes.args[0]
    if magnitudes.op != "abs":
        raise Unfit("has a maximum of signed values")
    return x.reduce("amax", x.axes(dims))


@rule("max")
def _largest_and_index(x: Term, dim: int | None = None, keepdim: bool = False) -> Sequence[Term]:
    if not isinstance(dim, int):
        raise Unfit("has a maximum of a whole tensor")
    largest = _largest(x, dim)
    return largest, Term("tensor", (), largest.shape)


# PyTorch's own norms. Each gives its result, and then its statistics.


def _normalize(x: Term, axes: Sequence[int], eps: float) -> tuple[Term, Term, Term]:
    mean, rstd = x.reduce("mean", axes), apply("rsqrt", x.reduce("var", axes) + eps)
    return (x - mean) * rstd, mean, rstd


def _affine(z: Term, weight: Term | None, bias: Term | None) -> Term:
    scaled = z if weight is None else z * weight
    return scaled if bias is None else scaled + bias


def _by_channel(z: Term, *parameters: Term | None) -> Term:
    shape = (z.shape[1], *[1] * (len(z.shape) - 2))
    return _affine(z, *(parameter and parameter.reshape(shape) for parameter in parameters))


@rule("native_layer_norm")
def _layer_norm(x: Term, shape: Sequence[int], weight: Term | None, bias: Term | None, eps: float) -> Sequence[Term]:
    z, mean, rstd = _normalize(x, x.axes(range(-len(shape), 0)), eps)
    return _affine(z, weight, bias), mean, rstd


@rule("native_group_norm")
def _group_norm(x: Term, weight: Term | None, bias: Term | None, *sizes_and_eps: Any) -> Sequence[Term]:
    *_, groups, eps = sizes_and_eps
    (batch, channels, *rest), groups = x.shape, size_of(groups)
    if (width := quotient(channels, groups)) is None:
        raise Unfit("has a number of channels that varies")
    z, mean, rstd = _normalize(x.reshape((batch, groups, width, *rest)), range(2, 3 + len(rest)), eps)
    return _by_channel(z.reshape(x.shape), weight, bias), mean, rstd


@rule("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm")
def _batch_norm(x: Term, weight: Term | None, bias: Term | None, *rest: Any) -> Sequence[Term]:
    *running, is_training, _, eps = rest
    if not is_training or any(running):
        raise Unfit("has running statistics")
    z, mean, rstd = _normalize(x, (0, *range(2, len(x.shape))), eps)
    return _by_channel(z, weight, bias), mean, rstd
