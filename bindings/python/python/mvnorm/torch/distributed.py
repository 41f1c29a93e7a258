"""Normalizes sets whose elements lie on several ranks of `torch.distributed`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mvnorm._native import Error
from mvnorm._options import Axes, Options, check_fused, chosen_axes, wrong_dtype
from mvnorm.torch import _exchange, _fused, _gradients, _imports, _ops, _steps
from mvnorm.torch._modes import is_recording

__all__ = ["normalize"]

_CLAIM_BYTES = 512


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

    With `check`, the ranks first compare their sets, and all raise if those differ. That makes the host wait for a GPU.
    """
    _fused._check_tensors(x, scale, bias, residual, out_scale)
    for keyword, dtype in ("out_dtype", out_dtype), ("sum_dtype", sum_dtype):
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise wrong_dtype(keyword, dtype, "torch")
    check_fused(residual, sum_dtype, None if out_scale is None else out_scale.shape)
    if residual is not None and sum_dtype not in (None, residual.dtype):
        # The moments are those of a sum that is rounded to the residual's type.
        raise Error(f"a sharded sum has the residual's type, {residual.dtype}; drop sum_dtype or cast the residual")
    ranks = dist.get_world_size(process_group)
    if ranks < 0:
        raise Error(f"rank {dist.get_rank()} is not in process_group")

    group: Any = dist.group.WORLD if process_group is None else process_group
    needs_dx = is_recording() and (x.requires_grad or (residual is not None and residual.requires_grad))
    y, total, _ = torch.ops.mvnorm.normalize_shard(
        x, residual, scale, bias, out_scale, out_dtype, group.group_name, ranks, check, needs_dx,
        *Options(chosen_axes(axes, groups), groups, layout="kept", **options),
    )  # fmt: skip
    return y if residual is None else (y, total)


def _run(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    scale, bias, out_scale, out_dtype, name, ranks, check, needs_dx, *fields = rest
    group, options = _exchange.Group(name, ranks), Options(*fields)
    # The host cannot read a result while a CUDA graph is captured.
    checks = check and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    try:
        own = _exchange.own_moments(x, residual, options)
    except Error as error:
        if checks:
            _agree(f"a mistake ({error})", group, x.device)
        raise
    if checks:
        _agree(_claim(x.shape, options, needs_dx), group, x.device)
    moments = _exchange.merged(own, [group])
    inputs = (x, residual, scale, bias, out_scale, moments, out_dtype, None, False, options)
    y, total, _, _ = _steps.forward(_steps.launch, *inputs)
    return y, x.new_empty(0) if total is None else total, moments


def _allocate(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    scale, bias, out_scale, out_dtype, _, _, _, _, *fields = rest
    moments = _exchange.own_moments(x, residual, Options(*fields))
    outputs = torch.ops.mvnorm.normalize(x, residual, scale, bias, out_scale, moments, out_dtype, None, False, *fields)
    return *outputs[:2], moments


def _claim(shape: Sequence[int], options: Options, needs_dx: bool) -> str:
    """All that the ranks must have in common."""
    if options.axes is None:
        sets = f"{shape[0]} samples of {shape[options.channel_axis]} channels in {options.groups} groups"
    else:
        reduced = [axis % len(shape) for axis in options.axes]
        sets = f"shape [{', '.join('*' if axis in reduced else str(size) for axis, size in enumerate(shape))}]"
    statistics = [f"{name}={getattr(options, name)}" for name in ("mean", "variance", "eps", "eps_outside")]
    return f"{sets} with {', '.join(statistics)} and {'a' if needs_dx else 'no'} gradient of x"


def _agree(claim: str, group: _exchange.Group, device: torch.device) -> None:
    """Claims have one size, since a collective whose ranks bring different sizes may hang or corrupt memory."""
    own = torch.frombuffer(bytearray(claim.encode()[:_CLAIM_BYTES].ljust(_CLAIM_BYTES)), dtype=torch.uint8)
    claims = [bytes(row).decode(errors="ignore").rstrip() for row in group.gather(own.to(device)).tolist()]
    if len(set(claims)) > 1:
        listed = "; ".join(f"rank {claims.index(claim)} has {claim}" for claim in dict.fromkeys(claims))
        raise Error(f"the ranks of the group disagree: {listed}; let them differ only along the reduced axes")


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, residual, scale, bias, _, out_dtype, name, ranks, _, _, *fields = inputs
    _, total, moments = output
    ctx.group, ctx.has_sum = _exchange.Group(name, ranks), residual is not None
    ctx.mark_non_differentiable(moments)
    statistics = moments if _gradients.exist(None, out_dtype) else None
    _gradients.save(ctx, x, residual, scale, bias, total if ctx.has_sum else None, statistics, Options(*fields))


def _differentiate(ctx: Any, dy: Tensor | None, dsum: Tensor | None, *_: Tensor | None) -> _gradients.Gradients:
    if torch.is_grad_enabled():
        raise Error("distributed.normalize has no second derivative; drop create_graph, or normalize a DTensor")
    backward = partial(_exchange.backward, [ctx.group])
    return _ops._padded(ctx, _gradients.gradients(ctx, backward, dy, dsum if ctx.has_sum else None))


_normalize_shard = torch.library.custom_op(
    "mvnorm::normalize_shard",
    _run,
    mutates_args=(),
    schema="(Tensor x, Tensor? residual, Tensor? scale, Tensor? bias, Tensor? out_scale, ScalarType? out_dtype, "
    f"str group, int ranks, bool check, bool needs_dx, {_ops._OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
_normalize_shard.register_fake(_allocate)
_normalize_shard.register_autograd(_differentiate, setup_context=_save)

# DTensor takes long to import, and some builds of PyTorch lack it.
_imports.follow("torch.distributed.tensor", "mvnorm.torch._sharding_rules")
