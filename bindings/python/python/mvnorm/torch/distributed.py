"""Normalizes sets whose elements lie on several ranks of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mvnorm._native import Error
from mvnorm._options import Axes
from mvnorm.torch import _fused

__all__ = ["normalize"]


def normalize(
    x: Tensor,
    *,
    process_group: "dist.ProcessGroup | None" = None,
    axes: Axes = None,
    groups: int | None = None,
    channel_axis: int = 1,
    residual: Tensor | None = None,
    mean: bool = True,
    batch_invariant: bool = False,
    **options: Any,
) -> Any:
    """`mvnorm.torch.normalize` of this rank's shard, with the statistics of all the shards. For inference only.

    Every rank of `process_group` (by default, all) must call it, with the same sets in the same order. The shards
    may differ in size along the reduced axes, and may be empty. `scale`, `bias` and `residual` are this rank's parts.
    One all-gather carries 24 bytes for each set and rank, and every rank merges them in the same order.
    """
    _refuse_gradients({"x": x, "residual": residual, **options})
    if residual is not None and options.get("sum_dtype") not in (None, residual.dtype):
        # The moments are those of a sum that is rounded to the residual's type.
        raise Error(f"a sharded sum has the residual's type, {residual.dtype}; drop sum_dtype or cast the residual")
    ranks = dist.get_world_size(process_group)
    if ranks < 0:
        raise Error(f"rank {dist.get_rank()} is not in process_group")
    sets: dict[str, Any] = dict(
        axes=axes, groups=groups, channel_axis=channel_axis, mean=mean, batch_invariant=batch_invariant
    )
    local = _fused.moments(x, residual=residual, **sets)
    shards = local.new_empty((ranks, *local.shape))
    dist.all_gather(list(shards.unbind()), local, group=process_group)
    return _fused.normalize(x, residual=residual, moments=_fused.merge_moments(shards), **sets, **options)


def _refuse_gradients(arguments: dict[str, object]) -> None:
    """A gradient would need the other ranks' sums. Raising before the collective leaves none half done."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise Error(
                f"{name} requires a gradient, but sharded sets are for inference only: "
                "call this under torch.no_grad() or torch.inference_mode()"
            )
