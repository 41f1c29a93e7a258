"""How one call on DTensors is divided among the ranks of their mesh.

Each dimension of the mesh cuts one axis of the call's whole shape, or none. A tensor that runs along that axis is
sharded there. Any other is replicated, and its gradient is a partial sum.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from mvnorm import _formulas
from mvnorm._native import Error
from mvnorm._options import Options
from mvnorm.torch._exchange import Group

# For each axis of a tensor, the axis of the whole shape that it runs along.
Along = tuple[int | None, ...]
# Newer versions of PyTorch clear this field for a view's strided shards, and gather operands that differ in it.
_STRIDES_ARE_AN_ORDER = "use_strided_shard_as_shard_order"


class Frame:
    """A call's whole shape and its sets."""

    def __init__(self, whole: Sequence[int], options: Options) -> None:
        self.whole, self.options, rank = whole, options, len(whole)
        self.channel_axis = None if options.groups is None else options.channel_axis % max(rank, 1)
        reduced = [axis % max(rank, 1) for axis in options.axes or ()]
        # The axes of a tensor with a value for each set.
        self.sets: Along = (
            (0, self.channel_axis) if options.axes is None else tuple([a for a in range(rank) if a not in reduced])
        )
        self.reduced = [axis for axis in range(rank) if axis not in self.sets]

    def broadcast(self, shape: Sequence[int]) -> Along:
        """The axes of an input. A shard could hide a size that does not fit, so that is refused here."""
        rank = len(self.whole)
        axes = [self.channel_axis] if self.channel_axis and len(shape) == 1 else range(rank - len(shape), rank)
        if len(shape) > rank or any([n != 1 and n != self.whole[a] for a, n in zip(axes, shape, strict=True)]):
            raise Error(f"a tensor of shape {list(shape)} does not broadcast to x's, {list(self.whole)}; reshape it")
        return tuple([axis if size == self.whole[axis] else None for axis, size in zip(axes, shape, strict=True)])

    def output(self, rank: int) -> Along:
        """The axes of an output that keeps the reduced ones, unless it has a value for each group."""
        return self.sets if self.options.axes is None and rank == 2 else tuple(range(rank))


class Sharding:
    def __init__(self, frame: Frame, leads: Sequence[tuple[Tensor | None, Along]], uncut: Collection[int]) -> None:
        """Cuts as the first of the `leads` that is sharded, unless that would cut a group or an `uncut` axis."""
        self._frame = frame
        sharded = [(tensor, along) for tensor, along in leads if isinstance(tensor, DTensor)]
        self.mesh = sharded[0][0].device_mesh
        self._is_member = self.mesh.get_coordinate() is not None
        self.cuts: list[int | None] = []
        # The placement that each cut follows. PyTorch's views make shards that are strided.
        self._models: list[Any] = []
        strided = {d: tensor for tensor, _ in sharded for d, p in enumerate(tensor.placements) if _is_strided(p)}
        self._is_viewed = any([not getattr(tensor._spec, _STRIDES_ARE_AN_ORDER, True) for tensor in strided.values()])
        for dimension in range(self.mesh.ndim):
            placed = [(self._on_mesh(tensor).placements[dimension], along) for tensor, along in sharded]
            # PyTorch's redistribution can misplace elements if several dimensions are strided.
            offers = [
                (along[p.dim], p) for p, along in placed if type(p) is Shard or (_is_strided(p) and len(strided) == 1)
            ]
            allowed = [(a, p) for a, p in offers if a is not None and a not in uncut and self._can_cut(a, p, dimension)]
            cut, model = allowed[0] if allowed and self._is_member else (None, None)
            self.cuts.append(cut)
            self._models.append(model)

    def _can_cut(self, axis: int, placement: Any, dimension: int) -> bool:
        frame, parts = self._frame, self.parts(axis) * self.mesh.size(dimension)
        if axis == frame.channel_axis:
            # The runtime refuses groups that do not divide the channels, but a shard could hide that from it.
            groups = frame.options.groups or 1
            return type(placement) is Shard and groups % parts == 0 and frame.whole[axis] % groups == 0
        # PyTorch reads uneven strided shards in two ways.
        return type(placement) is Shard or (
            axis in frame.sets and frame.whole[axis] % (parts * placement.split_factor) == 0
        )

    def _dimensions(self, axes: Collection[int | None]) -> list[int]:
        return [dimension for dimension, cut in enumerate(self.cuts) if cut is not None and cut in axes]

    def parts(self, axis: int | None) -> int:
        return math.prod([self.mesh.size(dimension) for dimension in self._dimensions([axis])])

    def leaves_one(self, axis: int) -> bool:
        """Whether some rank has just one element of an axis."""
        sizes = [self._frame.whole[axis]]
        for dimension in self._dimensions([axis]):
            chunks = [(size, -(-size // self.mesh.size(dimension))) for size in sizes if size != 0]
            sizes = [part for size, chunk in chunks for part in (chunk, size % chunk)]
        return any([size == 1 for size in sizes])

    @property
    def options(self) -> Options:
        """Those of the call on this rank's shards."""
        options = self._frame.options
        if options.groups is None:
            return options
        return options._replace(groups=options.groups // self.parts(self._frame.channel_axis))

    @property
    def groups(self) -> list[Group]:
        """Those among whose ranks each set is divided."""
        return self.groups_along(self._frame.reduced)

    def groups_along(self, axes: Collection[int | None]) -> list[Group]:
        return [Group(self.mesh.get_group(d).group_name, self.mesh.size(d)) for d in self._dimensions(axes)]

    def local(self, tensor: Tensor | None, along: Along | None = None) -> Any:
        """This rank's part of a tensor, which by default is an input."""
        if tensor is None:
            return None
        along = self._frame.broadcast(tensor.shape) if along is None else along
        placed, placements = self._on_mesh(tensor), self._placements(along, Replicate())
        if not self._is_member:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        if placed.placements != placements:
            # PyTorch 2.11 cannot redistribute a tensor that requires a gradient while gradients are off.
            placed = placed.detach().redistribute(placements=placements)
        return placed._local_tensor

    def joined(
        self, local: Tensor, shape: Sequence[int], along: Along, order: Sequence[int] = (), *, is_sum: bool = False
    ) -> Tensor:
        """A result from this rank's part. `order` has its axes as they lie in memory, if that is not row-major."""
        if not self._is_member:
            local = torch.empty(0, dtype=local.dtype, device=self.mesh.device_type)
        elif list(order) == sorted(order):
            local = local.contiguous()
        else:
            # A part that was sent between ranks has lost its layout, and so has what was computed from it.
            local = local.permute(order).contiguous().movedim(tuple(range(len(order))), tuple(order))
        placements = self._placements(along, Partial() if is_sum else Replicate())
        # `from_local` takes longer than all the rest of a call. A tracer's sizes may be symbols, which cannot be kept.
        form = (self.mesh, id(self.mesh), placements, tuple(shape), tuple(order), local.dtype)
        # Dynamo cannot rebuild a spec that is marked as a view's.
        spec = _remembered_spec(*form, self._is_viewed) if type(local) is Tensor else _spec(*form, False)
        return DTensor(local, spec, requires_grad=False)

    def _placements(self, along: Along, other: Placement) -> tuple[Placement, ...]:
        return tuple(
            [
                Replicate() if cut is None else _moved(model, along.index(cut)) if cut in along else other
                for cut, model in zip(self.cuts, self._models, strict=True)
            ]
        )

    def _on_mesh(self, tensor: Tensor) -> DTensor:
        """As in PyTorch's operators, an ordinary tensor passes for replicated if it is a number, or on request."""
        if isinstance(tensor, DTensor):
            if tensor.device_mesh is not self.mesh and tensor.device_mesh != self.mesh:
                raise Error(f"the tensors are on two meshes, {self.mesh} and {tensor.device_mesh}; put them on one")
            return tensor
        if tensor.numel() != 1 and not DTensor._op_dispatcher._allow_implicit_replication:
            raise Error(
                f"a tensor of shape {list(tensor.shape)} is not a DTensor, and others are; convert it with "
                "distribute_tensor or DTensor.from_local"
            )
        return DTensor.from_local(tensor.detach(), self.mesh)


def _is_strided(placement: Placement) -> bool:
    """PyTorch keeps the class private."""
    return hasattr(placement, "split_factor")


def _moved(shard: Any, axis: int) -> Any:
    """The same placement, for another axis of a tensor."""
    return Shard(axis) if type(shard) is Shard else type(shard)(axis, split_factor=shard.split_factor)


def _spec(
    mesh: Any,
    _identity: int,
    placements: Any,
    shape: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
    is_viewed: bool,
) -> DTensorSpec:
    """Meshes of the same ranks are equal even if their process groups differ, so the key has the mesh's identity."""
    strides = _formulas.dense_strides(shape, order or range(len(shape)))
    marks: dict[str, Any] = {_STRIDES_ARE_AN_ORDER: False} if is_viewed else {}
    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), strides, dtype), **marks)


_remembered_spec = lru_cache(maxsize=1024)(_spec)
