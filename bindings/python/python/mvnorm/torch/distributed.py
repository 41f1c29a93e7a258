"""Normalizes sets whose elements lie on several ranks of `torch.distributed`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mvnorm._native import Error
from mvnorm._options import Axes, Options, check_fused, chosen_axes, wrong_dtype
from mvnorm.torch import _dispatch, _exchange, _fused, _gradients, _imports, _ops, _steps
from mvnorm.torch._modes import is_recording
from mvnorm.torch._sharded import is_sharded

__all__ = ["normalize"]

_CLAIM_BYTES = 512
_MISTAKE = "a mistake"
_TENSORS = "Tensor x, Tensor? residual, Tensor? scale, Tensor? bias, Tensor? out_scale"


def normalize(
    x: Tensor,
    *,
    process_group: "dist.ProcessGroup | None" = None,
    check: bool = True,
    axes: Axes = None,
    groups: int | None = None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    sum_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    **options: Any,
) -> Any:
    """`mvnorm.torch.normalize` of this rank's shard, with the statistics of all the shards.

    Every rank of `process_group` (by default, all) must call it, with the same sets in the same order, and every rank
    must run its backward pass if one does. The shards may differ in size along the reduced axes, and may be empty.
    `scale`, `bias` and `residual` are this rank's parts, and their gradients are sums over this rank's shard.

    With `check`, the ranks first compare their sets, and all raise if those differ or if one has made a mistake. That
    makes the host wait for a GPU.
    """
    ranks = dist.get_world_size(process_group)
    if ranks < 0:
        raise Error(f"rank {dist.get_rank()} is not in process_group")
    members: Any = dist.group.WORLD if process_group is None else process_group
    group, tensors = _exchange.Group(members.group_name, ranks), (x, residual, scale, bias, out_scale)
    checks = check and isinstance(x, Tensor) and (torch.compiler.is_compiling() or not _is_captured(x))
    try:
        _check_arguments(tensors, out_dtype, sum_dtype)
        fields = Options(chosen_axes(axes, groups), groups, layout="kept", **options)
        if checks:
            is_direct = _dispatch.is_direct(*tensors)
            needs_dx = is_recording() and (x.requires_grad or (residual is not None and residual.requires_grad))
            claim = (_claim if is_direct else torch.ops.mvnorm.shard_claim)(*tensors, out_dtype, needs_dx, *fields)
    except Exception as error:
        if checks:
            _agreed(group.gather(_encoded(f"{_MISTAKE} ({error})", x)))
        raise

    # No operator may hide a collective: a compiler keeps in order, and alive, only those that it sees.
    if checks:
        measure = _agreed_moments if is_direct else torch.ops.mvnorm.agreed_moments
        own = measure(group.gather(claim), x.detach(), None if residual is None else residual.detach(), *fields)
    else:
        own = _exchange.own_moments(x, residual, fields)
    y, total = torch.ops.mvnorm.normalize_shard(*tensors, group.gather(own), out_dtype, *group, *fields)
    return y if residual is None else (y, total)


def _check_arguments(tensors: Sequence[Tensor | None], out_dtype: object, sum_dtype: object) -> None:
    """The mistakes that the runtime cannot see."""
    _, residual, _, _, out_scale = tensors
    _fused._check_tensors(*tensors)
    if any([is_sharded(tensor) for tensor in tensors]):
        raise Error("distributed.normalize takes a rank's own shard; pass a DTensor to mvnorm.torch.normalize")
    for keyword, dtype in ("out_dtype", out_dtype), ("sum_dtype", sum_dtype):
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise wrong_dtype(keyword, dtype, "torch")
    check_fused(residual, sum_dtype, None if out_scale is None else out_scale.shape)
    if residual is not None and sum_dtype not in (None, residual.dtype):
        # The moments are those of a sum that is rounded to the residual's type.
        raise Error(f"a sharded sum has the residual's type, {residual.dtype}; drop sum_dtype or cast the residual")


def _is_captured(tensor: Tensor) -> bool:
    """While a CUDA graph is captured, the host can neither send a claim nor read one."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _claim(x: Tensor, *rest: Any) -> Tensor:
    """All that the ranks must have in common, or this rank's mistake. A rank that replays a CUDA graph says nothing."""
    residual, scale, bias, out_scale, out_dtype, needs_dx, *fields = rest
    if _is_captured(x):
        return x.new_zeros(_CLAIM_BYTES, dtype=torch.uint8)
    options = Options(*fields)
    try:
        _rehearse((x, residual, scale, bias), out_scale, out_dtype, options)
    except Error as error:
        return _encoded(f"{_MISTAKE} ({error})", x)
    if options.axes is None:
        sets = f"{x.shape[0]} samples of {x.shape[options.channel_axis]} channels in {options.groups} groups"
    else:
        reduced = [axis % x.dim() for axis in options.axes]
        sets = f"shape [{', '.join('*' if axis in reduced else str(size) for axis, size in enumerate(x.shape))}]"
    statistics = [f"{name}={getattr(options, name)}" for name in ("mean", "variance", "eps", "eps_outside")]
    return _encoded(f"{sets} with {', '.join(statistics)} and {'a' if needs_dx else 'no'} gradient of x", x)


def _rehearse(
    tensors: Sequence[Any], out_scale: Tensor | None, out_dtype: torch.dtype | None, options: Options
) -> None:
    """Raises what the runtime would raise after the exchange, when it is too late to tell the other ranks."""

    def run(x: Tensor, residual: Tensor | None, scale: Tensor | None, bias: Tensor | None) -> None:
        moments = x.new_empty((*options.sets(x.shape), 3), dtype=torch.float64)
        _steps.forward(_steps.launch, x, residual, scale, bias, out_scale, moments, out_dtype, None, False, options)

    rank, length = tensors[0].dim(), tensors[0].shape[:1]
    try:
        # With no elements, nothing is launched.
        run(*[t[:0] if t is not None and t.dim() == rank > 0 and t.shape[:1] == length else t for t in tensors])
    except Error:
        # The message should have the caller's shapes.
        run(*tensors)


def _encoded(claim: str, x: Tensor) -> Tensor:
    """Claims have one size, since a collective whose ranks bring different sizes may hang or corrupt memory."""
    padded = claim.encode()[:_CLAIM_BYTES].ljust(_CLAIM_BYTES, b"\0")
    return torch.tensor(list(padded), dtype=torch.uint8, device=x.device)


def _agreed(gathered: Tensor) -> str:
    """The claim that all the ranks make."""
    claims = [bytes(row).rstrip(b"\0").decode(errors="ignore") for row in gathered.tolist()]
    distinct = [claim for claim in dict.fromkeys(claims) if claim]
    if len(distinct) > 1:
        listed = "; ".join(f"rank {claims.index(claim)} has {claim}" for claim in distinct)
        raise Error(f"the ranks of the group disagree: {listed}; let them differ only along the reduced axes")
    return distinct[0]


def _agreed_moments(claims: Tensor, x: Tensor, residual: Tensor | None, *fields: Any) -> Tensor:
    """The exchange needs the result, so no compiler can put it before the check."""
    if not _is_captured(x) and (claim := _agreed(claims)).startswith(_MISTAKE):
        raise Error(f"every rank has {claim}")
    return _exchange.own_moments(x, residual, Options(*fields))


def _apply(run: _steps.Run, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`shards` has every rank's moments. The group is for the backward pass."""
    residual, scale, bias, out_scale, shards, out_dtype, _, _, *fields = rest
    inputs = (x, residual, scale, bias, out_scale, _steps.merge(run, shards), out_dtype, None, False, Options(*fields))
    y, total, _, _ = _steps.forward(run, *inputs)
    return y, x.new_empty(0) if total is None else total


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, residual, scale, bias, _, shards, out_dtype, name, ranks, *fields = inputs
    _, total = output
    ctx.group, ctx.has_sum = _exchange.Group(name, ranks), residual is not None
    # Unless the gather's own result is saved, PyTorch's default partitioner may repeat the check going backward.
    statistics = shards if _gradients.exist(None, out_dtype) else None
    _gradients.save(ctx, x, residual, scale, bias, total if ctx.has_sum else None, statistics, Options(*fields))


def _differentiate(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> _gradients.Gradients:
    if torch.is_grad_enabled():
        raise Error("distributed.normalize has no second derivative; drop create_graph, or normalize a DTensor")

    def backward(*arguments: Any) -> _gradients.Gradients:
        *tensors, shards, dx_dtype, wanted, options = arguments
        merged = (*tensors, _fused.merge_moments(shards), dx_dtype, wanted, options)
        return _exchange.backward([ctx.group], *merged)

    return _ops._padded(ctx, _gradients.gradients(ctx, backward, dy, dsum if ctx.has_sum else None))


torch.library.custom_op(
    "mvnorm::shard_claim",
    _claim,
    mutates_args=(),
    schema=f"({_TENSORS}, ScalarType? out_dtype, bool needs_dx, {_ops._OPTIONS}) -> Tensor",
).register_fake(lambda x, *_: x.new_empty(_CLAIM_BYTES, dtype=torch.uint8))
torch.library.custom_op(
    "mvnorm::agreed_moments",
    _agreed_moments,
    mutates_args=(),
    schema=f"(Tensor claims, Tensor x, Tensor? residual, {_ops._OPTIONS}) -> Tensor",
).register_fake(lambda _, *arguments: torch.ops.mvnorm.moments(*arguments))
_ops._define(
    "normalize_shard",
    f"({_TENSORS}, Tensor shards, ScalarType? out_dtype, str group, int ranks, {_ops._OPTIONS}) -> (Tensor, Tensor)",
    _apply,
).register_autograd(_differentiate, setup_context=_save)

# DTensor takes long to import, and some builds of PyTorch lack it.
_imports.follow("torch.distributed.tensor", "mvnorm.torch._sharding_rules")
